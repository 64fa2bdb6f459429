// Kernels that move or convert elements of any dtype.
#pragma once

#include "core/kernels/views.h"

namespace pullback::kernel {

/// Sets each of `size` elements to the low `item_size` bytes of `bits`.
struct Fill {
  int64_t item_size, size;
  std::uint64_t bits;
  void* out;
};

/// out[i] = convert(in[i]), as core/elements.h defines it, between any two different dtypes.
struct Cast {
  DType from, to;
  int64_t size;
  const void* in;
  void* out;
};

/// A strided copy. The loop holds the strides of `in`, which may be negative or 0, and then those
/// of `out`. Unlike most kernels, it may write only a part of `out`, and leaves the rest alone.
struct Copy {
  int64_t item_size;
  Loop<2> loop;
  const void* in;
  void* out;
  bool in_on_host = false;  // for a plain number, which a GPU gets by value
};

/// Adds the dense `in` to a part of `out`, whose strides the loop holds.
struct AddInto {
  DType dtype;
  Loop<1> loop;
  const void* in;
  void* out;
};

/// out = condition ? a : b, where `out` is dense. The loop holds the strides of condition, a and b.
struct Select {
  int64_t item_size;
  Loop<3> loop;
  const bool* condition;
  const void *a, *b;
  void* out;
  bool a_on_host = false, b_on_host = false;  // as for `Copy`
};

#define PULLBACK_MOVEMENT_KERNELS(X) X(Fill) X(Cast) X(Copy) X(AddInto) X(Select)

}  // namespace pullback::kernel
