// Sums and maxima over sliding windows.
#pragma once

#include "core/kernels/views.h"

namespace pullback::kernel {

/// `scale` times each window's sum, from [outer, y.in, x.in, inner] to [outer, y.out, x.out,
/// inner], or the transpose of that map. Each sum is taken afresh, so an inf stays in its own
/// windows.
struct BoxSum {
  DType dtype;
  int64_t outer, inner;
  Window y, x;
  double scale;
  bool transposed;
  const void* in;
  void* out;
};

/// Each window's first largest tap inside the plane, where NaN wins, and its offset in the plane.
/// Every window has a tap inside.
struct WindowMax {
  DType dtype;
  int64_t planes;
  Window y, x;
  const void* in;
  void* out;
  int32_t* winner;
};

#define PULLBACK_POOLING_KERNELS(X) X(BoxSum) X(WindowMax)

}  // namespace pullback::kernel
