// Exact nearest neighbours by brute force. A thread takes one query, measures its distance to every
// point, and keeps the nearest in a heap.
//
// Points are ranked in float64, which is slow on most GPUs. So each distance is first estimated in
// the coordinates' own type, and only the few points that might enter the heap are measured again.
#include <cfloat>

#include "backends/cuda/common/launch.cuh"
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

/// One query, and the cloud that it searches.
template <class T>
struct Search {
  const T *cloud, *query;
  int64_t dims, points, query_count, heap_size;
};

/// Offers a point to the heap. It returns the estimate above which no point can enter from now on:
/// the farthest kept, plus the most that rounding or underflow in T can add to it.
template <class T>
[[gnu::noinline]] __device__ T consider(Search<T> search, MaxHeap heap, int32_t id) {
  double sum = 0;
#pragma unroll 1
  for (int64_t axis = 0; axis < search.dims; ++axis) {
    const double difference = static_cast<double>(search.cloud[axis * search.points + id]) -
                              search.query[axis * search.query_count];
    sum += difference * difference;
  }
  // A tie goes to the lower id, and ids come in rising order, so a tie never enters the heap.
  if (sum < heap[0].squared_distance) heap.replace_top({sum, id}, search.heap_size);
  constexpr int64_t spare_roundings = 4;  // the difference, twice; its square; and this bound
  const auto roundings = static_cast<double>(search.dims + spare_roundings);
  const double worst = heap[0].squared_distance;
  return static_cast<T>(sizeof(T) == 8 ? worst
                                       : worst + roundings * (worst * FLT_EPSILON + FLT_MIN));
}

/// The estimates for a tile of points stay in registers. A warp reads the same tile at the same
/// time, so each coordinate is one broadcast from the cache.
constexpr int tile_points = 8;

template <class T>
__global__ void find_nearest(Knn k, IndexSpace<2> threads, double* squares) {
  const bool are_own_points = k.queries == nullptr;
  const int64_t others = are_own_points ? k.k - 1 : k.k;
  for (const int64_t item : grid_stride(threads.size)) {
    const auto [b, n] = threads.unravel(item).at;
    const T* cloud = as<T>(k.position) + b * k.dims * k.points;
    const T* query = (are_own_points ? cloud : as<T>(k.queries) + b * k.dims * k.query_count) + n;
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
    for (int64_t i = 0; i < others; ++i) heap.set(i, {INFINITY, INT32_MAX});
    T bound = INFINITY;
    for (int64_t first = 0; first < k.points; first += tile_points) {
      const int count = static_cast<int>(smaller(k.points - first, tile_points));
      T sums[tile_points] = {};
#pragma unroll 1
      for (int64_t axis = 0; axis < k.dims; ++axis) {
        const T *row = cloud + axis * k.points + first, coordinate = query[axis * k.query_count];
#pragma unroll
        for (int t = 0; t < tile_points; ++t) {
          const T difference = t < count ? row[t] - coordinate : 0;
          sums[t] += difference * difference;
        }
      }
#pragma unroll
      for (int t = 0; t < tile_points; ++t) {
        if (sums[t] > bound || t >= count || first + t == skipped) continue;
        bound = consider<T>({cloud, query, k.dims, k.points, k.query_count, others}, heap,
                            static_cast<int32_t>(first + t));
      }
    }
  }
}

/// Sorts each query's heap, and takes the square roots.
template <class T>
__global__ void sort_nearest(Knn k, IndexSpace<2> threads, double* squares) {
  const int64_t own = k.queries == nullptr ? 1 : 0;
  for (const int64_t item : grid_stride(threads.size)) {
    const auto [b, n] = threads.unravel(item).at;
    const int64_t first = b * k.k * k.query_count + n, top = first + own * k.query_count;
    MaxHeap{squares + top, k.ids + top, k.query_count}.sort(k.k - own);
    for (int64_t i = 0; i < k.k; ++i) {
      const int64_t at = first + i * k.query_count;
      as<T>(k.distances)[at] = static_cast<T>(std::sqrt(squares[at]));
    }
  }
}

}  // namespace

void run(const Knn& k) {
  const IndexSpace<2> threads(k.batch, k.query_count);
  Scratch<double> squares(threads.size * k.k);
  with_float(k.dtype, [&]<class T>(T) {
    launch_kernel(find_nearest<T>, grid_for(threads.size), k, threads, squares.data());
    launch_kernel(sort_nearest<T>, grid_for(threads.size), k, threads, squares.data());
  });
}

}  // namespace pullback::cuda
