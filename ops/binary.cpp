// Elementwise ops of two or three operands, which broadcast.
//
// To add one, give its formula in core/kernels/elementwise.h, declare it in pullback/elementwise.h,
// and copy `divide` below. In a gradient, g is the cotangent of the result.
#include "core/kernels/movement.h"
#include "core/loop.h"
#include "ops/common/unary.h"
#include "pullback/elementwise.h"
#include "pullback/reduce.h"

namespace pullback {
namespace {

/// The dtype of an op's result. A plain number takes the dtype of the tensor beside it, unless the
/// number is of a higher kind, in the order bool, integer, float.
DType result_type(const Operand& a, const Operand& b) {
  if (!a.number() && !b.number()) return promote(a.tensor().dtype(), b.tensor().dtype());
  if (a.number() && b.number()) return promote(a.number()->dtype(), b.number()->dtype());
  if (a.number()) return result_type(b, a);
  const DType tensor = a.tensor().dtype(), number = b.number()->dtype();
  const bool tensor_decides = is_float(tensor) || (is_integer(tensor) && !is_float(number));
  return tensor_decides ? tensor : promote(tensor, number);
}

/// The same for an op that gives float32 for bools and integers.
DType real_result_type(const Operand& a, const Operand& b) {
  const DType dtype = result_type(a, b);
  return is_float(dtype) ? dtype : DType::float32;
}

/// The device of those operands that are tensors, or the CPU for two numbers.
Device device_of(const Operand& a, const Operand& b) {
  if (a.number() && b.number()) return {};
  if (a.number()) return b.tensor().device();
  const Device device = a.tensor().device();
  if (b.number() || device == b.tensor().device()) return device;
  return common_device({a.tensor(), b.tensor()});  // throws
}

/// A plain number becomes a tensor on the host, whatever the op's device. A GPU's kernel gets it
/// as an argument, which spares the launch that would store it there.
Tensor as_tensor(const Operand& x, DType dtype) {
  if (x.number()) return Tensor(Array::full({}, *x.number(), dtype));
  return astype(x.tensor(), dtype);
}

/// The inverse, for a gradient: `saved` as an operand of an op on the cotangent's device.
Operand beside(const Tensor& g, const Tensor& saved) {
  if (saved.device() == g.device()) return saved;
  const double number = *static_cast<const double*>(saved.array().astype(DType::float64).data());
  return saved.dtype() == DType::boolean ? Operand(number != 0) : Operand(number);
}

/// The loop that reads a and b broadcast to `shape`. Equal shapes and scalars need no strides.
kernel::Loop<2> broadcast_loop(const Shape& shape, const Tensor& a, const Tensor& b) {
  const int64_t size = shape.elements();
  const auto is_flat = [&](const Tensor& x) { return x.size() == size || x.size() == 1; };
  if (is_flat(a) && is_flat(b)) return flat_loop(size, a.size(), b.size());
  return plan_loop<2>(shape, {broadcast_strides(a.shape(), shape.rank()),
                              broadcast_strides(b.shape(), shape.rank())});
}

/// An op's two operands, as tensors of the dtype that the kernel computes in.
struct Operands {
  Operands(const Operand& left, const Operand& right, DType result)
      : precision(result),
        device(device_of(left, right)),
        a(as_tensor(left, precision.compute)),
        b(as_tensor(right, precision.compute)) {}
  Operands(const Operand& left, const Operand& right)
      : Operands(left, right, result_type(left, right)) {}

  bool are_bools() const { return a.dtype() == DType::boolean; }

  /// Runs the kernel of `op`, whose result has the operands' dtype unless another is given.
  Array launch(BinaryOp op) const { return launch(op, a.dtype()); }
  Array launch(BinaryOp op, DType result) const {
    kernel::check_dtype(op, a.dtype());
    const Shape shape = broadcast_shapes(a.shape(), b.shape());
    return compute(shape, result, {&(a.device() == device ? a : b).array()}, [&](void* out) {
      return kernel::Binary{.op = op,
                            .dtype = a.dtype(),
                            .loop = broadcast_loop(shape, a, b),
                            .a = a.array().data(),
                            .b = b.array().data(),
                            .out = out,
                            .a_on_host = a.device() != device,
                            .b_on_host = b.device() != device};
    });
  }

