// Descriptions of arrays that several families of kernels share.
#pragma once

#include "pullback/dtype.h"
#include "pullback/shape.h"

namespace pullback::kernel {

/// The most elements that an array may have. Its size in bytes is then far from overflowing.
inline constexpr int64_t max_elements = int64_t{1} << 56;

/// `rank` nested loops, at least one, of `size` iterations in all. At index (i, j, ...), operand n
/// is read at element offset `i * strides[n][0] + j * strides[n][1] + ...`. See core/loop.h.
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

/// A sliding window on one axis, from `in` inputs to `out` outputs. `taps` is the kernel size, and
/// tap t of output i reads input `i * stride - padding + t * dilation`, which may not exist.
struct Window {
  int64_t in, out, taps, stride, padding, dilation;
};

}  // namespace pullback::kernel
