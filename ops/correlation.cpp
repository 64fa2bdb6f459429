#include "pullback/correlation.h"

#include <numeric>

#include "core/elements.h"
#include "core/kernels/correlation.h"
#include "ops/common/product.h"
#include "ops/common/window.h"

namespace pullback {
namespace {

/// One axis of a correlation. Windows overlap, so single pixels are correlated once, on the
/// coarsest lattice that holds every tap, and a box sum then adds up each window.
struct Axis {
  Axis(const kernel::Window& w, int64_t shift_count, int64_t first_shift, int64_t shift_step)
      : shifts{w.in, w.out, -w.padding, w.stride, shift_count, first_shift, shift_step},
        box{w.out, w.out, 1, 1, 0, 1} {
    if (w.taps == 1) return;
    const int64_t step = std::gcd(w.stride, w.dilation);
    const int64_t reach = (w.out - 1) * w.stride + (w.taps - 1) * w.dilation;
    kernel::Range used = kernel::inside(-w.padding, step, reach / step + 1, w.in);
    if (used.size() == 0) used = {0, 1};  // a position in the padding, so that no plane is empty
    shifts.positions = used.size();
    shifts.origin += used.begin * step;
    shifts.stride = step;
    box = {used.size(), w.out, w.taps, w.stride / step, used.begin, w.dilation / step};
  }

  kernel::Shifts shifts;
  kernel::Window box;
};

Tensor correlate(const char* name, const Tensor& a, const Tensor& b, bool channels_last,
                 const Axis& y, const Axis& x, double scale, const Shape& shape) {
  const Precision precision({a, b});
  const int64_t batch = a.shape()[0], channels = a.shape()[channels_last ? 3 : 1];
  shape.elements();  // throws before any work

  const Product<kernel::Correlate> product{
      name,
      {{}, batch, channels, channels_last, y.shifts, x.shifts, y.box, x.box, scale},
      {a.shape(), b.shape(), shape}};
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

Shape correlation_cost_shape(const Shape& input, const CorrelationOptions& o) {
  const Call call("correlation_cost");
  o.check();
  const bool channels_last = o.data_format == DataFormat::channels_last;
  const char* form = channels_last ? "[N, H, W, C]" : "[N, C, H, W]";
  if (input.rank() != 4) throw ValueError("input_a must be ", form, ", but has shape ", input, ".");
  input.elements();

  const Pair size = channels_last ? Pair(input[1], input[2]) : Pair(input[2], input[3]);
  const int64_t margin = 2 * (o.max_displacement - o.pad) + o.kernel_size - 1;
  if (const int64_t missing = margin + 1 - std::min(size.h, size.w); missing > 0) {
    throw ValueError("max_displacement ", o.max_displacement, " and kernel_size ", o.kernel_size,
                     " leave no output for ", form, " = ", input, " with pad ", o.pad,
                     ". Use a pad of ", o.pad + (missing + 1) / 2, " or more.");
  }
  const int64_t rows = kernel::ceil_div(size.h - margin, o.stride_1),
                columns = kernel::ceil_div(size.w - margin, o.stride_1);
  const int64_t side = 2 * (o.max_displacement / o.stride_2) + 1;
  const int64_t shifts = Shape{side, side}.elements();
  return channels_last ? Shape{input[0], rows, columns, shifts}
                       : Shape{input[0], shifts, rows, columns};
}

Tensor correlation_cost(const Tensor& input_a, const Tensor& input_b, const CorrelationOptions& o) {
  const Call call("correlation_cost");
  const Shape& in = input_a.shape();
  const Shape out = correlation_cost_shape(in, o);
  check_shape("input_b", input_b, in, "the shape of input_a");
  const bool channels_last = o.data_format == DataFormat::channels_last;
  const int64_t channels = in[channels_last ? 3 : 1];
  if (channels == 0 && in[0] > 0) {
    throw ValueError("there is no mean over the 0 channels of ", input_a, ".");
  }

  const int64_t radius = o.max_displacement / o.stride_2;
  const auto along = [&](int axis) {
    return Axis({in[axis], out[axis], o.kernel_size, o.stride_1, o.pad - o.max_displacement, 1},
                2 * radius + 1, -radius * o.stride_2, o.stride_2);
  };
  const int rows = channels_last ? 1 : 2;
  const auto terms =
      static_cast<double>(o.kernel_size * o.kernel_size) * static_cast<double>(channels);
  return correlate("correlation_cost", input_a, input_b, channels_last, along(rows),
                   along(rows + 1), 1 / terms, out);
}

Tensor spatial_correlation_sample(const Tensor& input1, const Tensor& input2,
                                  const SpatialCorrelationOptions& o) {
  const Call call("spatial_correlation_sample");
  const Shape& in = input1.shape();
  check_shape("input1", input1, {-1, -1, -1, -1}, "[N, C, H, W]");
  check_shape("input2", input2, in, "the shape of input1");
  check_pair("patch_size", o.patch_size, 1);
  check_pair("dilation_patch", o.dilation_patch, 1);
  check_pair("offset", o.offset, -largest_option);
  const Windows windows({in[2], in[3]}, o.kernel_size, o.stride, o.padding, o.dilation);

  const auto along = [&](const kernel::Window& window, int64_t Pair::*axis) {
    const int64_t count = o.patch_size.*axis, step = o.dilation_patch.*axis;
    return Axis(window, count, o.offset.*axis - (count - 1) / 2 * step, step);
  };
  return correlate("spatial_correlation_sample", input1, input2, false, along(windows.y, &Pair::h),
                   along(windows.x, &Pair::w), 1,
                   {in[0], o.patch_size.h, o.patch_size.w, windows.y.out, windows.x.out});
}

}  // namespace pullback
