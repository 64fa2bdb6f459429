// Indexing by integers and by masks. Each op works out indices, and `gather` does the rest.
#include "pullback/indexing.h"

#include "core/foreign.h"
#include "core/kernels/indexing.h"
#include "core/loop.h"
#include "ops/common/gather.h"
#include "pullback/elementwise.h"
#include "pullback/movement.h"
#include "pullback/reduce.h"

namespace pullback {
namespace {

/// Replaces the axes [first, last) of x, flattened, by the axes of `indices`, which are in range.
Tensor take_checked(const Tensor& x, const Array& indices, int first, int last) {
  const Shape& shape = x.shape();
  const Shape out_shape = shape.part(0, first) + indices.shape() + shape.part(last, x.rank());
  return gather("take", x,
                GatherIndices::shared(shape, out_shape, axis_view(shape, first, last), indices));
}

}  // namespace

Tensor take(const Tensor& x, const Tensor& indices, std::optional<int64_t> axis) {
  const Call call("take");
  if (!axis && x.rank() != 1) throw ValueError("", x, " is not a vector, so give an axis.");
  const int dim = checked_axis(axis.value_or(0), x);
  common_device({x, indices});
  const int64_t length = x.shape()[dim];
  const Array positions = checked_indices("indices", indices, -length, length - 1);
  return written_as(take_checked(x, positions, dim, dim + 1),
                    [&] { return text("take($0, $1, axis=", dim, ")"); }, {indices});
}

Tensor take_along_axis(const Tensor& x, const Tensor& indices, int64_t axis) {
  const Call call("take_along_axis");
  const int dim = checked_axis(axis, x);
  if (indices.rank() != x.rank()) {
    throw ValueError("indices must have as many axes as ", x, ", but is ", indices, ".");
  }
  common_device({x, indices});
  const int64_t length = x.shape()[dim], count = indices.shape()[dim];
  const Shape other_axes = broadcast_shapes(x.shape().with(dim, 1), indices.shape().with(dim, 1));
  const Shape out_shape = other_axes.with(dim, count);

  const auto notation = [&] { return text("take_along_axis($0, $1, axis=", dim, ")"); };
  // If x must be broadcast, it is read by offsets, which spares a broadcast copy of it.
  if (other_axes.with(dim, length) != x.shape()) {
    const Shape strides = dense_strides(x.shape());
    const Tensor offsets = checked_positions(indices, length) * strides[dim] +
                           strided_offsets(out_shape, strides.with(dim, 0), x.device());
    return written_as(take_offsets("take_along_axis", x, offsets), notation, {indices});
  }
  const Tensor positions(checked_indices("indices", indices, -length, length - 1));
  const GatherIndices selection(x.shape(), out_shape, axis_view(x.shape(), dim, dim + 1), count,
                                broadcast_to(positions, out_shape).array());
  return written_as(gather("take_along_axis", x, selection), notation, {indices});
}

Tensor take_where(const Tensor& x, const Tensor& mask, int64_t axis) {
  const Call call("take_where");
  if (mask.dtype() != DType::boolean) throw TypeError("the mask must be bool, but is ", mask, ".");
  const int new_axes = mask.rank() == 0 ? 1 : 0;  // a scalar mask adds an axis of length 0 or 1
  const int first = checked_axis(axis, x, new_axes), last = first + mask.rank();
  if (last > x.rank() || x.shape().part(first, last) != mask.shape()) {
    throw IndexError("the mask must have the shape of ", x, " from axis ", first, " on, but is ",
                     mask, ".");
  }
  common_device({x, mask});

  const Array bools = unshared(mask.array());
  const auto count = static_cast<int64_t>(sum(Tensor(bools)).item());
  const Array true_offsets = compute({count}, DType::int64, {&bools}, [&](void* out) {
    return kernel::Nonzero{bools.size(), static_cast<const bool*>(bools.data()),
                           static_cast<int64_t*>(out)};
  });
  return written_as(take_checked(x, true_offsets, first, last),
                    [&] { return text("take_where($0, $1, axis=", first, ")"); }, {mask});
}

}  // namespace pullback
