// Cost volumes. Both ops describe each image axis as a `CorrelationAxis`, and share one kernel.
#include "pullback/correlation.h"

#include <numeric>

#include "core/elements.h"
#include "core/kernels/correlation.h"
#include "ops/common/product.h"
#include "ops/common/window.h"

namespace pullback {
namespace {

/// One axis of a correlation. Windows overlap, so single pixels are correlated once, on the
/// coarsest regular grid that holds every window's taps, and a box sum then adds up each window.
struct CorrelationAxis {
  CorrelationAxis(const kernel::Window& w, int64_t shift_count, int64_t first_shift,
                  int64_t shift_step)
      : shifts{w.in, w.out, -w.padding, w.stride, shift_count, first_shift, shift_step},
        box{.in = w.out, .out = w.out, .taps = 1, .stride = 1, .padding = 0, .dilation = 1} {
    if (w.taps == 1) return;
    const int64_t step = std::gcd(w.stride, w.dilation);
    const int64_t last_tap = (w.out - 1) * w.stride + (w.taps - 1) * w.dilation;
    // Grid points in the padding give 0, so they are left to the box sum's own padding.
    kernel::Range used = kernel::inside(-w.padding, step, last_tap / step + 1, w.in);
    if (used.size() == 0) used = {0, 1};  // One is kept, because kernels take no empty arrays.
    shifts.positions = used.size();
    shifts.origin += used.begin * step;
    shifts.stride = step;
    box = {used.size(), w.out, w.taps, w.stride / step, used.begin, w.dilation / step};
  }

  kernel::Shifts shifts;  // which pixels are correlated
  kernel::Window box;     // how their products add up to windows
};

Tensor correlate(const char* name, const Tensor& a, const Tensor& b, DataFormat format,
                 const CorrelationAxis& y, const CorrelationAxis& x, double scale,
                 const Shape& out_shape) {
  const Precision precision({a, b});
  const bool channels_last = format == DataFormat::channels_last;
  const int64_t batch = a.shape()[0], channels = a.shape()[channels_last ? 3 : 1];
  out_shape.elements();  // throws if the result is too large

  const kernel::Correlate k{{},       batch, channels, channels_last, y.shifts,
                            x.shifts, y.box, x.box,    scale};
  const Product<kernel::Correlate> product{name, k, {a.shape(), b.shape(), out_shape}};
  return precision.out(product.compute(Missing::output, precision.in(a), precision.in(b)));
}

}  // namespace

void CorrelationOptions::check() const {
  check_option("kernel_size", kernel_size, 1);
  if (kernel_size % 2 == 0) throw ValueError("kernel_size must be odd, but is ", kernel_size, ".");
  check_option("max_displacement", max_displacement, 0);
  check_option("stride_1", stride_1, 1);
  check_option("stride_2", stride_2, 1);
  check_option("pad", pad, 0);
}

Shape correlation_cost_shape(const Shape& input, const CorrelationOptions& options) {
  const Call call("correlation_cost");
  options.check();
  const bool channels_last = options.data_format == DataFormat::channels_last;
  const char* layout = channels_last ? "[N, H, W, C]" : "[N, C, H, W]";
  if (input.rank() != 4)
    throw ValueError("input_a must be ", layout, ", but has shape ", input, ".");
  input.elements();  // throws if a length is negative or the shape is too large

  const Pair size = channels_last ? Pair(input[1], input[2]) : Pair(input[2], input[3]);
  const int64_t margin = 2 * (options.max_displacement - options.pad) + options.kernel_size - 1;
  if (const int64_t shortfall = margin + 1 - std::min(size.h, size.w); shortfall > 0) {
    throw ValueError("max_displacement ", options.max_displacement, " and kernel_size ",
                     options.kernel_size, " leave no output for ", layout, " = ", input,
                     " with pad ", options.pad, ". Use a pad of ",
                     options.pad + (shortfall + 1) / 2, " or more.");
  }
  const int64_t rows = kernel::ceil_div(size.h - margin, options.stride_1);
  const int64_t columns = kernel::ceil_div(size.w - margin, options.stride_1);
  const int64_t shifts_per_axis = 2 * (options.max_displacement / options.stride_2) + 1;
  const int64_t shifts = Shape{shifts_per_axis, shifts_per_axis}.elements();
  return channels_last ? Shape{input[0], rows, columns, shifts}
                       : Shape{input[0], shifts, rows, columns};
}

Tensor correlation_cost(const Tensor& input_a, const Tensor& input_b,
                        const CorrelationOptions& options) {
  const Call call("correlation_cost");
  const Shape& in = input_a.shape();
  const Shape out = correlation_cost_shape(in, options);
  check_shape("input_b", input_b, in, "the shape of input_a");
  const bool channels_last = options.data_format == DataFormat::channels_last;
  const int64_t channels = in[channels_last ? 3 : 1];
  if (channels == 0 && in[0] > 0) {
    throw ValueError("there is no mean over the 0 channels of ", input_a, ".");
  }

  const int64_t radius = options.max_displacement / options.stride_2;
  const int64_t padding = options.pad - options.max_displacement;
  const auto along = [&](int axis) {
    const kernel::Window window{in[axis],         out[axis], options.kernel_size,
                                options.stride_1, padding,   1};
    return CorrelationAxis(window, 2 * radius + 1, -radius * options.stride_2, options.stride_2);
  };
  const int y_axis = channels_last ? 1 : 2;
  const auto terms = static_cast<double>(options.kernel_size * options.kernel_size) *
                     static_cast<double>(channels);
  return correlate("correlation_cost", input_a, input_b, options.data_format, along(y_axis),
                   along(y_axis + 1), /*scale=*/1 / terms, out);
}

Tensor spatial_correlation_sample(const Tensor& input1, const Tensor& input2,
                                  const SpatialCorrelationOptions& options) {
  const Call call("spatial_correlation_sample");
  const Shape& in = input1.shape();
  const bool channels_last = options.data_format == DataFormat::channels_last;
  check_shape("input1", input1, {any_length, any_length, any_length, any_length},
              channels_last ? "[N, H, W, C]" : "[N, C, H, W]");
  check_shape("input2", input2, in, "the shape of input1");
  check_sizes("patch_size", options.patch_size, 1);
  check_sizes("dilation_patch", options.dilation_patch, 1);
  check_sizes("offset", options.offset, -largest_option);
  const Pair size = channels_last ? Pair(in[1], in[2]) : Pair(in[2], in[3]);
  const Windows windows(size, options.kernel_size, options.stride, options.padding,
                        options.dilation);

  const auto along = [&](const kernel::Window& window, int64_t Pair::*axis) {
    const int64_t count = options.patch_size.*axis, step = options.dilation_patch.*axis;
    return CorrelationAxis(window, count, options.offset.*axis - (count - 1) / 2 * step, step);
  };
  const Shape patch{options.patch_size.h, options.patch_size.w};
  const Shape out_shape =
      Shape{in[0]} + (channels_last ? windows.out_size + patch : patch + windows.out_size);
  return correlate("spatial_correlation_sample", input1, input2, options.data_format,
                   along(windows.y, &Pair::h), along(windows.x, &Pair::w), /*scale=*/1, out_shape);
}

}  // namespace pullback
