// softmax and log_softmax. Each is one kernel, and so is its gradient. Higher derivatives come from
// the same gradient composed of ordinary ops.
#include "core/kernels/softmax.h"

#include "ops/common/support.h"
#include "pullback/elementwise.h"
#include "pullback/network.h"
#include "pullback/reduce.h"
#include "pullback/transforms.h"

namespace pullback {
namespace {

/// Launches and records `kernel::SoftmaxGrad`.
Tensor fused_gradient(const Tensor& g, const Tensor& y, int axis, bool logarithm) {
  Array out = compute(y.shape(), y.dtype(), {&y.array()}, [&](void* data) {
    const kernel::AxisView view = axis_view(y.shape(), axis, axis + 1);
    return kernel::SoftmaxGrad{y.dtype(),        view, logarithm, g.array().data(),
                               y.array().data(), data};
  });

  const auto composed = [=](const Tensor& g, const Tensor& y) {
    const Tensor total = sum(logarithm ? g : g * y, axis, /*keepdims=*/true);
    return logarithm ? g - exp(y) * total : y * (g - total);
  };
  const auto rule = [=](const Tensor& h, Needed) { return vjp(composed, {g, y}).pull(h); };
  const auto notation = [&] {
    const std::string along = text(", axis=", axis, ", keepdims=True)");
    return logarithm ? "$0 - exp($1) * sum($0" + along : "$1 * ($0 - sum($0 * $1" + along + ")";
  };
  const char* name = logarithm ? "log_softmax_grad" : "softmax_grad";
  return written_as(record(name, std::move(out), {g, y}, rule), notation);
}

Tensor fused_softmax(const char* name, const Tensor& input, int64_t dim, bool logarithm) {
  const Call call(name);
  const int axis = checked_axis(dim, input);
  const Precision precision = Precision::real(input);
  const Tensor x = precision.in(input);

  Array out = compute(x.shape(), x.dtype(), {&x.array()}, [&](void* data) {
    const kernel::AxisView view = axis_view(x.shape(), axis, axis + 1);
    return kernel::Softmax{x.dtype(), view, logarithm, x.array().data(), data};
  });

  const auto rule = [=](const Tensor& g, const Tensor& y, Needed) {
    return Gradients{fused_gradient(g, y, axis, logarithm)};
  };
  const auto notation = [&] { return text(name, "($0, ", axis, ")"); };
  return precision.out(written_as(record(name, std::move(out), {x}, rule), notation));
}

}  // namespace

Tensor softmax(const Tensor& input, int64_t dim) {
  return fused_softmax("softmax", input, dim, /*logarithm=*/false);
}

Tensor log_softmax(const Tensor& input, int64_t dim) {
  return fused_softmax("log_softmax", input, dim, /*logarithm=*/true);
}

}  // namespace pullback
