// Elementwise kernels. Each op is named in a list below and has its formula in `namespace op`,
// which all back ends share.
#pragma once

#include "core/elements.h"
#include "pullback/error.h"

namespace pullback::kernel {

// clang-format off
#define PULLBACK_UNARY_OPS(X)                                                              \
  X(negative) X(abs) X(invert) X(floor) X(round) X(exp) X(log) X(log1p) X(sqrt) X(sin)     \
  X(cos) X(acos) X(isfinite) X(isnan) X(relu) X(leaky_relu) X(tanh) X(sigmoid) X(gelu)     \
  X(gelu_tanh) X(silu) X(softplus)
#define PULLBACK_BINARY_OPS(X)                                                             \
  X(add) X(subtract) X(multiply) X(divide) X(floor_divide) X(remainder) X(pow) X(atan2)    \
  X(maximum) X(minimum) X(equal) X(not_equal) X(less) X(less_equal) X(bitwise_and)         \
  X(bitwise_or) X(abs_grad) X(sin_grad) X(cos_grad) X(pow_grad) X(relu_grad)               \
  X(leaky_relu_grad) X(tanh_grad) X(sigmoid_grad) X(gelu_grad) X(gelu_tanh_grad)           \
  X(silu_grad) X(softplus_grad)
// clang-format on
#define PULLBACK_ENUMERATOR(name) name,
enum class UnaryOp { PULLBACK_UNARY_OPS(PULLBACK_ENUMERATOR) };
enum class BinaryOp { PULLBACK_BINARY_OPS(PULLBACK_ENUMERATOR) };
#undef PULLBACK_ENUMERATOR

/// The plain numbers that some formulas read.
struct OpConstants {
  double factor = 0;     // leaky_relu's negative slope, softplus's beta, or pow_grad's exponent
  double threshold = 0;  // softplus's
};

/// out[i] = op(in[i]) for i below `size`. `dtype` is that of `in`, and is any that the op takes.
struct Unary {
  UnaryOp op;
  DType dtype;
  int64_t size;
  const void* in;
  void* out;
  OpConstants constants{};
};

/// out = op(a, b), where `out` is dense and the loop holds the strides of a, then of b. On its last
/// axis each stride is 0 or 1. `dtype` is that of both operands, and is any that the op takes.
struct Binary {
  BinaryOp op;
  DType dtype;
  Loop<2> loop;
  const void *a, *b;
  void* out;
  OpConstants constants{};
  bool a_on_host = false, b_on_host = false;  // for a plain number, which a GPU gets by value
};

/// An integer as unsigned, for which C++ defines overflow to wrap around. A float is unchanged.
template <class T>
PULLBACK_INLINE auto wrapping(T x) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<std::make_unsigned_t<T>>(x);
  } else {
    return x;
  }
}

/// base^exponent. Integers use repeated squaring, and their exponent is not negative.
template <class T>
PULLBACK_INLINE T power(T base, T exponent) {
  if constexpr (is_real<T>) {
    return exponent == 2 ? base * base : exponent == 1 ? base : std::pow(base, exponent);
  } else {
    auto result = wrapping(T{1}), factor = wrapping(base);
    for (; exponent > 0; exponent /= 2, factor *= factor) result *= exponent % 2 ? factor : 1;
    return result;
  }
}

