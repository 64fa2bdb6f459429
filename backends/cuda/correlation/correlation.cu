// The correlation volume, and the change of layout around all three correlation kernels.
#include "backends/cuda/correlation/correlation.cuh"
#include "core/kernels/correlation.h"
#include "core/kernels/pooling.h"

#include <numeric>
#include <utility>

namespace pullback::cuda {
namespace {

/// One axis of one tile. Its position m and shift v pair pixel `in_a + m * period` with pixel
/// `in_b + (m + v) * period`.
struct Span {
  int64_t first_position, first_shift, in_a, in_b;
  int positions, shifts;
};

/// One axis, cut into tiles.
struct Axis {
  /// A tile takes about equal shares of the shifts, and up to `positions(shifts)` positions.
  template <class Positions>
  Axis(const Shifts& s, const Positions& positions)
      : s(s),
        period(std::lcm(s.stride, s.shift_step)),
        position_step(period / s.stride),
        shift_step(period / s.shift_step),
        shift_tiles(ceil_div(ceil_div(s.count, shift_step), tile_shifts)),
        tile_shift_count(static_cast<int>(ceil_div(ceil_div(s.count, shift_step), shift_tiles))),
        tile_positions(static_cast<int>(
            smaller(positions(tile_shift_count), ceil_div(s.positions, position_step)))),
        tiles(ceil_div(ceil_div(s.positions, position_step), tile_positions), shift_tiles,
              smaller(shift_step, s.count), smaller(position_step, s.positions)) {}

  __device__ Span span(int64_t tile) const {
    const auto [position_tile, shift_tile, shift_phase, position_phase] = tiles.split(tile).at;
    const int64_t position = position_phase + position_tile * tile_positions * position_step;
    const int64_t shift = shift_phase + shift_tile * tile_shift_count * shift_step;
    const int64_t in_a = s.origin + position * s.stride;
    return {position,
            shift,
            in_a,
            in_a + s.first_shift + shift * s.shift_step,
            static_cast<int>(inside(position, position_step, tile_positions, s.positions).size()),
            static_cast<int>(inside(shift, shift_step, tile_shift_count, s.count).size())};
  }

  /// The pixel at step `m` of the tile in either image, or -1 where there is none.
  __device__ int64_t pixel(const Span& span, bool second, int m) const {
    if (m >= span.positions + (second ? span.shifts - 1 : 0)) return -1;
    const int64_t at = (second ? span.in_b : span.in_a) + m * period;
    return within(at, s.size) ? at : -1;
  }

  Shifts s;
  int64_t period, position_step, shift_step, shift_tiles;
  int tile_shift_count, tile_positions;
  Box<4> tiles;
};

/// A block keeps a few channels of its tile in shared memory: rows of a, then rows of b. A thread
/// has one row, one vertical shift and one quad of columns.
template <class T>
struct Volume {
  static constexpr int depth = 32 / sizeof(T);
  /// At most 16 rows, which keeps `depth` channels within 48 kB.
  static int rows_for(int shifts) { return std::min(block_size / tile_quads / shifts, 16); }

  explicit Volume(const Correlate& k)
      : y(k.y, rows_for),
        x(k.x, [](int) { return tile_columns; }),
        tiles(k.batch, y.tiles.size, x.tiles.size),
        channels(k.channels),
        a_slots(y.tile_positions * tile_columns),
        slots(a_slots + (y.tile_positions + y.tile_shift_count - 1) * tile_reach),
        scale(static_cast<T>(k.scale)) {}

  Grid grid() const {
    const int64_t busy = int64_t{tile_quads} * y.tile_positions * y.tile_shift_count;
    return {tiles.size, threads_for(busy).threads, sizeof(T) * depth * slots};
  }

