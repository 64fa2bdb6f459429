// Vector norms, and the ops that are built on them.
//
// A power of an element can overflow or vanish where the norm itself would fit. So the elements are
// scaled before they are raised, and the gradient is written in their ratios to the norm.
#include <bit>
#include <cmath>

#include "ops/common/reduction.h"
#include "pullback/elementwise.h"
#include "pullback/network.h"

namespace pullback {
namespace {

/// x^p for x >= 0, with every derivative 0 at 0 instead of infinite.
Tensor flat_at_zero(const Tensor& x, double p) {
  const Tensor is_zero = x == 0, safe = where(is_zero, 1, x);
  return where(is_zero, 0, p == 0.5 ? sqrt(safe) : pow(safe, p));
}

/// The norm of the constant x over `divisor`, with the reduced axes kept.
Tensor scaled_norm(const Tensor& x, const Axes& axis, double ord, double divisor) {
  const Tensor sizes = abs(x), extreme = ord > 0 ? max(sizes, axis, true) : min(sizes, axis, true);
  // An extreme of 0, inf or NaN is the norm itself.
  const Tensor is_ordinary = isfinite(extreme) & (extreme > 0);
  Tensor unit = where(is_ordinary, extreme, 1);
  // Scaling rounds, so squares that are far from the ends of float64 do without it.
  if (ord == 2) unit = where((unit > 1e-100) & (unit < 1e100), 1, unit);

  const Tensor ordinary = where(is_ordinary, sizes, 1);
  const Tensor ratios = ord > 0 ? ordinary / unit : unit / ordinary;
  const Tensor total = sum(pow(ratios, std::abs(ord)), axis, true);
  const Tensor root = ord == 2 ? sqrt(total) : pow(total, 1 / ord);
  return where(is_ordinary, unit * (root / divisor), extreme);
}

/// For the orders whose powers can leave the range of a float.
Tensor steep_norm(const Tensor& x, const Axes& axis, const ReductionShapes& plan, double ord,
                  double divisor) {
  // The kernel squares in float64, where no float32 can overflow.
  Array out = ord == 2 && x.dtype() == DType::float32
                  ? sum_axes(x.array(), plan, divisor, true)
                  : scaled_norm(x.detach(), axis, ord, divisor).array().reshape(plan.shape);

  const auto rule = [x, ord, divisor, kept = plan.kept](const Tensor& g, const Tensor& y, Needed) {
    const Tensor result = reshape(y, kept), is_zero = result == 0;
    const Tensor weight = where(is_zero, 0, reshape(g, kept)) / divisor;
    const Tensor nonzero = where(is_zero, 1, result);
    if (ord == 2) return Gradients{x / nonzero * (weight / divisor)};
    const Tensor size = where(is_zero, 1, abs(x));
    return Gradients{flat_at_zero(size / nonzero / divisor, ord - 1) *
                     where(x < 0, -weight, weight)};
  };
  return record("vector_norm", std::move(out), {x}, rule);
}

/// The norm over `divisor`, which fits in more cases than the norm does. x is not a half.
Tensor norm(const Tensor& x, const Axes& axis, bool keepdims, double ord, double divisor = 1) {
  if (std::isnan(ord)) throw ValueError("ord must be a number, but is NaN.");
  const ReductionShapes plan(x, axis, keepdims);
  if (ord == 1) return divided_sum("sum", abs(x), plan, divisor);
  if (std::isfinite(ord) && (ord > 1 || ord < 0) && x.size() > 0) {
    return steep_norm(x, axis, plan, ord, divisor);
  }

  const auto total = [&](const Tensor& terms) { return sum(terms, axis, keepdims); };
  const auto whole = [&] {
    if (ord == 0) return astype(total(x != 0), x.dtype());
    if (std::isinf(ord)) return ord > 0 ? max(abs(x), axis, keepdims) : min(abs(x), axis, keepdims);
    if (ord < 0) return pow(total(x), 1 / ord);  // There are no elements.
    return flat_at_zero(total(flat_at_zero(abs(x), ord)), 1 / ord);
  };
  return divisor == 1 ? whole() : whole() / divisor;
}

}  // namespace

Tensor vector_norm(const Tensor& x, const Axes& axis, bool keepdims, double ord) {
  const Call call("vector_norm");
  const Precision precision = Precision::real(x);
  return precision.out(norm(precision.in(x), axis, keepdims, ord));
}

Tensor stddev(const Tensor& x, const Axes& axis, bool keepdims, double correction) {
  const Call call("std");
  const ReductionShapes plan(x, axis, keepdims);
  plan.check_has_value(x);
  const double freedom = static_cast<double>(plan.count) - correction;
  if (!(freedom > 0) && plan.shape.elements() > 0) {
    throw ValueError("correction must be less than the ", plan.count,
                     " elements that are reduced, but is ", correction, ".");
  }
  const Precision precision = Precision::real(x);
  const Tensor wide = precision.in(x), rough = wide - mean(wide.detach(), axis, true);
  // The second mean takes out the first one's rounding, so equal elements give exactly 0.
  const Tensor deviations = rough - mean(rough, axis, true);
  return precision.out(norm(deviations, axis, keepdims, 2, std::sqrt(freedom)));
}

Tensor normalize(const Tensor& input, const NormalizeOptions& options) {
  const Call call("normalize");
  check_finite("eps", options.eps);
  const Precision precision = Precision::real(input);
  const Tensor x = precision.in(input);
  // The norm may overflow, but from order 1 on its share per element cannot. A power of two
  // divides without rounding.
  const auto count = static_cast<std::uint64_t>(ReductionShapes(x, options.dim, true).count);
  const double shares = options.p >= 1 ? static_cast<double>(std::bit_ceil(count)) : 1;
  const Tensor share = norm(x, options.dim, true, options.p, shares);
  return precision.out(x / maximum(share, options.eps / shares) / shares);
}

}  // namespace pullback
