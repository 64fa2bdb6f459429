// Elementwise ops of two or three operands, which broadcast.
#include "core/elements.h"
#include "core/kernels/elementwise.h"
#include "core/kernels/movement.h"
#include "core/loop.h"
#include "ops/common/support.h"
#include "pullback/elementwise.h"
#include "pullback/reduce.h"

namespace pullback {
namespace {

using kernel::BinaryOp;

/// A number takes its partner's dtype, unless it is of a higher kind.
DType result_type(const Operand& a, const Operand& b) {
  if (!a.number() && !b.number()) return promote(a.tensor().dtype(), b.tensor().dtype());
  if (!b.number()) return result_type(b, a);
  const DType number = b.number()->dtype();
  if (a.number()) return promote(a.number()->dtype(), number);
  const DType partner = a.tensor().dtype();
  const bool yields = is_float(partner) || (is_integer(partner) && !is_float(number));
  return yields ? partner : promote(partner, number);
}

Device device_of(const Operand& a, const Operand& b) {
  if (a.number() && b.number()) return {};
  if (a.number() || b.number()) return (a.number() ? b : a).tensor().device();
  const Device device = a.tensor().device();
  return device == b.tensor().device() ? device : common_device({a.tensor(), b.tensor()});
}

Tensor as_tensor(const Operand& x, DType dtype, Device device) {
  return x.number() ? Tensor(Array::full({}, *x.number(), dtype, device))
                    : astype(x.tensor(), dtype);
}

/// Two operands as tensors of the dtype that the kernel computes in.
struct Operands {
  Operands(const Operand& left, const Operand& right, DType result)
      : precision(result),
        a(as_tensor(left, precision.compute, device_of(left, right))),
        b(as_tensor(right, precision.compute, a.device())) {}
  Operands(const Operand& left, const Operand& right)
      : Operands(left, right, result_type(left, right)) {}

  Array apply(BinaryOp op, DType result) const {
    kernel::with_op(op, a.dtype(), [](auto, auto) {});  // throws if the op lacks this dtype
    const Shape shape = broadcast_shapes(a.shape(), b.shape());
    return compute(shape, result, {&a.array()}, [&](void* out) {
      const int64_t size = shape.elements();
      const auto is_flat = [&](const Tensor& x) { return x.size() == size || x.size() == 1; };
      return kernel::Binary{op,
                            a.dtype(),
                            is_flat(a) && is_flat(b)
                                ? flat_loop(size, a.size(), b.size())
                                : plan_loop<2>(shape, {broadcast_strides(a.shape(), shape.rank()),
                                                       broadcast_strides(b.shape(), shape.rank())}),
                            a.array().data(),
                            b.array().data(),
                            out};
    });
  }

  /// `by_a(g)` and `by_b(g)` are the gradients before broadcasting is undone.
  template <class ByA, class ByB>
  Tensor step(const char* name, BinaryOp op, ByA by_a, ByB by_b) const {
    return step(name, apply(op, a.dtype()), std::move(by_a), std::move(by_b));
  }

  template <class ByA, class ByB>
  Tensor step(const char* name, Array out, ByA by_a, ByB by_b) const {
    Tensor y = record(name, std::move(out), {a, b},
                      [by_a = std::move(by_a), by_b = std::move(by_b), a_shape = a.shape(),
                       b_shape = b.shape()](const Tensor& g, Needed needed) {
                        Gradients out(2);
                        if (needed[0]) out[0] = sum_to(by_a(g), a_shape);
                        if (needed[1]) out[1] = sum_to(by_b(g), b_shape);
                        return out;
                      });
    return y.dtype() == precision.result ? y : precision.out(y);
  }

