// Maximum and average pooling of images and volumes.
#include "pullback/pooling.h"

#include "core/elements.h"
#include "core/kernels/pooling.h"
#include "ops/common/gather.h"
#include "ops/common/window.h"
#include "pullback/reduce.h"

namespace pullback {
namespace {

Windows pooling_windows(const ImageShape& images, const PerAxis& kernel_size, const PerAxis& stride,
                        const PerAxis& padding, const PerAxis& dilation) {
  const Windows windows(images.size(), kernel_size, stride, padding, dilation);
  for (int axis = 0; axis < padding.rank(); ++axis) {
    if (padding[axis] <= kernel_size[axis] / 2) continue;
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
  return covers(windows.z) && covers(windows.y) && covers(windows.x);
}

Axes last_axes(int count) { return count == 2 ? Shape{-2, -1} : Shape{-3, -2, -1}; }

Tensor max_pool(const char* name, const Tensor& input, const PerAxis& kernel_size,
                const PerAxis& stride, const PerAxis& padding, const PerAxis& dilation) {
  const Call call(name);
  const Precision precision({input});
  const ImageShape images(input, kernel_size.rank());
  const Windows windows = pooling_windows(images, kernel_size, stride, padding, dilation);
  const int64_t pixels = windows.in_size.elements();
  check_option("the pixels of one image", pixels, 0);  // The argmax is an int32.
  if (is_global(windows)) return max(input, last_axes(kernel_size.rank()), /*keepdims=*/true);
  const Shape shape = images.with(images.channels(), windows.out_size);
  Array argmax = Array::empty(shape, DType::int32, input.device());
  int64_t max_windows_on_pixel = 1;
  for (const kernel::Window& w : {windows.z, windows.y, windows.x}) {
    if (argmax.size() > 0) check_windows_touch(input, w);
    max_windows_on_pixel *= std::min(w.taps, w.out);
  }

  const Tensor image = precision.in(input);
  const int64_t planes = images.batch() * images.channels();
  Array out = compute(shape, image.dtype(), {&image.array()}, [&](void* data) {
    auto* winner = static_cast<int32_t*>(argmax.mutable_data());
    return kernel::WindowMax{image.dtype(),        planes, windows.z, windows.y, windows.x,
                             image.array().data(), data,   winner};
  });

  // The result is a gather from each plane.
  GatherIndices selection(images.shape, shape, {planes, pixels, 1}, windows.out_size.elements(),
                          argmax);
  selection.max_repeats = max_windows_on_pixel;
  selection.windows.reset(new kernel::Window[]{windows.z, windows.y, windows.x});
  return precision.out(record_selection(name, std::move(out), image, selection));
}

Tensor avg_pool(const char* name, const Tensor& input, const PerAxis& kernel_size,
                const PerAxis& stride, const PerAxis& padding) {
  const Call call(name);
  const Precision precision({input});
  const ImageShape images(input, kernel_size.rank());
  const PerAxis no_dilation(Shape{1, 1, 1}.part(0, kernel_size.rank()));
  const Windows windows = pooling_windows(images, kernel_size, stride, padding, no_dilation);
  if (is_global(windows)) return mean(input, last_axes(kernel_size.rank()), /*keepdims=*/true);

  const auto average = [](const Tensor& x, int64_t planes, const kernel::Window& rows,
                          const kernel::Window& columns, const Shape& shape) {
    const double scale = 1 / static_cast<double>(rows.taps * columns.taps);
    return box_sum(x, {.outer = planes, .inner = 1, .y = rows, .x = columns, .scale = scale},
                   shape);
  };
  const Shape shape = images.with(images.channels(), windows.out_size);
  shape.elements();  // throws if the result is too large
  const int64_t planes = images.batch() * images.channels();
  Tensor x = precision.in(input);
  // A mean is separable. A volume is first averaged across slices, each of which is one long row.
  if (const kernel::Window& z = windows.z; z.taps > 1 || z.stride > 1) {
    kernel::Window slice = unit_window;
    slice.in = slice.out = windows.y.in * windows.x.in;
    x = average(x, planes, z, slice, images.shape.with(-3, z.out));
  }
  return precision.out(average(x, planes * windows.z.out, windows.y, windows.x, shape));
}

}  // namespace

Tensor max_pool2d(const Tensor& input, Pair kernel_size, const MaxPoolOptions& options) {
  return max_pool("max_pool2d", input, kernel_size, options.stride.value_or(kernel_size),
                  options.padding, options.dilation);
}

Tensor max_pool3d(const Tensor& input, Triple kernel_size, const MaxPool3dOptions& options) {
  return max_pool("max_pool3d", input, kernel_size, options.stride.value_or(kernel_size),
                  options.padding, options.dilation);
}

Tensor avg_pool2d(const Tensor& input, Pair kernel_size, const AvgPoolOptions& options) {
  return avg_pool("avg_pool2d", input, kernel_size, options.stride.value_or(kernel_size),
                  options.padding);
}

Tensor avg_pool3d(const Tensor& input, Triple kernel_size, const AvgPool3dOptions& options) {
  return avg_pool("avg_pool3d", input, kernel_size, options.stride.value_or(kernel_size),
                  options.padding);
}

}  // namespace pullback
