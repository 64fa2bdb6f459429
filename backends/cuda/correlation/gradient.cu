// Both gradients of a correlation, as one gather: each pixel adds up the other image's pixels that
// it was paired with, weighted by the volume.
#include "backends/cuda/correlation/correlation.cuh"
#include "core/kernels/correlation.h"

namespace pullback::cuda {
namespace {

/// A block makes 4 rows by 32 columns by 64 channels, and a thread one quad of 8 channels.
constexpr int tile_rows = 4, thread_channels = 8, row_threads = block_size / tile_rows;
constexpr int channel_lanes = row_threads / tile_quads;
constexpr int tile_channels = channel_lanes * thread_channels;

/// One axis. Tap t of a pixel is pixel `pixel + first + t * step` of the other image.
struct Axis {
  Axis(const Shifts& s, bool of_second, int tile, int64_t shift_stride, int64_t position_stride)
      : s(s),
        of_second(of_second),
        step(s.shift_step),
        first(of_second ? -s.first_shift - (s.count - 1) * step : s.first_shift),
        shift_stride(shift_stride),
        position_stride(position_stride),
        stride(s.stride),
        tile(tile),
        tiles(ceil_div(ceil_div(s.size, step), tile), smaller(step, s.size)) {}

  __device__ int64_t first_pixel(int64_t number) const {
    const auto [index, phase] = tiles.split(number).at;
    return phase + index * tile * step;
  }

  /// The position at a pixel of the first image, or -1.
  __device__ int64_t position(int64_t pixel) const {
    int64_t steps = pixel - s.origin;
    return steps >= 0 && stride.peel(steps) == 0 && steps < s.positions ? steps : -1;
  }

  /// Whether a pixel of the gradient, or of the other image, can be part of a pair.
  __device__ bool receives(int64_t pixel) const { return of_second || position(pixel) >= 0; }
  __device__ bool gives(int64_t pixel) const {
    return within(pixel, s.size) && (!of_second || position(pixel) >= 0);
  }

  /// This axis's part of the volume's offset for a pixel and a tap, or -1 if they make no pair.
  __device__ int64_t pair(int64_t pixel, int64_t tap) const {
    const int64_t other = pixel + first + tap * step;
    if (!within(tap, s.count) || pixel >= s.size || !within(other, s.size)) return -1;
    const int64_t at = position(of_second ? other : pixel);
    const int64_t shift = of_second ? s.count - 1 - tap : tap;
    return at < 0 ? -1 : shift * shift_stride + at * position_stride;
  }

