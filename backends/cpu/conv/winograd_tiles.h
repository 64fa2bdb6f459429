// The transforms of Winograd's F(4x4, 3x3), with vectors along the channels.
//
// A tile is 4x4 outputs, which read 6x6 pixels. In one dimension, with pixels d and weights w,
//
//   outputs = A^T ((B^T d) * (G w))
//
// where B^T d and G w have six components each, and * multiplies them one by one. In two dimensions
// each matrix is applied along both axes, so a tile takes 36 multiplications instead of 144.
#pragma once

#include <array>

#include "backends/cpu/conv/pass.h"

namespace pullback::cpu::winograd {

using Floats = Vec<float>;
template <int Count>
using Line = std::array<Floats, Count>;

inline constexpr int width = lanes<float>, tile_outputs = 4, tile_pixels = 6, components = 36;

// ---- One dimension ----

/// The method interpolates a polynomial at 0, a, -a, b, -b and infinity. These a and b round
/// several times less than the usual 1 and 2, and their powers are exact in float32.
inline constexpr float a = 0.625F, b = 1.5F, aa = a * a, bb = b * b;
inline constexpr float scale_0 = 1 / (aa * bb), scale_a = 1 / (2 * aa * (aa - bb)),
                       scale_b = 1 / (2 * bb * (bb - aa));

/// B^T d
inline constexpr auto from_pixels = [](const Line<6>& d) __attribute__((always_inline)) {
  const Floats even_a = d[4] - bb * d[2], odd_a = d[3] - bb * d[1];
  const Floats even_b = d[4] - aa * d[2], odd_b = d[3] - aa * d[1];
  return Line<6>{even_a - aa * (d[2] - bb * d[0]),
                 even_a + a * odd_a,
                 even_a - a * odd_a,
                 even_b + b * odd_b,
                 even_b - b * odd_b,
                 d[5] - bb * d[3] - aa * odd_a};
};

/// G w
inline constexpr auto from_weights = [](const Line<3>& w) __attribute__((always_inline)) {
  const Floats even_a = scale_a * w[0] + scale_a * aa * w[2], odd_a = scale_a * a * w[1];
  const Floats even_b = scale_b * w[0] + scale_b * bb * w[2], odd_b = scale_b * b * w[1];
  return Line<6>{scale_0 * w[0], even_a + odd_a, even_a - odd_a,
                 even_b + odd_b, even_b - odd_b, w[2]};
};

/// A^T m
inline constexpr auto to_outputs = [](const Line<6>& m) __attribute__((always_inline)) {
  const Floats even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
  return Line<4>{m[0] + even_a + even_b, a * odd_a + b * odd_b, aa * even_a + bb * even_b,
                 m[5] + a * aa * odd_a + b * bb * odd_b};
};

/// A g, the transpose of `to_outputs`
inline constexpr auto from_cotangents = [](const Line<4>& g) __attribute__((always_inline)) {
  const Floats even_a = g[0] + aa * g[2], odd_a = g[1] + aa * g[3];
  const Floats even_b = g[0] + bb * g[2], odd_b = g[1] + bb * g[3];
  return Line<6>{
      g[0], even_a + a * odd_a, even_a - a * odd_a, even_b + b * odd_b, even_b - b * odd_b, g[3]};
};

/// G^T m, the transpose of `from_weights`
inline constexpr auto to_weight_gradients = [](const Line<6>& m) __attribute__((always_inline)) {
  const Floats even_a = scale_a * (m[1] + m[2]), even_b = scale_b * (m[3] + m[4]);
  return Line<3>{scale_0 * m[0] + even_a + even_b,
                 scale_a * a * (m[1] - m[2]) + scale_b * b * (m[3] - m[4]),
                 m[5] + aa * even_a + bb * even_b};
};

/// Applies one of the transforms above to `Count` evenly spaced vectors. It may work in place.
template <int Count, class Transform>
PULLBACK_INLINE void transform_line(const Transform& transform, const Floats* from,
                                    int64_t from_step, Floats* to, int64_t to_step) {
  Line<Count> line;
  PULLBACK_UNROLL
  for (int i = 0; i < Count; ++i) line[i] = from[i * from_step];
  const auto transformed = transform(line);
  constexpr int results = std::tuple_size_v<decltype(transformed)>;
  PULLBACK_UNROLL
  for (int i = 0; i < results; ++i) to[i * to_step] = transformed[i];
}

// ---- Between rows of an array and vectors along its channels ----

/// The offset of each lane's row in an array. A lane that has no row reads as 0.
class LaneRows {
 public:
  /// `offset(lane)` is called for the first `count` lanes, and is negative if there is no row.
  template <class Offset>
  LaneRows(int64_t count, const Offset& offset) {
    for (int lane = 0; lane < width; ++lane) {
      const int64_t own = lane < count ? offset(lane) : -1;
      exists_[lane] = own >= 0 ? -1 : 0;
      offsets_[lane] = own >= 0 ? own : lane > 0 ? offsets_[lane - 1] : 0;
    }
  }