  /// Records `out` and rounds it to the result's dtype. `grad_a(g)` and `grad_b(g)` give gradients
  /// that may have the shape of `out`, and are summed here over the axes that were broadcast.
  template <class GradA, class GradB>
  Tensor record(const char* name, Array out, GradA grad_a, GradB grad_b) const {
    Tensor y = record_unrounded(name, std::move(out), std::move(grad_a), std::move(grad_b));
    return y.dtype() == precision.result ? y : precision.out(y);
  }
  template <class GradA, class GradB>
  Tensor record_unrounded(const char* name, Array out, GradA grad_a, GradB grad_b) const {
    auto rule = [grad_a = std::move(grad_a), grad_b = std::move(grad_b)](const Tensor& g,
                                                                         Needed needed) {
      Gradients gradients(2);
      if (needed[0]) gradients[0] = grad_a(g);
      if (needed[1]) gradients[1] = grad_b(g);
      return gradients;
    };
    // Shapes would be most of a small step's memory, so the rule holds them only if it needs them.
    const auto is_stretched = [&](const Tensor& x) {
      return x.requires_grad() && x.shape() != out.shape();
    };
    const bool sums = is_stretched(a) || is_stretched(b);
    return sums ? pullback::record(name, std::move(out), {a, b}, summed(std::move(rule)))
                : pullback::record(name, std::move(out), {a, b}, std::move(rule));
  }

  /// `rule`, with each gradient summed to the shape of its operand.
  template <class Rule>
  auto summed(Rule rule) const {
    return [rule = std::move(rule), shapes = std::array{a.shape(), b.shape()}](const Tensor& g,
                                                                               Needed needed) {
      Gradients gradients = rule(g, needed);
      for (size_t i = 0; i < shapes.size(); ++i) {
        if (needed[i]) gradients[i] = sum_to(gradients[i], shapes[i]);
      }
      return gradients;
    };
  }

