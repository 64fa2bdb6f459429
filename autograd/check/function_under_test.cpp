// Calls the function and its pullback, and finds out how much rounding error it has inside.
#include "autograd/check/function_under_test.h"

#include <bit>
#include <set>
#include <unordered_map>

namespace pullback::check {
namespace {

using Evaluation = FunctionUnderTest::Evaluation;

/// Finds the largest product of an intermediate value and its cotangent. Rounding that value moves
/// the result by about epsilon times this product.
struct LargestTermObserver : Observer {
  void computed(std::string_view, Tensors, const Tensor& output) override {
    if (output.node()) values[output.node()->sequence] = output.array();
  }
  void arrived(const Node& node, const Tensor& cotangent) override {
    const auto found = values.find(node.sequence);
    if (found == values.end()) return;
    Values terms = to_host(found->second);
    const Values weights = to_host(cotangent);
    for (size_t i = 0; i < weights.size(); ++i) terms[i] *= weights[i];
    // An input's cotangent is the gradient under test, which must not widen its own tolerance.
    if (node.name != "input") largest = std::max(largest, max_finite_abs(terms));
  }

  std::unordered_map<int64_t, Array> values;
  double largest = 0;
};

/// Keeps the dtype and some evenly spaced elements of each op's float result.
struct ResultSampler : Observer {
  void computed(std::string_view, Tensors, const Tensor& x) override {
    if (!is_float(x.dtype())) return;
    const Values all = to_host(x);
    Values& sample = results.emplace_back(x.dtype(), Values()).second;
    constexpr size_t max_kept = 61;  // a prime, so that they seldom all lie in one column
    for (size_t i = 0; i < all.size(); i += all.size() / max_kept + 1) sample.push_back(all[i]);
  }