  /// Lane l of to[i] becomes element i of row l, for i below `size`.
  PULLBACK_INLINE void read(const float* array, int64_t size, Floats* to) const {
    const Vec<int32_t> exists = exists_;
    const auto masked = [=](Floats v) {
      return bits_as<Floats>(bits_as<Vec<int32_t>>(v) & exists);
    };
    if (size < block) {
      for (int64_t i = 0; i < size; ++i) {
        Floats v;
        for (int lane = 0; lane < width; ++lane) v[lane] = array[offsets_[lane] + i];
        to[i] = masked(v);
      }
      return;
    }
    const std::array<int64_t, width> offsets = offsets_;
    for (int64_t next = 0; next < size; next += block) {
      const int64_t i = std::min(next, size - block);  // The last block may overlap the one before.
      Line<block> square;
      PULLBACK_UNROLL
      for (int j = 0; j < block; ++j) {
        square[j] = join<float>([&](int part) {
          Block values;
          memcpy(&values, array + i + offsets[part * block + j], sizeof values);
          return values;
        });
      }
      square = transposed_blocks(square);
      PULLBACK_UNROLL
      for (int j = 0; j < block; ++j) to[i + j] = masked(square[j]);
    }
  }

  /// The reverse, where only the last lanes may lack a row. Those share the last row that exists,
  /// so lanes are written in falling order, and that row's own lane comes last.
  PULLBACK_INLINE void write(const Floats* from, int64_t size, float* array) const {
    if (size < block) {
      for (int lane = width - 1; lane >= 0; --lane) {
        for (int64_t i = 0; i < size; ++i) array[offsets_[lane] + i] = from[i][lane];
      }
      return;
    }
    const std::array<int64_t, width> offsets = offsets_;
    for (int64_t next = 0; next < size; next += block) {
      const int64_t i = std::min(next, size - block);
      const auto square = transposed_blocks({from[i], from[i + 1], from[i + 2], from[i + 3]});
      PULLBACK_UNROLL
      for (int lane = width - 1; lane >= 0; --lane) {
        const Floats& v = square[lane % block];
        const int first = lane - lane % block;
        const Block values{v[first], v[first + 1], v[first + 2], v[first + 3]};
        memcpy(array + i + offsets[lane], &values, sizeof values);
      }
    }
  }

 private:
  static constexpr int block = 4;
  using Block = Vec<float, block>;

  /// Transposes the 4x4 square that each block of the four vectors makes.
  PULLBACK_INLINE static Line<block> transposed_blocks(const Line<block>& v) {
    const Floats p = zip<0>(v[0], v[2]), q = zip<0>(v[1], v[3]);
    const Floats r = zip<1>(v[0], v[2]), s = zip<1>(v[1], v[3]);
    return {zip<0>(p, q), zip<1>(p, q), zip<0>(r, s), zip<1>(r, s)};
  }

  std::array<int64_t, width> offsets_;
  Vec<int32_t> exists_;
};

// ---- Strips of tiles ----

/// At dilation d a tile takes every d-th output, so d tiles in a row interleave to cover 4d
/// outputs.
inline int64_t tiles_along(int64_t outputs, int64_t dilation) {
  const int64_t span = tile_outputs * dilation;
  return outputs / span * dilation + std::min(outputs % span, dilation);
}

/// Tiles that lie side by side in one slice of the result.
struct Strip {
  int64_t slice, row;  // The row is that of their first outputs.
  Range columns;
  int64_t tiles;
};

/// Transforms strips, for one vector of channels at a time. Transformed tiles are stored as
/// [component, tile], and `pitch` is the distance between two components.
class StripTransformer {
 public:
  StripTransformer(const Pass& pass, int64_t max_columns)
      : y_(pass.y),
        x_(pass.x),
        row_pitch_((max_columns + tile_pixels * x_.dilation) | 1),
        rows_(tile_pixels * row_pitch_) {}

