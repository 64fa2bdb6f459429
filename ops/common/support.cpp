#include "ops/common/support.h"

#include <cmath>

#include "pullback/elementwise.h"

namespace pullback {

int checked_axis(int64_t axis, const Tensor& x, int new_axes) {
  const int count = x.rank() + new_axes;
  if (count == 0) throw ValueError("", x, " has no axes, but axis ", axis, " was given.");
  if (axis < -count || axis >= count) {
    throw ValueError("the axis must be from ", -count, " to ", count - 1, " for ", x, ", but is ",
                     axis, ".");
  }
  return static_cast<int>(axis < 0 ? axis + count : axis);
}

void check_option(const char* name, int64_t value, int64_t low, int64_t high) {
  if (value < low) throw ValueError(name, " must be at least ", low, ", but is ", value, ".");
  if (value > high) throw ValueError(name, " must be at most ", high, ", but is ", value, ".");
}

void check_finite(const char* name, double value) {
  if (!std::isfinite(value)) throw ValueError(name, " must be finite, but is ", value, ".");
}

void check_shape(const char* name, const Tensor& x, const Shape& expected,
                 std::string_view description) {
  const auto fits = [](int64_t wanted, int64_t length) { return wanted < 0 || wanted == length; };
  if (std::equal(expected.begin(), expected.end(), x.shape().begin(), x.shape().end(), fits))
    return;
  std::string lengths;
  for (const int64_t length : expected) {
    lengths += text(lengths.empty() ? "" : ", ", length < 0 ? "any" : to_text(length));
  }
  const bool any_fixed =
      std::any_of(expected.begin(), expected.end(), [](int64_t n) { return n >= 0; });
  throw ValueError(name, " must be ", description, any_fixed ? text(", here [", lengths, "]") : "",
                   ", but is ", x, ".");
}

Device common_device(Tensors xs) {
  const Tensor& first = xs[0];
  for (const Tensor& x : xs) {
    if (x && x.device() != first.device()) {
      throw RuntimeError("the tensors must be on one device, but are on ", first.device(), " and ",
                         x.device(), ". Move one with to.");
    }
  }
  return first.device();
}

Shape broadcast_shapes(const Shape& a, const Shape& b) {
  Shape out = a.rank() >= b.rank() ? a : b;
  for (int from_end = 1; from_end <= std::min(a.rank(), b.rank()); ++from_end) {
    if (a[-from_end] != b[-from_end] && a[-from_end] != 1 && b[-from_end] != 1) {
      throw ValueError("shapes ", a, " and ", b,
                       " do not broadcast: counted from the last axis, "
                       "lengths must be equal or 1.");
    }
    out[-from_end] = a[-from_end] == 1 ? b[-from_end] : a[-from_end];
  }
  return out;
}

DType promote(DType a, DType b) {
  return a != b && is_half(a) && is_half(b) ? DType::float32 : std::max(a, b);
}

Precision::Precision(Tensors xs) : result(xs[0].dtype()) {
  common_device(xs);
  for (const Tensor& x : xs) result = x ? promote(result, x.dtype()) : result;
  if (!is_float(result)) {
    throw TypeError("needs floats, but was given ", xs[0], ". Convert it with astype.");
  }
  compute = widened(result);
}

Precision Precision::real(const Tensor& x) {
  return Precision(is_float(x.dtype()) ? x.dtype() : DType::float32);
}

Tensor Precision::in(const Tensor& x) const { return x ? astype(x, compute) : none; }
Tensor Precision::out(const Tensor& y) const { return astype(y, result); }

Precision sampling_precision(Tensors values, const Tensor& coordinates, const Shape& size) {
  std::vector<Tensor> all(values.begin(), values.end());
  all.push_back(coordinates);
  Precision precision(all);
  // Halves are too coarse for coordinates, so float32 ones need not promote half values.
  const DType first = values[0].dtype();
  const auto like_first = [&](const Tensor& x) { return !x || x.dtype() == first; };
  if (is_half(first) && coordinates.dtype() == DType::float32 &&
      std::ranges::all_of(values, like_first)) {
    precision.result = first;
  }
  // From 2^23 on, a float32 has no fraction bits left for a position between pixels.
  constexpr int64_t float32_axis_limit = 1 << 23;
  for (const int64_t length : size) {
    check_option("the length of an image's axis", length, 0);
    if (length >= float32_axis_limit) precision.compute = DType::float64;
  }
  return precision;
}

}  // namespace pullback
