// Gather and scatter-add, which are each other's pullbacks. Indexing and every maximum use them.
#pragma once

#include "autograd/selection.h"
#include "core/kernels/indexing.h"
#include "ops/common/indices.h"
#include "ops/common/support.h"

namespace pullback {

/// Which elements a gather reads. With the input seen as `axis`, [outer, length, inner], and the
/// output as [outer, count, inner]: output[o, j, i] = input[o, indices[o, j, i], i].
struct GatherIndices final : Selection {
  /// `indices` are dense [outer, count, inner], and already checked to be in range.
  GatherIndices(const Shape& input_shape, const Shape& output_shape, kernel::AxisView axis,
                int64_t count, Array indices);
  /// For indices [count] that are the same for every o and i.
  static GatherIndices shared(const Shape& input_shape, const Shape& output_shape,
                              kernel::AxisView axis, Array indices);

  bool is_shared() const { return view.inner_stride == 0; }
  bool joins(const Selection& other) const override;
  Tensor scatter(std::span<const Piece> pieces) const override;

  Shape input_shape, output_shape;
  kernel::AxisView axis;
  Array indices;
  kernel::Positions view;  // `indices`, as kernels take them
  int64_t max_repeats;     // the most times that one input element can be read
  std::shared_ptr<const kernel::Window[]> windows;  // as in `kernel::ScatterAdd`, or null
};

/// Launches the gather from x, and records it as `name`. To record a result that another kernel has
/// already gathered, as max pooling does, use `record_selection`.
Tensor gather(const char* name, const Tensor& x, const GatherIndices& selection);

// An element's offset is its index in the flattened array. A gather by offsets takes time in
// proportion to the result, however large x is.

/// Checks `indices` against an axis of that length, and returns them as non-negative int64.
Tensor checked_positions(const Tensor& indices, int64_t length);
/// offsets[i, j, ...] = i * strides[0] + j * strides[1] + ... over `shape`. An axis of stride 0 has
/// length 1 in the result, and is left to broadcasting.
Tensor strided_offsets(const Shape& shape, const Shape& strides, Device device);
/// The elements of x at `offsets`, which are known to be in range. The result has their shape.
Tensor take_offsets(const char* name, const Tensor& x, const Tensor& offsets);

}  // namespace pullback
