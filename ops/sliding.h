// Sliding windows, as convolution, pooling, correlation and LRN share them.
#pragma once

#include "core/kernels/windows.h"
#include "ops/support.h"
#include "pullback/windows.h"

namespace pullback {

void check_pair(const char* name, Pair value, int64_t least);

struct Windows {
  /// Checks the options, and that the window fits the padded image at least once.
  Windows(Pair image, Pair kernel_size, Pair stride, Pair padding, Pair dilation);
  kernel::Window y, x;
};

/// The window of an axis that is left as it is.
inline constexpr kernel::Window single_row{1, 1, 1, 1, 0, 1};

/// Runs and records `box`, whose dtype and pointers are filled in here. `shape` is the result's.
Tensor box_sum(const Tensor& x, kernel::BoxSum box, const Shape& shape);

}  // namespace pullback
