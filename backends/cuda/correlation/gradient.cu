// The gradient of either image of a correlation. It is a gather, and so needs no atomics: each
// pixel sums the pixels of the other image that it was paired with, weighted by the cotangent.
#include "backends/cuda/correlation/correlation.cuh"

namespace pullback::cuda {
namespace {

/// A block computes 4 rows by 32 columns by 64 channels, and a thread 4 columns by 8 channels of
/// one row. A thread's channels lie `channel_groups` apart.
constexpr int tile_rows = 4, thread_channels = 8, threads_per_row = block_size / tile_rows;
constexpr int channel_groups = threads_per_row / column_groups;
constexpr int tile_channels = channel_groups * thread_channels;
/// To load a row of the other image, each thread takes this many columns, `column_groups` apart.
constexpr int loaded_columns = tile_columns_with_halo / column_groups;

/// Cuts one axis of the gradient into tiles, whose pixels lie `step` apart. Tap t of a pixel is
/// pixel `pixel + first_tap + t * step` of the other image. Seen from the second image, the shifts
/// are negated, so its taps take them in reverse order.
struct TiledAxis {
  TiledAxis(const Shifts& axis, Missing missing, int tile_length, int64_t shift_stride,
            int64_t position_stride)
      : axis(axis),
        of_second(missing == Missing::second),
        step(axis.shift_step),
        first_tap(of_second ? -axis.first_shift - (axis.count - 1) * step : axis.first_shift),
        shift_stride(shift_stride),
        position_stride(position_stride),
        stride(axis.stride),
        tile_length(tile_length),
        tiles(ceil_div(ceil_div(axis.size, step), tile_length), smaller(step, axis.size)) {}

  __device__ int64_t first_pixel(int64_t tile) const {
    const auto [index, phase] = tiles.unravel(tile).at;
    return phase + index * tile_length * step;
  }

  /// The output position that reads a pixel of the first image, or -1 if none does.
  __device__ int64_t position(int64_t pixel) const {
    int64_t index = pixel - axis.origin;
    return index >= 0 && stride.divide_in_place(index) == 0 && index < axis.positions ? index : -1;
  }

  /// Whether a pixel of the gradient, or of the other image, can be part of a pair.
  __device__ bool can_pair(int64_t pixel) const { return of_second || position(pixel) >= 0; }
  __device__ bool other_can_pair(int64_t pixel) const {
    return in_bounds(pixel, axis.size) && (!of_second || position(pixel) >= 0);
  }

  /// This axis's part of the cotangent's offset for a pixel and a tap, or -1 if they are no pair.
  __device__ int64_t weight_offset(int64_t pixel, int64_t tap) const {
    const int64_t other = pixel + first_tap + tap * step;
    if (!in_bounds(tap, axis.count)) return -1;
    if (pixel >= axis.size || !in_bounds(other, axis.size)) return -1;
    const int64_t index = position(of_second ? other : pixel);
    const int64_t shift = of_second ? axis.count - 1 - tap : tap;
    return index < 0 ? -1 : shift * shift_stride + index * position_stride;
  }

