// Plans the loops of strided kernels.
#pragma once

#include <array>

#include "core/kernels/views.h"

namespace pullback {

/// The strides of a dense array of shape `from` when it is broadcast to `rank` axes.
inline Shape broadcast_strides(const Shape& from, int rank) {
  Shape strides;
  for (int axis = 0; axis < rank; ++axis) strides.push_back(0);
  int64_t stride = 1;
  for (int from_end = 1; from_end <= from.rank(); ++from_end) {
    if (from[-from_end] != 1) strides[-from_end] = stride;
    stride *= from[-from_end];
  }
  return strides;
}

inline Shape dense_strides(const Shape& shape) { return broadcast_strides(shape, shape.rank()); }

/// A loop over `shape` with as few axes as possible. Axes of length 1 are dropped, and an axis is
/// merged into the one before it if every operand is contiguous across the two.
template <int Operands>
kernel::Loop<Operands> plan_loop(const Shape& shape, const std::array<Shape, Operands>& strides) {
  kernel::Loop<Operands> loop{.rank = 0, .size = shape.elements(), .shape = {1}, .strides = {}};
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if (shape[axis] == 1) continue;
    bool merges = loop.rank > 0;
    for (int i = 0; merges && i < Operands; ++i) {
      merges = loop.strides[i][loop.rank - 1] == strides[i][axis] * shape[axis];
    }
    if (!merges) loop.shape[loop.rank++] = 1;
    loop.shape[loop.rank - 1] *= shape[axis];
    for (int i = 0; i < Operands; ++i) loop.strides[i][loop.rank - 1] = strides[i][axis];
  }
  loop.rank = std::max(loop.rank, 1);
  return loop;
}

/// The loop over two operands that each have `size` elements, or just one.
inline kernel::Loop<2> flat_loop(int64_t size, int64_t size_a, int64_t size_b) {
  kernel::Loop<2> loop;  // Unused axes stay uninitialised: zeroing them slows ops on scalars.
  loop.rank = 1;
  loop.size = loop.shape[0] = size;
  loop.strides[0][0] = size_a == size ? 1 : 0;
  loop.strides[1][0] = size_b == size ? 1 : 0;
  return loop;
}

}  // namespace pullback
