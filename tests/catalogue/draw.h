// Seeded shapes, options and values for one sample call of an op.
#pragma once

#include <deque>
#include <optional>
#include <string>

#include "pullback/error.h"
#include "pullback/pair.h"
#include "tests/catalogue/table.h"

namespace pullback::test {

/// `small` suits finite differences. `large` crosses vector widths, tiles and thread chunks.
enum class Size { small, large };

class Draw {
 public:
  /// `variant` is the seed, and also counts through the combinations that `every` offers.
  Draw(Size size, std::uint64_t variant) : size_(size), variant_(variant), state_(variant) {}

  /// The length with this number, counted over all calls of `shape`, is 0.
  int zero_length = -1;
  /// What the next calls of `shape` give, in place of drawn ones.
  std::deque<Shape> given_shapes;
  /// Replaces each integer or float option, for tests that pass wrong ones.
  std::function<int64_t(int64_t)> corrupt_integer;
  std::function<double(double)> corrupt_number;

  // ---- Choices ----

  /// From low to high, both included.
  int64_t integer(int64_t low, int64_t high);
  double number(double low, double high);
  bool coin() { return integer(0, 1) == 1; }
  /// One for a small sample and the other for a large one.
  int64_t by_size(int64_t small, int64_t large) const {
    return size_ == Size::small ? small : large;
  }
  template <class T>
  T any(std::initializer_list<T> choices) {
    return choices.begin()[integer(0, std::ssize(choices) - 1)];
  }
  /// Like `any`, but the suites run every combination of these.
  template <class T>
  T every(std::initializer_list<T> choices) {
    return choices.begin()[next_choice(choices.size())];
  }

  // ---- Options: these go into the description, and may be corrupted ----

  int64_t option(const char* name, int64_t value);
  double option(const char* name, double value);
  Pair option(const char* name, Pair value);
  Shape option(const char* name, const Shape& value);
  /// Axis `position` of `rank`, counted from either end.
  int64_t axis(int position, int rank);
  Pair pair(int64_t low, int64_t high) { return {integer(low, high), integer(low, high)}; }

  // ---- Shapes and values ----

  /// Lengths from 1 to about `most`. The more `cost` an element has, the fewer there are.
  Shape shape(const Shape& most, int64_t cost = 1);
  /// From `least_rank` to 4 axes.
  Shape any_shape(int least_rank = 0);
  /// A shape that broadcasts to `shape`.
  Shape shrunk(const Shape& shape);

  /// Floats are spread evenly and shuffled, so that no step of a finite difference meets a tie.
  Table values(const Shape& shape, double low = -2, double high = 2);
  /// As int32 or int64, unless a dtype is given.
  Table integers(const Shape& shape, int64_t low, int64_t high, std::optional<DType> dtype = {});
  /// A few small numbers of any dtype, or `values` for `real`.
  Table of(DType dtype, const Shape& shape);

  // ---- What has been drawn ----

  std::uint64_t combinations() const { return combinations_; }
  int lengths() const { return lengths_; }
  const std::string& description() const { return description_; }

 private:
  size_t next_choice(size_t count);
  std::uint64_t bits();

  Size size_;
  std::uint64_t variant_, state_, combinations_ = 1;
  int lengths_ = 0;
  std::string description_;
};

}  // namespace pullback::test
