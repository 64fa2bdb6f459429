// Scales vectors to unit length: one pass over a tile for its sums, and one for its results.
#include "core/kernels/vector_norm.h"

#include "backends/cpu/common/axis_tiles.h"

namespace pullback::cpu {
namespace {

struct Sums {
  Sums operator+(const Sums& b) const { return {squares + b.squares, products + b.products}; }
  Sums across_lanes() const { return {squares.across_lanes(), products.across_lanes()}; }

  Wide<float> squares, products;
};

template <bool IsGradient, class Tile>
[[gnu::noinline]] void compute(const Tile& tile, const float* x, const float* g, float* out,
                               double eps) {
  const int64_t ahead = tile.ahead();
  const auto wide = [ahead](const float* from, int64_t count) {
    prefetch(from + ahead, 1);
    return Wide<float>::of(load(from, count));
  };
  Sums sums[max_columns];
  if constexpr (IsGradient) {
    tile.sums(sums, [=](int64_t at, int64_t count, int64_t) {
      const Wide<float> values = wide(x + at, count);
      return Sums{values * values, values * wide(g + at, count)};
    });
  } else {
    Wide<float> squares[max_columns];
    tile.sums(squares, [=](int64_t at, int64_t count, int64_t) {
      const Wide<float> values = wide(x + at, count);
      return values * values;
    });
    for (int64_t column = 0; column < tile.columns(); ++column)
      sums[column] = {squares[column], {}};
  }

  Wide<float> scales[max_columns], radials[max_columns];
  for (int64_t column = 0; column < tile.columns(); ++column) {
    const Sums& own = sums[column];
    for (int i = 0; i < lanes<float>; ++i) {
      const auto factors = NormalizeFactors::of(own.squares.lane(i), own.products.lane(i), eps);
      scales[column].set(i, factors.scale);
      radials[column].set(i, factors.radial);
    }
  }
  tile.each([=, scale = &scales[0], radial = &radials[0]](int64_t at, int64_t count,
                                                          int64_t column) {
    const Wide<float> values = wide(x + at, count);
    const Wide<float> result = IsGradient
                                   ? wide(g + at, count) * scale[column] - values * radial[column]
                                   : values * scale[column];
    prefetch(out + at + ahead, 1);
    store(out + at, result.rounded(), count);
  });
}

}  // namespace

void run(const Normalize& k) {
  each_axis_tile(k.axis, k.x, k.g, k.out, [&](const auto& tile, auto... arrays) {
    if (k.g != nullptr) return compute</*IsGradient=*/true>(tile, arrays..., k.eps);
    compute</*IsGradient=*/false>(tile, arrays..., k.eps);
  });
}

}  // namespace pullback::cpu
