// The kernel of `normalize` with the Euclidean norm, and its formulas for host and device.
#pragma once

#include "core/elements.h"
#include "core/kernels/views.h"

namespace pullback::kernel {

/// out = x / max(|x|, eps) along the axis or, unless g is null, the gradient of that for the
/// cotangent g. It is for float32 alone, whose squares cannot overflow the float64 sums.
struct Normalize {
  AxisView axis;
  double eps;
  const float *x, *g;
  float* out;
};

/// What one slice's results are made from: x * scale, or the gradient g * scale - x * radial.
struct NormalizeFactors {
  /// From the slice's sums of x * x and of g * x.
  PULLBACK_INLINE static NormalizeFactors of(double squares, double products, double eps) {
    const double norm = std::sqrt(squares);
    if (norm < eps) return {1 / eps, 0};
    return {1 / norm, products / (squares * norm)};
  }

  double scale, radial;
};

#define PULLBACK_VECTOR_NORM_KERNELS(X) X(Normalize)

}  // namespace pullback::kernel
