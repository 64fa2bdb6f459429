// Local response normalisation. The op and its gradient are fused kernels, and higher derivatives
// come from the same gradient composed of ordinary ops. core/kernels/lrn.h has the formulas.
#include "pullback/lrn.h"

#include "core/kernels/lrn.h"
#include "ops/common/window.h"
#include "pullback/elementwise.h"
#include "pullback/transforms.h"

namespace pullback {
namespace {

using kernel::LrnWindow;

LrnWindow checked_window(const Tensor& x, int axis, int64_t below, int64_t above, double bias,
                         double alpha, double beta) {
  check_finite("alpha", alpha);
  check_finite("beta", beta);
  const int64_t max_radius = std::max<int64_t>(x.shape()[axis] - 1, 0);
  below = std::min(below, max_radius);
  above = std::min(above, max_radius);
  return {axis_view(x.shape(), axis, axis + 1), below, above, bias, alpha, beta};
}

LrnWindow last_axis_window(const Tensor& input, const LrnOptions& options) {
  if (input.rank() == 0) throw ValueError("input must be [..., C], but is ", input, ".");
  check_option("depth_radius", options.depth_radius, 0, INT64_MAX);
  check_finite("bias", options.bias);
  return checked_window(input, input.rank() - 1, options.depth_radius, options.depth_radius,
                        options.bias, options.alpha, options.beta);
}

/// What `kernel::LrnGrad` computes, from ordinary ops. `arguments` are g, x and optionally y.
Tensor composed_gradient(const LrnWindow& w, Tensors arguments) {
  const Tensor &g = arguments[0], &x = arguments[1];
  const int64_t length = w.axis.length, taps = w.below + w.above + 1;
  const kernel::Window window{
      .in = length, .out = length, .taps = taps, .stride = 1, .padding = w.below, .dilation = 1};
  const kernel::BoxSum box{x.dtype(), w.axis.outer, w.axis.inner, unit_window, window, /*scale=*/1};
  kernel::BoxSum transposed_box = box;
  transposed_box.transposed = true;

  const Tensor s = w.bias + w.alpha * box_sum(x * x, box, x.shape()), factor = pow(s, -w.beta);
  const Tensor y = arguments.size() > 2 ? arguments[2] : x * factor;
  return g * factor - 2 * w.alpha * w.beta * x * box_sum(g * y / s, transposed_box, x.shape());
}

/// Launches and records `kernel::LrnGrad`. y may be `none`.
Tensor fused_gradient(const LrnWindow& window, const Tensor& g, const Tensor& x, const Tensor& y) {
  Array out = compute(x.shape(), x.dtype(), {&x.array()}, [&](void* data) {
    return kernel::LrnGrad{x.dtype(),        window,          g.array().data(),
                           x.array().data(), data_or_null(y), data};
  });

  std::vector<Tensor> inputs{g, x};
  if (y) inputs.push_back(y);
  return record("lrn_grad", std::move(out), inputs, [window, inputs](const Tensor& h, Needed) {
    const auto composed = [&](Tensors arguments) { return composed_gradient(window, arguments); };
    return vjp(composed, inputs).pull(h);
  });
}

Tensor fused_lrn(const char* name, const Tensor& input, const LrnWindow& window) {
  const Precision precision({input});
  const Tensor x = precision.in(input);

  Array out = compute(x.shape(), x.dtype(), {&x.array()}, [&](void* data) {
    return kernel::Lrn{x.dtype(), window, x.array().data(), data};
  });

  return precision.out(record(name, std::move(out), {x}, [window, x](const Tensor& g, Needed) {
    return Gradients{fused_gradient(window, g, x, none)};
  }));
}

}  // namespace

Tensor lrn(const Tensor& input, const LrnOptions& options) {
  const Call call("lrn");
  return fused_lrn("lrn", input, last_axis_window(input, options));
}

Tensor lrn_grad(const Tensor& grads, const Tensor& input, const Tensor& output,
                const LrnOptions& options) {
  const Call call("lrn_grad");
  const LrnWindow window = last_axis_window(input, options);
  check_shape("grads", grads, input.shape(), "the shape of input");
  check_shape("output", output, input.shape(), "the shape of input");
  const Precision precision({grads, input, output});
  return precision.out(
      fused_gradient(window, precision.in(grads), precision.in(input), precision.in(output)));
}

Tensor local_response_norm(const Tensor& input, int64_t size,
                           const LocalResponseNormOptions& options) {
  const Call call("local_response_norm");
  const bool channels_last = options.data_format == DataFormat::channels_last;
  if (input.rank() < 2) {
    throw ValueError("input must be ", channels_last ? "[N, ..., C]" : "[N, C, ...]", ", but is ",
                     input, ".");
  }
  check_option("size", size, 1, INT64_MAX);
  check_finite("k", options.k);
  const int64_t below = size / 2, above = (size - 1) / 2;
  const double alpha = options.alpha / static_cast<double>(size);
  const LrnWindow window = checked_window(input, channels_last ? input.rank() - 1 : 1, below, above,
                                          options.k, alpha, options.beta);
  return fused_lrn("local_response_norm", input, window);
}

}  // namespace pullback
