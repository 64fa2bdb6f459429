// Exact nearest neighbours by brute force: a thread per point, against tiles of the others.
#include "backends/cuda/common/launch.cuh"
#include "core/kernels/movement.h"
#include "core/kernels/point_cloud.h"

namespace pullback::cuda {
namespace {

struct Candidate {
  double square;
  int32_t id;
  __device__ bool after(const Candidate& other) const {
    return square > other.square || (square == other.square && id > other.id);
  }
};

/// A point's best candidates with the worst on top, in its own column of the results.
struct Heap {
  double* squares;
  int32_t* ids;
  int64_t pitch;

  __device__ Candidate operator[](int64_t i) const { return {squares[i * pitch], ids[i * pitch]}; }
  __device__ void set(int64_t i, Candidate candidate) const {
    squares[i * pitch] = candidate.square;
    ids[i * pitch] = candidate.id;
  }
  __device__ void replace_top(Candidate candidate, int64_t size) const {
    int64_t hole = 0;
    for (int64_t child = 1; child < size; hole = child, child = 2 * child + 1) {
      if (child + 1 < size && (*this)[child + 1].after((*this)[child])) ++child;
      if (!(*this)[child].after(candidate)) break;
      set(hole, (*this)[child]);
    }
    set(hole, candidate);
  }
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
constexpr int tile = 8;

__global__ void search(Knn k, Box<2> queries, const double* __restrict__ position,
                       double* squares) {
  const int64_t others = k.k - 1;
  for (const int64_t item : thread_items(queries.size)) {
    const auto [b, n] = queries.split(item).at;
    const double* cloud = position + b * k.dims * k.points;
    const int64_t own = b * k.k * k.points + n;
    squares[own] = 0;
    k.ids[own] = static_cast<int32_t>(n);
    if (others == 0) continue;

    const Heap heap{squares + own + k.points, k.ids + own + k.points, k.points};
    double worst = INFINITY;
    for (int64_t i = 0; i < others; ++i) heap.set(i, {worst, INT32_MAX});
    for (int64_t first = 0; first < k.points; first += tile) {
      const int count = static_cast<int>(smaller(k.points - first, tile));
      double sums[tile] = {};
      for (int64_t axis = 0; axis < k.dims; ++axis) {
        const double* row = cloud + axis * k.points;
        const double here = row[n];
#pragma unroll
        for (int t = 0; t < tile; ++t) {
          const double difference = t < count ? row[first + t] - here : 0;
          sums[t] += difference * difference;
        }
      }
#pragma unroll
      for (int t = 0; t < tile; ++t) {
        // Ids rise, so a tie never displaces anything.
        if (sums[t] >= worst || t >= count || first + t == n) continue;
        heap.replace_top({sums[t], static_cast<int32_t>(first + t)}, others);
        worst = heap[0].square;
      }
    }
    heap.sort(others);
  }
}

template <class T>
__global__ void roots(int64_t size, const double* squares, T* distances) {
  for (const int64_t i : thread_items(size)) distances[i] = static_cast<T>(std::sqrt(squares[i]));
}

}  // namespace

void run(const Knn& k) {
  const Box<2> queries(k.batch, k.points);
  const int64_t coordinates = queries.size * k.dims, results = queries.size * k.k;
  const bool narrow = k.dtype == DType::float32;
  Scratch<double> widened(narrow ? coordinates : 0), squares(results);
  if (narrow)
    launch(current_device(),
           Cast{k.dtype, DType::float64, coordinates, k.position, widened.data()});

  start(search, threads_for(queries.size), k, queries,
        narrow ? widened.data() : as<double>(k.position), squares.data());
  with_float(k.dtype, [&]<class T>(T) {
    start(roots<T>, threads_for(results), results, squares.data(), as<T>(k.distances));
  });
}

}  // namespace pullback::cuda
