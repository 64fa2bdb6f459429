// The kernel of linear systems.
#pragma once

#include "core/kernels/views.h"

namespace pullback::kernel {

/// Solves A[i] out[i] = B[i], where A[i] is [n, n], B[i] is [n, columns] and `out` is
/// [batch, n, columns]. It sets `singular[i]` to whether A[i] is, as core/elimination.h defines it.
struct Solve {
  DType dtype;
  int64_t batch, n, columns;
  int64_t a_stride, b_stride;  // elements between matrices, or 0 if the batch shares one
  const void *a, *b;
  void* out;
  bool* singular;
};

#define PULLBACK_LINALG_KERNELS(X) X(Solve)

}  // namespace pullback::kernel