  Axis y, x;
  Box<3> tiles;
  int64_t channels;
  int a_slots, slots;
  T scale;
};

/// Loads up to `depth` channels, starting at `a` and `b`, with zeros for all that is not there.
template <class T>
__device__ __forceinline__ void stage(const Volume<T>& k, const Span& rows, const Span& columns,
                                      const T* a, const T* b, int64_t channels) {
  const int64_t plane = k.y.s.size * k.x.s.size;
  for (int slot = threadIdx.x; slot < k.slots; slot += blockDim.x) {
    const bool second = slot >= k.a_slots;
    const int row = second ? (slot - k.a_slots) / tile_reach : slot / tile_columns;
    const int column = second ? (slot - k.a_slots) % tile_reach : slot % tile_columns;
    // Past the quads that have a position, nothing is read.
    if (column >= columns.positions + quad - 1 + (second ? tile_shifts - 1 : 0)) continue;
    const int64_t y = k.y.pixel(rows, second, row), x = k.x.pixel(columns, second, column);
    T values[Volume<T>::depth];
#pragma unroll
    for (int c = 0; c < k.depth; ++c) {
      const bool there = y >= 0 && x >= 0 && c < channels;
      values[c] = there ? (second ? b : a)[c * plane + y * k.x.s.size + x] : 0;
    }
#pragma unroll
    for (int c = 0; c < k.depth; ++c) shared<T>()[c * k.slots + slot] = values[c];
  }
}

template <class T>
__global__ void correlate(const __grid_constant__ Volume<T> k, const T* __restrict__ a,
                          const T* __restrict__ b, T* __restrict__ out) {
  const int column = threadIdx.x % tile_quads * quad, line = threadIdx.x / tile_quads;
  const int row = line / k.y.tile_shift_count, u = line % k.y.tile_shift_count;
  const int in_stage_a = row * tile_columns + column;
  const int in_stage_b = k.a_slots + (row + u) * tile_reach + column;
  const int64_t plane = k.y.s.size * k.x.s.size, out_plane = k.y.s.positions * k.x.s.positions;

  for (const int64_t tile : block_tiles(k.tiles.size)) {
    const auto [n, tile_y, tile_x] = k.tiles.split(tile).at;
    const Span rows = k.y.span(tile_y), columns = k.x.span(tile_x);
    const bool busy = row < rows.positions && u < rows.shifts && column < columns.positions;
    T sums[tile_shifts][quad] = {};
    for (int64_t first = 0; first < k.channels; first += k.depth) {
      const int64_t at = (n * k.channels + first) * plane;
      stage(k, rows, columns, a + at, b + at, k.channels - first);
      __syncthreads();
      const int staged = busy ? static_cast<int>(smaller(k.channels - first, k.depth)) : 0;
#pragma unroll 2
      for (int c = 0; c < staged; ++c) {
        const auto left = Run<T, quad>::from(shared<T>() + c * k.slots + in_stage_a);
        const auto right = Reached<T>::from(shared<T>() + c * k.slots + in_stage_b);
#pragma unroll
        for (int v = 0; v < tile_shifts; ++v) {
#pragma unroll
          for (int m = 0; m < quad; ++m) {
            sums[v][m] = std::fma(left.at[m], right.at[m + v], sums[v][m]);
          }
        }
      }
      __syncthreads();
    }

    if (!busy) continue;
    // A pair that reaches outside is 0 even if its other pixel is inf. Bit m tells of step m.
    unsigned in_a = 0, in_b = 0;
    if (k.y.pixel(rows, false, row) >= 0 && k.y.pixel(rows, true, row + u) >= 0) {
#pragma unroll 1
      for (int m = 0; m < quad + tile_shifts - 1; ++m) {
        in_a |= (k.x.pixel(columns, false, column + m) >= 0 ? 1U : 0U) << m;
        in_b |= (k.x.pixel(columns, true, column + m) >= 0 ? 1U : 0U) << m;
      }
    }
    const int64_t shift_row = n * k.y.s.count + rows.first_shift + u * k.y.shift_step;
    const int64_t corner = (shift_row * k.x.s.count + columns.first_shift) * out_plane +
                           (rows.first_position + row * k.y.position_step) * k.x.s.positions +
                           columns.first_position + column * k.x.position_step;
#pragma unroll
    for (int v = 0; v < tile_shifts; ++v) {
#pragma unroll
      for (int m = 0; m < quad; ++m) {
        if (v >= columns.shifts || column + m >= columns.positions) continue;
        out[corner + v * k.x.shift_step * out_plane + m * k.x.position_step] =
            (in_a >> m & in_b >> (m + v) & 1) != 0 ? k.scale * sums[v][m] : 0;
      }
    }
  }
}

template <class T>
void run_planar(const Correlate& k) {
  if (k.arrays.missing != 2) return correlate_back(k);
  const Volume<T> volume(k);
  start(correlate<T>, volume.grid(), volume, as<T>(k.arrays.in[0]), as<T>(k.arrays.in[1]),
        as<T>(k.arrays.out));
}

/// Transposing costs one pass over each array, against a pass per shift for the products.
template <class T>
void run_transposed(const Correlate& k) {
  const int64_t pixels = k.y.size * k.x.size;
  const int64_t places[] = {pixels, pixels, k.y.positions * k.x.positions};
  const int64_t depths[] = {k.channels, k.channels, k.y.count * k.x.count};
  const int missing = k.arrays.missing;

  Correlate planar = k;
  std::vector<Scratch<T>> copies;
  for (int i = 0; i < 3; ++i) {
    T* copy = copies.emplace_back(k.batch * places[i] * depths[i]).data();
    if (i == missing) continue;
    transpose(sizeof(T), k.batch, places[i], depths[i], k.arrays.in[i], copy);
    planar.arrays.in[i] = copy;
  }
  planar.arrays.out = copies[missing].data();
  run_planar<T>(planar);
  transpose(sizeof(T), k.batch, depths[missing], places[missing], planar.arrays.out, k.arrays.out);
}

template <class T>
void run_pixelwise(const Correlate& k) {
  k.channels_last ? run_transposed<T>(k) : run_planar<T>(k);
}

template <class T>
void run_windowed(Correlate k) {
  const int64_t shifts = k.y.count * k.x.count;
  Scratch<T> pixelwise(k.batch * shifts * k.y.positions * k.x.positions);
  const auto box_sum = [&](const void* in, void* out) {
    launch(current_device(), BoxSum{k.arrays.dtype, k.channels_last ? k.batch : k.batch * shifts,
                                    k.channels_last ? shifts : 1, k.window_y, k.window_x, 1,
                                    k.arrays.missing != 2, in, out});
  };
  if (k.arrays.missing == 2) {
    void* out = std::exchange(k.arrays.out, pixelwise.data());
    run_pixelwise<T>(k);
    box_sum(pixelwise.data(), out);
  } else {
    box_sum(std::exchange(k.arrays.in[2], pixelwise.data()), pixelwise.data());
    run_pixelwise<T>(k);
  }
}

}  // namespace

void run(const Correlate& k) {
  with_float(k.arrays.dtype,
             [&]<class T>(T) { k.has_windows() ? run_windowed<T>(k) : run_pixelwise<T>(k); });
}

}  // namespace pullback::cuda
