// exp, log and sqrt of vectors, to a few units in the last place and right at 0, inf and NaN.
#pragma once

#include <limits>
#include <numbers>

#include "backends/cpu/common/vector.h"

namespace pullback::cpu {

template <class T>
struct Format {
  static constexpr bool single = sizeof(T) == 4;
  static constexpr int fraction_bits = single ? 23 : 52, exponent_bias = single ? 127 : 1023;
  /// ln 2 in two parts, of which the first is short enough to multiply by any exponent exactly.
  static constexpr T ln2_high = 0.693359375, ln2_low = -2.1219444005469058277e-4;
  /// A small whole number that is added to this appears in the low bits.
  static constexpr T to_bits = single ? 0x1.8p23 : 0x1.8p52;
};

template <class V, class T = ElementOf<V>>
PULLBACK_INLINE V vector_sqrt(V x) {
  return each_lane(x, [](T lane) { return std::sqrt(lane); });
}

/// x^(-3/4), where x is at least 1e-30, or NaN.
template <class V, class T = ElementOf<V>>
PULLBACK_INLINE V vector_inverse_three_quarters(V x) {
#ifdef __AVX2__
  if constexpr (Format<T>::single) {
    // The processor's rough estimate of x^(-1/4), and a second-order correction to its cube.
#ifdef __AVX512F__
    const V u = _mm512_maskz_rsqrt14_ps(0xffff, x * _mm512_maskz_rsqrt14_ps(0xffff, x));
#else
    const V u = _mm256_rsqrt_ps(x * _mm256_rsqrt_ps(x));
#endif
    const V square = u * u, cube = square * u, error = 1 - x * square * square;
    const V result = cube + cube * error * (0.75F + 0.65625F * error);
    return x == std::numeric_limits<T>::infinity() ? V{} : result;
  }
#endif
  const V root = vector_sqrt(x);
  return 1 / (root * vector_sqrt(root));
}

/// x = n ln 2 + r, and e^r by its series.
template <class V, class T = ElementOf<V>>
PULLBACK_INLINE V vector_exp(V x) {
  using F = Format<T>;
  using Bits = Vec<std::make_unsigned_t<SameSizeInt<T>>>;
  constexpr T limit = F::single ? 105 : 750;
  x = x < -limit ? broadcast(-limit) : x > limit ? broadcast(limit) : x;
  const V n = VectorRounding::nearest(x * std::numbers::log2e_v<T>);
  const V r = x - n * F::ln2_high - n * F::ln2_low;

  constexpr int degree = F::single ? 7 : 13;
  double coefficient = 1;
  PULLBACK_UNROLL
  for (int k = 2; k <= degree; ++k) coefficient /= k;
  V series = broadcast(static_cast<T>(coefficient));
  PULLBACK_UNROLL
  for (int k = degree; k > 0; --k) series = series * r + static_cast<T>(coefficient *= k);

  // Two factors, since 2^n itself may be out of range when the result is not.
  const auto two_to = [](V whole) {
    return bits_as<V>((bits_as<Bits>(whole + F::to_bits) + F::exponent_bias) << F::fraction_bits);
  };
  const V half = VectorRounding::down(n / 2);
  return series * two_to(half) * two_to(n - half);
}

/// x = 2^n m with m near 1, and ln m = 2 atanh((m - 1) / (m + 1)) by its series.
template <class V, class T = ElementOf<V>>
PULLBACK_INLINE V vector_log(V x) {
  using F = Format<T>;
  using Word = std::make_unsigned_t<SameSizeInt<T>>;
  using Limits = std::numeric_limits<T>;
  const auto subnormal = x < Limits::min();
  const auto lowest = bits_as<Word>(std::numbers::sqrt2_v<T> / 2);
  const auto bits =
      bits_as<Vec<Word>>(subnormal ? x * T(0x1p54) : x) + (bits_as<Word>(T{1}) - lowest);
  const V biased = bits_as<V>((bits >> F::fraction_bits) + bits_as<Word>(F::to_bits)) - F::to_bits;
  const V n =
      biased - (subnormal ? broadcast<T>(F::exponent_bias + 54) : broadcast<T>(F::exponent_bias));
  const V f = bits_as<V>((bits & ((Word{1} << F::fraction_bits) - 1)) + lowest) - 1;

  const V s = f / (f + 2), square = s * s;
  V series{};
  PULLBACK_UNROLL
  for (int k = F::single ? 9 : 21; k > 1; k -= 2) series = (series + T{2} / T(k)) * square;
  const V result = n * F::ln2_high + (f - (s * (f - series) - n * F::ln2_low));

  const V special = x == 0  ? broadcast(-Limits::infinity())
                    : x < 0 ? broadcast(Limits::quiet_NaN())
                            : x;
  return x > 0 && x < Limits::infinity() ? result : special;
}

}  // namespace pullback::cpu
