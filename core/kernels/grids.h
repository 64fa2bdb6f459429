// The kernel of affine grids.
#pragma once

#include "core/elements.h"

namespace pullback::kernel {

/// The coordinate of point i of n on an axis that spans [-1, 1]. The span runs between the centres
/// of the end pixels with `align_corners`, and between their outer edges without.
PULLBACK_INLINE double grid_coordinate(int64_t i, int64_t n, bool align_corners) {
  if (n == 1) return 0;
  return static_cast<double>(2 * i + 1 - n) / static_cast<double>(align_corners ? n - 1 : n);
}

/// grid[n, point] = theta[n] * (the point's `grid_coordinate` on each axis, x first, and then 1).
/// `in` is theta [batch, rank, rank + 1] and `out` the grid [batch, points, rank], with x varying
/// fastest. With `transposed` it is the transpose of that linear map, from the grid to theta.
struct AffineGrid {
  DType dtype;
  int rank;  // 2 or 3
  int64_t batch;
  int64_t size[3];  // width, height and depth; the depth is 1 if the rank is 2
  bool align_corners, transposed;
  const void* in;
  void* out;
};

#define PULLBACK_GRIDS_KERNELS(X) X(AffineGrid)

}  // namespace pullback::kernel
