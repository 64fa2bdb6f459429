// Copies tensors to and from vectors of doubles on the host, and formats numbers for messages. The
// checkers and the viewer compute with these copies, so they depend on none of the ops under test.
// Unlike `item`, reading values here does not mark a pullback as having only first derivatives.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <limits>
#include <vector>

#include "pullback/tensor.h"

namespace pullback {

using Values = std::vector<double>;

inline constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();
inline constexpr double infinity = std::numeric_limits<double>::infinity();

inline Values to_host(const Array& array) {
  const Array host = array.to(Device()).astype(DType::float64);
  const auto* first = static_cast<const double*>(host.data());
  return {first, first + host.size()};
}
inline Values to_host(const Tensor& x) { return to_host(x.array()); }

/// A constant with the shape, dtype and device of `like`.
inline Tensor from_host(const double* values, const Tensor& like) {
  const Array host = Array::from_host(values, like.shape(), DType::float64);
  return Tensor(host.astype(like.dtype()).to(like.device()));
}

inline double max_finite_abs(const Values& values) {
  double largest = 0;
  for (const double value : values) {
    if (std::isfinite(value)) largest = std::max(largest, std::abs(value));
  }
  return largest;
}

inline int64_t count_finite(const Values& values) {
  return std::count_if(values.begin(), values.end(), [](double x) { return std::isfinite(x); });
}

/// The index of the element at a row-major offset.
inline Shape unravel(int64_t offset, const Shape& shape) {
  Shape index = shape;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    index[axis] = offset % shape[axis];
    offset /= shape[axis];
  }
  return index;
}

/// "(2, 3)", "(25,)" or "()".
inline std::string index_text(const Shape& index) {
  const std::string list = to_text(index);
  return text("(", list.substr(1, list.size() - 2), index.rank() == 1 ? ",)" : ")");
}

inline std::string number_text(double number, int digits = 6) {
  if (std::isnan(number)) return "NaN";
  char buffer[32];
  std::snprintf(buffer, sizeof buffer, "%.*g", digits, number == 0 ? 0 : number);
  return buffer;
}

/// "1 step", "2 steps".
inline std::string counted(int64_t count, std::string_view noun) {
  return text(count, " ", noun, count == 1 ? "" : "s");
}

}  // namespace pullback
