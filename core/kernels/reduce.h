// Kernels that reduce one axis.
#pragma once

#include "core/kernels/views.h"

namespace pullback::kernel {

/// out[o, i] = the sum over j of in[o, j, i], where `axis` describes `in`. Floats are added in
/// float64 and rounded once. `dtype` may also be bool, int32 or int64, and `out` is then int64.
struct Sum {
  DType dtype;
  AxisView axis;
  const void* in;
  void* out;
  /// For floats only, the result is sum / divisor, or sqrt(the sum of squares) / divisor. Both
  /// apply in float64, before the rounding, so a float32 overflows only if the final result does.
  double divisor = 1;
  bool root_of_squares = false;
};

/// out[o, i] = the argmax over j of in[o, j, i], or the argmin unless `largest`. A NaN counts as
/// the extremum, and a tie goes to the lowest j. `dtype` is that of `in`, and is any but a half.
struct ArgExtreme {
  DType dtype;
  AxisView axis;
  bool largest;
  const void* in;
  int64_t* out;
};

#define PULLBACK_REDUCE_KERNELS(X) X(Sum) X(ArgExtreme)

}  // namespace pullback::kernel
