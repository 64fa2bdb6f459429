// The affine grid, and its transpose, which gives theta's gradient. Both compute in float64.
#include "backends/cuda/common/reduce.cuh"
#include "core/kernels/grids.h"

namespace pullback::cuda {
namespace {

/// A point's homogeneous coordinates (x, y, z, 1), or a weighted sum of those of many points.
struct Homogeneous {
  double x, y, z, one;
};

struct GridPoints {
  explicit GridPoints(const AffineGrid& k)
      : k(k), indices(k.batch, k.size[2], k.size[1], k.size[0]) {}

  __device__ Homogeneous at(int64_t z, int64_t y, int64_t x) const {
    return {grid_coordinate(x, k.size[0], k.align_corners),
            grid_coordinate(y, k.size[1], k.align_corners),
            grid_coordinate(z, k.size[2], k.align_corners), 1};
  }

  AffineGrid k;
  IndexSpace<4> indices;  // [batch, depth, height, width]
};

template <class T>
__global__ void affine_grid(GridPoints points, const T* __restrict__ theta, T* __restrict__ grid) {
  const int rank = points.k.rank;
  for (const int64_t item : grid_stride(points.indices.size)) {
    const auto [n, z, y, x] = points.indices.unravel(item).at;
    const Homogeneous point = points.at(z, y, x);
    for (int axis = 0; axis < rank; ++axis) {
      const T* row = theta + (n * rank + axis) * (rank + 1);
      const double offset = row[rank] + row[1] * point.y + (rank == 3 ? row[2] * point.z : 0);
      grid[item * rank + axis] = static_cast<T>(row[0] * point.x + offset);
    }
  }
}

/// Reduces the cotangent, [batch, points, rank], over the points. Each axis gives one row of
/// theta's gradient: the sum of cotangent * homogeneous coordinates.
template <class T>
struct ThetaReducer {
  using State = Homogeneous;
  GridPoints points;
  int64_t per_image;

  __device__ State identity() const { return {}; }
  __device__ State operator()(const State& a, const State& b) const {
    return {a.x + b.x, a.y + b.y, a.z + b.z, a.one + b.one};
  }
  __device__ State load(int64_t image, int64_t point_in_image, int64_t axis) const {
    const int64_t item = image * per_image + point_in_image;
    const auto [n, z, y, x] = points.indices.unravel(item).at;
    const Homogeneous point = points.at(z, y, x);
    const double g = as<T>(points.k.in)[item * points.k.rank + axis];
    return {g * point.x, g * point.y, g * point.z, g};
  }
  __device__ void store(int64_t row_index, const State& sums) const {
    const int rank = points.k.rank;
    T* row = as<T>(points.k.out) + row_index * (rank + 1);
    row[0] = static_cast<T>(sums.x);
    row[1] = static_cast<T>(sums.y);
    if (rank == 3) row[2] = static_cast<T>(sums.z);
    row[rank] = static_cast<T>(sums.one);
  }
};

}  // namespace

void run(const AffineGrid& k) {
  const GridPoints points(k);
  const int64_t per_image = points.indices.size / k.batch;
  const AxisView by_point{k.batch, per_image, k.rank};
  with_float(k.dtype, [&]<class T>(T) {
    if (k.transposed) return reduce(ThetaReducer<T>{points, per_image}, by_point);
    launch_kernel(affine_grid<T>, grid_for(points.indices.size), points, as<T>(k.in), as<T>(k.out));
  });
}

}  // namespace pullback::cuda
