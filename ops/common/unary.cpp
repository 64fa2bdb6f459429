#include "ops/common/unary.h"

#include "core/loop.h"
#include "pullback/elementwise.h"

namespace pullback {
namespace {

/// What a fused gradient's kernel computes, from the cotangent $0 and the saved value $1.
std::string arithmetic_of(const FusedGradient& gradient) {
  const double factor = gradient.constants.factor;
  switch (gradient.op) {
    case BinaryOp::abs_grad: return "$0 * sign($1)";
    case BinaryOp::sin_grad: return "$0 * cos($1)";
    case BinaryOp::cos_grad: return "$0 * -sin($1)";
    case BinaryOp::pow_grad:
      return text("$0 * ", factor, " * $1", factor == 2 ? "" : text(" ** ", factor - 1));
    case BinaryOp::relu_grad: return "$0 * ($1 > 0)";
    case BinaryOp::leaky_relu_grad: return text("$0 * where($1 > 0, 1, ", factor, ")");
    case BinaryOp::tanh_grad: return "$0 * (1 - $1 ** 2)";
    case BinaryOp::sigmoid_grad: return "$0 * $1 * (1 - $1)";
    case BinaryOp::gelu_grad: return "$0 * (normal_cdf($1) + $1 * normal_pdf($1))";
    case BinaryOp::silu_grad: return "$0 * sigmoid($1) * (1 + $1 * sigmoid(-$1))";
    case BinaryOp::softplus_grad: {
      const std::string scaled = factor == 1 ? "$1" : text(factor, " * $1");
      return text("$0 * where(", scaled, " > ", gradient.constants.threshold, ", 1, sigmoid(",
                  scaled, "))");
    }
    default: return text(gradient.name, "($0, $1)");
  }
}

}  // namespace

Array launch_unary(UnaryOp op, const Tensor& x, const OpConstants& constants) {
  kernel::check_dtype(op, x.dtype());
  const bool is_predicate = op == UnaryOp::isfinite || op == UnaryOp::isnan;
  const DType result = is_predicate ? DType::boolean : x.dtype();
  return compute(x.shape(), result, {&x.array()}, [&](void* out) {
    return kernel::Unary{op, x.dtype(), x.size(), x.array().data(), out, constants};
  });
}

Tensor FusedGradient::operator()(const Tensor& g, const Tensor& saved) const {
  Array out = compute(g.shape(), g.dtype(), {&g.array()}, [&](void* data) {
    const auto loop = flat_loop(g.size(), g.size(), g.size());
    const void* second = saved.array().data();
    return kernel::Binary{op, g.dtype(), loop, g.array().data(), second, data, constants};
  });

  const auto notation = [&] { return arithmetic_of(*this); };
  if (!is_recording()) return written_as(constant(name, std::move(out), {g, saved}), notation);

  const Tensor at = curvature != nullptr ? saved : saved.detach();
  auto rule = [self = *this, g = saved_for(at, g), at](const Tensor& h, Needed needed) {
    return Gradients{needed[0] ? self(h, at) : none,
                     needed[1] ? h * g * self.curvature(at, self.constants) : none};
  };
  return written_as(record(name, std::move(out), {g, at}, std::move(rule)), notation);
}

}  // namespace pullback
