// The function under test, as the checker sees it: from one input's elements to a flat list of all
// its float outputs, and back.
#pragma once

#include <random>

#include "autograd/check/finite_differences.h"
#include "pullback/gradcheck.h"

namespace pullback::check {

/// Random numbers that are the same with every standard library.
class Dice {
 public:
  explicit Dice(std::uint64_t seed) : bits_(seed) {}
  int64_t below(int64_t count) { return bits_() % count; }
  double sign() { return below(2) == 0 ? 1 : -1; }
  /// In [0.5, 1).
  double size() { return 0.5 + 0x1p-54 * (bits_() >> 11); }
  /// Of either sign and never near 1, with few enough bits to be exact in every float type.
  double cotangent() { return sign() * (0.5 + below(96) / 256.0) * (1 + below(2)); }

 private:
  std::mt19937_64 bits_;
};

/// A way to move one input: each of some elements by its amount per unit of t.
struct Move {
  int64_t element;
  double amount;
};
using Direction = std::vector<Move>;

/// The rate at which something with this gradient changes.
double along(const Direction& direction, const Values& gradient);

/// An input's elements.
struct Point {
  explicit Point(const Tensor& x);
  double scale(int64_t i) const { return std::isnormal(values[i]) ? std::abs(values[i]) : typical; }

  Shape shape;
  Values values;
  double typical = 1;  // the size of an ordinary element
};

/// Halves `items` until one is left, keeping the front whenever `keeps_front(front, back)`. The
/// first cut is between those that `is_likely` and the rest.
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

struct Subject {
  /// One recorded evaluation.
  struct Run {
    std::vector<Tensor> xs;
    Outputs ys;
    std::vector<int> floats;  // which of the outputs are
    Values y;                 // all those, end to end
  };

  /// Runs `f` and its pullback once, so that what they cannot do is thrown here.
  Subject(FunctionOf<Outputs> f, Tensors inputs, std::vector<int> wrt, Dice& dice,
          int64_t& evaluations);

  Run run(std::vector<Tensor> xs) const;
  /// A step may leave the function's domain, or change its results' size, and then there is no run.
  std::optional<Run> try_run(std::vector<Tensor> xs) const;
  /// Runs at `x + t * direction`.
  std::optional<Run> run_at(int input, Values x, const Direction& direction, double t) const;
  /// The gradient for one input of the sum of `cotangent * y`.
  Values pull(const Values& cotangent, int input) const { return pull(base, cotangent, input); }
  Values pull(const Run& run, const Values& cotangent, int input) const;

  /// The inputs, with each checked element moved by `share(input, element)` of its scale.
  std::vector<Tensor> nudged(const std::function<double(int, int64_t)>& share) const;
  /// The narrowest float type that `input` passes through.
  DType narrowest(int input, const Values& x, const Direction& direction) const;
  /// A finding that says only which output element is at `offset` in `y`.
  Finding locate(int64_t offset) const;
  Values one_hot(int64_t offset) const;
  bool is_finite() const { return count_finite(base.y) == std::ssize(base.y); }

  FunctionOf<Outputs> f;
  std::vector<Tensor> inputs;
  std::vector<int> wrt;
  int64_t& evaluations;
  Run base;
  std::array<Values, 2> cotangents;  // random, with opposite signs everywhere
  double magnitude = 0;              // of the largest terms that the outputs are made from
};

}  // namespace pullback::check
