// Kernels that reduce one axis.
#pragma once

#include "core/kernels/views.h"

namespace pullback::kernel {

/// [outer, length, inner] to [outer, inner]. Floats are added in float64 and rounded once; bool,
/// int32 and int64 give int64.
struct Sum {
  DType dtype;
  AxisView axis;
  const void* in;
  void* out;
  /// These are for floats. They apply before the rounding, where a float32 cannot yet overflow.
  double divisor = 1;
  bool root_of_squares = false;
};

/// The position of the first largest or smallest element, where NaN wins. Any dtype but a half.
struct ArgExtreme {
  DType dtype;
  AxisView axis;
  bool largest;
  const void* in;
  int64_t* out;
};

#define PULLBACK_REDUCE_KERNELS(X) X(Sum) X(ArgExtreme)

}  // namespace pullback::kernel
