// The kernel of `interpolate` and its gradient.
#pragma once

#include "core/kernels/views.h"

namespace pullback::kernel {

/// A linear map along one axis, as a sparse matrix by rows: output j is the sum of
/// `weights[e] * input[sources[e]]` for e from `starts[j]` up to `starts[j + 1]`. A row's sources
/// rise, and none of its weights is 0.
struct AxisMap {
  bool is_identity() const { return starts == nullptr; }

  int64_t in, out;
  const int64_t* starts = nullptr;
  const int32_t* sources = nullptr;
  const void* weights = nullptr;
};

/// From [planes, y.in, x.in] to [planes, y.out, x.out]. At most one of the maps is the identity.
struct Resize {
  DType dtype;
  int64_t planes;
  AxisMap y, x;
  const void* in;
  void* out;
};

#define PULLBACK_RESIZE_KERNELS(X) X(Resize)

}  // namespace pullback::kernel
