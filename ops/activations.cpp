// The activations. Each is one kernel forwards and one backwards, whose formulas are in
// core/kernels/elementwise.h. Higher derivatives come from the curvatures here.
#include "pullback/activations.h"

#include <numbers>

#include "ops/common/unary.h"
#include "pullback/elementwise.h"

namespace pullback {
namespace {

/// sigmoid's derivative. Unlike s * (1 - s), this does not cancel for large x.
Tensor sigmoid_slope(const Tensor& x) { return sigmoid(x) * sigmoid(-x); }

/// The second derivative of x * sigmoid(u), from u and its first two derivatives by x.
Tensor gated_curvature(const Tensor& x, const Tensor& u, const Operand& du, const Operand& ddu) {
  // The slope is multiplied in first, so that where it is 0 no product overflows.
  const Tensor slope = sigmoid_slope(u), gate_slope = slope * du;
  return 2 * gate_slope + x * (slope * ddu - gate_slope * du * tanh(u / 2));
}

Tensor silu_curvature(const Tensor& x, const OpConstants&) { return gated_curvature(x, x, 1, 0); }

Tensor gelu_tanh_curvature(const Tensor& input, const OpConstants&) {
  constexpr double flat_from = 100;  // Beyond this the curvature is 0, and the cube could overflow.
  const Tensor x = clip(input, -flat_from, flat_from);
  const Tensor bend = kernel::gelu_cubic * x * x;
  return gated_curvature(x, x * (kernel::gelu_linear + bend), kernel::gelu_linear + 3 * bend,
                         6 * kernel::gelu_cubic * x);
}

Tensor gelu_curvature(const Tensor& x, const OpConstants&) {
  const Tensor density = exp(x * x / -2) * (std::numbers::inv_sqrtpi / std::numbers::sqrt2);
  return 2 * density - density * x * x;
}

Tensor softplus_curvature(const Tensor& x, const OpConstants& constants) {
  const Tensor scaled = constants.factor * x;
  return where(scaled > constants.threshold, 0, constants.factor * sigmoid_slope(scaled));
}

}  // namespace

Tensor relu(const Tensor& x) {
  const FusedGradient gradient{"relu_grad", BinaryOp::relu_grad};
  return unary_op<Save::output>("relu", UnaryOp::relu, x, gradient, {}, Integers::keep_dtype);
}

Tensor leaky_relu(const Tensor& input, double negative_slope) {
  const Call call("leaky_relu");
  check_finite("negative_slope", negative_slope);
  const OpConstants slope{negative_slope};
  const FusedGradient gradient{"leaky_relu_grad", BinaryOp::leaky_relu_grad, nullptr, slope};
  // The gradient asks only whether the input was positive. Unless the slope is negative, the output
  // tells that too, and the next layer usually saves it anyway.
  return negative_slope < 0
             ? unary_op<Save::input>("leaky_relu", UnaryOp::leaky_relu, input, gradient, slope)
             : unary_op<Save::output>("leaky_relu", UnaryOp::leaky_relu, input, gradient, slope);
}

Tensor tanh(const Tensor& x) {
  const auto curvature = [](const Tensor& y, const OpConstants&) { return -2 * y; };
  const FusedGradient gradient{"tanh_grad", BinaryOp::tanh_grad, curvature};
  return unary_op<Save::output>("tanh", UnaryOp::tanh, x, gradient);
}

Tensor sigmoid(const Tensor& x) {
  const auto curvature = [](const Tensor& y, const OpConstants&) { return 1 - 2 * y; };
  const FusedGradient gradient{"sigmoid_grad", BinaryOp::sigmoid_grad, curvature};
  return unary_op<Save::output>("sigmoid", UnaryOp::sigmoid, x, gradient);
}

Tensor gelu(const Tensor& input, Approximate approximate) {
  if (approximate == Approximate::tanh) {
    const FusedGradient gradient{"gelu_grad", BinaryOp::gelu_tanh_grad, gelu_tanh_curvature};
    return unary_op<Save::input>("gelu", UnaryOp::gelu_tanh, input, gradient);
  }
  const FusedGradient gradient{"gelu_grad", BinaryOp::gelu_grad, gelu_curvature};
  return unary_op<Save::input>("gelu", UnaryOp::gelu, input, gradient);
}

Tensor silu(const Tensor& input) {
  const FusedGradient gradient{"silu_grad", BinaryOp::silu_grad, silu_curvature};
  return unary_op<Save::input>("silu", UnaryOp::silu, input, gradient);
}

Tensor softplus(const Tensor& input, const SoftplusOptions& options) {
  const Call call("softplus");
  check_finite("beta", options.beta);
  if (options.beta == 0) throw ValueError("beta must not be 0, since the result is divided by it.");
  if (std::isnan(options.threshold)) {
    throw ValueError("threshold must not be NaN. For no threshold, pass infinity.");
  }
  const OpConstants constants{options.beta, options.threshold};
  const FusedGradient gradient{"softplus_grad", BinaryOp::softplus_grad, softplus_curvature,
                               constants};
  return unary_op<Save::input>("softplus", UnaryOp::softplus, input, gradient, constants);
}

}  // namespace pullback
