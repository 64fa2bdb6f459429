// Sliding windows, as convolution, pooling, correlation and LRN share them.
#pragma once

#include "core/kernels/pooling.h"
#include "ops/common/support.h"
#include "pullback/pair.h"

namespace pullback {

void check_pair(const char* name, Pair value, int64_t least);

/// Images with or without a batch axis.
struct Images {
  explicit Images(const Tensor& input) : shape(input.shape()) {
    if (shape.rank() != 3 && shape.rank() != 4) {
      throw ValueError("input must be [N, C, H, W] or [C, H, W], but is ", input, ".");
    }
  }
  int64_t batch() const { return shape.rank() == 4 ? shape[0] : 1; }
  int64_t channels() const { return shape[-3]; }
  Pair size() const { return {shape[-2], shape[-1]}; }
  Shape with(int64_t channels, Pair size) const {
    return shape.part(0, shape.rank() - 3) + Shape{channels, size.h, size.w};
  }

  Shape shape;
};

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
