// Flex pooling: the maximum of each channel over a point's neighbours.
//
// Neighbours lie anywhere in a channel's row, so each read from global memory would fetch a sector
// for one element. A block therefore owns a few rows, and copies them to shared memory if they fit.
#include "backends/cuda/common/pack.cuh"
#include "backends/cuda/point_cloud/neighbors.cuh"

namespace pullback::cuda {
namespace {

/// A thread takes up to this many channels of a point, and reads each id once for all of them.
constexpr int max_rows = 4;

struct PoolingPlan {
  NeighborMax k;
  int64_t rows, tile_points;
  IndexSpace<3> tiles;  // [batch, groups of rows, runs of points]
};

template <class T, bool InShared>
__global__ void neighbor_max(const __grid_constant__ PoolingPlan plan) {
  const NeighborMax& k = plan.k;
  const int64_t points = k.neighbors.points;
  for (const int64_t tile : tiles_of_block(plan.tiles.size)) {
    const auto [b, group, run] = plan.tiles.unravel(tile).at;
    const int64_t first = (b * k.channels + group * plan.rows) * points;
    const int64_t rows = smaller(plan.rows, k.channels - group * plan.rows);
    const T* features = as<T>(k.features) + first;
    if constexpr (InShared) {
      __syncthreads();  // The rows before may still be in use.
      for (int i = threadIdx.x * pack_size<T>; i < rows * points; i += block_size * pack_size<T>) {
        Pack<T>::load(features + i, rows * points - i).store_aligned(shared_memory<T>() + i);
      }
      __syncthreads();
      features = shared_memory<T>();
    }

    const int64_t end = smaller((run + 1) * plan.tile_points, points);
    for (int64_t n = run * plan.tile_points + threadIdx.x; n < end; n += block_size) {
      T best[max_rows] = {};
      int32_t argmax[max_rows] = {};
      for (int64_t slot = 0; slot < k.neighbors.count; ++slot) {
        const int32_t id = neighbor(k.neighbors, b, slot, n);
#pragma unroll
        for (int c = 0; c < max_rows; ++c) {
          const T value = c < rows ? features[c * points + id] : 0;
          if (slot > 0 && !beats(value, best[c])) continue;
          best[c] = value;
          argmax[c] = id;
        }
      }
#pragma unroll
      for (int c = 0; c < max_rows; ++c) {
        if (c >= rows) continue;
        as<T>(k.out)[first + c * points + n] = best[c];
        k.winner[first + c * points + n] = argmax[c];
      }
    }
  }
}

}  // namespace

void run(const NeighborMax& k) {
  const int64_t points = k.neighbors.points, row_bytes = points * item_size(k.dtype);
  const int64_t rows_that_fit = static_cast<int64_t>(max_shared_bytes) / row_bytes;
  const bool in_shared = rows_that_fit > 0;
  const int64_t rows = in_shared ? smaller(rows_that_fit, max_rows) : max_rows;
  const int64_t tile_points = in_shared ? points : block_size;
  const IndexSpace<3> tiles(k.neighbors.batch, ceil_div(k.channels, rows),
                            ceil_div(points, tile_points));
  const size_t packs = in_shared ? ceil_div(rows * row_bytes, access_bytes) : 0;
  const Grid grid{tiles.size, block_size, packs * access_bytes};
  with_float(k.dtype, [&]<class T>(T) {
    launch_kernel(in_shared ? neighbor_max<T, true> : neighbor_max<T, false>, grid,
                  {k, rows, tile_points, tiles});
  });
}

}  // namespace pullback::cuda
