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
        shift_step(period / axis.shift_step),
        by_position_step(position_step),
        by_shift_step(shift_step) {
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
    const auto how_many = [](int64_t left, const FastDivisor& step, int most) {
      return static_cast<int>(left > 0 ? smaller(step.quotient(left - 1) + 1, most) : 0);
    };
    return {position,
            shift,
            start_a,
            start_a + axis.first_shift + shift * axis.shift_step,
            how_many(axis.positions - position, by_position_step, positions),
            how_many(axis.count - shift, by_shift_step, shifts)};
  }

  /// The tile's pixel number `m` in one image, or -1 if that is outside the tile or the image.
  __device__ int64_t pixel(const TileExtent& tile, Image image, int m) const {
    if (m >= tile.positions + (image == Image::b ? tile.shifts - 1 : 0)) return -1;
    const int64_t index = (image == Image::b ? tile.start_b : tile.start_a) + m * period;
    return in_bounds(index, axis.size) ? index : -1;
  }

  Shifts axis;
  int64_t period, position_step, shift_step;
  FastDivisor by_position_step, by_shift_step;
  int shifts, positions;  // in a full tile
  IndexSpace<4> tiles{1, 1, 1, 1};
};

/// Each thread copies this many pixels of a tile to shared memory. A tile of 9 by 9 shifts has 536.
constexpr int thread_slots = 3, tile_slots = thread_slots * block_size;

/// A block computes one tile, and each thread one row, one vertical shift and `thread_columns`
/// columns of it. Shared memory holds one stage of a few channels: for each, the tile's rows of
/// image a, and then those of image b with their halo.
template <class T>
struct ForwardPlan {
  /// More channels would share a stage's barriers, but take too many registers to load.
  static constexpr int stage_channels = 24 / sizeof(T);

  explicit ForwardPlan(const Correlate& k)
      : y(k.y, max_rows),
        x(k.x, [](int) { return tile_columns; }),
        tiles(k.batch, y.tiles.size, x.tiles.size),
        by_shifts(y.shifts),
        channels(k.channels),
        plane(k.y.size * k.x.size),
        slots_of_a(y.positions * tile_columns),
        scale(static_cast<T>(k.scale)) {}

  /// As many rows as have threads to compute them, and slots to hold them.
  static int64_t max_rows(int shifts) {
    const int halo_slots = (shifts - 1) * tile_columns_with_halo;
    return smaller(block_size / column_groups / shifts,
                   (tile_slots - halo_slots) / (tile_columns + tile_columns_with_halo));
  }

  /// The row and the vertical shift of each `column_groups` adjacent threads.
  struct Line {
    int row, u;
  };
  __device__ Line line(unsigned number) const {
    const auto u = static_cast<int>(by_shifts.divide_in_place(number));
    return {static_cast<int>(number), u};
  }

  TiledAxis y, x;
  IndexSpace<3> tiles;  // [batch, tiles along y, tiles along x]
  FastDivisor by_shifts;
  int64_t channels, plane;
  int slots_of_a;
  T scale;
};

/// A thread's part in copying the stages of one tile to shared memory.
template <class T>
struct Loader {
  static constexpr int channels = ForwardPlan<T>::stage_channels;

  /// A slot outside the image reads the first pixel. `store_sums` discards what comes of it.
  __device__ __forceinline__ Loader(const ForwardPlan<T>& plan, const TileExtent& rows,
                                    const TileExtent& columns, const T* a, const T* b) {
#pragma unroll
    for (int i = 0; i < thread_slots; ++i) {
      const int slot = i * block_size + static_cast<int>(threadIdx.x);
      const int slot_in_b = slot - plan.slots_of_a;
      const bool is_b = slot_in_b >= 0;
      const int row = is_b ? slot_in_b / tile_columns_with_halo : slot / tile_columns;
      const int column = is_b ? slot_in_b % tile_columns_with_halo : slot % tile_columns;
      const Image image = is_b ? Image::b : Image::a;
      const int64_t y = plan.y.pixel(rows, image, row), x = plan.x.pixel(columns, image, column);
      pixels[i] = (is_b ? b : a) + (y >= 0 && x >= 0 ? y * plan.x.axis.size + x : 0);
    }
  }

  /// Loads the next `count` channels. The rest of the stage stays as it was.
  __device__ __forceinline__ void load(int64_t plane, int count = channels) {
#pragma unroll
    for (int c = 0; c < channels; ++c) {
#pragma unroll
      for (int i = 0; i < thread_slots; ++i) {
        if (c < count) values[c][i] = *offset_by(pixels[i], plane * c * sizeof(T));
      }
    }
#pragma unroll
    for (const T*& pixel : pixels) pixel = offset_by(pixel, plane * count * sizeof(T));
  }

  __device__ __forceinline__ void store() const {
#pragma unroll
    for (int c = 0; c < channels; ++c) {
#pragma unroll
      for (int i = 0; i < thread_slots; ++i) {
        shared_memory<T>()[c * tile_slots + i * block_size + threadIdx.x] = values[c][i];
      }
    }
  }

  const T* pixels[thread_slots];
  T values[channels][thread_slots] = {};
};

template <class T>
using Sums = Pack<T, thread_columns>[tile_shifts];

