// Elementwise ops of one tensor.
#include "core/elements.h"
#include "core/kernels/elementwise.h"
#include "core/loop.h"
#include "ops/common/support.h"
#include "pullback/elementwise.h"

namespace pullback {
namespace {

using kernel::UnaryOp;

Array apply(UnaryOp op, const Tensor& x) {
  kernel::with_op(op, x.dtype(), [](auto, auto) {});  // throws if the op lacks this dtype
  const DType result = op == UnaryOp::isfinite ? DType::boolean : x.dtype();
  return compute(x.shape(), result, {&x.array()}, [&](void* out) {
    return kernel::Unary{op, x.dtype(), x.size(), x.array().data(), out};
  });
}

/// What a step keeps for its rule.
enum class Keep { nothing, input, output };

/// `rule(g, kept)` is the gradient.
template <Keep keep, class Rule>
Tensor unary(const char* name, UnaryOp op, const Tensor& input, Rule rule, bool integers = false) {
  const Call call(name);
  const Precision precision = integers ? Precision(input.dtype()) : Precision::real(input);
  if (precision.compute != input.dtype()) {
    return precision.out(unary<keep>(name, op, precision.in(input), rule));
  }
  if constexpr (keep == Keep::output) {
    return record(
        name, apply(op, input), {input},
        [rule](const Tensor& g, const Tensor& y, Needed) { return Gradients{rule(g, y)}; });
  } else {
    return record(name, apply(op, input), {input},
                  [rule, x = keep == Keep::input ? input : none](const Tensor& g, Needed) {
                    return Gradients{rule(g, x)};
                  });
  }
}

/// g where the constant y is positive, and 0 elsewhere.
Tensor where_positive(const Tensor& g, const Array& y) {
  Array out = compute(g.shape(), g.dtype(), {&y}, [&](void* data) {
    return kernel::Binary{kernel::BinaryOp::where_positive,
                          g.dtype(),
                          flat_loop(y.size(), y.size(), y.size()),
                          g.array().data(),
                          y.data(),
                          data};
  });
  return record("relu_grad", std::move(out), {g},
                [y](const Tensor& h, Needed) { return Gradients{where_positive(h, y)}; });
}

Tensor to_whole(const char* name, UnaryOp op, const Tensor& x) {
  const auto flat = [](const Tensor&, const Tensor&) { return none; };
  return x && !is_float(x.dtype()) ? x : unary<Keep::nothing>(name, op, x, flat);
}

using T = const Tensor&;

}  // namespace

Tensor astype(const Tensor& x, DType dtype) {
  if (x && x.dtype() == dtype) return x;
  const Call call("astype");
  return record("astype", x.array().astype(dtype), {x},
                [from = x.dtype()](T g, Needed) { return Gradients{astype(g, from)}; });
}

Tensor to(const Tensor& x, Device device) {
  const Call call("to");
  if (x.device() == device) return x;
  return record("to", x.array().to(device), {x},
                [from = x.device()](T g, Needed) { return Gradients{to(g, from)}; });
}

Tensor negative(const Tensor& x) {
  const auto rule = [](T g, T) { return -g; };
  return unary<Keep::nothing>("negative", UnaryOp::negative, x, rule, true);
}

Tensor abs(const Tensor& x) {
  const auto rule = [](T g, T x) { return g * Tensor(apply(UnaryOp::sign, x)); };
  return unary<Keep::input>("abs", UnaryOp::abs, x, rule, true);
}

Tensor relu(const Tensor& x) {
  const auto rule = [](T g, T y) { return where_positive(g, y.array()); };
  return unary<Keep::output>("relu", UnaryOp::relu, x, rule, true);
}

Tensor exp(const Tensor& x) {
  return unary<Keep::output>("exp", UnaryOp::exp, x, [](T g, T y) { return g * y; });
}

Tensor log(const Tensor& x) {
  return unary<Keep::input>("log", UnaryOp::log, x, [](T g, T x) { return g / x; });
}

Tensor log1p(const Tensor& x) {
  return unary<Keep::input>("log1p", UnaryOp::log1p, x, [](T g, T x) { return g / (1 + x); });
}

Tensor sqrt(const Tensor& x) {
  return unary<Keep::output>("sqrt", UnaryOp::sqrt, x, [](T g, T y) { return g / (2 * y); });
}

Tensor sin(const Tensor& x) {
  return unary<Keep::input>("sin", UnaryOp::sin, x, [](T g, T x) { return g * cos(x); });
}

Tensor cos(const Tensor& x) {
  return unary<Keep::input>("cos", UnaryOp::cos, x, [](T g, T x) { return -g * sin(x); });
}

Tensor tanh(const Tensor& x) {
  return unary<Keep::output>("tanh", UnaryOp::tanh, x, [](T g, T y) { return g * (1 - y * y); });
}

Tensor sigmoid(const Tensor& x) {
  const auto rule = [](T g, T y) { return g * y * (1 - y); };
  return unary<Keep::output>("sigmoid", UnaryOp::sigmoid, x, rule);
}

Tensor floor(const Tensor& x) { return to_whole("floor", UnaryOp::floor, x); }
Tensor round(const Tensor& x) { return to_whole("round", UnaryOp::round, x); }

Tensor isfinite(const Tensor& x) {
  const Call call("isfinite");
  return constant("isfinite", apply(UnaryOp::isfinite, Precision::real(x).in(x.detach())), {x});
}

Tensor bitwise_invert(const Tensor& x) {
  const Call call("bitwise_invert");
  return constant("bitwise_invert", apply(UnaryOp::invert, x), {x});
}

}  // namespace pullback
