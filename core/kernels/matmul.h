// The kernel of matrix products.
#pragma once

#include "core/kernels/views.h"

namespace pullback::kernel {

/// out[i] = op(a[i]) op(b[i]), [batch, m, n], where op(a) is [m, k] and op(b) is [k, n]. An
/// operand that the whole batch shares has a batch stride of 0.
struct Matmul {
  DType dtype;
  int64_t batch, m, n, k;
  bool transpose_a, transpose_b;
  int64_t a_stride, b_stride;
  const void *a, *b;
  void* out;
};

#define PULLBACK_MATMUL_KERNELS(X) X(Matmul)

}  // namespace pullback::kernel
