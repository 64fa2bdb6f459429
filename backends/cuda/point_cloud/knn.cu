// Exact nearest neighbours by brute force. A thread takes one point, measures its distance to every
// other, and keeps the nearest in a heap.
#include "backends/cuda/common/launch.cuh"
#include "core/kernels/movement.h"
#include "core/kernels/point_cloud.h"

namespace pullback::cuda {
namespace {

struct Candidate {
  double squared_distance;
  int32_t id;
  __device__ bool ranks_after(const Candidate& other) const {
    return squared_distance > other.squared_distance ||
           (squared_distance == other.squared_distance && id > other.id);
  }
};

/// One point's nearest candidates so far, with the farthest on top. The heap is stored in that
/// point's column of the results, so `k` has no limit.
struct MaxHeap {
  double* squares;  // the squared distances
  int32_t* ids;
  int64_t stride;

  __device__ Candidate operator[](int64_t i) const {
    return {squares[i * stride], ids[i * stride]};
  }
  __device__ void set(int64_t i, Candidate candidate) const {
    squares[i * stride] = candidate.squared_distance;
    ids[i * stride] = candidate.id;
  }
  __device__ void replace_top(Candidate candidate, int64_t size) const {
    int64_t parent = 0;
    for (int64_t child = 1; child < size; parent = child, child = 2 * child + 1) {
      if (child + 1 < size && (*this)[child + 1].ranks_after((*this)[child])) ++child;
      if (!(*this)[child].ranks_after(candidate)) break;
      set(parent, (*this)[child]);
    }
    set(parent, candidate);
  }
  /// Heapsort, which leaves the nearest first.
  __device__ void sort(int64_t size) const {
    while (--size > 0) {
      const Candidate last = (*this)[size];
      set(size, (*this)[0]);
      replace_top(last, size);
    }
  }
};

/// The distances to a tile of points stay in registers. A warp reads the same tile at the same
/// time, so each coordinate is one broadcast from the cache.
constexpr int tile_points = 8;

__global__ void find_nearest(Knn k, IndexSpace<2> queries, const double* __restrict__ position,
                             double* squares) {
  const int64_t others = k.k - 1;
  for (const int64_t item : grid_stride(queries.size)) {
    const auto [b, n] = queries.unravel(item).at;
    const double* cloud = position + b * k.dims * k.points;
    // A point is always its own first neighbour, and the heap holds the others.
    const int64_t self = b * k.k * k.points + n;
    squares[self] = 0;
    k.ids[self] = static_cast<int32_t>(n);
    if (others == 0) continue;

    const MaxHeap heap{squares + self + k.points, k.ids + self + k.points, k.points};
    double worst = INFINITY;
    for (int64_t i = 0; i < others; ++i) heap.set(i, {worst, INT32_MAX});
    for (int64_t first = 0; first < k.points; first += tile_points) {
      const int count = static_cast<int>(smaller(k.points - first, tile_points));
      double sums[tile_points] = {};
      for (int64_t axis = 0; axis < k.dims; ++axis) {
        const double* row = cloud + axis * k.points;
        const double coordinate = row[n];
#pragma unroll
        for (int t = 0; t < tile_points; ++t) {
          const double difference = t < count ? row[first + t] - coordinate : 0;
          sums[t] += difference * difference;
        }
      }
#pragma unroll
      for (int t = 0; t < tile_points; ++t) {
        // A tie goes to the lower id, and ids come in rising order, so a tie never enters the heap.
        if (sums[t] >= worst || t >= count || first + t == n) continue;
        heap.replace_top({sums[t], static_cast<int32_t>(first + t)}, others);
        worst = heap[0].squared_distance;
      }
    }
    heap.sort(others);
  }
}

template <class T>
__global__ void square_roots(int64_t size, const double* squares, T* distances) {
  for (const int64_t i : grid_stride(size)) distances[i] = static_cast<T>(std::sqrt(squares[i]));
}

}  // namespace

void run(const Knn& k) {
  const IndexSpace<2> queries(k.batch, k.points);
  const int64_t coordinates = queries.size * k.dims, results = queries.size * k.k;
  const bool is_float32 = k.dtype == DType::float32;
  Scratch<double> widened(is_float32 ? coordinates : 0), squares(results);
  if (is_float32) {
    launch(current_device(),
           Cast{k.dtype, DType::float64, coordinates, k.position, widened.data()});
  }

  launch_kernel(find_nearest, grid_for(queries.size), k, queries,
                is_float32 ? widened.data() : as<double>(k.position), squares.data());
  with_float(k.dtype, [&]<class T>(T) {
    launch_kernel(square_roots<T>, grid_for(results), results, squares.data(), as<T>(k.distances));
  });
}

}  // namespace pullback::cuda
