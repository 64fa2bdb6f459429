#include "autograd/check/function_under_test.h"

#include <bit>
#include <set>
#include <unordered_map>

namespace pullback::check {
namespace {

/// Finds the largest product of a step's value and its cotangent. Rounding that step moves the
/// result by about epsilon times as much.
struct Magnitudes : Observer {
  void computed(std::string_view, Tensors, const Tensor& output) override {
    if (output.node()) values[output.node()->sequence] = output.array();
  }
  void arrived(const Node& node, const Tensor& cotangent) override {
    const auto found = values.find(node.sequence);
    if (found == values.end()) return;
    Values terms = to_host(found->second);
    const Values g = to_host(cotangent);
    for (size_t i = 0; i < g.size(); ++i) terms[i] *= g[i];
    // A wrong pullback must not widen its own tolerance through the gradient that it gives.
    if (node.name != "input") most = std::max(most, largest(terms));
  }

  std::unordered_map<int64_t, Array> values;
  double most = 0;
};

/// Keeps the dtype and a few elements of every float result.
struct Samples : Observer {
  void computed(std::string_view, Tensors, const Tensor& x) override {
    if (!is_float(x.dtype())) return;
    const Values all = to_host(x);
    Values& some = list.emplace_back(x.dtype(), Values()).second;
    constexpr size_t kept = 61;  // a prime, so that they do not all lie in one column
    for (size_t i = 0; i < all.size(); i += all.size() / kept + 1) some.push_back(all[i]);
  }

  std::vector<std::pair<DType, Values>> list;
};

int significant_bits(double value) {
  return 53 - std::countr_zero(std::bit_cast<std::uint64_t>(value) | std::uint64_t{1} << 52);
}

/// The type that values which changed were computed in. Code outside the library may have used a
/// narrower one than it returns, and then their last bits are zero.
DType computed_in(DType stored, const std::vector<Values>& runs) {
  int bits = 0;
  bool changed = false;
  for (size_t i = 0; i < runs[0].size(); ++i) {
    std::set<double> seen;
    for (const Values& run : runs) {
      if (i < run.size() && std::isfinite(run[i])) seen.insert(run[i]);
    }
    changed |= seen.size() > 1;
    // Masks, steps and whole numbers have few bits in any type.
    if (seen.size() < (runs[0].size() > 1 ? std::max<size_t>(runs.size(), 3) : 3)) continue;
    for (const double value : seen) {
      if (value != std::floor(value)) bits = std::max(bits, significant_bits(value));
    }
  }
  if (!changed) return DType::float64;
  constexpr int too_few_bits = 6, float16_bits = 11, float32_bits = 24;
  if (is_half(stored) || bits <= too_few_bits || bits > float32_bits) return stored;
  return bits <= float16_bits ? DType::float16 : DType::float32;
}

}  // namespace

double along(const Direction& direction, const Values& gradient) {
  long double sum = 0;
  for (const auto& [element, amount] : direction) sum += amount * gradient[element];
  return sum;
}

Point::Point(const Tensor& x) : shape(x.shape()), values(to_host(x)) {
  Values sizes;
  for (const double value : values) {
    if (std::isnormal(value)) sizes.push_back(std::abs(value));
  }
  std::ranges::nth_element(sizes, sizes.begin() + std::ssize(sizes) / 2);
  if (!sizes.empty()) typical = sizes[sizes.size() / 2];
}

Subject::Subject(FunctionOf<Outputs> f, Tensors inputs, std::vector<int> wrt, Dice& dice,
                 int64_t& evaluations)
    : f(std::move(f)),
      inputs(inputs.begin(), inputs.end()),
      wrt(std::move(wrt)),
      evaluations(evaluations) {
  Magnitudes magnitudes;
  base = run(this->inputs);
  magnitudes.most = 0;
  for (const double y : base.y) {
    const double u = std::isfinite(y) ? dice.cotangent() : 0;
    cotangents[0].push_back(u);
    cotangents[1].push_back(u == 0 ? 0 : std::copysign(dice.cotangent(), -u));
  }
  for (const int input : this->wrt) pull(cotangents[0], input);
  magnitude = std::max(magnitudes.most, largest(base.y));
}

Values Subject::one_hot(int64_t offset) const {
  Values unit(base.y.size());
  unit[offset] = 1;
  return unit;
}

Subject::Run Subject::run(std::vector<Tensor> xs) const {
  const Recording on(true);
  Run run{std::move(xs)};
  for (const int checked : wrt) run.xs[checked] = watch(run.xs[checked]);
  ++evaluations;
  run.ys = f(run.xs);
  for (int k = 0; k < std::ssize(run.ys); ++k) {
    if (!run.ys[k] || !is_float(run.ys[k].dtype())) continue;
    run.floats.push_back(k);
    std::ranges::copy(to_host(run.ys[k]), std::back_inserter(run.y));
  }
  return run;
}

std::optional<Subject::Run> Subject::try_run(std::vector<Tensor> xs) const try {
  Run found = run(std::move(xs));
  return found.y.size() == base.y.size() ? std::optional(std::move(found)) : std::nullopt;
} catch (const MemoryError&) {
  throw;
} catch (const std::exception&) {
  return {};
}

std::vector<Tensor> Subject::nudged(const std::function<double(int, int64_t)>& share) const {
  std::vector<Tensor> xs = inputs;
  for (const int input : wrt) {
    Point x(xs[input]);
    for (int64_t i = 0; i < std::ssize(x.values); ++i) x.values[i] += share(input, i) * x.scale(i);
    xs[input] = from_host(x.values.data(), xs[input]);
  }
  return xs;
}

Values Subject::pull(const Run& run, const Values& cotangent, int input) const {
  std::vector<Tensor> ys, seeds;
  const double* next = cotangent.data();
  for (const int k : run.floats) {
    const Tensor& y = ys.emplace_back(run.ys[k]);
    seeds.push_back(from_host(next, y));
    next += y.size();
  }
  return to_host(gradients(ys, {run.xs[input]}, seeds)[0]);
}

std::optional<Subject::Run> Subject::run_at(int input, Values x, const Direction& direction,
                                            double t) const {
  for (const auto& [element, amount] : direction) x[element] += t * amount;
  std::vector<Tensor> xs = inputs;
  xs[input] = from_host(x.data(), xs[input]);
  return try_run(std::move(xs));
}

DType Subject::narrowest(int input, const Values& x, const Direction& direction) const {
  std::map<std::pair<size_t, DType>, std::vector<Values>> results;
  // Steps whose binary digits never end, so that results use all the bits that they have.
  for (const double t : {1 / 97.0, 1 / 17.0, -1 / 19.0, 1 / 5.0}) {
    Samples samples;
    if (!run_at(input, x, direction, t)) continue;
    for (size_t k = 0; k < samples.list.size(); ++k) {
      results[{k, samples.list[k].first}].push_back(std::move(samples.list[k].second));
    }
  }
  DType narrowest = inputs[input].dtype();
  for (const auto& [step, runs] : results) {
    const DType dtype = computed_in(step.second, runs);
    if (Resolution::of(dtype).epsilon > Resolution::of(narrowest).epsilon) narrowest = dtype;
  }
  return narrowest;
}

Finding Subject::locate(int64_t offset) const {
  auto output = base.floats.begin();
  while (offset >= base.ys[*output].size()) offset -= base.ys[*output++].size();
  return {.output = *output, .output_index = unravel(offset, base.ys[*output].shape())};
}

}  // namespace pullback::check
