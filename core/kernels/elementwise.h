// Elementwise kernels. Each op is named in a list below and has its formula in `namespace op`,
// which all back ends share.
#pragma once

#include "core/elements.h"
#include "pullback/error.h"

namespace pullback::kernel {

// clang-format off
#define PULLBACK_UNARY_OPS(X)                                                              \
  X(negative) X(abs) X(sign) X(relu) X(invert) X(floor) X(round) X(exp) X(log) X(log1p)    \
  X(sqrt) X(sin) X(cos) X(tanh) X(sigmoid) X(isfinite)
#define PULLBACK_BINARY_OPS(X)                                                             \
  X(add) X(subtract) X(multiply) X(divide) X(pow) X(maximum) X(minimum) X(where_positive)  \
  X(equal) X(not_equal) X(less) X(less_equal) X(bitwise_and) X(bitwise_or)
// clang-format on
#define PULLBACK_ENUMERATOR(name) name,
enum class UnaryOp { PULLBACK_UNARY_OPS(PULLBACK_ENUMERATOR) };
enum class BinaryOp { PULLBACK_BINARY_OPS(PULLBACK_ENUMERATOR) };
#undef PULLBACK_ENUMERATOR

/// out[i] = op(in[i]) for i below `size`. `dtype` is that of `in`, and is any that the op takes.
struct Unary {
  UnaryOp op;
  DType dtype;
  int64_t size;
  const void* in;
  void* out;
};

/// out = op(a, b), where `out` is dense and the loop holds the strides of a, then of b. On its last
/// axis each stride is 0 or 1. `dtype` is that of both operands, and is any that the op takes.
struct Binary {
  BinaryOp op;
  DType dtype;
  Loop<2> loop;
  const void *a, *b;
  void* out;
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
    return std::pow(base, exponent);
  } else {
    auto result = wrapping(T{1}), factor = wrapping(base);
    for (; exponent > 0; exponent /= 2, factor *= factor) result *= exponent % 2 ? factor : 1;
    return result;
  }
}

/// One function object for each UnaryOp and BinaryOp, whose `takes<T>` tells whether it is defined
/// for elements of type T. Each line is: name, `takes<T>`, result type, parameters, formula.
namespace op {
#define PULLBACK_OP(name, condition, Result, parameters, expression) \
  struct name {                                                      \
    template <class T>                                               \
    static constexpr bool takes = condition;                         \
    template <class T>                                               \
    PULLBACK_INLINE Result operator() parameters const {             \
      return static_cast<Result>(expression);                        \
    }                                                                \
  }
PULLBACK_OP(negative, is_number<T>, T, (T x), -wrapping(x));
PULLBACK_OP(abs, is_number<T>, T, (T x), x <= 0 ? 0 - wrapping(x) : wrapping(x));
PULLBACK_OP(sign, is_real<T>, T, (T x), x > 0 ? 1 : x < 0 ? -1 : x);
PULLBACK_OP(relu, is_number<T>, T, (T x), x < 0 ? 0 : x);
PULLBACK_OP(invert, !is_real<T>, T, (T x), x ^ static_cast<T>(-1));
PULLBACK_OP(floor, is_real<T>, T, (T x), std::floor(x));
PULLBACK_OP(round, is_real<T>, T, (T x), std::rint(x));
PULLBACK_OP(exp, is_real<T>, T, (T x), std::exp(x));
PULLBACK_OP(log, is_real<T>, T, (T x), std::log(x));
PULLBACK_OP(log1p, is_real<T>, T, (T x), std::log1p(x));
PULLBACK_OP(sqrt, is_real<T>, T, (T x), std::sqrt(x));
PULLBACK_OP(sin, is_real<T>, T, (T x), std::sin(x));
PULLBACK_OP(cos, is_real<T>, T, (T x), std::cos(x));
PULLBACK_OP(tanh, is_real<T>, T, (T x), std::tanh(x));
PULLBACK_OP(sigmoid, is_real<T>, T, (T x), 1 / (1 + std::exp(-x)));
PULLBACK_OP(isfinite, is_real<T>, bool, (T x), std::fabs(x) < static_cast<T>(INFINITY));

PULLBACK_OP(add, is_number<T>, T, (T a, T b), wrapping(a) + wrapping(b));
PULLBACK_OP(subtract, is_number<T>, T, (T a, T b), wrapping(a) - wrapping(b));
PULLBACK_OP(multiply, is_number<T>, T, (T a, T b), wrapping(a) * wrapping(b));
PULLBACK_OP(divide, is_real<T>, T, (T a, T b), a / b);
PULLBACK_OP(pow, is_number<T>, T, (T a, T b), power(a, b));
PULLBACK_OP(maximum, true, T, (T a, T b), beats<true>(b, a) ? b : a);
PULLBACK_OP(minimum, true, T, (T a, T b), beats<false>(b, a) ? b : a);
PULLBACK_OP(where_positive, is_real<T>, T, (T a, T b), b <= 0 ? 0 : a);
PULLBACK_OP(equal, true, bool, (T a, T b), a == b);
PULLBACK_OP(not_equal, true, bool, (T a, T b), a != b);
PULLBACK_OP(less, true, bool, (T a, T b), a < b);
PULLBACK_OP(less_equal, true, bool, (T a, T b), a <= b);
PULLBACK_OP(bitwise_and, !is_real<T>, T, (T a, T b), (a & b));
PULLBACK_OP(bitwise_or, !is_real<T>, T, (T a, T b), (a | b));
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
