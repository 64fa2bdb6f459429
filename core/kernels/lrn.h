// The kernels of local response normalisation.
#pragma once

#include "core/kernels/views.h"

namespace pullback::kernel {

/// Along the axis, S[j] = bias + alpha * the sum of x[i]^2 for j - below <= i <= j + above. The sum
/// stops at the ends of the axis, and `below` and `above` are less than its length.
struct LrnWindow {
  AxisView axis;
  int64_t below, above;
  double bias, alpha, beta;
};

/// out = x * S^-beta. Both are [outer, length, inner], as `window.axis` says.
struct Lrn {
  DType dtype;
  LrnWindow window;
  const void* x;
  void* out;
};

/// The gradient of `Lrn` for the cotangent g. y is Lrn's result, or null to have it recomputed.
///
///   out[i] = g[i] S[i]^-beta - 2 alpha beta x[i] * the sum of g[j] y[j] / S[j]
///
/// The sum is over each j whose window holds i.
struct LrnGrad {
  DType dtype;
  LrnWindow window;
  const void *g, *x, *y;
  void* out;
};

#define PULLBACK_LRN_KERNELS(X) X(Lrn) X(LrnGrad)

}  // namespace pullback::kernel