/// Python's `a % b`, which has the sign of b. For integers, it is 0 if b is.
template <class T>
PULLBACK_INLINE T floored_remainder(T a, T b) {
  T rest = 0;
  if constexpr (is_real<T>) {
    rest = std::fmod(a, b);
    if (rest == 0) return std::copysign(rest, b);
  } else if (b != 0 && b != -1) {  // The smallest integer % -1 would trap.
    rest = a % b;
  }
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

/// The floor of the exact quotient, so that 1 // 0.1 is 9 although 1 / 0.1 rounds to 10. For
/// integers it wraps around, and is 0 if b is.
template <class T>
PULLBACK_INLINE T floored_quotient(T a, T b) {
  if constexpr (is_real<T>) {
    const T rounded = a / b, whole = std::floor(rounded);
    if (whole != rounded) return whole;
    const T excess = std::fma(-whole, b, a);  // NaN if b is 0, or if either is infinite
    const bool rounded_up = b > 0 ? excess < 0 : excess > 0;
    return rounded_up ? whole - 1 : whole;
  } else {
    if (b == 0 || b == -1) return wrapping(a) * wrapping(b);
    return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
  }
}

/// The functions that the activations are made of. The CPU has a counterpart for vectors.
struct ScalarMath {
  template <class T>
  PULLBACK_INLINE static T logistic(T x) {
    return 1 / (1 + std::exp(-x));
  }
  template <class T>
  PULLBACK_INLINE static T normal_cdf(T x) {
    return std::erfc(x * T(-0.70710678118654752440)) / 2;
  }
  template <class T>
  PULLBACK_INLINE static T normal_pdf(T x) {
    return std::exp(x * x / -2) * T(0.39894228040143267794);
  }
};

/// gelu's approximation with tanh is x * sigmoid(gelu_linear * x + gelu_cubic * x^3).
inline constexpr double gelu_linear = 1.59576912160573071176, gelu_cubic = 0.044715 * gelu_linear;

/// That sigmoid, which stands in for the normal distribution function. V is T or a vector of it.
template <class T, class Math = ScalarMath, class V>
PULLBACK_INLINE V gelu_gate(V x) {
  return Math::logistic(x * (T(gelu_linear) + T(gelu_cubic) * x * x));
}

template <class T, class Math = ScalarMath, class V>
PULLBACK_INLINE V gelu_tanh_slope(V x) {
  // Multiplied in this order, a gate that is exactly 0 or 1 never meets an x^3 that overflows.
  const V gate = gelu_gate<T, Math>(x), bump = gate * (1 - gate) * x;
  return gate + T(gelu_linear) * bump + T(3 * gelu_cubic) * (bump * x * x);
}

template <class Math = ScalarMath, class V>
PULLBACK_INLINE V silu_slope(V x) {
  const V gate = Math::logistic(x);
  return gate * (1 + x * (1 - gate));
}

/// log(1 + e^(beta x)) / beta, in a form that cannot overflow, or x if beta x is above `threshold`.
template <class T>
PULLBACK_INLINE T soft_ramp(T x, T beta, T threshold) {
  const T z = x * beta;
  return z > threshold ? x : (z > 0 ? x : 0) + std::log1p(std::exp(-std::fabs(z))) / beta;
}

/// One function object for each UnaryOp and BinaryOp, whose `takes<T>` tells whether it is defined
/// for elements of type T. Each line is: name, `takes<T>`, result type, parameters, formula.
namespace op {
#define PULLBACK_OP(name, condition, Result, parameters, expression) \
  struct name : OpConstants {                                        \
    template <class T>                                               \
    static constexpr bool takes = condition;                         \
    template <class T>                                               \
    PULLBACK_INLINE Result operator() parameters const {             \
      return static_cast<Result>(expression);                        \
    }                                                                \
  }
PULLBACK_OP(negative, is_number<T>, T, (T x), -wrapping(x));
PULLBACK_OP(abs, is_number<T>, T, (T x), x <= 0 ? 0 - wrapping(x) : wrapping(x));
PULLBACK_OP(invert, !is_real<T>, T, (T x), x ^ static_cast<T>(-1));
PULLBACK_OP(floor, is_real<T>, T, (T x), std::floor(x));
PULLBACK_OP(round, is_real<T>, T, (T x), std::rint(x));
PULLBACK_OP(exp, is_real<T>, T, (T x), std::exp(x));
PULLBACK_OP(log, is_real<T>, T, (T x), std::log(x));
PULLBACK_OP(log1p, is_real<T>, T, (T x), std::log1p(x));
PULLBACK_OP(sqrt, is_real<T>, T, (T x), std::sqrt(x));
PULLBACK_OP(sin, is_real<T>, T, (T x), std::sin(x));
PULLBACK_OP(cos, is_real<T>, T, (T x), std::cos(x));
PULLBACK_OP(acos, is_real<T>, T, (T x), std::acos(x));
PULLBACK_OP(isfinite, is_real<T>, bool, (T x), std::fabs(x) < static_cast<T>(INFINITY));
PULLBACK_OP(isnan, is_real<T>, bool, (T x), x != x);
PULLBACK_OP(relu, is_number<T>, T, (T x), x < 0 ? 0 : x);
PULLBACK_OP(leaky_relu, is_real<T>, T, (T x), x > 0 ? x : x * T(factor));
PULLBACK_OP(tanh, is_real<T>, T, (T x), std::tanh(x));
PULLBACK_OP(sigmoid, is_real<T>, T, (T x), ScalarMath::logistic(x));
PULLBACK_OP(gelu, is_real<T>, T, (T x), ScalarMath::normal_cdf(x) * x);
PULLBACK_OP(gelu_tanh, is_real<T>, T, (T x), gelu_gate<T>(x) * x);
PULLBACK_OP(silu, is_real<T>, T, (T x), ScalarMath::logistic(x) * x);
PULLBACK_OP(softplus, is_real<T>, T, (T x), soft_ramp(x, T(factor), T(threshold)));

PULLBACK_OP(add, is_number<T>, T, (T a, T b), wrapping(a) + wrapping(b));
PULLBACK_OP(subtract, is_number<T>, T, (T a, T b), wrapping(a) - wrapping(b));
PULLBACK_OP(multiply, is_number<T>, T, (T a, T b), wrapping(a) * wrapping(b));
PULLBACK_OP(divide, is_real<T>, T, (T a, T b), a / b);
PULLBACK_OP(floor_divide, is_number<T>, T, (T a, T b), floored_quotient(a, b));
PULLBACK_OP(remainder, is_number<T>, T, (T a, T b), floored_remainder(a, b));
PULLBACK_OP(pow, is_number<T>, T, (T a, T b), power(a, b));
PULLBACK_OP(atan2, is_real<T>, T, (T a, T b), std::atan2(a, b));
PULLBACK_OP(maximum, true, T, (T a, T b), beats<true>(b, a) ? b : a);
PULLBACK_OP(minimum, true, T, (T a, T b), beats<false>(b, a) ? b : a);
PULLBACK_OP(equal, true, bool, (T a, T b), a == b);
PULLBACK_OP(not_equal, true, bool, (T a, T b), a != b);
PULLBACK_OP(less, true, bool, (T a, T b), a < b);
PULLBACK_OP(less_equal, true, bool, (T a, T b), a <= b);
PULLBACK_OP(bitwise_and, !is_real<T>, T, (T a, T b), (a & b));
PULLBACK_OP(bitwise_or, !is_real<T>, T, (T a, T b), (a | b));

// The gradients of ops of one tensor, from the cotangent g and the op's input x or its output y.
PULLBACK_OP(abs_grad, is_real<T>, T, (T g, T x), (x > 0 ? 1 : x < 0 ? -1 : x) * g);
PULLBACK_OP(sin_grad, is_real<T>, T, (T g, T x), std::cos(x) * g);
PULLBACK_OP(cos_grad, is_real<T>, T, (T g, T x), -std::sin(x) * g);
PULLBACK_OP(pow_grad, is_real<T>, T, (T g, T x), T(factor) * power(x, T(factor - 1)) * g);
PULLBACK_OP(relu_grad, is_real<T>, T, (T g, T y), y <= 0 ? 0 : g);
PULLBACK_OP(leaky_relu_grad, is_real<T>, T, (T g, T x), x > 0 ? g : g * T(factor));
PULLBACK_OP(tanh_grad, is_real<T>, T, (T g, T y), (1 - y * y) * g);
PULLBACK_OP(sigmoid_grad, is_real<T>, T, (T g, T y), (1 - y) * y * g);
PULLBACK_OP(gelu_grad, is_real<T>, T, (T g, T x),
            (ScalarMath::normal_cdf(x) + ScalarMath::normal_pdf(x) * x) * g);
PULLBACK_OP(gelu_tanh_grad, is_real<T>, T, (T g, T x), gelu_tanh_slope<T>(x) * g);
PULLBACK_OP(silu_grad, is_real<T>, T, (T g, T x), silu_slope(x) * g);
PULLBACK_OP(softplus_grad, is_real<T>, T, (T g, T x),
            T(factor) * x > T(threshold) ? g : ScalarMath::logistic(T(factor) * x) * g);
#undef PULLBACK_OP
}  // namespace op

/// Calls `body(Op{}, T{})`, where T is the C++ type of `dtype`. Throws if Op does not take T.
template <class Op, class Body>
void with_types_of(DType dtype, Body&& body) {
  with_arithmetic(dtype, [&]<class T>(T zero) {
    if constexpr (Op::template takes<T>) {
      body(Op{}, zero);
    } else {
      throw TypeError("is not defined for ", dtype);
    }
  });
}

/// Turns a run-time op and dtype into types: calls `body(op::name{}, T{})`.
#define PULLBACK_CASE(name) \
  case decltype(which)::name: return with_types_of<op::name>(dtype, body);
template <class Body>
void with_op(UnaryOp which, DType dtype, Body&& body) {
  switch (which) { PULLBACK_UNARY_OPS(PULLBACK_CASE) }
}
template <class Body>
void with_op(BinaryOp which, DType dtype, Body&& body) {
  switch (which) { PULLBACK_BINARY_OPS(PULLBACK_CASE) }
}
#undef PULLBACK_CASE

/// Throws a TypeError unless the UnaryOp or BinaryOp is defined for `dtype`.
template <class OpEnum>
void check_dtype(OpEnum which, DType dtype) {
  with_op(which, dtype, [](auto, auto) {});
}

#define PULLBACK_ELEMENTWISE_KERNELS(X) X(Unary) X(Binary)

}  // namespace pullback::kernel
