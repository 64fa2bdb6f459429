// The ways in which several families of kernels see their arrays.
#pragma once

#include "pullback/dtype.h"
#include "pullback/shape.h"

namespace pullback::kernel {

/// Nested loops of rank 1 or more over `size` elements, with a stride in elements per operand.
template <int Operands>
struct Loop {
  int rank;
  int64_t size;
  int64_t shape[max_rank];
  int64_t strides[Operands][max_rank];
};

/// An array seen as [outer, length, inner].
struct Lanes {
  int64_t outer, length, inner;
};

/// A sum that is linear in each of three arrays. `out` is its derivative by array number `missing`,
/// and has that array's shape; `in[missing]` is null. Leaving out the last gives the op itself,
/// and leaving out another gives a gradient.
struct Trilinear {
  DType dtype;
  int missing;
  const void* in[3];
  void* out;
};

/// A sliding window on one axis: tap t of output i is input `i * stride - padding + t * dilation`,
/// for t below `taps`. Taps may fall outside [0, in).
struct Window {
  int64_t in, out, taps, stride, padding, dilation;
};

}  // namespace pullback::kernel
