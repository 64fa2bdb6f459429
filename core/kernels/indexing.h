// Kernels that read, write or find positions along an axis.
#pragma once

#include "core/kernels/views.h"

namespace pullback::kernel {

/// int32 or int64 positions along an axis, seen as [outer, count, inner] through strides that may
/// be 0. All are in [-length, length); a negative one counts from the end.
struct Positions {
  DType dtype;
  int64_t count;
  int64_t outer_stride, stride, inner_stride;
  const void* data;
};

/// out[o, j, i] = in[o, positions[o, j, i], i], where `axis` describes `in`. Any dtype.
struct Gather {
  int64_t item_size;
  AxisView axis;
  Positions positions;
  const void* in;
  void* out;
};

/// Gather's transpose: from zeros, out[o, positions[o, j, i], i] += in[o, j, i]. `axis`
/// describes `out`. No element gets more than `most_terms` terms, and a long sum does not drift.
struct ScatterAdd {
  DType dtype;
  AxisView axis;
  Positions positions;
  int64_t most_terms;
  const void* in;
  void* out;
};

/// Waits, and stores in host memory the offset of the first int32 or int64 element that is not in
/// [low, high], or -1.
struct FindOutside {
  DType dtype;
  int64_t size, low, high;
  const void* in;
  int64_t* host_offset;
};

/// The offsets of the true elements, rising. `out` has room for exactly those.
struct Nonzero {
  int64_t size;
  const bool* in;
  int64_t* out;
};

#define PULLBACK_INDEXING_KERNELS(X) X(Gather) X(ScatterAdd) X(FindOutside) X(Nonzero)

}  // namespace pullback::kernel
