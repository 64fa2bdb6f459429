// The function under test, seen as a map from one input's elements to a flat vector y of all its
// float outputs. Also the directions and random numbers with which the checker probes it.
#pragma once

#include <array>
#include <random>

#include "autograd/check/finite_differences.h"
#include "pullback/gradcheck.h"

namespace pullback::check {

/// Random numbers. The standard distributions are avoided because they differ between libraries.
class Rng {
 public:
  explicit Rng(std::uint64_t seed) : bits_(seed) {}
  int64_t index_below(int64_t count) { return bits_() % count; }
  double sign() { return index_below(2) == 0 ? 1 : -1; }
  /// Uniform in [0.5, 1), from the top 53 bits.
  double magnitude() { return 0.5 + 0x1p-54 * (bits_() >> 11); }
  /// Of either sign, and of a size in [0.5, 0.875) or twice that, so that no output is left out.
  /// It has 8 significant bits, and so is exact in every float type.
  double cotangent() {
    // One draw in each statement, so that every compiler makes them in the same order.
    const double direction = sign();
    const double magnitude = 0.5 + index_below(96) / 256.0;
    return direction * magnitude * (1 + index_below(2));
  }

 private:
  std::mt19937_64 bits_;
};

/// A sparse vector. Along it, x(t)[element] = x[element] + t * amount for each component.
struct Component {
  int64_t element;
  double amount;
};
using Direction = std::vector<Component>;

/// The dot product, which is the analytic directional derivative.
double dot(const Direction& direction, const Values& gradient);

/// An input's elements, on the host.
struct InputValues {
  explicit InputValues(const Tensor& x);
  /// The size that steps in element i are relative to.
  double scale(int64_t i) const { return std::isnormal(values[i]) ? std::abs(values[i]) : median; }

  Shape shape;
  Values values;
  double median = 1;  // of the magnitudes, without zeros, subnormals, inf and NaN
};

/// Halves `items` until one is left, and gives its element. It keeps the front half whenever
/// `keeps_front(front, back)`. The first cut puts the items that are `is_likely` in front.
template <class IsLikely, class KeepsFront>
int64_t bisect(Direction items, const IsLikely& is_likely, const KeepsFront& keeps_front) {
  auto cut = std::partition(items.begin(), items.end(), is_likely);
  for (; items.size() > 1; cut = items.end()) {
    if (cut == items.begin() || cut == items.end()) cut = items.begin() + std::ssize(items) / 2;
    Direction front(items.begin(), cut), back(cut, items.end());
    items = keeps_front(front, back) ? std::move(front) : std::move(back);
  }
  return items[0].element;
}

/// A function and the point at which it is checked.
struct FunctionUnderTest {
  /// One call of `f`, recorded on the tape.
  struct Evaluation {
    std::vector<Tensor> inputs;
    Outputs outputs;
    std::vector<int> float_outputs;  // their positions in `outputs`
    Values y;                        // their elements, end to end
  };

  /// Runs `f` and its pullback once, so that any error at the point itself is thrown from here.
  FunctionUnderTest(FunctionOf<Outputs> f, Tensors inputs, std::vector<int> wrt, Rng& rng,
                    int64_t& evaluations);

  Evaluation evaluate(std::vector<Tensor> xs) const;
  /// Gives nothing if `f` throws, as it may outside its domain, or if the size of y changes.
  std::optional<Evaluation> try_evaluate(std::vector<Tensor> xs) const;
  /// The same, with `x + t * direction` in place of one input.
  std::optional<Evaluation> try_evaluate(int input, Values x, const Direction& direction,
                                         double t) const;
  /// The analytic gradient of sum(cotangent * y) with respect to one input.
  Values gradient(const Evaluation& at, const Values& cotangent, int input) const;
  Values gradient(const Values& weights, int input) const { return gradient(base, weights, input); }

  /// The inputs, with each checked element moved by `shift(input, element)` times its scale.
  std::vector<Tensor> shifted_inputs(const std::function<double(int, int64_t)>& shift) const;
  /// The narrowest float type that `input` passes through, found by moving it along `direction`.
  DType narrowest_dtype(int input, const Values& x, const Direction& direction) const;
  /// A finding that says only which element of which output is y[offset].
  Finding locate_output(int64_t offset) const;
  /// The cotangent that selects y[offset], and so gives a row of the Jacobian.
  Values one_hot(int64_t offset) const;
  bool is_finite() const { return count_finite(base.y) == std::ssize(base.y); }

  FunctionOf<Outputs> f;
  std::vector<Tensor> inputs;
  std::vector<int> wrt;              // the positions of the inputs to check
  int64_t& evaluations;              // the report's count of calls of `f`
  Evaluation base;                   // at `inputs`
  std::array<Values, 2> cotangents;  // random, and of opposite signs in every element
  double largest_term = 0;           // that y is computed from, which sets its rounding error
};

}  // namespace pullback::check
