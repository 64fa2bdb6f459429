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

/// A dense array seen around one axis, as [outer, length, inner]: `length` is that axis's, and
/// `outer` and `inner` are the products of the lengths before it and after it.
struct AxisView {
  int64_t outer, length, inner;
};

/// Which of a product's three arrays a kernel computes from the other two.
enum class Missing { first, second, output };

/// The arrays of a product: an op such as convolution, `output = op(first, second)`, that is linear
/// in each of its two inputs. The number S = sum(op(first, second) * output) is then linear in all
/// three arrays, and the kernel computes the derivative of S by the missing one:
///
///   Missing::output  the op itself
///   Missing::first   the gradient of the first input, where `output` holds the cotangent
///   Missing::second  the gradient of the second input, likewise
struct ProductArrays {
  DType dtype;
  Missing missing;
  const void *first, *second, *output;  // the missing one is null
  void* result;                         // has the shape of the missing one
};

/// A sliding window on one axis: tap t of output i is input `i * stride - padding + t * dilation`,
/// for t below `taps`. Taps may fall outside [0, in).
struct Window {
  int64_t in, out, taps, stride, padding, dilation;
};

}  // namespace pullback::kernel
