// The lengths of an array's axes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>

namespace pullback {

using std::int64_t;

/// The most axes that a tensor can have.
inline constexpr int max_rank = 12;

/// Up to `max_rank` integers, stored without allocation. A negative index counts from the end. It
/// also serves for strides and for lists of axes.
class Shape {
 public:
  Shape() = default;
  Shape(std::initializer_list<int64_t> lengths)
      : Shape(std::span(lengths.begin(), lengths.size())) {}
  explicit Shape(std::span<const int64_t> lengths);

  int rank() const { return rank_; }
  int64_t operator[](int axis) const { return lengths_[axis < 0 ? axis + rank_ : axis]; }
  int64_t& operator[](int axis) { return lengths_[axis < 0 ? axis + rank_ : axis]; }
  const int64_t* begin() const { return lengths_; }
  const int64_t* end() const { return lengths_ + rank_; }
  void push_back(int64_t length);

  /// The product of the lengths. Throws if one is negative or the product overflows.
  int64_t elements() const;
  /// The axes in [first, last).
  Shape part(int first, int last) const { return Shape({begin() + first, begin() + last}); }
  /// A copy in which `axis` has `length`.
  Shape with(int axis, int64_t length) const;

  /// Concatenation: the first shape's axes, then the second's.
  friend Shape operator+(Shape first, const Shape& second) {
    for (const int64_t length : second) first.push_back(length);
    return first;
  }
  friend bool operator==(const Shape& a, const Shape& b) {
    return std::equal(a.begin(), a.end(), b.begin(), b.end());
  }

 private:
  int64_t lengths_[max_rank] = {};
  int rank_ = 0;
};

/// "[2, 3]".
std::string to_text(const Shape& shape);

}  // namespace pullback
