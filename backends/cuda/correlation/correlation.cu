// The forward kernel of correlation. It and the gradient's kernel take planar arrays and single
// pixels, so this file also reduces channels-last arrays and larger windows to that case.
#include "backends/cuda/correlation/correlation.cuh"

#include <numeric>

#include "core/kernels/pooling.h"

namespace pullback::cuda {
namespace {

enum class Image { a, b };

/// One axis of one tile. Its position m and shift v pair pixel `start_a + m * period` of image a
/// with pixel `start_b + (m + v) * period` of image b.
struct TileExtent {
  int64_t first_position, first_shift, start_a, start_b;
  int positions, shifts;
};

/// Cuts one axis into tiles. A tile takes every `position_step`th position and every `shift_step`th
/// shift, which are one period apart. Its phase is its first position, or shift, modulo that step.
struct TiledAxis {
  /// Tiles get about equal numbers of shifts, and up to `max_positions(that number)` positions.
  template <class MaxPositions>
  TiledAxis(const Shifts& axis, const MaxPositions& max_positions)
      : axis(axis),
        period(std::lcm(axis.stride, axis.shift_step)),
        position_step(period / axis.stride),
        shift_step(period / axis.shift_step) {
    const int64_t shifts_per_phase = ceil_div(axis.count, shift_step);
    const int64_t positions_per_phase = ceil_div(axis.positions, position_step);
    const int64_t shift_tiles = ceil_div(shifts_per_phase, tile_shifts);
    shifts = static_cast<int>(ceil_div(shifts_per_phase, shift_tiles));
    positions = static_cast<int>(smaller(max_positions(shifts), positions_per_phase));
    tiles = IndexSpace<4>(ceil_div(positions_per_phase, positions), shift_tiles,
                          smaller(shift_step, axis.count), smaller(position_step, axis.positions));
  }

  __device__ TileExtent extent(int64_t tile) const {
    const auto [position_tile, shift_tile, shift_phase, position_phase] = tiles.unravel(tile).at;
    const int64_t position = position_phase + position_tile * positions * position_step;
    const int64_t shift = shift_phase + shift_tile * shifts * shift_step;
    const int64_t start_a = axis.origin + position * axis.stride;
    return {position,
            shift,
            start_a,
            start_a + axis.first_shift + shift * axis.shift_step,
            static_cast<int>(inside(position, position_step, positions, axis.positions).size()),
            static_cast<int>(inside(shift, shift_step, shifts, axis.count).size())};
  }

  /// The tile's pixel number `m` in one image, or -1 if that is outside the tile or the image.
  __device__ int64_t pixel(const TileExtent& tile, Image image, int m) const {
    if (m >= tile.positions + (image == Image::b ? tile.shifts - 1 : 0)) return -1;
    const int64_t index = (image == Image::b ? tile.start_b : tile.start_a) + m * period;
    return in_bounds(index, axis.size) ? index : -1;
  }

  Shifts axis;
  int64_t period, position_step, shift_step;
  int shifts, positions;  // in a full tile
  IndexSpace<4> tiles{1, 1, 1, 1};
};

/// A block computes one tile, and each thread one row, one vertical shift and `thread_columns`
/// columns of it. Shared memory holds a few channels at a time: for each, the tile's rows of image
/// a, and then those of image b with their halo.
template <class T>
struct ForwardPlan {
  /// With these limits, a tile fits in the 48 kB of shared memory that every GPU gives a block.
  static constexpr int max_rows = 16, shared_bytes_per_pixel = 32;
  static constexpr int shared_channels = shared_bytes_per_pixel / sizeof(T);

  explicit ForwardPlan(const Correlate& k)
      : y(k.y, [](int shifts) { return smaller(block_size / column_groups / shifts, max_rows); }),
        x(k.x, [](int) { return tile_columns; }),
        tiles(k.batch, y.tiles.size, x.tiles.size),
        channels(k.channels),
        slots_of_a(y.positions * tile_columns),
        slots(slots_of_a + (y.positions + y.shifts - 1) * tile_columns_with_halo),
        scale(static_cast<T>(k.scale)) {}

  Grid grid() const {
    const int64_t active_threads = int64_t{column_groups} * y.positions * y.shifts;
    return {tiles.size, grid_for(active_threads).threads, sizeof(T) * shared_channels * slots};
  }

