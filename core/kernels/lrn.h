// The kernels of local response normalisation.
#pragma once

#include "core/kernels/views.h"

namespace pullback::kernel {

/// S[j] = bias + alpha * the sum of x[i]^2 for j - below <= i <= j + above, along the axis.
/// `below` and `above` are less than the axis's length.
struct LrnWindow {
  AxisView axis;
  int64_t below, above;
  double bias, alpha, beta;
};

/// out = x * S^-beta.
struct Lrn {
  DType dtype;
  LrnWindow window;
  const void* x;
  void* out;
};

/// out[i] = g[i] S[i]^-beta - 2 alpha beta x[i] * the sum of g[j] y[j] / S[j] over the j whose
/// window holds i. A null `y` stands for x * S^-beta.
struct LrnGrad {
  DType dtype;
  LrnWindow window;
  const void *g, *x, *y;
  void* out;
};

#define PULLBACK_LRN_KERNELS(X) X(Lrn) X(LrnGrad)

}  // namespace pullback::kernel
