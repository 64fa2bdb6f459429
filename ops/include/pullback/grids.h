// Coordinates to sample at, x first.
#pragma once

#include "pullback/tape.h"

namespace pullback {

/// grid[n, i, j] = theta[n] (x_j, y_i, 1). theta [N, 2, 3] and size (N, C, H, W) give [N, H, W, 2],
/// and theta [N, 3, 4] and size (N, C, D, H, W) give [N, D, H, W, 3]. On an axis of m points:
///
///   x_j = 2j / (m - 1) - 1 with `align_corners` (0 if m is 1), and (2j + 1) / m - 1 without
Tensor affine_grid(const Tensor& theta, const Shape& size, bool align_corners = false);
/// The same with the size in an integer vector.
Tensor affine_grid(const Tensor& theta, const Tensor& size, bool align_corners = false);

/// Each pixel's own coordinates, which is the identity warp of `resampler`: [H, W, 2] for size (H,
/// W), or [D, H, W, 3] for (D, H, W).
Tensor pixel_grid(const Shape& size, DType dtype = DType::float32, Device device = {});

}  // namespace pullback
