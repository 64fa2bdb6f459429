// Sums and maxima over sliding windows.
#pragma once

#include "core/kernels/views.h"

namespace pullback::kernel {

/// `scale` times each window's sum, with zeros for padding. `in` is [outer, y.in, x.in, inner] and
/// `out` is [outer, y.out, x.out, inner]. With `transposed` it is the transpose of that linear map,
/// so the shapes swap. It keeps no running sum, so an inf affects only the windows that hold it.
struct BoxSum {
  DType dtype;
  int64_t outer, inner;
  Window y, x;
  double scale;
  bool transposed;
  const void* in;
  void* out;
};

/// Max pooling from [planes, z.in, y.in, x.in] to [planes, z.out, y.out, x.out]. `winner` has the
/// shape of `out`, and gets each maximum's offset in its plane. A NaN counts as the maximum, and a
/// tie goes to the first tap. Taps in the padding are ignored, and every window has one that is
/// not.
struct WindowMax {
  DType dtype;
  int64_t planes;
  Window z, y, x;
  const void* in;
  void* out;
  int32_t* winner;
};

#define PULLBACK_POOLING_KERNELS(X) X(BoxSum) X(WindowMax)

}  // namespace pullback::kernel