  Shifts axis;
  bool of_second;  // whether this is the gradient of the second image
  int64_t step, first_tap;
  int64_t shift_stride, position_stride;  // within the cotangent
  FastDivisor stride;
  int tile_length;
  IndexSpace<2> tiles;
};

struct GradientPlan {
  TiledAxis y, x;
  IndexSpace<4> tiles;            // [batch, tiles of channels, tiles along y, tiles along x]
  int64_t channels, volume_size;  // the latter is the size of one image's cotangent
  double scale;
};

/// One row of the other image, and the cotangent that weights it for each row of the tile.
template <class T>
struct SharedTile {
  T weights[tile_rows][tile_shifts][tile_columns];
  T other[tile_channels][tile_columns_with_halo];
};

/// Copies one row of the other image to shared memory. `x` is the first column that this thread
/// loads, and bit m of `can_pair` is set if its mth is part of a pair. The others become 0.
template <class T>
__device__ __forceinline__ void load_row(const GradientPlan& plan, const T* row,
                                         int64_t channels_left, int64_t x, unsigned can_pair) {
  const int64_t plane = plan.y.axis.size * plan.x.axis.size;
#pragma unroll
  for (int first = 0; first < tile_channels; first += block_size / column_groups) {
    const int c = first + threadIdx.x / column_groups;
    if (c >= channels_left) continue;
#pragma unroll
    for (int m = 0; m < loaded_columns; ++m) {
      shared_memory<SharedTile<T>>()->other[c][m * column_groups + threadIdx.x % column_groups] =
          (can_pair >> m & 1) != 0 ? row[c * plane + x + m * plan.x.step * column_groups] : 0;
    }
  }
}

/// Adds the row that is in shared memory to this thread's sums, once for each horizontal tap.
template <class T>
__device__ __forceinline__ void accumulate_row(T (&sums)[thread_channels][thread_columns],
                                               int64_t channels_left, int64_t taps_left) {
  const SharedTile<T>& shared = *shared_memory<SharedTile<T>>();
  const int row = threadIdx.x / threads_per_row;
  const int column = threadIdx.x % column_groups * thread_columns;
  const int first_channel = threadIdx.x % threads_per_row / column_groups;
  Vector<T, thread_columns> weights[tile_shifts];
#pragma unroll
  for (int v = 0; v < tile_shifts; ++v) {
    weights[v] = Vector<T, thread_columns>::load(&shared.weights[row][v][column]);
  }
#pragma unroll
  for (int c = 0; c < thread_channels; ++c) {
    const int channel = c * channel_groups + first_channel;
    if (channel >= channels_left) continue;
    const auto other = Vector<T, thread_columns_with_halo>::load(&shared.other[channel][column]);
#pragma unroll
    for (int v = 0; v < tile_shifts; ++v) {
      if (v >= taps_left) continue;  // a weight of 0 would not do, since the pixel may be inf
#pragma unroll
      for (int m = 0; m < thread_columns; ++m) {
        sums[c][m] = std::fma(weights[v].at[m], other.at[m + v], sums[c][m]);
      }
    }
  }
}

/// Writes a thread's sums. `row` points to its row of the gradient, in the tile's first channel.
template <class T>
__device__ __forceinline__ void store_sums(const GradientPlan& plan, int64_t first_x,
                                           int first_channel, int64_t channels_left,
                                           const T (&sums)[thread_channels][thread_columns],
                                           T* row) {
  const int64_t width = plan.x.axis.size, plane = plan.y.axis.size * width;
#pragma unroll
  for (int m = 0; m < thread_columns; ++m) {
    const int64_t x = first_x + m * plan.x.step;
    if (x >= width) continue;
    const bool paired = plan.x.can_pair(x);
#pragma unroll
    for (int c = 0; c < thread_channels; ++c) {
      const int channel = c * channel_groups + first_channel;
      if (channel >= channels_left) continue;
      row[channel * plane + x] = paired ? static_cast<T>(plan.scale) * sums[c][m] : 0;
    }
  }
}

/// Each row of the other image is loaded once, and serves every row of the tile at a different
/// vertical tap. In float32, two blocks fit on a multiprocessor, so one computes while one loads.
template <class T>
__global__ void __launch_bounds__(block_size, sizeof(T) == 4 ? 2 : 1)
    gather_gradient(const __grid_constant__ GradientPlan plan, const T* __restrict__ other,
                    const T* __restrict__ cotangent, T* __restrict__ gradient) {
  const int row = threadIdx.x / threads_per_row, thread_in_row = threadIdx.x % threads_per_row;
  const int column_group = thread_in_row % column_groups;
  const int first_channel = thread_in_row / column_groups;
  // To load a row's weights, each lane takes a column, and each warp every other tap.
  constexpr int warps_per_row = threads_per_row / tile_columns;
  constexpr int loaded_taps = (tile_shifts + warps_per_row - 1) / warps_per_row;
  const int lane = thread_in_row % tile_columns, warp = thread_in_row / tile_columns;
  const int64_t height = plan.y.axis.size, width = plan.x.axis.size, taps_x = plan.x.axis.count;

  for (const int64_t tile : tiles_of_block(plan.tiles.size)) {
    const auto [n, tile_c, tile_y, tile_x] = plan.tiles.unravel(tile).at;
    const int64_t top = plan.y.first_pixel(tile_y), left = plan.x.first_pixel(tile_x);
    const int64_t y = top + row * plan.y.step;
    const int64_t first_x = left + plan.x.step * thread_columns * column_group;
    const int64_t channels_left = plan.channels - tile_c * tile_channels;
    const int64_t first_plane = (n * plan.channels + tile_c * tile_channels) * height * width;
    const int64_t other_top = top + plan.y.first_tap;
    const Range other_rows =
        inside(other_top, plan.y.step, plan.y.axis.count + tile_rows - 1, height);
    const bool active = y < height && first_x < width && first_channel < channels_left;

    T sums[thread_channels][thread_columns] = {};
    for (int64_t tap = 0; tap < taps_x; tap += tile_shifts) {
      // What depends only on the column is worked out once for all rows.
      int64_t x_offsets[loaded_taps];
#pragma unroll
      for (int i = 0; i < loaded_taps; ++i) {
        const int v = i * warps_per_row + warp;
        const int64_t x = left + lane * plan.x.step;
        x_offsets[i] = v < tile_shifts ? plan.x.weight_offset(x, tap + v) : -1;
      }
      const int64_t other_x = left + plan.x.first_tap + (tap + column_group) * plan.x.step;
      unsigned can_pair = 0;
      for (int m = 0; m < loaded_columns; ++m) {
        const int64_t x = other_x + m * plan.x.step * column_groups;
        can_pair |= (plan.x.other_can_pair(x) ? 1U : 0U) << m;
      }

      for (int64_t other_row = other_rows.begin; other_row < other_rows.end; ++other_row) {
        const int64_t other_y = other_top + other_row * plan.y.step;
        if (!plan.y.other_can_pair(other_y)) continue;
        load_row(plan, other + first_plane + other_y * width, channels_left, other_x, can_pair);
        const int64_t y_offset = plan.y.weight_offset(y, other_row - row);
#pragma unroll
        for (int i = 0; i < loaded_taps; ++i) {
          const int v = i * warps_per_row + warp;
          if (y_offset < 0 || v >= tile_shifts || tap + v >= taps_x) continue;
          shared_memory<SharedTile<T>>()->weights[row][v][lane] =
              x_offsets[i] >= 0 ? cotangent[n * plan.volume_size + y_offset + x_offsets[i]] : 0;
        }
        __syncthreads();
        if (active && y_offset >= 0) accumulate_row(sums, channels_left, taps_x - tap);
        __syncthreads();
      }
    }
    if (!active) continue;
    store_sums(plan, first_x, first_channel, channels_left, sums,
               gradient + first_plane + y * width);
  }
}

}  // namespace

void correlation_gradient(const Correlate& k) {
  const ProductArrays& arrays = k.arrays;
  const void* other = arrays.missing == Missing::first ? arrays.second : arrays.first;
  const int64_t positions = k.y.positions * k.x.positions;
  const TiledAxis y(k.y, arrays.missing, tile_rows, k.x.count * positions, k.x.positions);
  const TiledAxis x(k.x, arrays.missing, tile_columns, positions, 1);
  const IndexSpace<4> tiles(k.batch, ceil_div(k.channels, tile_channels), y.tiles.size,
                            x.tiles.size);
  const GradientPlan plan{y, x, tiles, k.channels, k.y.count * y.shift_stride, k.scale};
  with_float(arrays.dtype, [&]<class T>(T) {
    launch_kernel(gather_gradient<T>, {tiles.size, block_size, sizeof(SharedTile<T>)}, plan,
                  as<T>(other), as<T>(arrays.output), as<T>(arrays.result));
  });
}

}  // namespace pullback::cuda
