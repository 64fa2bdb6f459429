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
        by_step(step),
        tile_length(tile_length),
        tiles(ceil_div(ceil_div(axis.size, step), tile_length), smaller(step, axis.size)) {}

  __device__ int64_t first_pixel(int64_t tile) const {
    const auto [index, phase] = tiles.unravel(tile).at;
    return phase + index * tile_length * step;
  }

  /// Those i below `count` for which `first + i * step` is a pixel.
  __device__ Range steps_inside(int64_t first, int64_t count) const {
    const int64_t end = first < axis.size ? by_step.quotient(axis.size - 1 - first) + 1 : 0;
    return {first < 0 ? by_step.quotient(step - 1 - first) : 0, smaller(end, count)};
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
  FastDivisor stride, by_step;
  int tile_length;
  IndexSpace<2> tiles;
};

template <class T>
struct GradientPlan {
  TiledAxis y, x;
  IndexSpace<4> tiles;                   // [batch, tiles of channels, tiles along y, tiles along x]
  int64_t channels, plane, volume_size;  // the last is the size of one image's cotangent
  int64_t row_bytes, column_bytes;  // between stages, and between the columns that a thread loads
  T scale;
};

/// Where a tile lies.
struct Tile {
  int64_t top, left;
  int channels;
  int64_t first_plane, first_weight;  // offsets in the images, and in the cotangent
};

/// A stage is one row of the other image, and the cotangent that weights it for each row of the
/// tile, which meets it at a different vertical tap.
template <class T>
struct Shared {
  T weights[tile_rows][tile_shifts][tile_columns];
  T other[tile_channels][tile_columns_with_halo];
  /// For a run of stages, each row's part of its weights' offset, or -1 if the rows are no pair.
  int64_t y_offsets[tile_rows][threads_per_row];
};

/// A thread's part in copying the stages of one tile, for 9 horizontal taps, to shared memory.
template <class T>
struct Loader {
  /// To load a row's weights, each lane takes a column, and each warp every other tap.
  static constexpr int warps_per_row = threads_per_row / tile_columns;
  static constexpr int loaded_taps = (tile_shifts + warps_per_row - 1) / warps_per_row;
  static constexpr int channel_step = block_size / column_groups;
  static constexpr int loaded_channels = tile_channels / channel_step;

  __device__ __forceinline__ Loader(const GradientPlan<T>& plan, const Tile& tile, int64_t tap,
                                    const T* row_of_other, const T* cotangent) {
#pragma unroll
    for (int i = 0; i < loaded_taps; ++i) {
      const int64_t x = tile.left + threadIdx.x % tile_columns * plan.x.step;
      const int64_t offset =
          own_tap(i) < tile_shifts ? plan.x.weight_offset(x, tap + own_tap(i)) : -1;
      weight_sources[i] = cotangent + tile.first_weight + offset;
      has_weight |= (offset >= 0 ? 1U : 0U) << i;
    }
    const int64_t first_x = tile.left + plan.x.first_tap + (tap + own_column()) * plan.x.step;
#pragma unroll
    for (int m = 0; m < loaded_columns; ++m) {
      can_pair |= (plan.x.other_can_pair(first_x + m * plan.x.step * column_groups) ? 1U : 0U) << m;
    }
#pragma unroll
    for (int c = 0; c < loaded_channels; ++c) {
      // Channels past the last repeat it, and their sums are not stored.
      const int64_t channel = smaller(own_channel(c), tile.channels - 1);
      pixel_sources[c] = row_of_other + channel * plan.plane + first_x;
    }
  }

  __device__ static int own_tap(int i) {
    return i * warps_per_row + threadIdx.x / tile_columns % warps_per_row;
  }
  __device__ static int own_channel(int c) {
    return c * channel_step + threadIdx.x / column_groups;
  }
  __device__ static int own_column() { return threadIdx.x % column_groups; }

