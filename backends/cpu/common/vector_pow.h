// Powers of rows of float32, with the special values of `std::pow`. They are computed in float64 as
// 2^(y log2 |x|), since the logarithm's rounding error is multiplied by y.
#pragma once

#include "backends/cpu/common/vector_forms.h"

namespace pullback::cpu {

/// log2(2^n (1 + f)), by a minimax fit that is within a relative 4e-12.
PULLBACK_INLINE Doubles log2_of_parts(Doubles n, Doubles f) {
  constexpr std::array fit{2.88539008179013, 0.961796673317135, 0.577083588772096,
                           0.411672508430461, 0.340733886325718};
  const Doubles s = f / (f + 2);
  return n + s * polynomial(s * s, fit);
}

/// 2^t, by a minimax fit that is within a relative 2e-9.
PULLBACK_INLINE Doubles exp2_for_float32(Doubles t) {
  constexpr std::array fit{
      1.0,           0.693147202876, 0.240226479126, 0.055503324208, 0.009618437317, 0.001339889574,
      0.000153534258};
  constexpr double limit = 200;  // Beyond this, 2^t rounds to 0 or to inf in float32.
  constexpr double shift = FloatFormat<double>::integer_shift;
  t = t > limit ? broadcast(limit) : t;
  t = t < -limit ? broadcast(-limit) : t;
  const Doubles shifted = t + shift;
  return polynomial(t - (shifted - shift), fit) * shifted_power_of_two(shifted);
}

/// x^y, from 2^(y log2 |x|).
PULLBACK_INLINE Floats with_sign_and_special_values(Floats power, Floats x, Floats y) {
  power = y == 0 || magnitude(x) == 1 ? broadcast(1.F) : power;
  const auto is_whole = VectorRounding::down(y) == y;
  const auto is_odd = is_whole && VectorRounding::down(y / 2) != y / 2;
  const auto sign = bits_as<Vec<int32_t>>(x) & is_odd & INT32_MIN;
  const auto has_no_value = x < 0 && x > -INFINITY && !is_whole;
  return has_no_value ? broadcast(NAN) : bits_as<Floats>(bits_as<Vec<int32_t>>(power) | sign);
}

/// Calls `emit(i, power, count)` with each vector of x[i]^y[i]. A vector's whole chain of steps is
/// too long for the processor to overlap with the next one's, so each stage runs over a block of
/// them.
template <class Emit>
void pow_row(FloatRow x, FloatRow y, int64_t size, Emit emit) {
  constexpr int64_t block = 16, width = lanes<float>;
  for (int64_t first = 0; first < size; first += block * width) {
    const int64_t end = std::min(size, first + block * width);
    Floats n[block], f[block];
    Doubles low[block], high[block];  // y log2 |x|, for each half of the lanes
    for (int64_t i = first, v = 0; i < end; i += width, ++v) {
      const Floats base = magnitude(x.load(i, size - i));
      const auto [exponent, fraction] = split_exponent(base);
      const Floats special = base == 0 ? broadcast(-INFINITY) : base;
      n[v] = base > 0 && base < INFINITY ? exponent : special;
      f[v] = fraction;
    }
    for (int64_t i = first, v = 0; i < end; i += width, ++v) {
      const Floats exponent = y.load(i, size - i);
      low[v] = half_as_doubles<0>(exponent) *
               log2_of_parts(half_as_doubles<0>(n[v]), half_as_doubles<0>(f[v]));
      high[v] = half_as_doubles<1>(exponent) *
                log2_of_parts(half_as_doubles<1>(n[v]), half_as_doubles<1>(f[v]));
    }
    for (int64_t i = first, v = 0; i < end; i += width, ++v) {
      const int64_t left = size - i;
      const Floats power = as_floats(exp2_for_float32(low[v]), exp2_for_float32(high[v]));
      emit(i, with_sign_and_special_values(power, x.load(i, left), y.load(i, left)), left);
    }
  }
}

/// The same with one exponent for the whole row. The commonest exponents have quicker formulas.
template <class Emit>
void pow_row(FloatRow x, float y, int64_t size, Emit emit) {
  const auto apply = [=](auto formula) {
    each_vector<float>(size,
                       [=](int64_t i, auto count) { emit(i, formula(x.load(i, count)), count); });
  };
  if (y == 2) return apply([](Floats a) { return a * a; });
  if (y == 1) return apply([](Floats a) { return a; });
  if (y == -1) return apply([](Floats a) { return 1 / a; });
  if (y == 0.5F)
    return apply([](Floats a) { return magnitude(a == -INFINITY ? a : vector_sqrt(a)); });
  pow_row(x, FloatRow{&y, 0}, size, emit);
}

}  // namespace pullback::cpu
