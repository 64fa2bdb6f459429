#include "tests/catalogue/catalogue.h"

namespace pullback::test {
namespace {

constexpr DType boolean = DType::boolean, int32 = DType::int32, int64 = DType::int64;
using X = double;

Table mapped(const Table& x, DType dtype, const std::function<X(X)>& formula) {
  Table out(x.shape, dtype);
  std::transform(x.data.begin(), x.data.end(), out.data.begin(), formula);
  return out;
}

/// A function of floats from low to high.
Sampler smooth(Tensor (*op)(const Tensor&), X (*formula)(X), double low = -3, double high = 3) {
  return [=](Draw& d) -> Sample {
    return {{d.values(d.any_shape(), low, high)},
            [=](Tensors x) { return op(x[0]); },
            [=](Tables x) { return mapped(x[0], real, formula); }};
  };
}

/// A function that keeps integers as they are.
Sampler exact(Tensor (*op)(const Tensor&), X (*formula)(X)) {
  return [=](Draw& d) -> Sample {
    return {{d.of(d.every({real, real, real, int32, int64}), d.any_shape())},
            [=](Tensors x) { return op(x[0]); },
            [=](Tables x) { return mapped(x[0], x[0].dtype, formula); }};
  };
}

using Binary = Tensor (*)(const Operand&, const Operand&);

/// Either operand may broadcast or be a plain number. `fill` draws operand 0 or 1.
Sample binary(Draw& d, Binary op, X (*formula)(X, X), DType result,
              const std::function<Table(int, const Shape&)>& fill) {
  const Shape shape = d.any_shape();
  const int form = d.every({0, 1, 2, 3});
  const Table a = fill(0, form == 2 ? d.shrunk(shape) : shape);
  const Table b = fill(1, form == 0 ? shape : form == 3 ? Shape() : d.shrunk(shape));
  const auto reference = [=](const Table& left, const Table& right) {
    return tabulate(broadcast(left.shape, right.shape), result,
                    [&](const Index& i) { return formula(left[i], right[i]); });
  };
  if (form < 3 || b.dtype != real) {
    return {{a, b},
            [=](Tensors x) { return op(x[0], x[1]); },
            [=](Tables x) { return reference(x[0], x[1]); }};
  }
  Table number = b;
  number.data[0] = std::ceil(b.data[0] * 8) / 8 + 0.0625;  // the same in every float type
  return {{a},
          [=](Tensors x) { return op(x[0], number.data[0]); },
          [=](Tables x) { return reference(x[0], number); }};
}

Sampler arithmetic(Binary op, X (*formula)(X, X)) {
  return [=](Draw& d) {
    const DType a = d.every({real, real, int32}), b = d.any({a, a, a, int64, boolean});
    return binary(d, op, formula, a == real || b == boolean ? a : b,
                  [&](int which, const Shape& shape) { return d.of(which == 0 ? a : b, shape); });
  };
}

Sampler comparison(Binary op, X (*formula)(X, X)) {
  return [=](Draw& d) {
    const DType dtype = d.every({real, d.any({int32, int64, boolean})});
    return binary(d, op, formula, boolean, [&](int, const Shape& shape) {
      return dtype == real ? d.integers(shape, -2, 2, real) : d.of(dtype, shape);
    });
  };
}

Sampler bitwise(Binary op, X (*formula)(X, X)) {
  return [=](Draw& d) {
    const DType dtype = d.every({boolean, d.any({int32, int64})});
    return binary(d, op, formula, dtype, [&](int, const Shape& s) { return d.of(dtype, s); });
  };
}

Sample divide_sample(Draw& d) {
  const bool whole = d.every({false, false, true});
  return binary(
      d, divide, [](X a, X b) { return a / b; }, whole ? DType::float32 : real,
      [&](int which, const Shape& shape) {
        return whole ? d.integers(shape, 1, 9) : d.values(shape, which == 0 ? -2 : 0.5, 2);
      });
}

/// Both signs of each operand, with no float quotient near a whole number, where the result jumps.
Sampler floored(Binary op, X (*formula)(X, X)) {
  return [=](Draw& d) {
    const DType dtype = d.every({real, real, d.any({int32, int64})});
    return binary(d, op, formula, dtype, [&](int which, const Shape& shape) {
      if (dtype == real) {
        Table x = d.values(shape, 0.01, which == 0 ? 0.2 : 0.05);
        for (X& a : x.data) a += which == 0 ? d.any<X>({-5, -3, -1, 1, 3, 5}) : d.any<X>({-2, 2});
        return x;
      }
      Table x = d.integers(shape, -9, 9, dtype);
      if (which == 1) std::ranges::replace(x.data, 0, 1);
      return x;
    });
  };
}

/// Every quadrant, but not the negative x axis, where the angle jumps.
Sample atan2_sample(Draw& d) {
  return binary(
      d, atan2, [](X y, X x) { return std::atan2(y, x); }, real,
      [&](int which, const Shape& shape) {
        if (which == 1) return d.values(shape);
        Table y = d.values(shape, 0.4, 2);
        for (X& a : y.data) a *= d.any({-1, 1});
        return y;
      });
}

Sample pow_sample(Draw& d) {
  const bool whole = d.every({false, false, true});
  return binary(
      d, pow, [](X a, X b) { return std::pow(a, b); }, whole ? int64 : real,
      [&](int which, const Shape& shape) {
        if (whole) return d.integers(shape, which == 0 ? -3 : 0, 5, int64);
        return d.values(shape, which == 0 ? 0.5 : -2, 2.5);
      });
}

Sample clip_sample(Draw& d) {
  const Shape shape = d.any_shape();
  return {{d.values(d.shrunk(shape)), d.values(d.shrunk(shape), -1, -0.1),
           d.values(d.shrunk(shape), 0.1, 1)},
          [](Tensors x) { return clip(x[0], x[1], x[2]); },
          [](Tables x) {
            return tabulate(broadcast(x[0].shape, broadcast(x[1].shape, x[2].shape)), real,
                            [&](const Index& i) { return std::clamp(x[0][i], x[1][i], x[2][i]); });
          }};
}

Sample where_sample(Draw& d) {
  const Shape shape = d.any_shape();
  const DType dtype = d.every({real, real, real, int32, int64, boolean});
  return {
      {d.of(boolean, d.shrunk(shape)), d.of(dtype, d.shrunk(shape)), d.of(dtype, d.shrunk(shape))},
      [](Tensors x) { return where(x[0], x[1], x[2]); },
      [=](Tables x) {
        return tabulate(broadcast(x[0].shape, broadcast(x[1].shape, x[2].shape)), dtype,
                        [&](const Index& i) { return x[0][i] != 0 ? x[1][i] : x[2][i]; });
      }};
}

Sample astype_sample(Draw& d) {
  const Shape shape = d.any_shape();
  const DType from = d.every({real, int32, int64, boolean});
  const DType to = d.every({real, int32, int64, boolean});
  Table like({});
  like.has_gradient = false;
  return {{d.of(from, shape), like},
          [=](Tensors x) { return astype(x[0], to == real ? x[1].dtype() : to); },
          [=](Tables x) {
            return mapped(x[0], to, [=](X a) -> X {
              return to == real ? a : to == boolean ? a != 0 : std::trunc(a);
            });
          }};
}

/// A question about floats that may be infinite or NaN.
Sampler predicate(Tensor (*op)(const Tensor&), X (*formula)(X)) {
  return [=](Draw& d) -> Sample {
    Table input = d.values(d.any_shape());
    for (X& a : input.data) a = d.any<X>({a, a, a, INFINITY, -INFINITY, NAN});
    return {{input},
            [=](Tensors x) { return op(x[0]); },
            [=](Tables x) { return mapped(x[0], boolean, formula); }};
  };
}

Sample invert_sample(Draw& d) {
  const DType dtype = d.every({boolean, int32, int64});
  return {{d.of(dtype, d.any_shape())},
          [](Tensors x) { return ~x[0]; },
          [=](Tables x) {
            return mapped(x[0], dtype, [=](X a) { return dtype == boolean ? 1 - a : -1 - a; });
          }};
}

Sample leaky_relu_sample(Draw& d) {
  const double slope = d.option("negative_slope", d.every({1, -1, 0}) * d.number(0.01, 1.5));
  return {{d.values(d.any_shape())},
          [=](Tensors x) { return leaky_relu(x[0], slope); },
          [=](Tables x) { return mapped(x[0], real, [=](X a) { return a > 0 ? a : slope * a; }); }};
}

Sample gelu_sample(Draw& d) {
  const Approximate approximate = d.every({Approximate::none, Approximate::tanh});
  const auto formula = [=](X a) {
    if (approximate == Approximate::none) return a * (1 + std::erf(a / std::sqrt(2))) / 2;
    return a * (1 + std::tanh(std::sqrt(2 / M_PI) * (a + 0.044715 * a * a * a))) / 2;
  };
  return {{d.values(d.any_shape(), -4, 4)},
          [=](Tensors x) { return gelu(x[0], approximate); },
          [=](Tables x) { return mapped(x[0], real, formula); }};
}

Sample softplus_sample(Draw& d) {
  const double beta = d.option("beta", d.every({1, -1}) * d.number(0.5, 2));
  // The result jumps at the threshold, so a threshold of 0 lies in a gap between the inputs.
  const double threshold = d.option("threshold", d.every({20.0, 0.0}));
  Table input = d.values(d.any_shape());
  for (X& a : input.data) a += std::copysign(0.1, a);
  const auto formula = [=](X a) {
    return beta * a > threshold ? a : std::log(1 + std::exp(beta * a)) / beta;
  };
  return {{input},
          [=](Tensors x) {
            return softplus(x[0], {beta, threshold});
          },
          [=](Tables x) { return mapped(x[0], real, formula); }};
}

#define NO_TENSOR(op) REFUSES(ValueError, "a tensor is missing", op(none))
#define NO_BROADCAST(op) REFUSES(ValueError, "[2] and [3] do not", op(ints({2}), ints({3})))

// clang-format off
const Family family{
    Op{"abs", exact(abs, [](X a) { return a < 0 ? -a : a; }), {NO_TENSOR(abs)}},
    Op{"negative", exact(negative, [](X a) { return -a; }),
       {REFUSES(TypeError, "bool", -bools({2}))}},
    Op{"relu", exact(relu, [](X a) { return a > 0 ? a : 0; }), {NO_TENSOR(relu)}},
    Op{"floor", exact(floor, [](X a) { return std::floor(a); }), {NO_TENSOR(floor)}},
    Op{"round", exact(round, [](X a) { return std::nearbyint(a); }), {NO_TENSOR(round)}},
    Op{"exp", smooth(exp, [](X a) { return std::exp(a); }), {NO_TENSOR(exp)}},
    Op{"log", smooth(log, [](X a) { return std::log(a); }, 0.2), {NO_TENSOR(log)}},
    Op{"log1p", smooth(log1p, [](X a) { return std::log(1 + a); }, -0.7), {NO_TENSOR(log1p)}},
    Op{"sqrt", smooth(sqrt, [](X a) { return std::sqrt(a); }, 0.2), {NO_TENSOR(sqrt)}},
    Op{"sin", smooth(sin, [](X a) { return std::sin(a); }, -9, 9), {NO_TENSOR(sin)}},
    Op{"cos", smooth(cos, [](X a) { return std::cos(a); }, -9, 9), {NO_TENSOR(cos)}},
    Op{"acos", smooth(acos, [](X a) { return std::acos(a); }, -0.8, 0.8), {NO_TENSOR(acos)}},
    Op{"tanh", smooth(tanh, [](X a) { return std::tanh(a); }), {NO_TENSOR(tanh)}},
    Op{"sigmoid", smooth(sigmoid, [](X a) { return 1 / (1 + std::exp(-a)); }),
       {NO_TENSOR(sigmoid)}},
    Op{"leaky_relu", leaky_relu_sample,
       {REFUSES(ValueError, "negative_slope must be finite", leaky_relu(floats({2}), NAN))}},
    Op{"gelu", gelu_sample, {NO_TENSOR(gelu)}},
    Op{"silu", smooth(silu, [](X a) { return a / (1 + std::exp(-a)); }, -6, 6), {NO_TENSOR(silu)}},
    Op{"softplus", softplus_sample,
       {NO_TENSOR(softplus),
        REFUSES(ValueError, "beta must not be 0", softplus(floats({2}), {.beta = 0})),
        REFUSES(ValueError, "beta must be finite", softplus(floats({2}), {.beta = INFINITY})),
        REFUSES(ValueError, "must not be NaN", softplus(floats({2}), {.threshold = NAN}))}},
    Op{"isfinite", predicate(isfinite, [](X a) -> X { return a - a == 0; }), {NO_TENSOR(isfinite)}},
    Op{"isnan", predicate(isnan, [](X a) -> X { return std::isnan(a); }), {NO_TENSOR(isnan)}},
    Op{"astype", astype_sample, {REFUSES(ValueError, "is missing", astype(none, int32))}},

    Op{"add", arithmetic(add, [](X a, X b) { return a + b; }),
       {NO_BROADCAST(add),
        REFUSES(ValueError, "does not fit int32", astype(ints({2}), int32) + huge)}},
    Op{"subtract", arithmetic(subtract, [](X a, X b) { return a - b; }),
       {NO_BROADCAST(subtract), REFUSES(TypeError, "bool", bools({2}) - bools({2}))}},
    Op{"multiply", arithmetic(multiply, [](X a, X b) { return a * b; }), {NO_BROADCAST(multiply)}},
    Op{"divide", divide_sample, {NO_BROADCAST(divide)}},
    Op{"floor_divide", floored(floor_divide, [](X a, X b) { return std::floor(a / b); }),
       {NO_BROADCAST(floor_divide), REFUSES(TypeError, "bool", floor_divide(bools({2}), true)),
        REFUSES(ValueError, "cannot be divided by 0", floor_divide(1, ints({2})))}},
    Op{"remainder", floored(remainder, [](X a, X b) { return a - b * std::floor(a / b); }),
       {NO_BROADCAST(remainder), REFUSES(TypeError, "bool", bools({2}) % true),
        REFUSES(ValueError, "cannot be divided by 0", ints({2}) % 0)}},
    Op{"atan2", atan2_sample, {NO_BROADCAST(atan2)}},
    Op{"pow", pow_sample,
       {NO_BROADCAST(pow), REFUSES(ValueError, "no negative powers", pow(ints({2}), -1))}},
    Op{"maximum", arithmetic(maximum, [](X a, X b) { return a < b ? b : a; }),
       {NO_BROADCAST(maximum)}},
    Op{"minimum", arithmetic(minimum, [](X a, X b) { return a < b ? a : b; }),
       {NO_BROADCAST(minimum)}},
    Op{"clip", clip_sample, {NO_BROADCAST(clip)}},
    Op{"where", where_sample,
       {REFUSES(TypeError, "must be bool", where(floats({2}), 1, 2)),
        REFUSES(ValueError, "do not broadcast", where(bools({2}), floats({3}), 2))}},

    Op{"equal", comparison(equal, [](X a, X b) -> X { return a == b; }), {NO_BROADCAST(equal)}},
    Op{"not_equal", comparison(not_equal, [](X a, X b) -> X { return a != b; }),
       {NO_BROADCAST(not_equal)}},
    Op{"less", comparison(less, [](X a, X b) -> X { return a < b; }), {NO_BROADCAST(less)}},
    Op{"less_equal", comparison(less_equal, [](X a, X b) -> X { return a <= b; }),
       {NO_BROADCAST(less_equal)}},
    Op{"greater", comparison(greater, [](X a, X b) -> X { return a > b; }),
       {REFUSES(ValueError, "do not broadcast", ints({2}) > ints({3}))}},
    Op{"greater_equal", comparison(greater_equal, [](X a, X b) -> X { return a >= b; }),
       {REFUSES(ValueError, "do not broadcast", ints({2}) >= ints({3}))}},

    Op{"bitwise_and", bitwise(bitwise_and, [](X a, X b) -> X { return int(a) & int(b); }),
       {REFUSES(TypeError, "bools or integers", floats({2}) & bools({2}))}},
    Op{"bitwise_or", bitwise(bitwise_or, [](X a, X b) -> X { return int(a) | int(b); }),
       {REFUSES(TypeError, "bools or integers", bools({2}) | floats({2}))}},
    Op{"bitwise_invert", invert_sample, {REFUSES(TypeError, "float32", ~floats({2}))}},
};
// clang-format on

}  // namespace
}  // namespace pullback::test
