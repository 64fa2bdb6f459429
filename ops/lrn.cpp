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
  const int64_t reach = std::max<int64_t>(x.shape()[axis] - 1, 0);
  return {axis_view(x.shape(), axis, axis + 1),
          std::min(below, reach),
          std::min(above, reach),
          bias,
          alpha,
          beta};
}

LrnWindow last_axis_window(const Tensor& input, const LrnOptions& o) {
  if (input.rank() == 0) throw ValueError("input must be [..., C], but is ", input, ".");
  check_option("depth_radius", o.depth_radius, 0, INT64_MAX);
  check_finite("bias", o.bias);
  return checked_window(input, input.rank() - 1, o.depth_radius, o.depth_radius, o.bias, o.alpha,
                        o.beta);
}

/// The gradient out of ordinary ops, from g, x and perhaps y. Only its own derivatives use it.
Tensor composed_gradient(const LrnWindow& w, Tensors arguments) {
  const Tensor &g = arguments[0], &x = arguments[1];
  const auto window_sum = [&](const Tensor& terms, bool transposed) {
    const int64_t length = w.axis.length;
    const kernel::Window window{length, length, w.below + w.above + 1, 1, w.below, 1};
    return box_sum(terms,
                   {x.dtype(), w.axis.outer, w.axis.inner, single_row, window, 1, transposed},
                   x.shape());
  };
  const Tensor s = w.bias + w.alpha * window_sum(x * x, false), factor = pow(s, -w.beta);
  const Tensor y = arguments.size() > 2 ? arguments[2] : x * factor;
  return g * factor - 2 * w.alpha * w.beta * x * window_sum(g * y / s, true);
}

Tensor gradient_step(const LrnWindow& window, const Tensor& g, const Tensor& x, const Tensor& y) {
  Array out = compute(x.shape(), x.dtype(), {&x.array()}, [&](void* data) {
    return kernel::LrnGrad{x.dtype(),        window,          g.array().data(),
                           x.array().data(), data_or_null(y), data};
  });
  std::vector<Tensor> inputs{g, x};
  if (y) inputs.push_back(y);
  return record("lrn_grad", std::move(out), inputs, [window, inputs](const Tensor& h, Needed) {
    return vjp([&](Tensors arguments) { return composed_gradient(window, arguments); }, inputs)
        .pull(h);
  });
}

Tensor normalise(const char* name, const Tensor& input, const LrnWindow& window) {
  const Precision precision({input});
  const Tensor x = precision.in(input);
  Array out = compute(x.shape(), x.dtype(), {&x.array()}, [&](void* data) {
    return kernel::Lrn{x.dtype(), window, x.array().data(), data};
  });
  return precision.out(record(name, std::move(out), {x}, [window, x](const Tensor& g, Needed) {
    return Gradients{gradient_step(window, g, x, none)};
  }));
}

}  // namespace

Tensor lrn(const Tensor& input, const LrnOptions& options) {
  const Call call("lrn");
  return normalise("lrn", input, last_axis_window(input, options));
}

Tensor lrn_grad(const Tensor& grads, const Tensor& input, const Tensor& output,
                const LrnOptions& options) {
  const Call call("lrn_grad");
  const LrnWindow window = last_axis_window(input, options);
  check_shape("grads", grads, input.shape(), "the shape of input");
  check_shape("output", output, input.shape(), "the shape of input");
  const Precision precision({grads, input, output});
  return precision.out(
      gradient_step(window, precision.in(grads), precision.in(input), precision.in(output)));
}

Tensor local_response_norm(const Tensor& input, int64_t size, const LocalResponseNormOptions& o) {
  const Call call("local_response_norm");
  if (input.rank() < 2) throw ValueError("input must be [N, C, ...], but is ", input, ".");
  check_option("size", size, 1, INT64_MAX);
  check_finite("k", o.k);
  return normalise("local_response_norm", input,
                   checked_window(input, 1, size / 2, (size - 1) / 2, o.k,
                                  o.alpha / static_cast<double>(size), o.beta));
}

}  // namespace pullback