  std::vector<std::pair<DType, Values>> results;
};

/// The length of the 53-bit significand without its trailing zeros.
int significant_bits(double value) {
  return 53 - std::countr_zero(std::bit_cast<std::uint64_t>(value) | std::uint64_t{1} << 52);
}

/// The type that an op computed in, from samples of its result at several points. A custom op may
/// use a narrower type than the `stored` one that it returns, which leaves the last bits zero.
DType effective_dtype(DType stored, const std::vector<Values>& samples) {
  // Masks, step functions and whole numbers have few bits in any type. So only fractions count, and
  // only from elements that take many different values.
  constexpr size_t many = 3;
  const size_t min_distinct = samples[0].size() > 1 ? std::max(samples.size(), many) : many;
  int bits = 0;
  bool depends_on_input = false;
  for (size_t i = 0; i < samples[0].size(); ++i) {
    std::set<double> distinct;
    for (const Values& sample : samples) {
      if (i < sample.size() && std::isfinite(sample[i])) distinct.insert(sample[i]);
    }
    depends_on_input |= distinct.size() > 1;
    if (distinct.size() < min_distinct) continue;
    for (const double value : distinct) {
      if (value != std::floor(value)) bits = std::max(bits, significant_bits(value));
    }
  }
  if (!depends_on_input) return DType::float64;  // a constant's rounding adds no noise
  constexpr int too_few_to_tell = 6, float16_bits = 11, float32_bits = 24;
  if (is_half(stored) || bits <= too_few_to_tell || bits > float32_bits) return stored;
  return bits <= float16_bits ? DType::float16 : DType::float32;
}

}  // namespace

double dot(const Direction& direction, const Values& gradient) {
  long double sum = 0;
  for (const auto& [element, amount] : direction) sum += amount * gradient[element];
  return sum;
}

InputValues::InputValues(const Tensor& x) : shape(x.shape()), values(to_host(x)) {
  Values sizes;
  for (const double value : values) {
    if (std::isnormal(value)) sizes.push_back(std::abs(value));
  }
  std::ranges::nth_element(sizes, sizes.begin() + std::ssize(sizes) / 2);
  if (!sizes.empty()) median = sizes[sizes.size() / 2];
}

FunctionUnderTest::FunctionUnderTest(FunctionOf<Outputs> f, Tensors inputs, std::vector<int> wrt,
                                     Rng& rng, int64_t& evaluations)
    : f(std::move(f)),
      inputs(inputs.begin(), inputs.end()),
      wrt(std::move(wrt)),
      evaluations(evaluations) {
  LargestTermObserver terms;
  base = evaluate(this->inputs);
  terms.largest = 0;  // `f` may have run backward passes of its own
  for (const double y : base.y) {
    const double weight = std::isfinite(y) ? rng.cotangent() : 0;
    cotangents[0].push_back(weight);
    cotangents[1].push_back(weight == 0 ? 0 : std::copysign(rng.cotangent(), -weight));
  }
  for (const int input : this->wrt) gradient(cotangents[0], input);
  largest_term = std::max(terms.largest, max_finite_abs(base.y));
}

Evaluation FunctionUnderTest::evaluate(std::vector<Tensor> xs) const {
  const Recording on(true);
  Evaluation result{std::move(xs)};
  for (const int checked : wrt) result.inputs[checked] = watch(result.inputs[checked]);
  ++evaluations;
  result.outputs = f(result.inputs);
  for (int k = 0; k < std::ssize(result.outputs); ++k) {
    if (!result.outputs[k] || !is_float(result.outputs[k].dtype())) continue;
    result.float_outputs.push_back(k);
    std::ranges::copy(to_host(result.outputs[k]), std::back_inserter(result.y));
  }
  return result;
}

std::optional<Evaluation> FunctionUnderTest::try_evaluate(std::vector<Tensor> xs) const try {
  Evaluation result = evaluate(std::move(xs));
  return result.y.size() == base.y.size() ? std::optional(std::move(result)) : std::nullopt;
} catch (const MemoryError&) {
  throw;
} catch (const std::exception&) {
  return {};
}

std::optional<Evaluation> FunctionUnderTest::try_evaluate(int input, Values x,
                                                          const Direction& direction,
                                                          double t) const {
  for (const auto& [element, amount] : direction) x[element] += t * amount;
  std::vector<Tensor> xs = inputs;
  xs[input] = from_host(x.data(), xs[input]);
  return try_evaluate(std::move(xs));
}

Values FunctionUnderTest::gradient(const Evaluation& at, const Values& cotangent, int input) const {
  std::vector<Tensor> ys, cotangent_parts;
  const double* next = cotangent.data();
  for (const int k : at.float_outputs) {
    const Tensor& y = ys.emplace_back(at.outputs[k]);
    cotangent_parts.push_back(from_host(next, y));
    next += y.size();
  }
  return to_host(gradients(ys, {at.inputs[input]}, cotangent_parts)[0]);
}

std::vector<Tensor> FunctionUnderTest::shifted_inputs(
    const std::function<double(int, int64_t)>& shift) const {
  std::vector<Tensor> xs = inputs;
  for (const int input : wrt) {
    InputValues x(xs[input]);
    for (int64_t i = 0; i < std::ssize(x.values); ++i) x.values[i] += shift(input, i) * x.scale(i);
    xs[input] = from_host(x.values.data(), xs[input]);
  }
  return xs;
}

DType FunctionUnderTest::narrowest_dtype(int input, const Values& x,
                                         const Direction& direction) const {
  std::map<std::pair<size_t, DType>, std::vector<Values>> samples_by_op;
  // These fractions never end in binary, so each result uses all the bits that its type has.
  for (const double t : {1 / 97.0, 1 / 17.0, -1 / 19.0, 1 / 5.0}) {
    ResultSampler sampler;
    if (!try_evaluate(input, x, direction, t)) continue;
    for (size_t k = 0; k < sampler.results.size(); ++k) {
      samples_by_op[{k, sampler.results[k].first}].push_back(std::move(sampler.results[k].second));
    }
  }
  DType narrowest = inputs[input].dtype();
  for (const auto& [op, samples] : samples_by_op) {
    const DType dtype = effective_dtype(op.second, samples);
    if (Precision::of(dtype).epsilon > Precision::of(narrowest).epsilon) narrowest = dtype;
  }
  return narrowest;
}

Finding FunctionUnderTest::locate_output(int64_t offset) const {
  auto output = base.float_outputs.begin();
  while (offset >= base.outputs[*output].size()) offset -= base.outputs[*output++].size();
  return {.output = *output, .output_index = unravel(offset, base.outputs[*output].shape())};
}

Values FunctionUnderTest::one_hot(int64_t offset) const {
  Values unit(base.y.size());
  unit[offset] = 1;
  return unit;
}

}  // namespace pullback::check
