// Kernels that read, write or find positions along an axis.
#pragma once

#include "core/kernels/views.h"

namespace pullback::kernel {

/// int32 or int64 indices along an axis, as [outer, count, inner]. Index (o, j, i) is `data[o *
/// outer_stride + j * stride + i * inner_stride]`, where a stride may be 0. Every index is in
/// [-length, length), and a negative one counts from the end of the axis.
struct Positions {
  DType dtype;
  int64_t count;
  int64_t outer_stride, stride, inner_stride;
  const void* data;
};

/// out[o, j, i] = in[o, positions[o, j, i], i], where `axis` describes `in` and `out` is [outer,
/// count, inner]. Elements are of any dtype, and have `item_size` bytes.
struct Gather {
  int64_t item_size;
  AxisView axis;
  Positions positions;
  const void* in;
  void* out;
};

/// Gather's transpose: starting from zeros, out[o, positions[o, j, i], i] += in[o, j, i], where
/// `axis` describes `out`. No element receives more than `max_terms` terms. A back end uses that
/// bound to choose an accumulator whose rounding error stays small in a long sum.
///
/// If the positions are the winners of a `WindowMax`, `windows` points to its z, y and x, in host
/// memory. They tell a back end which few terms can reach each element.
struct ScatterAdd {
  DType dtype;
  AxisView axis;
  Positions positions;
  int64_t max_terms;
  const void* in;
  void* out;
  const Window* windows = nullptr;
};

/// Finds the first of `size` int32 or int64 elements that is not in [low, high]. It waits for the
/// device, and stores that element's offset, or -1 if there is none, in host memory.
struct FindOutOfRange {
  DType dtype;
  int64_t size, low, high;
  const void* in;
  int64_t* host_offset;
};

/// The offsets of the true ones among `size` bools, in ascending order. `out` fits them exactly.
struct Nonzero {
  int64_t size;
  const bool* in;
  int64_t* out;
};

#define PULLBACK_INDEXING_KERNELS(X) X(Gather) X(ScatterAdd) X(FindOutOfRange) X(Nonzero)

}  // namespace pullback::kernel
