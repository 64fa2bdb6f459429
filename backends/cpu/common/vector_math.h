// exp, log and sqrt of vectors, to a few units in the last place and exact at 0, inf and NaN.
#pragma once

#include <limits>
#include <numbers>

#include "backends/cpu/common/vector.h"

namespace pullback::cpu {

template <class T>
struct FloatFormat {
  static constexpr bool is_float32 = sizeof(T) == 4;
  static constexpr int fraction_bits = is_float32 ? 23 : 52;
  static constexpr int exponent_bias = is_float32 ? 127 : 1023;
  /// ln 2 in two parts, of which the first is short enough to multiply by any exponent exactly.
  static constexpr T ln2_high = 0.693359375, ln2_low = -2.1219444005469058277e-4;
  /// Adding a small whole number to this puts it in the low bits, which converts it to an integer.
  static constexpr T integer_shift = is_float32 ? 0x1.8p23 : 0x1.8p52;
};

template <class V, class T = ElementOf<V>>
PULLBACK_INLINE V vector_sqrt(V x) {
  return each_lane(x, [](T lane) { return std::sqrt(lane); });
}

/// The estimate below cannot handle 0 or subnormals, and this bound keeps well clear of them.
inline constexpr double min_for_inverse_three_quarters = 1e-30;

/// x^(-3/4), where x is NaN or at least that bound.
template <class V, class T = ElementOf<V>>
PULLBACK_INLINE V vector_inverse_three_quarters(V x) {
#ifdef __AVX2__
  if constexpr (FloatFormat<T>::is_float32) {
    // u is the processor's estimate of x^(-1/4). With error = 1 - x u^4, the answer is
    // u^3 (1 - error)^(-3/4), whose series begins u^3 (1 + 3/4 error + 21/32 error^2).
#ifdef __AVX512F__
    const V u = _mm512_maskz_rsqrt14_ps(0xffff, x * _mm512_maskz_rsqrt14_ps(0xffff, x));
#else
    const V u = _mm256_rsqrt_ps(x * _mm256_rsqrt_ps(x));
#endif
    const V square = u * u, cube = square * u, error = 1 - x * square * square;
    const V result = cube + cube * error * (3.F / 4 + 21.F / 32 * error);
    return x == std::numeric_limits<T>::infinity() ? V{} : result;
  }
#endif
  const V root = vector_sqrt(x);
  return 1 / (root * vector_sqrt(root));
}

/// 2^n, from the whole number n plus `integer_shift`.
template <class V, class T = ElementOf<V>>
PULLBACK_INLINE V shifted_power_of_two(V shifted) {
  using F = FloatFormat<T>;
  using Bits = Vec<std::make_unsigned_t<SameSizeInt<T>>>;
  return bits_as<V>((bits_as<Bits>(shifted) + F::exponent_bias) << F::fraction_bits);
}

/// Writes x as n ln 2 + r, so that e^x = 2^n e^r, and takes e^r from its Taylor series.
template <class V, class T = ElementOf<V>>
PULLBACK_INLINE V vector_exp(V x) {
  using F = FloatFormat<T>;
  constexpr T limit = F::is_float32 ? 105 : 750;  // Beyond this, e^x rounds to 0 or to inf.
  const V capped = x > limit ? broadcast(limit) : x;
  x = x < -limit ? broadcast(-limit) : capped;
  const V n = VectorRounding::nearest(x * std::numbers::log2e_v<T>);
  const V r = x - n * F::ln2_high - n * F::ln2_low;

  constexpr int degree = F::is_float32 ? 7 : 13;  // For |r| <= ln(2) / 2, later terms round away.
  double coefficient = 1;
  PULLBACK_UNROLL
  for (int k = 2; k <= degree; ++k) coefficient /= k;
  V series = broadcast(static_cast<T>(coefficient));
  PULLBACK_UNROLL
  for (int k = degree; k > 0; --k) series = series * r + static_cast<T>(coefficient *= k);

  // 2^n is applied as two factors, since it may be out of range when the result is not.
  const V half = VectorRounding::down(n / 2);
  return series * shifted_power_of_two(half + F::integer_shift) *
         shifted_power_of_two(n - half + F::integer_shift);
}

/// The n and f for which a positive, finite x is 2^n (1 + f), with 1 + f in [sqrt(1/2), sqrt(2)).
template <class V, class T = ElementOf<V>>
PULLBACK_INLINE std::pair<V, V> split_exponent(V x) {
  using F = FloatFormat<T>;
  using Word = std::make_unsigned_t<SameSizeInt<T>>;
  constexpr int boost = 54;  // Times 2^54, a subnormal of either type is a normal number.
  const auto subnormal = x < std::numeric_limits<T>::min();
  const V normal = subnormal ? x * T(int64_t{1} << boost) : x;
  // This offset makes the exponent field step up at sqrt(2) times a power of two.
  const auto sqrt_half = bits_as<Word>(std::numbers::sqrt2_v<T> / 2);
  const auto bits = bits_as<Vec<Word>>(normal) + (bits_as<Word>(T{1}) - sqrt_half);
  const V biased =
      bits_as<V>((bits >> F::fraction_bits) + bits_as<Word>(F::integer_shift)) - F::integer_shift;
  const V n = biased -
              (subnormal ? broadcast<T>(F::exponent_bias + boost) : broadcast<T>(F::exponent_bias));
  return {n, bits_as<V>((bits & ((Word{1} << F::fraction_bits) - 1)) + sqrt_half) - 1};
}

/// Writes x as 2^n (1 + f), and takes ln(1 + f) = 2 atanh(f / (f + 2)) from its series.
template <class V, class T = ElementOf<V>>
PULLBACK_INLINE V vector_log(V x) {
  using F = FloatFormat<T>;
  using Limits = std::numeric_limits<T>;
  const auto [n, f] = split_exponent(x);
  const V s = f / (f + 2), square = s * s;
  constexpr int degree = F::is_float32 ? 9 : 21;
  V series{};
  PULLBACK_UNROLL
  for (int k = degree; k > 1; k -= 2) series = (series + T{2} / T(k)) * square;
  const V result = n * F::ln2_high + (f - (s * (f - series) - n * F::ln2_low));

  const V not_zero = x < 0 ? broadcast(Limits::quiet_NaN()) : x;
  const V special = x == 0 ? broadcast(-Limits::infinity()) : not_zero;
  return x > 0 && x < Limits::infinity() ? result : special;
}

}  // namespace pullback::cpu