  /// Moves down the other image by `row_bytes`, and loads that stage. What is part of no pair is
  /// never loaded, and so stays 0.
  __device__ __forceinline__ void load(int64_t row_bytes, int64_t column_bytes, int64_t y_offset) {
#pragma unroll
    for (int c = 0; c < loaded_channels; ++c) {
      const T* pixel = pixel_sources[c] = offset_by(pixel_sources[c], row_bytes);
#pragma unroll
      for (int m = 0; m < loaded_columns; ++m, pixel = offset_by(pixel, column_bytes)) {
        if ((can_pair >> m & 1) != 0) pixels[c][m] = *pixel;
      }
    }
    if (y_offset < 0) return;
#pragma unroll
    for (int i = 0; i < loaded_taps; ++i) {
      if ((has_weight >> i & 1) != 0)
        weights[i] = *offset_by(weight_sources[i], y_offset * sizeof(T));
    }
  }

  __device__ __forceinline__ void store(Shared<T>& shared) const {
#pragma unroll
    for (int c = 0; c < loaded_channels; ++c) {
#pragma unroll
      for (int m = 0; m < loaded_columns; ++m) {
        shared.other[own_channel(c)][m * column_groups + own_column()] = pixels[c][m];
      }
    }
    const int row = threadIdx.x / threads_per_row;
#pragma unroll
    for (int i = 0; i < loaded_taps; ++i) {
      if (own_tap(i) >= tile_shifts) continue;
      shared.weights[row][own_tap(i)][threadIdx.x % tile_columns] = weights[i];
    }
  }

  const T *pixel_sources[loaded_channels], *weight_sources[loaded_taps];
  unsigned can_pair = 0, has_weight = 0;  // a bit for each column, and each tap
  T pixels[loaded_channels][loaded_columns] = {}, weights[loaded_taps] = {};
};

template <class T>
using Sums = Pack<T, thread_columns>[thread_channels];

/// Adds the stage that is in shared memory to this thread's sums, once for each horizontal tap.
template <class T>
__device__ __forceinline__ void accumulate(const Shared<T>& shared, int taps, int channels,
                                           Sums<T>& sums) {
  // This many channels share each load of the weights. More would not fit in the registers.
  constexpr int batch = 4;
  const int row = threadIdx.x / threads_per_row;
  const int column = threadIdx.x % column_groups * thread_columns;
  const int first_channel = threadIdx.x % threads_per_row / column_groups;
#pragma unroll
  for (int first = 0; first < thread_channels; first += batch) {
    if (first * channel_groups >= channels) break;
    Pack<T, thread_columns_with_halo> other[batch];
#pragma unroll
    for (int c = 0; c < batch; ++c) {
      other[c] =
          other->load_aligned(&shared.other[(first + c) * channel_groups + first_channel][column]);
    }
#pragma unroll
    for (int v = 0; v < tile_shifts; ++v) {
      if (v >= taps) break;  // A weight of 0 would not do, since the pixel may be inf.
      const auto weights = Pack<T, thread_columns>::load_aligned(&shared.weights[row][v][column]);
#pragma unroll
      for (int c = 0; c < batch; ++c) {
#pragma unroll
        for (int m = 0; m < thread_columns; ++m) {
          T& sum = sums[first + c].at[m];
          sum = std::fma(weights.at[m], other[c].at[m + v], sum);
        }
      }
    }
  }
}

/// Adds the terms of up to 9 horizontal taps, from `tap` on, and of every vertical one.
template <class T>
__device__ __forceinline__ void add_taps(const GradientPlan<T>& plan, const Tile& tile, int64_t tap,
                                         const T* other, const T* cotangent, Sums<T>& sums) {
  Shared<T>& shared = *shared_memory<Shared<T>>();
  const int row = threadIdx.x / threads_per_row, thread_in_row = threadIdx.x % threads_per_row;
  const int taps = static_cast<int>(smaller(plan.x.axis.count - tap, tile_shifts));
  const int64_t other_top = tile.top + plan.y.first_tap, width = plan.x.axis.size;
  const Range stages = plan.y.steps_inside(other_top, plan.y.axis.count + tile_rows - 1);
  if (stages.begin >= stages.end) return;
  // The channels from this thread's first one on, or none if its columns are outside the image.
  const int64_t x = tile.left + threadIdx.x % column_groups * thread_columns * plan.x.step;
  const int channels = x < width ? tile.channels - thread_in_row / column_groups : 0;
  const int64_t row_before = other_top + (stages.begin - 1) * plan.y.step;
  Loader<T> loader(plan, tile, tap, other + tile.first_plane + row_before * width, cotangent);

  for (int64_t first = stages.begin; first < stages.end; first += threads_per_row) {
    __syncthreads();
    shared.y_offsets[row][thread_in_row] =
        plan.y.weight_offset(tile.top + row * plan.y.step, first + thread_in_row - row);
    __syncthreads();
    int64_t y_offset = shared.y_offsets[row][0];
    loader.load(plan.row_bytes, plan.column_bytes, y_offset);
    const int count = static_cast<int>(smaller(stages.end - first, threads_per_row));
#pragma unroll 1
    for (int next = 1; next <= count; ++next) {
      __syncthreads();
      loader.store(shared);
      __syncthreads();
      const bool is_pair = y_offset >= 0;
      if (next < count) {
        y_offset = shared.y_offsets[row][next];
        loader.load(plan.row_bytes, plan.column_bytes, y_offset);
      }
      if (is_pair) accumulate(shared, taps, channels, sums);
    }
  }
}

