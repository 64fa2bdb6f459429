// Maximum and average pooling of images.
#include "pullback/pooling.h"

#include "core/elements.h"
#include "core/kernels/pooling.h"
#include "ops/common/gather.h"
#include "ops/common/window.h"
#include "pullback/reduce.h"

namespace pullback {
namespace {

Windows pooling_windows(const ImageShape& images, Pair kernel_size, std::optional<Pair> stride,
                        Pair padding, Pair dilation) {
  const Windows windows(images.size(), kernel_size, stride.value_or(kernel_size), padding,
                        dilation);
  if (padding.h > kernel_size.h / 2 || padding.w > kernel_size.w / 2) {
    throw ValueError("padding must be at most half of kernel_size ", kernel_size, ", but is ",
                     padding, ".");
  }
  return windows;
}

/// Throws if a window has all its taps in the padding, which dilation makes possible. Only a window
/// that starts in the padding before the image can miss it.
void check_windows_touch(const Tensor& input, const kernel::Window& w) {
  for (int64_t i = 0; i < w.out && i * w.stride <= w.padding; ++i) {
    if (kernel::inside(i * w.stride - w.padding, w.dilation, w.taps, w.in).size() > 0) continue;
    throw ValueError("a window holds no pixel of ", input, ". Use less padding or dilation.");
  }
}

/// Whether one window covers the whole plane. Pooling is then a plain reduction, whose kernels can
/// split a plane among threads.
bool is_global(const Windows& windows) {
  const auto covers = [](const kernel::Window& w) { return w.taps == w.in && w.padding == 0; };
  return covers(windows.y) && covers(windows.x);
}

}  // namespace

Tensor max_pool2d(const Tensor& input, Pair kernel_size, const MaxPoolOptions& options) {
  const Call call("max_pool2d");
  const Precision precision({input});
  const ImageShape images(input);
  const Windows windows =
      pooling_windows(images, kernel_size, options.stride, options.padding, options.dilation);
  const kernel::Window &y = windows.y, &x = windows.x;
  check_option("the pixels of one image", y.in * x.in, 0);  // The argmax is an int32.
  if (is_global(windows)) return max(input, {-2, -1}, /*keepdims=*/true);
  const Shape shape = images.with(images.channels(), {y.out, x.out});
  Array argmax = Array::empty(shape, DType::int32, input.device());
  if (argmax.size() > 0) {
    check_windows_touch(input, y);
    check_windows_touch(input, x);
  }

  const Tensor image = precision.in(input);
  const int64_t planes = images.batch() * images.channels();
  Array out = compute(shape, image.dtype(), {&image.array()}, [&](void* data) {
    auto* winner = static_cast<int32_t*>(argmax.mutable_data());
    return kernel::WindowMax{image.dtype(), planes, y, x, image.array().data(), data, winner};
  });

  // The result is a gather from each plane, and a pixel lies in at most as many windows as taps.
  GatherIndices selection(images.shape, shape, {planes, y.in * x.in, 1}, y.out * x.out, argmax);
  selection.max_repeats = std::min(y.taps * x.taps, selection.max_repeats);
  return precision.out(record_selection("max_pool2d", std::move(out), image, selection));
}

Tensor avg_pool2d(const Tensor& input, Pair kernel_size, const AvgPoolOptions& options) {
  const Call call("avg_pool2d");
  const Precision precision({input});
  const ImageShape images(input);
  const Windows windows =
      pooling_windows(images, kernel_size, options.stride, options.padding, /*dilation=*/1);
  if (is_global(windows)) return mean(input, {-2, -1}, /*keepdims=*/true);

  const kernel::BoxSum box{.outer = images.batch() * images.channels(),
                           .inner = 1,
                           .y = windows.y,
                           .x = windows.x,
                           .scale = 1 / static_cast<double>(kernel_size.h * kernel_size.w)};
  const Shape shape = images.with(images.channels(), {windows.y.out, windows.x.out});
  return precision.out(box_sum(precision.in(input), box, shape));
}

}  // namespace pullback