  Precision precision;
  Tensor a, b;
};

constexpr auto same = [](const Tensor& g) { return g; };

Tensor extreme(const char* name, BinaryOp op, const Operand& left, const Operand& right) {
  const Call call(name);
  const Operands x(left, right);
  const Array out = x.apply(op, x.a.dtype());
  const auto first_won = [a = x.a.detach(), y = Tensor(out)] { return (a == y) | (a != a); };
  return x.step(
      name, out, [first_won](const Tensor& g) { return where(first_won(), g, 0); },
      [first_won](const Tensor& g) { return where(first_won(), 0, g); });
}

/// Here a number is rounded to its partner's dtype first, so that `half(0.1) == 0.1`.
Tensor compare(const char* name, BinaryOp op, const Operand& a, const Operand& b) {
  const Call call(name);
  DType dtype = result_type(a, b);
  for (const Operand* x : {&a, &b}) {
    const int64_t whole = x->number() ? x->number()->integer() : 0;
    if (dtype == DType::int32 && whole != static_cast<int32_t>(whole)) dtype = DType::int64;
  }
  const auto rounded = [&](const Operand& x) {
    return x.number() ? as_tensor(x, dtype, device_of(a, b)) : x.tensor().detach();
  };
  const Operands x(rounded(a), rounded(b), dtype);
  return constant(name, x.apply(op, DType::boolean), {x.a, x.b});
}

Tensor bitwise(const char* name, BinaryOp op, const Operand& a, const Operand& b) {
  const Call call(name);
  const DType dtype = result_type(a, b);
  if (is_float(dtype)) throw TypeError("needs bools or integers, but was given ", dtype, ".");
  const Operands x(a, b);
  return constant(name, x.apply(op, dtype), {x.a, x.b});
}

}  // namespace

Tensor add(const Operand& a, const Operand& b) {
  const Call call("add");
  const Operands x(a, b);
  return x.step("add", x.a.dtype() == DType::boolean ? BinaryOp::bitwise_or : BinaryOp::add, same,
                same);
}

Tensor subtract(const Operand& a, const Operand& b) {
  const Call call("subtract");
  return Operands(a, b).step("subtract", BinaryOp::subtract, same, negative);
}

Tensor multiply(const Operand& a, const Operand& b) {
  const Call call("multiply");
  const Operands x(a, b);
  return x.step(
      "multiply", x.a.dtype() == DType::boolean ? BinaryOp::bitwise_and : BinaryOp::multiply,
      [b = saved_for(x.a, x.b)](const Tensor& g) { return g * b; },
      [a = saved_for(x.b, x.a)](const Tensor& g) { return g * a; });
}

Tensor divide(const Operand& a, const Operand& b) {
  const Call call("divide");
  const DType dtype = result_type(a, b);
  const Operands x(a, b, is_float(dtype) ? dtype : DType::float32);
  return x.step(
      "divide", BinaryOp::divide, [b = x.b](const Tensor& g) { return g / b; },
      [a = saved_for(x.b, x.a), b = x.b](const Tensor& g) { return -(g / b) * (a / b); });
}

Tensor pow(const Operand& a, const Operand& b) {
  const Call call("pow");
  const Operands x(a, b);
  if (is_integer(x.b.dtype()) && sum(x.b < 0).item() > 0) {
    throw ValueError("integers have no negative powers. Convert the base to a float with astype.");
  }
  const auto by_base = [a = x.a, b = x.b, number = b.number()](const Tensor& g) {
    if (!number) return g * (b * pow(a, where((a == 0) & (b == 0), 1, b - 1)));
    const double n = number->real();
    return n == 0 ? g * 0 : g * (n * (n == 2 ? a : pow(a, n - 1)));
  };
  return x.step("pow", BinaryOp::pow, by_base, [a = x.a, b = x.b](const Tensor& g) {
    const Tensor base = where(a == 0, 1, a);
    return g * (pow(base, b) * log(base));
  });
}

Tensor maximum(const Operand& a, const Operand& b) {
  return extreme("maximum", BinaryOp::maximum, a, b);
}

Tensor minimum(const Operand& a, const Operand& b) {
  return extreme("minimum", BinaryOp::minimum, a, b);
}

Tensor clip(const Tensor& x, const std::optional<Operand>& min, const std::optional<Operand>& max) {
  const Call call("clip");
  if (!min || !max) return min ? maximum(x, *min) : max ? minimum(x, *max) : x;
  const DType raised = result_type(x, *min);
  if (!is_half(raised) || max->number()) return minimum(maximum(x, *min), *max);
  // Both steps may sum the gradient over broadcast axes, so it stays wide between them.
  return astype(minimum(maximum(astype(x, DType::float32), *min), *max),
                promote(raised, max->tensor().dtype()));
}

Tensor where(const Tensor& condition, const Operand& a, const Operand& b) {
  const Call call("where");
  if (condition.dtype() != DType::boolean) {
    throw TypeError("the condition must be bool, but is ", condition, ". Compare it with 0.");
  }
  const Device device = common_device({condition, a.tensor(), b.tensor()});
  const DType dtype = result_type(a, b);
  const Operands x(as_tensor(a, widened(dtype), device), b, dtype);
  const Shape shape =
      broadcast_shapes(condition.shape(), broadcast_shapes(x.a.shape(), x.b.shape()));

  Array out = compute(shape, x.a.dtype(), {&condition.array()}, [&](void* data) {
    const auto strides = [&](const Tensor& t) {
      return broadcast_strides(t.shape(), shape.rank());
    };
    return kernel::Select{item_size(x.a.dtype()),
                          plan_loop<3>(shape, {strides(condition), strides(x.a), strides(x.b)}),
                          static_cast<const bool*>(condition.array().data()),
                          x.a.array().data(),
                          x.b.array().data(),
                          data};
  });

  return x.step(
      "where", std::move(out), [condition](const Tensor& g) { return where(condition, g, 0); },
      [condition](const Tensor& g) { return where(condition, 0, g); });
}

Tensor equal(const Operand& a, const Operand& b) { return compare("equal", BinaryOp::equal, a, b); }
Tensor not_equal(const Operand& a, const Operand& b) {
  return compare("not_equal", BinaryOp::not_equal, a, b);
}
Tensor less(const Operand& a, const Operand& b) { return compare("less", BinaryOp::less, a, b); }
Tensor less_equal(const Operand& a, const Operand& b) {
  return compare("less_equal", BinaryOp::less_equal, a, b);
}
Tensor greater(const Operand& a, const Operand& b) {
  return compare("greater", BinaryOp::less, b, a);
}
Tensor greater_equal(const Operand& a, const Operand& b) {
  return compare("greater_equal", BinaryOp::less_equal, b, a);
}

Tensor bitwise_and(const Operand& a, const Operand& b) {
  return bitwise("bitwise_and", BinaryOp::bitwise_and, a, b);
}
Tensor bitwise_or(const Operand& a, const Operand& b) {
  return bitwise("bitwise_or", BinaryOp::bitwise_or, a, b);
}

}  // namespace pullback