  void transform_image(const float* image, const LaneRows& channels, const Strip& strip,
                       Floats* tiles, int64_t pitch) const {
    transform<tile_pixels>(from_pixels, image, channels, {y_.in, x_.in}, strip.row - y_.padding,
                           strip.columns.begin - x_.padding, strip, tiles, pitch);
  }

  void transform_cotangent(const float* cotangent, const LaneRows& channels, const Strip& strip,
                           Floats* tiles, int64_t pitch) const {
    transform<tile_outputs>(from_cotangents, cotangent, channels, {y_.out, x_.out}, strip.row,
                            strip.columns.begin, strip, tiles, pitch);
  }

  /// Transforms `tiles` back and stores them. Returns 0 in each lane whose outputs are all finite.
  Floats store_outputs(const Floats* tiles, int64_t pitch, Floats bias, const Strip& strip,
                       const LaneRows& channels, float* result) const {
    Floats* const rows = rows_;
    const int64_t row_pitch = row_pitch_, step = x_.dilation;
    for (int64_t r = 0; r < tile_pixels; ++r) {
      each_tile(strip, [=](int64_t tile, int64_t column) {
        transform_line<tile_pixels>(to_outputs, tiles + r * tile_pixels * pitch + tile, pitch,
                                    rows + r * row_pitch + column, step);
      });
    }
    Floats not_finite{};
    const auto finish = [&](const Line<6>& m) {
      const Line<4> out = to_outputs(m);
      not_finite += (out[0] + out[3]) * 0;  // Between them, these two read every component.
      return Line<4>{out[0] + bias, out[1] + bias, out[2] + bias, out[3] + bias};
    };
    for (int64_t i = 0; i < strip.columns.size(); ++i)
      transform_line<tile_pixels>(finish, rows + i, row_pitch, rows + i, row_pitch);

    const Range real = inside(strip.row, y_.dilation, tile_outputs, y_.out);
    for (int64_t r = real.begin; r < real.end; ++r) {
      channels.write(rows + r * row_pitch, strip.columns.size(),
                     result + (strip.row + r * y_.dilation) * x_.out + strip.columns.begin);
    }
    return not_finite;
  }

 private:
  struct Size {
    int64_t rows, columns;
  };

  /// Calls `body(tile, its first column)`, where both count from the strip's start.
  template <class Body>
  PULLBACK_INLINE void each_tile(const Strip& strip, const Body& body) const {
    const int64_t dilation = x_.dilation, tiles = strip.tiles;
    for (int64_t tile = 0, column = 0, phase = 0; tile < tiles; ++tile) {
      body(tile, column + phase);
      if (++phase < dilation) continue;
      phase = 0;
      column += tile_outputs * dilation;
    }
  }

  /// Tiles overlap, so the columns are transformed first, once for all the tiles that share them.
  template <int Side, class Transform>
  void transform(const Transform& transform, const float* array, const LaneRows& channels,
                 Size size, int64_t top, int64_t left, const Strip& strip, Floats* tiles,
                 int64_t pitch) const {
    Floats* const rows = rows_;
    const int64_t row_pitch = row_pitch_, step = x_.dilation, last = strip.tiles - 1;
    const int64_t columns = last / step * tile_outputs * step + last % step + (Side - 1) * step + 1;
    const Range real = inside(left, 1, columns, size.columns);
    for (int r = 0; r < Side; ++r) {
      const int64_t row = top + r * y_.dilation;
      Floats* to = rows + r * row_pitch + real.begin;
      if (row < 0 || row >= size.rows || real.size() == 0) {
        std::fill_n(to, real.size(), Floats{});
      } else {
        channels.read(array + (row * size.columns + left + real.begin), real.size(), to);
      }
    }
    for (int64_t i = 0; i < columns; ++i) {
      if (i >= real.begin && i < real.end) {
        transform_line<Side>(transform, rows + i, row_pitch, rows + i, row_pitch);
      } else {
        for (int r = 0; r < tile_pixels; ++r) rows[r * row_pitch + i] = Floats{};
      }
    }
    for (int64_t r = 0; r < tile_pixels; ++r) {
      each_tile(strip, [=](int64_t tile, int64_t column) {
        transform_line<Side>(transform, rows + r * row_pitch + column, step,
                             tiles + r * tile_pixels * pitch + tile, pitch);
      });
    }
  }

  Window y_, x_;
  int64_t row_pitch_;
  Scratch<Floats> rows_;
};

}  // namespace pullback::cpu::winograd
