// Sines and cosines of rows of float32, to within one unit in the last place.
#pragma once

#include "backends/cpu/common/summing.h"
#include "backends/cpu/common/vector_forms.h"

namespace pullback::cpu {

enum class Wave { sine, cosine };

/// Up to here, the multiple of pi that `wave_row` subtracts has at most 23 bits.
inline constexpr float max_reduced_angle = 0x1p23F;

template <Wave wave>
[[gnu::noinline]] Floats redo_huge_angles(Floats x, Floats result) {
  for (int i = 0; i < lanes<float>; ++i) {
    if (std::fabs(x[i]) < max_reduced_angle) continue;
    result[i] = wave == Wave::sine ? std::sin(x[i]) : std::cos(x[i]);
  }
  return result;
}

/// Calls `emit(i, result, count)` for each vector of the row.
///
/// It writes x, plus pi / 2 for the cosine, as n pi + r. The result is then sin((-1)^n r). Working
/// in float64 keeps r accurate near each zero, and the result within [-1, 1].
///
/// Both steps in one loop would be a chain too long for the processor to overlap with the next
/// vector's. So each has a loop of its own, over a block of the row.
template <Wave wave, class Emit>
PULLBACK_INLINE void wave_row(FloatRow row, int64_t size, const Emit& emit) {
  // pi in two parts, of which the first has 29 bits, so that its multiples are exact.
  constexpr double pi_high = 0x1.921fb54p1, pi_low = 1.984187159361081e-9;
  constexpr double shift = FloatFormat<double>::integer_shift;
  constexpr double phase = wave == Wave::sine ? 0 : 0.5;
  // A minimax fit of sin(r) / r up to pi / 2, to a relative 5.4e-9, which is under 0.1 ulp.
  constexpr std::array fit{0.999999994686, -0.1666665668396, 8.333025137805e-3, -1.980741864168e-4,
                           2.601902873556e-6};
  const auto reduced = [](Doubles angle) {
    const Doubles half_turns = angle * std::numbers::inv_pi;
    const Doubles shifted_n = (wave == Wave::sine ? half_turns : half_turns + phase) + shift;
    const Doubles multiple = shifted_n - shift - phase;
    const auto r = bits_as<Vec<uint64_t>>(angle - multiple * pi_high - multiple * pi_low);
    return bits_as<Doubles>(r ^ bits_as<Vec<uint64_t>>(shifted_n) << 63);
  };
  const auto sine = [&](Doubles r) { return r * polynomial(r * r, fit); };

  constexpr int64_t block_vectors = 32, block = block_vectors * lanes<float>;
  for (int64_t first = 0; first < size; first += block) {
    const int64_t length = std::min(block, size - first);
    Doubles low[block_vectors], high[block_vectors];
    Vec<int32_t> is_moderate = ~Vec<int32_t>{};
    each_vector<float>(length, [&](int64_t i, auto count) {
      const Floats x = row.load(first + i, count);
      is_moderate &= magnitude(x) < max_reduced_angle;
      low[i / lanes<float>] = reduced(half_as_doubles<0>(x));
      high[i / lanes<float>] = reduced(half_as_doubles<1>(x));
    });
    const bool has_huge = fold_lanes(is_moderate, std::bit_and())[0] == 0;
    each_vector<float>(length, [&](int64_t i, auto count) {
      Floats y = as_floats(sine(low[i / lanes<float>]), sine(high[i / lanes<float>]));
      if (has_huge) [[unlikely]]
        y = redo_huge_angles<wave>(row.load(first + i, count), y);
      emit(first + i, y, count);
    });
  }
}

}  // namespace pullback::cpu
