// The register tiles of the matrix products between Winograd's transforms.
#pragma once

#include "backends/cpu/conv/winograd_tiles.h"

namespace pullback::cpu::winograd {

/// A register tile has three quarters of the vector registers, and is as wide as a panel.
inline constexpr int panel_vectors = 2, panel_outputs = panel_vectors * width;
inline constexpr int register_rows = vector_registers * 3 / 4 / panel_vectors;

/// results[tile, output] = the sum over the inputs of pixels[tile, input] * weights[input, output],
/// for `Rows` tiles. `stride` is the distance between two vectors of one tile. The hardware does
/// not foresee such steps, so this prefetches the same tiles of the next component, `ahead`.
template <int Rows, int Vectors>
[[gnu::noinline]] void multiply_tiles(const Floats* pixels, const Floats* weights, int64_t inputs,
                                      int64_t stride, int64_t ahead, Floats* results) {
  Floats sums[Rows][Vectors] = {};
  const auto add_input = [&](int lane) __attribute__((always_inline)) {
    const float* column = reinterpret_cast<const float*>(pixels) + lane;
    PULLBACK_UNROLL
    for (int64_t r = 0; r < Rows; ++r) {
      PULLBACK_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[r][v] += column[r * width] * weights[v];
    }
    weights += panel_vectors;
  };
  for (; inputs > 0; inputs -= width, pixels += stride) {
    const int count = static_cast<int>(std::min<int64_t>(inputs, width));
    prefetch<l2_cache>(pixels + ahead, Rows);
#pragma GCC unroll 1
    for (int lane = 0; lane < count; ++lane) add_input(lane);
  }
  PULLBACK_UNROLL
  for (int r = 0; r < Rows; ++r) {
    PULLBACK_UNROLL
    for (int v = 0; v < Vectors; ++v) results[v * stride + r] = sums[r][v];
  }
}

/// gradient[input, output] += the sum over the tiles of pixels[tile, input] * cotangents[tile,
/// output], for `Rows` inputs from `first_input` on.
template <int Rows, int Vectors>
[[gnu::noinline]] void add_outer_products(const Floats* pixels, uint64_t first_input,
                                          const Floats* cotangents, int64_t tiles, int64_t stride,
                                          Floats* gradient, WriteMode mode) {
  const float* rows[Rows];
  PULLBACK_UNROLL
  for (int r = 0; r < Rows; ++r) {
    const uint64_t input = first_input + r;
    rows[r] = reinterpret_cast<const float*>(pixels + input / width * stride) + input % width;
  }
  Floats* const to = gradient + first_input * panel_vectors;
  prefetch(to, int64_t{Rows} * panel_vectors);
  Floats sums[Rows][Vectors] = {};
  for (int64_t tile = 0; tile < tiles; ++tile) {
    PULLBACK_UNROLL
    for (int r = 0; r < Rows; ++r) {
      PULLBACK_UNROLL
      for (int v = 0; v < Vectors; ++v)
        sums[r][v] += rows[r][tile * width] * cotangents[v * stride + tile];
    }
  }
  PULLBACK_UNROLL
  for (int r = 0; r < Rows; ++r) {
    PULLBACK_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      Floats& total = to[r * panel_vectors + v];
      total = mode == WriteMode::add ? total + sums[r][v] : sums[r][v];
    }
  }
}

}  // namespace pullback::cpu::winograd