  TiledAxis y, x;
  IndexSpace<3> tiles;  // [batch, tiles along y, tiles along x]
  int64_t channels;
  int slots_of_a, slots;  // elements of shared memory per channel: for image a, and for both
  T scale;
};

/// Copies a tile to shared memory, from the channel at which `a` and `b` point. Pixels outside the
/// image, and channels past `channels_left`, become 0.
template <class T>
__device__ __forceinline__ void load_tile(const ForwardPlan<T>& plan, const TileExtent& rows,
                                          const TileExtent& columns, const T* a, const T* b,
                                          int64_t channels_left) {
  const int64_t width = plan.x.axis.size, plane = plan.y.axis.size * width;
  for (int slot = threadIdx.x; slot < plan.slots; slot += blockDim.x) {
    const bool is_b = slot >= plan.slots_of_a;
    const int slot_in_b = slot - plan.slots_of_a;
    const int row = is_b ? slot_in_b / tile_columns_with_halo : slot / tile_columns;
    const int column = is_b ? slot_in_b % tile_columns_with_halo : slot % tile_columns;
    // No active thread reads the columns past these.
    if (column >= columns.positions + thread_columns - 1 + (is_b ? tile_shifts - 1 : 0)) continue;
    const Image image = is_b ? Image::b : Image::a;
    const int64_t y = plan.y.pixel(rows, image, row), x = plan.x.pixel(columns, image, column);
    T values[ForwardPlan<T>::shared_channels];
#pragma unroll
    for (int c = 0; c < plan.shared_channels; ++c) {
      const bool exists = y >= 0 && x >= 0 && c < channels_left;
      values[c] = exists ? (is_b ? b : a)[c * plane + y * width + x] : 0;
    }
#pragma unroll
    for (int c = 0; c < plan.shared_channels; ++c) {
      shared_memory<T>()[c * plan.slots + slot] = values[c];
    }
  }
}

/// Writes one thread's sums to the volume of image `n`. `u` is its vertical shift within the tile.
template <class T>
__device__ __forceinline__ void store_sums(const ForwardPlan<T>& plan, const TileExtent& rows,
                                           const TileExtent& columns, int64_t n, int row, int u,
                                           int column, const T (&sums)[tile_shifts][thread_columns],
                                           T* volume) {
  const TiledAxis &y = plan.y, &x = plan.x;
  // A pair with one pixel outside must give 0, but its sum is NaN if the other pixel is inf. Bit m
  // of these masks is set if the thread's column m is inside that image.
  unsigned inside_a = 0, inside_b = 0;
  if (y.pixel(rows, Image::a, row) >= 0 && y.pixel(rows, Image::b, row + u) >= 0) {
#pragma unroll 1
    for (int m = 0; m < thread_columns_with_halo; ++m) {
      inside_a |= (x.pixel(columns, Image::a, column + m) >= 0 ? 1U : 0U) << m;
      inside_b |= (x.pixel(columns, Image::b, column + m) >= 0 ? 1U : 0U) << m;
    }
  }
  const int64_t plane = y.axis.positions * x.axis.positions;
  const int64_t shift_y = rows.first_shift + u * y.shift_step;
  const int64_t first_plane = (n * y.axis.count + shift_y) * x.axis.count + columns.first_shift;
  const int64_t i = rows.first_position + row * y.position_step;
  const int64_t j = columns.first_position + column * x.position_step;
  const int64_t first = first_plane * plane + i * x.axis.positions + j;
#pragma unroll
  for (int v = 0; v < tile_shifts; ++v) {
#pragma unroll
    for (int m = 0; m < thread_columns; ++m) {
      if (v >= columns.shifts || column + m >= columns.positions) continue;
      const bool both_inside = (inside_a >> m & inside_b >> (m + v) & 1) != 0;
      volume[first + v * x.shift_step * plane + m * x.position_step] =
          both_inside ? plan.scale * sums[v][m] : 0;
    }
  }
}

template <class T>
__global__ void correlate(const __grid_constant__ ForwardPlan<T> plan, const T* __restrict__ a,
                          const T* __restrict__ b, T* __restrict__ volume) {
  const int column = threadIdx.x % column_groups * thread_columns;
  const int row_and_shift = threadIdx.x / column_groups;
  const int row = row_and_shift / plan.y.shifts, u = row_and_shift % plan.y.shifts;
  const int slot_a = row * tile_columns + column;
  const int slot_b = plan.slots_of_a + (row + u) * tile_columns_with_halo + column;
  const int64_t plane = plan.y.axis.size * plan.x.axis.size;

  for (const int64_t tile : tiles_of_block(plan.tiles.size)) {
    const auto [n, tile_y, tile_x] = plan.tiles.unravel(tile).at;
    const TileExtent rows = plan.y.extent(tile_y), columns = plan.x.extent(tile_x);
    const bool active = row < rows.positions && u < rows.shifts && column < columns.positions;
    T sums[tile_shifts][thread_columns] = {};
    for (int64_t channel = 0; channel < plan.channels; channel += plan.shared_channels) {
      const int64_t offset = (n * plan.channels + channel) * plane;
      const int64_t channels_left = plan.channels - channel;
      load_tile(plan, rows, columns, a + offset, b + offset, channels_left);
      __syncthreads();
      const int count = active ? static_cast<int>(smaller(channels_left, plan.shared_channels)) : 0;
#pragma unroll 2
      for (int c = 0; c < count; ++c) {
        const T* shared = shared_memory<T>() + c * plan.slots;
        const auto from_a = Vector<T, thread_columns>::load(shared + slot_a);
        const auto from_b = Vector<T, thread_columns_with_halo>::load(shared + slot_b);
#pragma unroll
        for (int v = 0; v < tile_shifts; ++v) {
#pragma unroll
          for (int m = 0; m < thread_columns; ++m) {
            sums[v][m] = std::fma(from_a.at[m], from_b.at[m + v], sums[v][m]);
          }
        }
      }
      __syncthreads();
    }
    if (active) store_sums(plan, rows, columns, n, row, u, column, sums, volume);
  }
}

template <class T>
void run_planar(const Correlate& k) {
  if (k.arrays.missing != Missing::output) return correlation_gradient(k);
  const ForwardPlan<T> plan(k);
  launch_kernel(correlate<T>, plan.grid(), plan, as<T>(k.arrays.first), as<T>(k.arrays.second),
                as<T>(k.arrays.result));
}

/// Works on planar copies. A copy reads its array once, and the products read it once per shift.
template <class T>
void run_channels_last(const Correlate& k) {
  const int64_t pixels = k.y.size * k.x.size, positions = k.y.positions * k.x.positions;
  const int64_t shifts = k.y.count * k.x.count;
  Scratch<T> a(k.batch * pixels * k.channels), b(k.batch * pixels * k.channels);
  Scratch<T> volume(k.batch * positions * shifts);

  Correlate planar = k;
  const auto use_copy = [&](Missing which, const void*& array, int64_t rows, int64_t columns,
                            T* copy) {
    if (which == k.arrays.missing) {
      planar.arrays.result = copy;
    } else {
      transpose(sizeof(T), k.batch, rows, columns, array, copy);
      array = copy;
    }
  };
  use_copy(Missing::first, planar.arrays.first, pixels, k.channels, a.data());
  use_copy(Missing::second, planar.arrays.second, pixels, k.channels, b.data());
  use_copy(Missing::output, planar.arrays.output, positions, shifts, volume.data());
  run_planar<T>(planar);

  const bool is_forward = k.arrays.missing == Missing::output;
  transpose(sizeof(T), k.batch, is_forward ? shifts : k.channels, is_forward ? positions : pixels,
            planar.arrays.result, k.arrays.result);
}

template <class T>
void run_pixelwise(const Correlate& k) {
  k.channels_last ? run_channels_last<T>(k) : run_planar<T>(k);
}

/// The correlation of windows is a box sum over the correlation of single pixels.
template <class T>
void run_windowed(Correlate k) {
  const int64_t shifts = k.y.count * k.x.count;
  Scratch<T> pixelwise(k.batch * shifts * k.y.positions * k.x.positions);
  const auto box_sum = [&](const void* in, void* out) {
    const int64_t outer = k.channels_last ? k.batch : k.batch * shifts;
    const int64_t inner = k.channels_last ? shifts : 1;
    const bool transposed = k.arrays.missing != Missing::output;
    launch(current_device(), BoxSum{k.arrays.dtype, outer, inner, k.window_y, k.window_x,
                                    /*scale=*/1, transposed, in, out});
  };
  if (k.arrays.missing == Missing::output) {
    void* volume = k.arrays.result;
    k.arrays.result = pixelwise.data();
    run_pixelwise<T>(k);
    box_sum(pixelwise.data(), volume);
  } else {
    box_sum(k.arrays.output, pixelwise.data());
    k.arrays.output = pixelwise.data();
    run_pixelwise<T>(k);
  }
}

}  // namespace

void run(const Correlate& k) {
  with_float(k.arrays.dtype,
             [&]<class T>(T) { k.has_windows() ? run_windowed<T>(k) : run_pixelwise<T>(k); });
}

}  // namespace pullback::cuda
