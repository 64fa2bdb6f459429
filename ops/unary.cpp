// Elementwise ops of one tensor.
//
// To add one, give its formula in core/kernels/elementwise.h, declare it in pullback/elementwise.h,
// and copy `exp` or `log` below. In a gradient, x is the input, y the output and g y's cotangent.
#include "core/kernels/elementwise.h"
#include "core/loop.h"
#include "ops/common/support.h"
#include "pullback/elementwise.h"

namespace pullback {
namespace {

using kernel::UnaryOp;

/// What an op saves for its gradient.
enum class Save { nothing, input, output };

/// What an op does with an input of bools or integers.
enum class Integers { to_float32, keep_dtype };

/// Runs the kernel of `op` on x. It records nothing.
Array launch_unary(UnaryOp op, const Tensor& x) {
  kernel::check_dtype(op, x.dtype());
  const DType result = op == UnaryOp::isfinite ? DType::boolean : x.dtype();
  return compute(x.shape(), result, {&x.array()}, [&](void* out) {
    return kernel::Unary{op, x.dtype(), x.size(), x.array().data(), out};
  });
}

/// Checks, launches and records a differentiable op. `gradient(g, saved)` gives x's gradient, where
/// `saved` is x, y or `none`, as `save` says.
template <Save save, class Gradient>
Tensor unary_op(const char* name, UnaryOp op, const Tensor& x, Gradient gradient,
                Integers integers = Integers::to_float32) {
  const Call call(name);
  const Precision precision =
      integers == Integers::keep_dtype ? Precision(x.dtype()) : Precision::real(x);
  if (precision.compute != x.dtype()) {
    return precision.out(unary_op<save>(name, op, precision.in(x), gradient));
  }

  Array out = launch_unary(op, x);

  if constexpr (save == Save::output) {
    return record(name, std::move(out), {x}, [gradient](const Tensor& g, const Tensor& y, Needed) {
      return Gradients{gradient(g, y)};
    });
  } else {
    return record(name, std::move(out), {x},
                  [gradient, saved = save == Save::input ? x : none](const Tensor& g, Needed) {
                    return Gradients{gradient(g, saved)};
                  });
  }
}

/// The gradient of relu in one pass: 0 where the constant y is at most 0, and g elsewhere.
Tensor relu_gradient(const Tensor& g, const Array& y) {
  Array out = compute(g.shape(), g.dtype(), {&y}, [&](void* data) {
    const auto op = kernel::BinaryOp::where_positive;
    const auto loop = flat_loop(y.size(), y.size(), y.size());
    return kernel::Binary{op, g.dtype(), loop, g.array().data(), y.data(), data};
  });
  return record("relu_grad", std::move(out), {g},
                [y](const Tensor& h, Needed) { return Gradients{relu_gradient(h, y)}; });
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
  return unary_op<Save::nothing>("negative", UnaryOp::negative, x, gradient, Integers::keep_dtype);
}

Tensor abs(const Tensor& x) {
  const auto gradient = [](const Tensor& g, const Tensor& x) {
    return g * Tensor(launch_unary(UnaryOp::sign, x));
  };
  return unary_op<Save::input>("abs", UnaryOp::abs, x, gradient, Integers::keep_dtype);
}

Tensor relu(const Tensor& x) {
  const auto gradient = [](const Tensor& g, const Tensor& y) {
    return relu_gradient(g, y.array());
  };
  return unary_op<Save::output>("relu", UnaryOp::relu, x, gradient, Integers::keep_dtype);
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
  const auto gradient = [](const Tensor& g, const Tensor& x) { return g * cos(x); };
  return unary_op<Save::input>("sin", UnaryOp::sin, x, gradient);
}

Tensor cos(const Tensor& x) {
  const auto gradient = [](const Tensor& g, const Tensor& x) { return -g * sin(x); };
  return unary_op<Save::input>("cos", UnaryOp::cos, x, gradient);
}

Tensor tanh(const Tensor& x) {
  const auto gradient = [](const Tensor& g, const Tensor& y) { return g * (1 - y * y); };
  return unary_op<Save::output>("tanh", UnaryOp::tanh, x, gradient);
}

Tensor sigmoid(const Tensor& x) {
  const auto gradient = [](const Tensor& g, const Tensor& y) { return g * y * (1 - y); };
  return unary_op<Save::output>("sigmoid", UnaryOp::sigmoid, x, gradient);
}

Tensor floor(const Tensor& x) { return rounding_op("floor", UnaryOp::floor, x); }
Tensor round(const Tensor& x) { return rounding_op("round", UnaryOp::round, x); }

Tensor isfinite(const Tensor& x) {
  const Call call("isfinite");
  const Tensor real = Precision::real(x).in(x.detach());
  return constant("isfinite", launch_unary(UnaryOp::isfinite, real), {x});
}

Tensor bitwise_invert(const Tensor& x) {
  const Call call("bitwise_invert");
  return constant("bitwise_invert", launch_unary(UnaryOp::invert, x), {x});
}

}  // namespace pullback
