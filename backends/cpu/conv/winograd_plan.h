// How Winograd's method cuts a pass, lays out what it transforms, and estimates its cost.
#pragma once

#include <vector>

#include "backends/cpu/conv/winograd_products.h"

namespace pullback::cpu::winograd {

inline constexpr int window_taps = 9;

/// The distance between components of `size` vectors. Being an odd number of cache lines, it keeps
/// the 36 components in different cache sets.
inline int64_t component_pitch(int64_t size) {
  constexpr int64_t line = cache_line_bytes / vector_bytes;
  return (ceil_div(size, line) | 1) * line;
}

/// How a pass is cut into strips, bands of strips, and panels.
struct Plan {
  explicit Plan(const Pass& pass) : pass(pass) {
    // Each transformed weight is read once per band, so a band needs many tiles. Beyond that, it
    // grows only as far as its transformed pixels fit the L2 cache.
    constexpr int64_t min_band_tiles = 36, max_band_tiles = 60, band_bytes = 256 << 10;
    const int64_t fitting = band_bytes / (components * input_vectors * vector_bytes);
    const int64_t target = std::clamp(fitting, min_band_tiles, max_band_tiles);
    const int64_t dilation = pass.x.dilation, spans = ceil_div(pass.x.out, tile_outputs * dilation);
    const int64_t strip_spans = ceil_div(spans, ceil_div(spans * dilation, target));
    strip_columns = std::min(strip_spans * tile_outputs * dilation, pass.x.out);
    strips_per_row = ceil_div(pass.x.out, strip_columns);
    strips = pass.slices() * tile_rows * strips_per_row;
    const int64_t strip_tiles = tiles_along(strip_columns, dilation);
    bands = ceil_div(strips, std::max<int64_t>((target + strip_tiles / 2) / strip_tiles, 1));
    band_tiles = ceil_div(strips, bands) * strip_tiles;
    pixels_pitch = component_pitch(input_vectors * band_tiles);
    outputs_pitch = component_pitch(panel_vectors * band_tiles);
  }

  /// Lists the strips of a band, and returns their number of tiles.
  int64_t list_strips(int64_t band, std::vector<Strip>& list) const {
    const Range own = nth_part(strips, bands, band);
    const int64_t dilation = pass.y.dilation;
    int64_t count = 0;
    list.clear();
    for (int64_t i = own.begin; i < own.end; ++i) {
      const int64_t left = i % strips_per_row * strip_columns, row = i / strips_per_row % tile_rows;
      const Range columns{left, std::min(left + strip_columns, pass.x.out)};
      list.push_back({.slice = i / strips_per_row / tile_rows,
                      .row = row / dilation * tile_outputs * dilation + row % dilation,
                      .columns = columns,
                      .tiles = tiles_along(columns.size(), pass.x.dilation)});
      count += list.back().tiles;
    }
    return count;
  }

  /// Whichever side is smaller is transformed once and shared by all threads: the image or the
  /// weights. The other is transformed piece by piece, by the task that uses the piece.
  bool shares_pixels() const {
    constexpr int64_t max_tiles_per_output = 2;  // Near a tie, sharing pixels spares partial sums.
    return tiles <= max_tiles_per_output * pass.outputs;
  }

  /// Rough costs, in vector multiplications: the transforms of a vector of channels for one tile,
  /// and the transform of a vector of weights.
  static constexpr double tile_cost = 300, weight_cost = 200;
  double cost() const {
    const auto weights = static_cast<double>(inputs * output_vectors);
    const double per_tile =
        components * weights + tile_cost * static_cast<double>(input_vectors + output_vectors);
    return static_cast<double>(tiles) * per_tile + weight_cost * weights;
  }
  double direct_cost() const {
    constexpr double unfolding_cost = 1.15;  // Its copies add about this much.
    return unfolding_cost * static_cast<double>(pass.slices() * pass.y.out * pass.x.out) *
           static_cast<double>(inputs * window_taps * pass.outputs) / width;
  }
  double ns_per_group() const { return cost() * width * ns_per_multiply_add; }

  const Pass& pass;
  int64_t inputs = pass.inputs * pass.z.taps;
  int64_t input_vectors = ceil_div(inputs, width), output_vectors = ceil_div(pass.outputs, width);
  int64_t panels = ceil_div(output_vectors, panel_vectors);
  int64_t tile_rows = tiles_along(pass.y.out, pass.y.dilation);
  int64_t tiles = pass.slices() * tile_rows * tiles_along(pass.x.out, pass.x.dilation);
  int64_t strip_columns, strips_per_row, strips, bands, band_tiles;

  // The layouts of what is transformed, in vectors.
  int64_t pixels_pitch;   // a band's pixels:   [component, vector of inputs, tile]
  int64_t outputs_pitch;  // a band's panel:    [component, vector of outputs, tile]
  int64_t weights_pitch = component_pitch(inputs * panel_vectors);  // [component, input, vector]
};

}  // namespace pullback::cpu::winograd