template <class T>
__device__ __forceinline__ void store_sums(const GradientPlan<T>& plan, const Tile& tile,
                                           Sums<T>& sums, T* gradient) {
  const int64_t y = tile.top + threadIdx.x / threads_per_row * plan.y.step;
  const int64_t x = tile.left + threadIdx.x % column_groups * thread_columns * plan.x.step;
  const int64_t width = plan.x.axis.size;
  if (y >= plan.y.axis.size) return;
#pragma unroll
  for (int m = 0; m < thread_columns; ++m) {
    const bool paired = plan.x.can_pair(x + m * plan.x.step);
#pragma unroll
    for (auto& channel : sums) channel.at[m] = paired ? plan.scale * channel.at[m] : 0;
  }
#pragma unroll
  for (int c = 0; c < thread_channels; ++c) {
    const int channel = c * channel_groups + threadIdx.x % threads_per_row / column_groups;
    if (channel >= tile.channels) break;
    T* first = gradient + tile.first_plane + channel * plan.plane + y * width + x;
    if (plan.x.step == 1) {
      sums[c].store(first, width - x);
      continue;
    }
#pragma unroll
    for (int m = 0; m < thread_columns; ++m) {
      if (x + m * plan.x.step < width) first[m * plan.x.step] = sums[c].at[m];
    }
  }
}

/// In float32, two blocks fit on a multiprocessor, so one computes while the other waits.
template <class T>
__global__ void __launch_bounds__(block_size, sizeof(T) == 4 ? 2 : 1)
    gather_gradient(const __grid_constant__ GradientPlan<T> plan, const T* __restrict__ other,
                    const T* __restrict__ cotangent, T* __restrict__ gradient) {
  for (const int64_t number : tiles_of_block(plan.tiles.size)) {
    const auto [n, tile_c, tile_y, tile_x] = plan.tiles.unravel(number).at;
    const int64_t first_channel = tile_c * tile_channels;
    const Tile tile{plan.y.first_pixel(tile_y), plan.x.first_pixel(tile_x),
                    static_cast<int>(smaller(plan.channels - first_channel, tile_channels)),
                    (n * plan.channels + first_channel) * plan.plane, n * plan.volume_size};
    Sums<T> sums = {};
    for (int64_t tap = 0; tap < plan.x.axis.count; tap += tile_shifts) {
      add_taps(plan, tile, tap, other, cotangent, sums);
    }
    store_sums(plan, tile, sums, gradient);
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
  with_float(arrays.dtype, [&]<class T>(T) {
    const GradientPlan<T> plan{y,
                               x,
                               tiles,
                               k.channels,
                               k.y.size * k.x.size,
                               k.y.count * y.shift_stride,
                               y.step * k.x.size * item_size(arrays.dtype),
                               x.step * column_groups * item_size(arrays.dtype),
                               static_cast<T>(k.scale)};
    launch_kernel(gather_gradient<T>, {tiles.size, block_size, sizeof(Shared<T>)}, plan,
                  as<T>(other), as<T>(arrays.output), as<T>(arrays.result));
  });
}

}  // namespace pullback::cuda