  Shifts s;
  bool of_second;
  int64_t step, first, shift_stride, position_stride;
  Divisor stride;
  int tile;
  Box<2> tiles;
};

struct Gradient {
  Axis y, x;
  Box<4> tiles;  // image, channels, rows, columns
  int64_t channels, volume_size;
  double scale;
};

template <class T>
struct Staged {
  T weights[tile_rows][tile_shifts][tile_columns];
  T other[tile_channels][tile_reach];
};

/// Loads one row of the other image for a block's channels. Bit m of `columns` tells whether this
/// thread's column number m gives anything.
template <class T>
__device__ __forceinline__ void stage_row(const Gradient& k, const T* row, int64_t channels,
                                          int64_t x, unsigned columns) {
  const int64_t plane = k.y.s.size * k.x.s.size;
#pragma unroll
  for (int pass = 0; pass < tile_channels; pass += block_size / tile_quads) {
    const int c = pass + threadIdx.x / tile_quads;
    if (c >= channels) continue;
#pragma unroll
    for (int m = 0; m < tile_reach / tile_quads; ++m) {
      const bool there = (columns >> m & 1) != 0;
      shared<Staged<T>>()->other[c][m * tile_quads + threadIdx.x % tile_quads] =
          there ? row[c * plane + x + m * k.x.step * tile_quads] : 0;
    }
  }
}

template <class T>
__device__ __forceinline__ void add_row(T (&sums)[thread_channels][quad], int64_t channels,
                                        int64_t taps) {
  const Staged<T>& staged = *shared<Staged<T>>();
  const int row = threadIdx.x / row_threads, column = threadIdx.x % tile_quads * quad;
  const int lane = threadIdx.x % row_threads / tile_quads;
  Run<T, quad> weights[tile_shifts];
#pragma unroll
  for (int v = 0; v < tile_shifts; ++v) {
    weights[v] = Run<T, quad>::from(&staged.weights[row][v][column]);
  }
#pragma unroll
  for (int c = 0; c < thread_channels; ++c) {
    if (c * channel_lanes + lane >= channels) continue;
    const auto other = Reached<T>::from(&staged.other[c * channel_lanes + lane][column]);
#pragma unroll
    for (int v = 0; v < tile_shifts; ++v) {
      if (v >= taps) continue;  // not even with weight 0, as the pixel may be inf
#pragma unroll
      for (int m = 0; m < quad; ++m) {
        sums[c][m] = std::fma(weights[v].at[m], other.at[m + v], sums[c][m]);
      }
    }
  }
}

/// Each row of the other image is staged once, and serves the tile's rows at different shifts. Two
/// blocks on a processor let one compute while the other loads.
template <class T>
__global__ void __launch_bounds__(block_size, sizeof(T) == 4 ? 2 : 1)
    gather_pairs(const __grid_constant__ Gradient k, const T* __restrict__ other,
                 const T* __restrict__ volume, T* __restrict__ out) {
  constexpr int row_warps = row_threads / tile_columns;
  constexpr int own_taps = (tile_shifts + row_warps - 1) / row_warps;
  const int row = threadIdx.x / row_threads, in_row = threadIdx.x % row_threads;
  const int own_column = in_row % tile_columns, own_tap = in_row / tile_columns;
  const int64_t width = k.x.s.size, plane = k.y.s.size * width;

  for (const int64_t tile : block_tiles(k.tiles.size)) {
    const auto [n, tile_c, tile_y, tile_x] = k.tiles.split(tile).at;
    const int64_t top = k.y.first_pixel(tile_y), left = k.x.first_pixel(tile_x);
    const int64_t y = top + row * k.y.step, channels = k.channels - tile_c * tile_channels;
    const int64_t first_plane = (n * k.channels + tile_c * tile_channels) * plane;
    const Range rows = inside(top + k.y.first, k.y.step, k.y.s.count + tile_rows - 1, k.y.s.size);

    const int64_t own_x = left + k.x.step * quad * (in_row % tile_quads);
    const bool busy = y < k.y.s.size && own_x < width && in_row / tile_quads < channels;
    T sums[thread_channels][quad] = {};
    for (int64_t tap = 0; tap < k.x.s.count; tap += tile_shifts) {
      int64_t pairs[own_taps];
#pragma unroll
      for (int i = 0; i < own_taps; ++i) {
        const int v = i * row_warps + own_tap;
        pairs[i] = v < tile_shifts ? k.x.pair(left + own_column * k.x.step, tap + v) : -1;
      }
      const int64_t x = left + k.x.first + (tap + in_row % tile_quads) * k.x.step;
      unsigned columns = 0;
      for (int m = 0; m < tile_reach / tile_quads; ++m) {
        columns |= (k.x.gives(x + m * k.x.step * tile_quads) ? 1U : 0U) << m;
      }

      for (int64_t source = rows.begin; source < rows.end; ++source) {
        const int64_t other_y = top + k.y.first + source * k.y.step;
        if (!k.y.gives(other_y)) continue;
        stage_row(k, other + first_plane + other_y * width, channels, x, columns);
        const int64_t row_pair = k.y.pair(y, source - row);
#pragma unroll
        for (int i = 0; i < own_taps; ++i) {
          const int v = i * row_warps + own_tap;
          if (row_pair < 0 || v >= tile_shifts || tap + v >= k.x.s.count) continue;
          shared<Staged<T>>()->weights[row][v][own_column] =
              pairs[i] >= 0 ? volume[n * k.volume_size + row_pair + pairs[i]] : 0;
        }
        __syncthreads();
        if (busy && row_pair >= 0) add_row(sums, channels, k.x.s.count - tap);
        __syncthreads();
      }
    }

    if (!busy) continue;
#pragma unroll
    for (int m = 0; m < quad; ++m) {
      const int64_t x = own_x + m * k.x.step;
      if (x >= width) continue;
      const bool paired = k.x.receives(x);
#pragma unroll
      for (int c = 0; c < thread_channels; ++c) {
        const int channel = c * channel_lanes + in_row / tile_quads;
        if (channel >= channels) continue;
        out[first_plane + channel * plane + y * width + x] =
            paired ? static_cast<T>(k.scale) * sums[c][m] : 0;
      }
    }
  }
}

}  // namespace

void correlate_back(const Correlate& planar) {
  const ProductArrays& arrays = planar.arrays;
  const bool of_second = arrays.missing == 1;
  const int64_t positions = planar.y.positions * planar.x.positions;
  const Axis y(planar.y, of_second, tile_rows, planar.x.count * positions, planar.x.positions);
  const Axis x(planar.x, of_second, tile_columns, positions, 1);
  const Box<4> tiles(planar.batch, ceil_div(planar.channels, tile_channels), y.tiles.size,
                     x.tiles.size);
  with_float(arrays.dtype, [&]<class T>(T) {
    start(gather_pairs<T>, {tiles.size, block_size, sizeof(Staged<T>)},
          {y, x, tiles, planar.channels, planar.y.count * y.shift_stride, planar.scale},
          as<T>(arrays.in[of_second ? 0 : 1]), as<T>(arrays.in[2]), as<T>(arrays.out));
  });
}

}  // namespace pullback::cuda
