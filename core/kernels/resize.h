// The kernel of `interpolate` and its gradient.
#pragma once

#include "core/kernels/views.h"

namespace pullback::kernel {

/// A linear map from `in` pixels to `out`, as a matrix in compressed sparse row form. Output j is
/// the sum of `weights[e] * input[sources[e]]` for e in [starts[j], starts[j + 1]). Within a row
/// the sources ascend, and no weight is 0. The weights have the kernel's dtype.
struct AxisMap {
  bool is_identity() const { return starts == nullptr; }

  int64_t in, out;
  const int64_t* starts = nullptr;
  const int32_t* sources = nullptr;
  const void* weights = nullptr;
  int64_t entries = out;  // how many weights there are
};

/// Applies `y` to the columns and `x` to the rows of each plane, from [planes, y.in, x.in] to
/// [planes, y.out, x.out]. At most one of the two maps is the identity.
struct Resize {
  DType dtype;
  int64_t planes;
  AxisMap y, x;
  const void* in;
  void* out;
};

#define PULLBACK_RESIZE_KERNELS(X) X(Resize)

}  // namespace pullback::kernel