/// Writes a warp's sums to the volume of image `n`. They pass through shared memory, after which
/// each lane has one column of the warp's lines, so that a store covers adjacent positions.
template <class T>
__device__ __forceinline__ void store_sums(const ForwardPlan<T>& plan, const TileExtent& rows,
                                           const TileExtent& columns, int64_t n,
                                           const Sums<T>& sums, T* volume) {
  constexpr int warp_lines = warp_size / column_groups;
  const TiledAxis &y = plan.y, &x = plan.x;
  const int column = threadIdx.x % warp_size, first_line = threadIdx.x / warp_size * warp_lines;
  const int64_t plane = y.axis.positions * x.axis.positions;
  // A pair with a pixel outside its image gives 0. Bit v is set if shift v has both columns inside.
  unsigned columns_inside = 0;
  if (x.pixel(columns, Image::a, column) >= 0) {
#pragma unroll 1
    for (int v = 0; v < columns.shifts; ++v) {
      columns_inside |= (x.pixel(columns, Image::b, column + v) >= 0 ? 1U : 0U) << v;
    }
  }
  T* targets[warp_lines];
  unsigned inside[warp_lines];
#pragma unroll
  for (int i = 0; i < warp_lines; ++i) {
    const auto [row, u] = plan.line(first_line + i);
    const bool exists = row < rows.positions && u < rows.shifts && column < columns.positions;
    const int64_t shift_y = rows.first_shift + u * y.shift_step;
    const int64_t first_plane = (n * y.axis.count + shift_y) * x.axis.count + columns.first_shift;
    const int64_t position = (rows.first_position + row * y.position_step) * x.axis.positions +
                             columns.first_position + column * x.position_step;
    targets[i] = exists ? volume + first_plane * plane + position : nullptr;
    const bool rows_inside =
        y.pixel(rows, Image::a, row) >= 0 && y.pixel(rows, Image::b, row + u) >= 0;
    inside[i] = rows_inside ? columns_inside : 0;
  }
#pragma unroll
  for (int v = 0; v < tile_shifts; ++v) {
    if (v >= columns.shifts) break;
    sums[v].store_aligned(shared_memory<T>() + threadIdx.x * thread_columns);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < warp_lines; ++i) {
      if (targets[i] == nullptr) continue;
      const T sum = shared_memory<T>()[(first_line + i) * tile_columns + column];
      targets[i][v * x.shift_step * plane] = (inside[i] >> v & 1) != 0 ? plan.scale * sum : 0;
    }
    __syncwarp();
  }
}

/// Where a tile lies. It waits in shared memory, after the stage, until the sums are stored,
/// because the main loop has no registers to spare.
struct TilePlace {
  int64_t n;
  TileExtent rows, columns;
};

template <class T>
__global__ void __launch_bounds__(block_size, sizeof(T) == 4 ? 2 : 1)
    correlate(const __grid_constant__ ForwardPlan<T> plan, const T* __restrict__ a,
              const T* __restrict__ b, T* __restrict__ volume) {
  const int column = threadIdx.x % column_groups * thread_columns;
  const auto [row, u] = plan.line(threadIdx.x / column_groups);
  const T* row_of_a = shared_memory<T>() + row * tile_columns + column;
  const T* row_of_b =
      shared_memory<T>() + plan.slots_of_a + (row + u) * tile_columns_with_halo + column;
  auto* place = reinterpret_cast<TilePlace*>(shared_memory<T>() + plan.stage_channels * tile_slots);

  for (const int64_t tile : tiles_of_block(plan.tiles.size)) {
    const auto [n, tile_y, tile_x] = plan.tiles.unravel(tile).at;
    const TileExtent rows = plan.y.extent(tile_y), columns = plan.x.extent(tile_x);
    const bool active = row < rows.positions && u < rows.shifts && column < columns.positions;
    __syncthreads();  // The tile before may still be storing its sums.
    if (threadIdx.x == 0) *place = {n, rows, columns};
    const int64_t image = n * plan.channels * plan.plane;
    Loader<T> loader(plan, rows, columns, a + image, b + image);
    // The first stage takes the odd channels, and zeros, so that the loop has only whole stages.
    const int odd_channels = static_cast<int>((plan.channels - 1) % plan.stage_channels) + 1;
    loader.load(plan.plane, odd_channels);

    Sums<T> sums = {};
#pragma unroll 1
    for (int64_t left = plan.channels - odd_channels; left >= 0; left -= plan.stage_channels) {
      __syncthreads();
      loader.store();
      __syncthreads();
      if (left > 0) loader.load(plan.plane);
      if (!active) continue;
#pragma unroll
      for (int c = 0; c < plan.stage_channels; ++c) {
        const auto from_a = Pack<T, thread_columns>::load_aligned(row_of_a + c * tile_slots);
        const auto from_b =
            Pack<T, thread_columns_with_halo>::load_aligned(row_of_b + c * tile_slots);
#pragma unroll
        for (int v = 0; v < tile_shifts; ++v) {
#pragma unroll
          for (int m = 0; m < thread_columns; ++m) {
            sums[v].at[m] = std::fma(from_a.at[m], from_b.at[m + v], sums[v].at[m]);
          }
        }
      }
    }
    __syncthreads();
    store_sums(plan, place->rows, place->columns, place->n, sums, volume);
  }
}

template <class T>
void run_planar(const Correlate& k) {
  if (k.arrays.missing != Missing::output) return correlation_gradient(k);
  const ForwardPlan<T> plan(k);
  const size_t stage_bytes = sizeof(T) * plan.stage_channels * tile_slots;
  const Grid grid{plan.tiles.size, block_size, stage_bytes + sizeof(TilePlace)};
  launch_kernel(correlate<T>, grid, plan, as<T>(k.arrays.first), as<T>(k.arrays.second),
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
