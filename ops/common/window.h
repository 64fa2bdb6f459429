// Sliding windows, as convolution, pooling, correlation and LRN share them.
#pragma once

#include "core/kernels/pooling.h"
#include "ops/common/support.h"
#include "pullback/pair.h"

namespace pullback {

/// A number for each axis of an image or of a volume, for code that serves both.
struct PerAxis : Shape {
  PerAxis(Pair sizes) : Shape{sizes.h, sizes.w} {}
  PerAxis(Triple sizes) : Shape{sizes.d, sizes.h, sizes.w} {}
  explicit PerAxis(const Shape& sizes) : Shape(sizes) {}
};
/// "(2, 3)".
std::string to_text(const PerAxis& sizes);

/// Checks each of the sizes with `check_option`.
void check_sizes(const char* name, const PerAxis& sizes, int64_t low);

/// The shape of images [N, C, H, W] if `axes` is 2, or of volumes [N, C, D, H, W] if it is 3. N may
/// be left out. The constructor checks that the input has such a shape.
struct ImageShape {
  ImageShape(const Tensor& input, int axes);
  int64_t batch() const { return shape.part(0, channel_axis).elements(); }
  int64_t channels() const { return shape[channel_axis]; }
  PerAxis size() const { return PerAxis(shape.part(channel_axis + 1, shape.rank())); }
  /// The shape of other images with the same batch axis, if there is one.
  Shape with(int64_t channels, const Shape& size) const {
    return shape.part(0, channel_axis) + Shape{channels} + size;
  }

  Shape shape;
  int channel_axis;
};

/// The window for an axis of length 1 that is left as it is.
inline constexpr kernel::Window unit_window{
    .in = 1, .out = 1, .taps = 1, .stride = 1, .padding = 0, .dilation = 1};

/// A sliding window over the slices (z), the rows (y) and the columns (x) of a volume. An image is
/// a volume of one slice.
struct Windows {
  Windows() = default;
  /// Checks the options, and that the window fits the padded image at least once. With `same`, the
  /// padding is instead what keeps the image's size.
  Windows(const PerAxis& image, const PerAxis& kernel_size, const PerAxis& stride,
          const PerAxis& padding, const PerAxis& dilation, bool same = false);
  /// Adds an axis after those that there are.
  void push_back(const kernel::Window& window);

  kernel::Window z = unit_window, y = unit_window, x = unit_window;
  Shape in_size, out_size;  // the `in` and the `out` of each axis that was added
};

/// Launches and records `box` on x. Its dtype and pointers are filled in here.
Tensor box_sum(const Tensor& x, kernel::BoxSum box, const Shape& out_shape);

}  // namespace pullback
