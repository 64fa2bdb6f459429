// Gather and scatter-add, which are each other's pullbacks. Indexing and every maximum use them.
#pragma once

#include "autograd/selection.h"
#include "core/kernels/indexing.h"
#include "ops/common/support.h"

namespace pullback {

/// Which elements of an array of shape `from` make up one of shape `to`.
struct GatherIndices final : Selection {
  /// `positions` are checked, and dense [outer, count, inner].
  GatherIndices(const Shape& from, const Shape& to, kernel::AxisView axis, int64_t count,
                Array positions)
      : from(from),
        to(to),
        axis(axis),
        positions(std::move(positions)),
        view{this->positions.dtype(), count, count * axis.inner, axis.inner, 1,
             this->positions.data()},
        most_repeats(count) {}
  /// The same for positions [count] that all axis share.
  static GatherIndices shared(const Shape& from, const Shape& to, kernel::AxisView axis,
                              Array positions);

  bool is_shared() const { return view.inner_stride == 0; }
  bool joins(const Selection& other) const override;
  Tensor scatter(std::span<const Piece> pieces) const override;

  Shape from, to;
  kernel::AxisView axis;
  Array positions;
  kernel::Positions view;
  int64_t most_repeats;  // how often one element can be picked
};

Tensor gather(const char* name, const Tensor& x, const GatherIndices& picks);
/// Records `out`, which a kernel has already gathered from x.
Tensor record_gather(const char* name, Array out, const Tensor& x, const GatherIndices& picks);

// An element's offset is its place in row-major order. Picking by offsets costs as much as the
// result, however large x is.

/// Checked `indices` along an axis of that length, as int64 that count from its start.
Tensor checked_positions(const Tensor& indices, int64_t length);
/// The offsets of elements that lie `strides` apart, in a shape that broadcasts to `shape`.
Tensor strided_offsets(const Shape& shape, const Shape& strides, Device device);
/// The elements of x at checked offsets, in the shape of those.
Tensor take_offsets(const char* name, const Tensor& x, const Tensor& offsets);

}  // namespace pullback
