// Exact nearest neighbours by brute force. A thread takes one query, measures its distance to every
// point, and keeps the nearest in a heap.
#include <optional>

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

/// One query's nearest candidates so far, with the farthest on top. The heap is stored in that
/// query's column of the results, so `k` has no limit.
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

__global__ void find_nearest(Knn k, IndexSpace<2> threads, const double* __restrict__ position,
                             const double* __restrict__ queries, double* squares) {
  const bool are_own_points = k.queries == nullptr;
  const int64_t others = are_own_points ? k.k - 1 : k.k;
  for (const int64_t item : grid_stride(threads.size)) {
    const auto [b, n] = threads.unravel(item).at;
    const double* cloud = position + b * k.dims * k.points;
    // A point of the cloud is its own first neighbour, and the heap holds the others.
    const int64_t skipped = are_own_points ? n : -1;
    int64_t top = b * k.k * k.query_count + n;
    if (are_own_points) {
      squares[top] = 0;
      k.ids[top] = static_cast<int32_t>(n);
      top += k.query_count;
    }
    if (others == 0) continue;

    const MaxHeap heap{squares + top, k.ids + top, k.query_count};
    double worst = INFINITY;
    for (int64_t i = 0; i < others; ++i) heap.set(i, {worst, INT32_MAX});
    for (int64_t first = 0; first < k.points; first += tile_points) {
      const int count = static_cast<int>(smaller(k.points - first, tile_points));
      double sums[tile_points] = {};
      for (int64_t axis = 0; axis < k.dims; ++axis) {
        const double* row = cloud + axis * k.points;
        const double coordinate = queries[(b * k.dims + axis) * k.query_count + n];
#pragma unroll
        for (int t = 0; t < tile_points; ++t) {
          const double difference = t < count ? row[first + t] - coordinate : 0;
          sums[t] += difference * difference;
        }
      }
#pragma unroll
      for (int t = 0; t < tile_points; ++t) {
        // A tie goes to the lower id, and ids come in rising order, so a tie never enters the heap.
        if (sums[t] >= worst || t >= count || first + t == skipped) continue;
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
  const IndexSpace<2> threads(k.batch, k.query_count);
  const int64_t results = threads.size * k.k;
  std::optional<Scratch<double>> position_copy, queries_copy;
  const auto widen = [&](const void* x, int64_t count, std::optional<Scratch<double>>& copy) {
    if (k.dtype == DType::float64) return as<double>(x);
    const int64_t size = k.batch * k.dims * count;
    launch(current_device(), Cast{k.dtype, DType::float64, size, x, copy.emplace(size).data()});
    return static_cast<const double*>(copy->data());
  };
  const double* position = widen(k.position, k.points, position_copy);
  const double* queries =
      k.queries != nullptr ? widen(k.queries, k.query_count, queries_copy) : position;

  Scratch<double> squares(results);
  launch_kernel(find_nearest, grid_for(threads.size), k, threads, position, queries,
                squares.data());
  with_float(k.dtype, [&]<class T>(T) {
    launch_kernel(square_roots<T>, grid_for(results), results, squares.data(), as<T>(k.distances));
  });
}

}  // namespace pullback::cuda
