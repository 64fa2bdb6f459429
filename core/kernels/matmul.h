// The kernel of matrix products.
#pragma once

#include "core/kernels/views.h"

namespace pullback::kernel {

/// out[i] = A[i] B[i], where A[i] is [m, k], B[i] is [k, n] and `out` is [batch, m, n].
struct Matmul {
  DType dtype;
  int64_t batch, m, n, k;
  bool transpose_a, transpose_b;  // whether A[i] is stored as [k, m], and B[i] as [n, k]
  int64_t a_stride, b_stride;     // elements between matrices, or 0 if the batch shares one
  const void *a, *b;
  void* out;
};

#define PULLBACK_MATMUL_KERNELS(X) X(Matmul)

}  // namespace pullback::kernel
