// Elementwise ops of one tensor, other than the activations.
//
// To add one, give its formula in core/kernels/elementwise.h, declare it in pullback/elementwise.h,
// and copy `exp` or `log` below. In a gradient, x is the input, y the output and g y's cotangent.
#include "ops/common/unary.h"
#include "pullback/elementwise.h"

namespace pullback {
namespace {

/// A question about each element, with a bool for an answer.
Tensor predicate_op(const char* name, UnaryOp op, const Tensor& x) {
  const Call call(name);
  const Tensor real = Precision::real(x).in(x.detach());
  return constant(name, launch_unary(op, real), {x});
}

/// `floor` or `round`. Integers are returned as they are, and a gradient of `none` means zeros.
Tensor rounding_op(const char* name, UnaryOp op, const Tensor& x) {
  if (x && !is_float(x.dtype())) return x;
  return unary_op<Save::nothing>(name, op, x, [](const Tensor&, const Tensor&) { return none; });
}

}  // namespace

Tensor astype(const Tensor& x, DType dtype) {
  if (x && x.dtype() == dtype) return x;
  const Call call("astype");
  return record("astype", x.array().astype(dtype), {x},
                [from = x.dtype()](const Tensor& g, Needed) { return Gradients{astype(g, from)}; });
}

Tensor to(const Tensor& x, Device device) {
  const Call call("to");
  if (x.device() == device) return x;
  return record("to", x.array().to(device), {x},
                [from = x.device()](const Tensor& g, Needed) { return Gradients{to(g, from)}; });
}

Tensor negative(const Tensor& x) {
  const auto gradient = [](const Tensor& g, const Tensor&) { return -g; };
  return unary_op<Save::nothing>("negative", UnaryOp::negative, x, gradient, {},
                                 Integers::keep_dtype);
}

Tensor abs(const Tensor& x) {
  const FusedGradient gradient{"abs_grad", BinaryOp::abs_grad};
  return unary_op<Save::input>("abs", UnaryOp::abs, x, gradient, {}, Integers::keep_dtype);
}

Tensor exp(const Tensor& x) {
  const auto gradient = [](const Tensor& g, const Tensor& y) { return g * y; };
  return unary_op<Save::output>("exp", UnaryOp::exp, x, gradient);
}

Tensor log(const Tensor& x) {
  const auto gradient = [](const Tensor& g, const Tensor& x) { return g / x; };
  return unary_op<Save::input>("log", UnaryOp::log, x, gradient);
}

Tensor log1p(const Tensor& x) {
  const auto gradient = [](const Tensor& g, const Tensor& x) { return g / (1 + x); };
  return unary_op<Save::input>("log1p", UnaryOp::log1p, x, gradient);
}

Tensor sqrt(const Tensor& x) {
  const auto gradient = [](const Tensor& g, const Tensor& y) { return g / (2 * y); };
  return unary_op<Save::output>("sqrt", UnaryOp::sqrt, x, gradient);
}

Tensor sin(const Tensor& x) {
  const auto curvature = [](const Tensor& x, const OpConstants&) { return -sin(x); };
  const FusedGradient gradient{"sin_grad", BinaryOp::sin_grad, curvature};
  return unary_op<Save::input>("sin", UnaryOp::sin, x, gradient);
}

Tensor cos(const Tensor& x) {
  const auto curvature = [](const Tensor& x, const OpConstants&) { return -cos(x); };
  const FusedGradient gradient{"cos_grad", BinaryOp::cos_grad, curvature};
  return unary_op<Save::input>("cos", UnaryOp::cos, x, gradient);
}

Tensor acos(const Tensor& x) {
  // Near 1 and -1, this product keeps the digits that 1 - x * x would cancel.
  const auto gradient = [](const Tensor& g, const Tensor& x) {
    return -g / sqrt((1 - x) * (1 + x));
  };
  return unary_op<Save::input>("acos", UnaryOp::acos, x, gradient);
}

Tensor floor(const Tensor& x) { return rounding_op("floor", UnaryOp::floor, x); }
Tensor round(const Tensor& x) { return rounding_op("round", UnaryOp::round, x); }

Tensor isfinite(const Tensor& x) { return predicate_op("isfinite", UnaryOp::isfinite, x); }
Tensor isnan(const Tensor& x) { return predicate_op("isnan", UnaryOp::isnan, x); }

Tensor bitwise_invert(const Tensor& x) {
  const Call call("bitwise_invert");
  return constant("bitwise_invert", launch_unary(UnaryOp::invert, x), {x});
}

}  // namespace pullback
