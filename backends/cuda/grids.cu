// The affine grid and its transpose, both in float64.
#include "backends/cuda/common/reduce.cuh"
#include "core/kernels/grids.h"

namespace pullback::cuda {
namespace {

/// A point's x, y, z and 1, or sums that are weighted by them.
struct Homogeneous {
  double x, y, z, one;
};

struct Points {
  explicit Points(const AffineGrid& k) : k(k), all(k.batch, k.size[2], k.size[1], k.size[0]) {}

  __device__ Homogeneous at(int64_t z, int64_t y, int64_t x) const {
    return {grid_coordinate(x, k.size[0], k.align_corners),
            grid_coordinate(y, k.size[1], k.align_corners),
            grid_coordinate(z, k.size[2], k.align_corners), 1};
  }

  AffineGrid k;
  Box<4> all;
};

template <class T>
__global__ void affine_grid(Points points, const T* __restrict__ theta, T* __restrict__ grid) {
  const int rank = points.k.rank;
  for (const int64_t item : thread_items(points.all.size)) {
    const auto [n, z, y, x] = points.all.split(item).at;
    const Homogeneous point = points.at(z, y, x);
    for (int axis = 0; axis < rank; ++axis) {
      const T* row = theta + (n * rank + axis) * (rank + 1);
      const double offset = row[rank] + row[1] * point.y + (rank == 3 ? row[2] * point.z : 0);
      grid[item * rank + axis] = static_cast<T>(row[0] * point.x + offset);
    }
  }
}

/// Reduces [batch, points, rank] over the points, to one row of theta per axis.
template <class T>
struct ThetaJob {
  using State = Homogeneous;
  Points points;
  int64_t per_image;

  __device__ State identity() const { return {}; }
  __device__ State operator()(const State& a, const State& b) const {
    return {a.x + b.x, a.y + b.y, a.z + b.z, a.one + b.one};
  }
  __device__ State load(int64_t image, int64_t number, int64_t axis) const {
    const int64_t item = image * per_image + number;
    const auto [n, z, y, x] = points.all.split(item).at;
    const Homogeneous point = points.at(z, y, x);
    const double g = as<T>(points.k.in)[item * points.k.rank + axis];
    return {g * point.x, g * point.y, g * point.z, g};
  }
  __device__ void store(int64_t result, const State& sums) const {
    const int rank = points.k.rank;
    T* row = as<T>(points.k.out) + result * (rank + 1);
    row[0] = static_cast<T>(sums.x);
    row[1] = static_cast<T>(sums.y);
    if (rank == 3) row[2] = static_cast<T>(sums.z);
    row[rank] = static_cast<T>(sums.one);
  }
};

}  // namespace

void run(const AffineGrid& k) {
  const Points points(k);
  const int64_t per_image = points.all.size / k.batch;
  with_float(k.dtype, [&]<class T>(T) {
    if (k.transposed) return reduce(ThetaJob<T>{points, per_image}, {k.batch, per_image, k.rank});
    start(affine_grid<T>, threads_for(points.all.size), points, as<T>(k.in), as<T>(k.out));
  });
}

}  // namespace pullback::cuda
