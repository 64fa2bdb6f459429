// Kernels that move or convert elements of any dtype.
#pragma once

#include "core/kernels/views.h"

namespace pullback::kernel {

/// Every element becomes the low `item_size` bytes of `bits`.
struct Fill {
  int64_t item_size, size;
  std::uint64_t bits;
  void* out;
};

/// `convert` of core/elements.h, between any two different dtypes.
struct Cast {
  DType from, to;
  int64_t size;
  const void* in;
  void* out;
};

/// The loop's strides are those of `in` (of any sign, or 0), then those of `out`. Alone among the
/// kernels, it leaves the elements of `out` that it does not reach as they are.
struct Copy {
  int64_t item_size;
  Loop<2> loop;
  const void* in;
  void* out;
};

/// out = condition ? a : b, densely. The loop's strides are in that order.
struct Select {
  int64_t item_size;
  Loop<3> loop;
  const bool* condition;
  const void *a, *b;
  void* out;
};

#define PULLBACK_MOVEMENT_KERNELS(X) X(Fill) X(Cast) X(Copy) X(Select)

}  // namespace pullback::kernel
