// Sliding windows, as convolution, pooling, correlation and LRN share them.
#pragma once

#include "core/kernels/pooling.h"
#include "ops/common/support.h"
#include "pullback/pair.h"

namespace pullback {

void check_pair(const char* name, Pair value, int64_t low);

/// The shape of images [N, C, H, W] or [C, H, W]. The constructor checks that it is one of those.
struct ImageShape {
  explicit ImageShape(const Tensor& input) : shape(input.shape()) {
    if (shape.rank() != 3 && shape.rank() != 4) {
      throw ValueError("input must be [N, C, H, W] or [C, H, W], but is ", input, ".");
    }
  }
  int64_t batch() const { return shape.rank() == 4 ? shape[0] : 1; }
  int64_t channels() const { return shape[-3]; }
  Pair size() const { return {shape[-2], shape[-1]}; }
  /// The shape of other images with the same batch axis, if there is one.
  Shape with(int64_t channels, Pair size) const {
    return shape.part(0, shape.rank() - 3) + Shape{channels, size.h, size.w};
  }

  Shape shape;
};

/// A sliding window over the rows (y) and the columns (x) of an image.
struct Windows {
  /// Checks the options, and that the window fits the padded image at least once.
  Windows(Pair image, Pair kernel_size, Pair stride, Pair padding, Pair dilation);
  kernel::Window y, x;
};

/// The window for an axis of length 1 that is left as it is.
inline constexpr kernel::Window unit_window{
    .in = 1, .out = 1, .taps = 1, .stride = 1, .padding = 0, .dilation = 1};

/// Launches and records `box` on x. Its dtype and pointers are filled in here.
Tensor box_sum(const Tensor& x, kernel::BoxSum box, const Shape& out_shape);

}  // namespace pullback
