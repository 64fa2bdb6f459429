// The kernels of softmax and log_softmax. All arrays are [outer, length, inner], as `axis` says.
#pragma once

#include "core/kernels/views.h"

namespace pullback::kernel {

/// out = exp(x) / sum(exp(x)) along the axis, or its logarithm. The maximum is subtracted from x
/// first, so a slice that holds NaN or +inf, or only -inf, is NaN throughout.
struct Softmax {
  DType dtype;
  AxisView axis;
  bool logarithm;
  const void* x;
  void* out;
};

/// The gradient of `Softmax` for the cotangent g, where y is its result. With sums along the axis,
/// out = y * (g - sum(g * y)), or for the logarithm, out = g - exp(y) * sum(g).
struct SoftmaxGrad {
  DType dtype;
  AxisView axis;
  bool logarithm;
  const void *g, *y;
  void* out;
};

#define PULLBACK_SOFTMAX_KERNELS(X) X(Softmax) X(SoftmaxGrad)

}  // namespace pullback::kernel
