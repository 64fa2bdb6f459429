// float32 vector forms of the elementwise ops whose formulas call the maths library, which the
// compiler cannot vectorise. No lane's result depends on another lane.
#pragma once

#include <array>

#include "backends/cpu/common/vector_math.h"
#include "core/kernels/elementwise.h"

namespace pullback::cpu {

using Floats = Vec<float>;
using Doubles = Vec<double>;

/// c[0] + c[1] x + c[2] x^2 + ...
template <class V, size_t Count>
PULLBACK_INLINE V polynomial(V x, const std::array<ElementOf<V>, Count>& c) {
  V sum = broadcast(c[Count - 1]);
  PULLBACK_UNROLL
  for (size_t i = Count - 1; i > 0; --i) sum = sum * x + c[i - 1];
  return sum;
}

PULLBACK_INLINE Floats magnitude(Floats x) {
  return bits_as<Floats>(bits_as<Vec<int32_t>>(x) & INT32_MAX);
}

/// The lower or upper half of the lanes, in float64.
template <int Half>
PULLBACK_INLINE Doubles half_as_doubles(Floats x) {
  const auto all = __builtin_convertvector(x, Vec<double, lanes<float>>);
  return bits_as<std::array<Doubles, 2>>(all)[Half];
}

/// The inverse of that, which rounds.
PULLBACK_INLINE Floats as_floats(Doubles low, Doubles high) {
  return __builtin_convertvector(bits_as<Vec<double, lanes<float>>>(std::array{low, high}), Floats);
}

/// Consecutive floats or, with a stride of 0, one float repeated.
struct FloatRow {
  /// A vector from element i on, with at most `count` elements.
  PULLBACK_INLINE Floats load(int64_t i, int64_t count) const {
    return stride == 0 ? broadcast(*data) : cpu::load(data + i, count);
  }

  const float* data;
  int64_t stride;
};

// ---- The parts of the activations ----

/// The counterpart for vectors of `ScalarMath` in core/kernels/elementwise.h.
struct VectorMath {
  PULLBACK_INLINE static Floats logistic(Floats x) { return 1 / (1 + vector_exp(-x)); }
  PULLBACK_INLINE static Floats normal_pdf(Floats x) {
    return vector_exp(x * x / -2) *
           (std::numbers::inv_sqrtpi_v<float> / std::numbers::sqrt2_v<float>);
  }
  /// The tail beyond |x| is e^(-x^2 / 2) t P(1 - t), with t = 3 / (|x| + 3). P is a minimax fit, to
  /// a relative 5e-8 wherever float32 can hold the tail.
  PULLBACK_INLINE static Floats normal_cdf(Floats x) {
    constexpr std::array fit{0.5F,           -0.696828985F,  0.356401905F,    0.0685885569F,
                             -0.0854750323F, -0.0380916902F, -0.00115963911F, 0.0521454312F,
                             -0.0226244263F};
    const Floats t = 3 / (magnitude(x) + 3);
    const Floats tail = vector_exp(x * x / -2) * (t * polynomial(1 - t, fit));
    return x < 0 ? tail : 1 - tail;
  }
};

// ---- Ops of one array ----

PULLBACK_INLINE Floats vector_form(op::exp, Floats x) { return vector_exp(x); }
PULLBACK_INLINE Floats vector_form(op::log, Floats x) { return vector_log(x); }
PULLBACK_INLINE Floats vector_form(op::sigmoid, Floats x) { return VectorMath::logistic(x); }
PULLBACK_INLINE Floats vector_form(op::silu, Floats x) { return VectorMath::logistic(x) * x; }
PULLBACK_INLINE Floats vector_form(op::gelu, Floats x) { return VectorMath::normal_cdf(x) * x; }
PULLBACK_INLINE Floats vector_form(op::gelu_tanh, Floats x) {
  return gelu_gate<float, VectorMath>(x) * x;
}

/// Near 0, the formula 1 - 2 / (e^2x + 1) would cancel, so the Taylor series is used up to x^11.
PULLBACK_INLINE Floats vector_form(op::tanh, Floats x) {
  constexpr float max_square_for_series = 0.16F;  // Below this, later terms are under an ulp.
  constexpr std::array terms{-1.F / 3, 2.F / 15, -17.F / 315, 62.F / 2835, -1382.F / 155925};
  const Floats square = x * x, series = x + x * square * polynomial(square, terms);
  return square < max_square_for_series ? series : 1 - 2 / (vector_exp(2 * x) + 1);
}

PULLBACK_INLINE Floats vector_form(op::softplus f, Floats x) {
  const auto beta = static_cast<float>(f.factor);
  const Floats z = x * beta, small = vector_exp(-magnitude(z)), sum = 1 + small;
  const Floats log1p = vector_log(sum) + (small - (sum - 1)) / sum;  // undoes the sum's rounding
  return z > static_cast<float>(f.threshold) ? x : (z > 0 ? x : Floats{}) + log1p / beta;
}

// ---- Their gradients ----

PULLBACK_INLINE Floats vector_form(op::gelu_grad, Floats g, Floats x) {
  return (VectorMath::normal_cdf(x) + VectorMath::normal_pdf(x) * x) * g;
}
PULLBACK_INLINE Floats vector_form(op::gelu_tanh_grad, Floats g, Floats x) {
  return gelu_tanh_slope<float, VectorMath>(x) * g;
}
PULLBACK_INLINE Floats vector_form(op::silu_grad, Floats g, Floats x) {
  return silu_slope<VectorMath>(x) * g;
}
PULLBACK_INLINE Floats vector_form(op::softplus_grad f, Floats g, Floats x) {
  const Floats z = x * static_cast<float>(f.factor);
  return z > static_cast<float>(f.threshold) ? g : VectorMath::logistic(z) * g;
}

/// Whether Op has a vector form for elements of type T, with these types of arguments.
template <class Op, class T, class... Arguments>
concept HasVectorForm = std::is_same_v<T, float> && requires(Arguments... x) {
  vector_form(Op{}, x...);
};

}  // namespace pullback::cpu