  Precision precision;
  Device device;
  Tensor a, b;
};

constexpr auto identity = [](const Tensor& g) { return g; };

/// Integers have no infinity or NaN to stand for the result of dividing by 0.
void check_divisor(const Operands& in) {
  broadcast_shapes(in.a.shape(), in.b.shape());  // A mismatch is the more basic error.
  if (is_integer(in.b.dtype()) && sum(in.b == 0).item() > 0) {
    throw ValueError("integers cannot be divided by 0. Replace the divisor's zeros with where.");
  }
}

/// The gradient of atan2(y, x) by y. It is g * x / (x^2 + y^2), or 0 at the origin.
Tensor angle_gradient(const Tensor& g, const Tensor& y, const Tensor& x) {
  // In this unit the sum of squares neither overflows nor, but at the origin, falls below 1.
  const Tensor larger = maximum(beside(g, abs(x.detach())), beside(g, abs(y.detach())));
  const Tensor unit = where(larger == 0, 1, larger);
  const Tensor across = beside(g, x) / unit, up = beside(g, y) / unit;
  return g * (across / maximum(across * across + up * up, 1) / unit);
}

/// The gradient of x^exponent, for a plain number as the exponent.
Tensor power_gradient(const Tensor& g, const Tensor& x, double exponent) {
  // At x = 0, the general formulas would give these two a derivative of 0 * inf.
  if (exponent == 0) return g * 0;
  if (exponent == 1) return g;
  const auto curvature = [](const Tensor& x, const OpConstants& constants) {
    return constants.factor * (constants.factor - 1) * pow(x, constants.factor - 2);
  };
  return FusedGradient{"pow_grad", BinaryOp::pow_grad, curvature, {exponent}}(g, x);
}

/// `maximum` or `minimum`. The gradient goes to a wherever a is the result or is NaN.
Tensor extremum_op(const char* name, BinaryOp op, const Operand& a, const Operand& b) {
  const Call call(name);
  const Operands in(a, b);

  const Array out = in.launch(op);

  const auto a_won = [a = in.a.detach(), y = Tensor(out)] {
    return (beside(y, a) == y) | beside(y, a != a);
  };
  auto grad_a = [a_won](const Tensor& g) { return where(a_won(), g, 0); };
  auto grad_b = [a_won](const Tensor& g) { return where(a_won(), 0, g); };
  return in.record(name, out, std::move(grad_a), std::move(grad_b));
}

bool overflows_int32(const Operand& x) {
  return x.number() && x.number()->integer() != static_cast<int32_t>(x.number()->integer());
}

/// A comparison. A number is first rounded to the tensor's dtype, so that `half(0.1) == 0.1`.
Tensor comparison_op(const char* name, BinaryOp op, const Operand& a, const Operand& b) {
  const Call call(name);
  DType dtype = result_type(a, b);
  if (dtype == DType::int32 && (overflows_int32(a) || overflows_int32(b))) dtype = DType::int64;
  const auto untracked = [](const Operand& x) { return x.number() ? x : x.tensor().detach(); };
  Operands in(untracked(a), untracked(b), dtype);
  if (is_half(dtype) && a.number()) in.a = in.precision.in(as_tensor(a, dtype));
  if (is_half(dtype) && b.number()) in.b = in.precision.in(as_tensor(b, dtype));
  return constant(name, in.launch(op, DType::boolean), {in.a, in.b});
}

Tensor bitwise_op(const char* name, BinaryOp op, const Operand& a, const Operand& b) {
  const Call call(name);
  const DType dtype = result_type(a, b);
  if (is_float(dtype)) throw TypeError("needs bools or integers, but was given ", dtype, ".");
  const Operands in(a, b);
  return constant(name, in.launch(op), {in.a, in.b});
}

}  // namespace

Tensor add(const Operand& a, const Operand& b) {
  const Call call("add");
  const Operands in(a, b);

  Array out = in.launch(in.are_bools() ? BinaryOp::bitwise_or : BinaryOp::add);

  return in.record("add", std::move(out), identity, identity);
}

Tensor subtract(const Operand& a, const Operand& b) {
  const Call call("subtract");
  const Operands in(a, b);

  Array out = in.launch(BinaryOp::subtract);

  // Summing first leaves less to negate.
  auto grad_b = [shape = in.b.shape()](const Tensor& g) { return -sum_to(g, shape); };
  return in.record("subtract", std::move(out), identity, std::move(grad_b));
}

Tensor multiply(const Operand& a, const Operand& b) {
  const Call call("multiply");
  const Operands in(a, b);

  Array out = in.launch(in.are_bools() ? BinaryOp::bitwise_and : BinaryOp::multiply);

  if (in.a.node() == in.b.node() && in.a.array().data() == in.b.array().data() &&
      in.a.shape() == in.b.shape()) {
    // The two terms of a square's gradient are equal, so one pass gives both.
    auto rule = [x = in.a](const Tensor& g, Needed) { return Gradients(2, g * x); };
    return in.precision.out(record("multiply", std::move(out), {in.a, in.b}, std::move(rule)));
  }
  auto grad_a = [b = saved_for(in.a, in.b)](const Tensor& g) { return g * beside(g, b); };
  auto grad_b = [a = saved_for(in.b, in.a)](const Tensor& g) { return g * beside(g, a); };
  return in.record("multiply", std::move(out), std::move(grad_a), std::move(grad_b));
}

Tensor divide(const Operand& a, const Operand& b) {
  const Call call("divide");
  const Operands in(a, b, real_result_type(a, b));

  Array out = in.launch(BinaryOp::divide);

  auto grad_a = [b = in.b](const Tensor& g) { return g / beside(g, b); };
  auto grad_b = [a = saved_for(in.b, in.a), b = in.b](const Tensor& g) {
    return -sum_to((g / b) * (beside(g, a) / b), b.shape());
  };
  return in.record("divide", std::move(out), std::move(grad_a), std::move(grad_b));
}

Tensor floor_divide(const Operand& a, const Operand& b) {
  const Call call("floor_divide");
  const Operands in(a, b);
  check_divisor(in);

  Array out = in.launch(BinaryOp::floor_divide);

  const auto zeros = [](const Tensor&, Needed) { return Gradients{none, none}; };
  return in.precision.out(record("floor_divide", std::move(out), {in.a, in.b}, zeros));
}

Tensor remainder(const Operand& a, const Operand& b) {
  const Call call("remainder");
  const Operands in(a, b);
  check_divisor(in);

  Array out = in.launch(BinaryOp::remainder);

  auto grad_b = [a = saved_for(in.b, in.a), b = saved_for(in.b, in.b)](const Tensor& g) {
    return -g * floor_divide(beside(g, a.detach()), b.detach());
  };
  return in.record("remainder", std::move(out), identity, std::move(grad_b));
}

Tensor atan2(const Operand& y, const Operand& x) {
  const Call call("atan2");
  const Operands in(y, x, real_result_type(y, x));

  Array out = in.launch(BinaryOp::atan2);

  auto grad_y = [y = in.a, x = in.b](const Tensor& g) { return angle_gradient(g, y, x); };
  auto grad_x = [y = in.a, x = in.b](const Tensor& g) { return -angle_gradient(g, x, y); };
  return in.record("atan2", std::move(out), std::move(grad_y), std::move(grad_x));
}

Tensor pow(const Operand& a, const Operand& b) {
  const Call call("pow");
  const Operands in(a, b);
  if (is_integer(in.b.dtype()) && sum(in.b < 0).item() > 0) {
    throw ValueError("integers have no negative powers. Convert the base to a float with astype.");
  }

  Array out = in.launch(BinaryOp::pow);

  // Both gradients substitute a 1 where the plain formula would give 0 * inf.
  auto grad_a = [a = in.a, b = in.b, number = b.number()](const Tensor& g) {
    if (number) return power_gradient(g, a, number->real());
    return g * (b * pow(a, where((a == 0) & (b == 0), 1, b - 1)));
  };
  auto grad_b = [a = in.a, b = in.b](const Tensor& g) {
    const Tensor base = where(a == 0, 1, a);
    return g * (pow(beside(g, base), b) * beside(g, log(base)));
  };
  return in.record("pow", std::move(out), std::move(grad_a), std::move(grad_b));
}

Tensor maximum(const Operand& a, const Operand& b) {
  return extremum_op("maximum", BinaryOp::maximum, a, b);
}

Tensor minimum(const Operand& a, const Operand& b) {
  return extremum_op("minimum", BinaryOp::minimum, a, b);
}

Tensor clip(const Tensor& x, const std::optional<Operand>& min, const std::optional<Operand>& max) {
  const Call call("clip");
  if (!min) return max ? minimum(x, *max) : x;
  if (!max) return maximum(x, *min);
  const DType intermediate = result_type(x, *min);
  if (!is_half(intermediate) || max->number()) return minimum(maximum(x, *min), *max);

  // Both ops may sum the gradient over broadcast axes. float32 between them makes it round once.
  const Tensor clipped = minimum(maximum(astype(x, DType::float32), *min), *max);
  return astype(clipped, promote(intermediate, max->tensor().dtype()));
}

Tensor where(const Tensor& condition, const Operand& a, const Operand& b) {
  const Call call("where");
  if (condition.dtype() != DType::boolean) {
    throw TypeError("the condition must be bool, but is ", condition, ". Compare it with 0.");
  }
  const Device device = common_device({condition, a.tensor(), b.tensor()});
  const Operands in(a, b);
  const Shape shape =
      broadcast_shapes(condition.shape(), broadcast_shapes(in.a.shape(), in.b.shape()));

  Array out = compute(shape, in.a.dtype(), {&condition.array()}, [&](void* data) {
    const auto strides = [&](const Tensor& x) {
      return broadcast_strides(x.shape(), shape.rank());
    };
    return kernel::Select{item_size(in.a.dtype()),
                          plan_loop<3>(shape, {strides(condition), strides(in.a), strides(in.b)}),
                          static_cast<const bool*>(condition.array().data()),
                          in.a.array().data(),
                          in.b.array().data(),
                          data,
                          /*a_on_host=*/in.a.device() != device,
                          /*b_on_host=*/in.b.device() != device};
  });

  auto grad_a = [condition](const Tensor& g) { return where(condition, g, 0); };
  auto grad_b = [condition](const Tensor& g) { return where(condition, 0, g); };
  Tensor y = in.record_unrounded("where", std::move(out), std::move(grad_a), std::move(grad_b));
  return in.precision.out(
      written_as(std::move(y), [] { return "where($2, $0, $1)"; }, {condition}));
}

Tensor equal(const Operand& a, const Operand& b) {
  return comparison_op("equal", BinaryOp::equal, a, b);
}
Tensor not_equal(const Operand& a, const Operand& b) {
  return comparison_op("not_equal", BinaryOp::not_equal, a, b);
}
Tensor less(const Operand& a, const Operand& b) {
  return comparison_op("less", BinaryOp::less, a, b);
}
Tensor less_equal(const Operand& a, const Operand& b) {
  return comparison_op("less_equal", BinaryOp::less_equal, a, b);
}
Tensor greater(const Operand& a, const Operand& b) {
  return comparison_op("greater", BinaryOp::less, b, a);
}
Tensor greater_equal(const Operand& a, const Operand& b) {
  return comparison_op("greater_equal", BinaryOp::less_equal, b, a);
}

Tensor bitwise_and(const Operand& a, const Operand& b) {
  return bitwise_op("bitwise_and", BinaryOp::bitwise_and, a, b);
}
Tensor bitwise_or(const Operand& a, const Operand& b) {
  return bitwise_op("bitwise_or", BinaryOp::bitwise_or, a, b);
}

}  // namespace pullback
