// Vector norms, and the ops that are built on them.
//
// |x|^p can overflow or underflow where the norm itself would fit. So the elements are scaled
// before they are raised to p, and the gradient is written in terms of x / norm.
#include <bit>
#include <cmath>

#include "core/kernels/vector_norm.h"
#include "ops/common/reduction.h"
#include "pullback/elementwise.h"
#include "pullback/network.h"
#include "pullback/transforms.h"

namespace pullback {
namespace {

/// Between these, a float64 can be squared and summed with no risk of overflow or underflow.
constexpr double min_unscaled = 1e-100, max_unscaled = 1e100;

/// x^p for x >= 0, with every derivative 0 at 0 instead of infinite.
Tensor safe_pow(const Tensor& x, double p) {
  const Tensor is_zero = x == 0, base = where(is_zero, 1, x);
  return where(is_zero, 0, p == 0.5 ? sqrt(base) : pow(base, p));
}

/// norm(x) / divisor for a constant x, with the reduced axes kept, as s * norm(x / s). The scale s
/// is the magnitude that dominates the sum: the largest, or for a negative order the smallest.
Tensor scaled_norm(const Tensor& x, const Axes& axis, double ord, double divisor) {
  constexpr bool keepdims = true;
  const Tensor magnitude = abs(x);
  const Tensor dominant = ord > 0 ? max(magnitude, axis, keepdims) : min(magnitude, axis, keepdims);
  // If that is 0, inf or NaN, then so is the norm.
  const Tensor is_regular = isfinite(dominant) & (dominant > 0);
  Tensor scale = where(is_regular, dominant, 1);
  // Scaling adds rounding error, so the Euclidean norm skips it where that is safe.
  if (ord == 2) scale = where((scale > min_unscaled) & (scale < max_unscaled), 1, scale);

  const Tensor regular = where(is_regular, magnitude, 1);
  const Tensor ratios = ord > 0 ? regular / scale : scale / regular;
  const Tensor total = sum(pow(ratios, std::abs(ord)), axis, keepdims);
  const Tensor root = ord == 2 ? sqrt(total) : pow(total, 1 / ord);
  return where(is_regular, scale * (root / divisor), dominant);
}

/// norm(x) / divisor for a finite order above 1 or below 0, where |x|^ord may not fit a float. The
/// norm's gradient is sign(x) * (|x| / norm)^(ord - 1), and 0 where the norm is 0.
Tensor overflow_safe_norm(const Tensor& x, const Axes& axis, const ReductionShapes& shapes,
                          double ord, double divisor) {
  // The kernel squares in float64, where no float32 can overflow.
  Array out = ord == 2 && x.dtype() == DType::float32
                  ? sum_axes(x.array(), shapes, divisor, SumKind::root_of_squares)
                  : scaled_norm(x.detach(), axis, ord, divisor).array().reshape(shapes.out_shape);

  const auto rule = [x, ord, divisor, keepdims_shape = shapes.keepdims_shape](
                        const Tensor& g, const Tensor& y, Needed) {
    const Tensor result = reshape(y, keepdims_shape), is_zero = result == 0;
    const Tensor weight = where(is_zero, 0, reshape(g, keepdims_shape)) / divisor;
    const Tensor denominator = where(is_zero, 1, result);
    if (ord == 2) return Gradients{x / denominator * (weight / divisor)};
    const Tensor magnitude = where(is_zero, 1, abs(x));
    return Gradients{safe_pow(magnitude / denominator / divisor, ord - 1) *
                     where(x < 0, -weight, weight)};
  };
  return record("vector_norm", std::move(out), {x}, rule);
}

/// norm(x) from ordinary ops, for an order that is infinite or in [0, 1), or for an empty x.
Tensor composed_norm(const Tensor& x, const Axes& axis, bool keepdims, double ord) {
  const auto total = [&](const Tensor& terms) { return sum(terms, axis, keepdims); };
  if (ord == 0) return astype(total(x != 0), x.dtype());
  if (std::isinf(ord)) return ord > 0 ? max(abs(x), axis, keepdims) : min(abs(x), axis, keepdims);
  if (ord < 0) return pow(total(x), 1 / ord);  // x is empty here.
  return safe_pow(total(safe_pow(abs(x), ord)), 1 / ord);
}

/// norm(x) / divisor, which can fit a float where the norm alone does not. x is not a half.
Tensor divided_norm(const Tensor& x, const Axes& axis, bool keepdims, double ord,
                    double divisor = 1) {
  if (std::isnan(ord)) throw ValueError("ord must be a number, but is NaN.");
  const ReductionShapes shapes(x, axis, keepdims);
  if (ord == 1) return divided_sum("sum", abs(x), shapes, divisor);
  if (std::isfinite(ord) && (ord > 1 || ord < 0) && x.size() > 0) {
    return overflow_safe_norm(x, axis, shapes, ord, divisor);
  }
  const Tensor result = composed_norm(x, axis, keepdims, ord);
  return divisor == 1 ? result : result / divisor;
}

Tensor composed_normalize(const Tensor& x, const NormalizeOptions& options) {
  // The norm may overflow, but for p >= 1 the norm over the number of elements cannot. That number
  // is rounded up to a power of two, so that dividing by it is exact.
  constexpr bool keepdims = true;
  const auto count = static_cast<std::uint64_t>(ReductionShapes(x, options.dim, keepdims).count);
  const double divisor = options.p >= 1 ? static_cast<double>(std::bit_ceil(count)) : 1;
  const Tensor divided = divided_norm(x, options.dim, keepdims, options.p, divisor);
  return x / maximum(divided, options.eps / divisor) / divisor;
}

/// The result and its gradient are one kernel each, and higher derivatives are composed.
Tensor fused_normalize(const Tensor& x, const NormalizeOptions& options) {
  const int axis = checked_axis(options.dim, x);
  const auto run_kernel = [x, axis, eps = options.eps](const Tensor& g) {
    return compute(x.shape(), x.dtype(), {&x.array()}, [&](void* out) {
      return kernel::Normalize{
          axis_view(x.shape(), axis, axis + 1), eps, static_cast<const float*>(x.array().data()),
          static_cast<const float*>(data_or_null(g)), static_cast<float*>(out)};
    });
  };
  const auto composed_gradient = [options](const Tensor& g, const Tensor& at) {
    return vjp([&](const Tensor& y) { return composed_normalize(y, options); }, {at}).pull(g)[0];
  };
  return record("normalize", run_kernel(none), {x}, [=](const Tensor& g, Needed) {
    const auto rule = [=](const Tensor& h, Needed) {
      return vjp(composed_gradient, {g, x}).pull(h);
    };
    return Gradients{record("normalize_grad", run_kernel(g), {g, x}, rule)};
  });
}

}  // namespace

Tensor vector_norm(const Tensor& x, const Axes& axis, bool keepdims, double ord) {
  const Call call("vector_norm");
  const Precision precision = Precision::real(x);
  return precision.out(divided_norm(precision.in(x), axis, keepdims, ord));
}

Tensor stddev(const Tensor& x, const Axes& axis, bool keepdims, double correction) {
  const Call call("std");
  const ReductionShapes shapes(x, axis, keepdims);
  shapes.check_not_empty(x);
  const double degrees_of_freedom = static_cast<double>(shapes.count) - correction;
  if (!(degrees_of_freedom > 0) && shapes.out_shape.elements() > 0) {
    throw ValueError("correction must be less than the ", shapes.count,
                     " elements that are reduced, but is ", correction, ".");
  }
  const Precision precision = Precision::real(x);
  const Tensor input = precision.in(x);

  const Tensor centred = input - mean(input.detach(), axis, /*keepdims=*/true);
  // The second mean removes the first one's rounding error, so equal elements give exactly 0.
  const Tensor deviations = centred - mean(centred, axis, /*keepdims=*/true);
  return precision.out(
      divided_norm(deviations, axis, keepdims, /*ord=*/2, std::sqrt(degrees_of_freedom)));
}

Tensor normalize(const Tensor& input, const NormalizeOptions& options) {
  const Call call("normalize");
  check_finite("eps", options.eps);
  const Precision precision = Precision::real(input);
  const Tensor x = precision.in(input);
  const bool has_kernel = options.p == 2 && x.dtype() == DType::float32 && x.size() > 0;
  return precision.out(has_kernel ? fused_normalize(x, options) : composed_normalize(x, options));
}

}  // namespace pullback
