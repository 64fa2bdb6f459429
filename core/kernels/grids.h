// The kernel of affine grids.
#pragma once

#include "core/elements.h"

namespace pullback::kernel {

/// Where point i of n lies in an affine grid, from -1 to 1.
PULLBACK_INLINE double grid_coordinate(int64_t i, int64_t n, bool align_corners) {
  if (n == 1) return 0;
  return static_cast<double>(2 * i + 1 - n) / static_cast<double>(align_corners ? n - 1 : n);
}

/// From theta [batch, rank, rank + 1] to the grid [batch, points, rank], or the transpose of that
/// map. `size` lists x first and is 1 past the rank; `grid_coordinate` places the points.
struct AffineGrid {
  DType dtype;
  int rank;
  int64_t batch;
  int64_t size[3];
  bool align_corners, transposed;
  const void* in;
  void* out;
};

#define PULLBACK_GRIDS_KERNELS(X) X(AffineGrid)

}  // namespace pullback::kernel
