#include "pullback/indexing.h"

#include "core/foreign.h"
#include "core/kernels/indexing.h"
#include "core/loop.h"
#include "ops/common/gather.h"
#include "pullback/creation.h"
#include "pullback/elementwise.h"
#include "pullback/movement.h"
#include "pullback/reduce.h"

namespace pullback {
namespace {

Tensor scatter_add(const Tensor& g, const GatherIndices& picks) {
  const Precision precision({g});
  const Tensor x = precision.in(g);
  Array out = compute(picks.from, x.dtype(), {&x.array()}, [&](void* data) {
    return kernel::ScatterAdd{x.dtype(),          picks.axis,       picks.view,
                              picks.most_repeats, x.array().data(), data};
  });
  return precision.out(record("scatter_add", std::move(out), {x}, [picks](const Tensor& h, Needed) {
    return Gradients{gather("gather", h, picks)};
  }));
}

/// The same checked positions for every lane of axes `first` up to `last`.
Tensor take_checked(const Tensor& x, const Array& positions, int first, int last) {
  const Shape& shape = x.shape();
  const Shape to = shape.part(0, first) + positions.shape() + shape.part(last, x.rank());
  return gather("take", x,
                GatherIndices::shared(shape, to, axis_view(shape, first, last), positions));
}

}  // namespace

GatherIndices GatherIndices::shared(const Shape& from, const Shape& to, kernel::AxisView axis,
                                    Array positions) {
  const int64_t count = positions.size();
  GatherIndices picks(from, to, axis, count, std::move(positions));
  picks.view.outer_stride = picks.view.inner_stride = 0;
  picks.view.stride = 1;
  return picks;
}

bool GatherIndices::joins(const Selection& other) const {
  const auto* picks = dynamic_cast<const GatherIndices*>(&other);
  return picks != nullptr && picks->is_shared() == is_shared() && picks->axis.outer == axis.outer &&
         picks->axis.inner == axis.inner;
}

Tensor GatherIndices::scatter(std::span<const Piece> pieces) const {
  if (pieces.size() == 1) return scatter_add(pieces[0].cotangent, *this);
  std::vector<Tensor> all_positions, cotangents;
  for (const Piece& piece : pieces) {
    const auto& picks = static_cast<const GatherIndices&>(*piece.selection);
    const Shape picked{axis.outer, picks.view.count, axis.inner};
    all_positions.emplace_back(picks.positions.reshape(is_shared() ? Shape{1, picked[1]} : picked));
    cotangents.push_back(reshape(piece.cotangent, picked));
  }
  const Tensor g = concat(cotangents, 1);
  const Array joined = concat(all_positions, 1).array();
  return scatter_add(g, is_shared() ? shared(from, g.shape(), axis, joined)
                                    : GatherIndices(from, g.shape(), axis, g.shape()[1], joined));
}

Tensor checked_positions(const Tensor& indices, int64_t length) {
  const Tensor wide(checked_indices("indices", indices, -length, length - 1).astype(DType::int64));
  return where(wide < 0, wide + length, wide);
}

Tensor strided_offsets(const Shape& shape, const Shape& strides, Device device) {
  Tensor offsets = zeros({}, DType::int64, device);
  for (int axis = 0; axis < shape.rank(); ++axis) {
    offsets = expand_dims(offsets, -1);
    if (strides[axis] == 0) continue;
    offsets = offsets + arange(0, shape[axis], 1, DType::int64, device) * strides[axis];
  }
  return offsets;
}

Tensor take_offsets(const char* name, const Tensor& x, const Tensor& offsets) {
  return gather(
      name, x,
      GatherIndices::shared(x.shape(), offsets.shape(), {1, x.size(), 1}, offsets.array()));
}

Tensor record_gather(const char* name, Array out, const Tensor& x, const GatherIndices& picks) {
  return record_selection(name, std::move(out), x, picks);
}

Tensor gather(const char* name, const Tensor& x, const GatherIndices& picks) {
  Array out = compute(picks.to, x.dtype(), {&x.array()}, [&](void* data) {
    return kernel::Gather{item_size(x.dtype()), picks.axis, picks.view, x.array().data(), data};
  });
  return record_gather(name, std::move(out), x, picks);
}

Tensor take(const Tensor& x, const Tensor& indices, std::optional<int64_t> axis) {
  const Call call("take");
  if (!axis && x.rank() != 1) throw ValueError("", x, " is not a vector, so give an axis.");
  const int at = checked_axis(axis.value_or(0), x);
  common_device({x, indices});
  const int64_t length = x.shape()[at];
  return take_checked(x, checked_indices("indices", indices, -length, length - 1), at, at + 1);
}

Tensor take_along_axis(const Tensor& x, const Tensor& indices, int64_t axis) {
  const Call call("take_along_axis");
  const int at = checked_axis(axis, x);
  if (indices.rank() != x.rank()) {
    throw ValueError("indices must have as many axes as ", x, ", but is ", indices, ".");
  }
  common_device({x, indices});
  const int64_t length = x.shape()[at], count = indices.shape()[at];
  const Shape others = broadcast_shapes(x.shape().with(at, 1), indices.shape().with(at, 1));
  const Shape from = others.with(at, length), to = others.with(at, count);

  if (from != x.shape()) {  // x is broadcast, but must not be copied for that
    const Shape strides = dense_strides(x.shape());
    const Tensor offsets = checked_positions(indices, length) * strides[at] +
                           strided_offsets(to, strides.with(at, 0), x.device());
    return take_offsets("take_along_axis", x, offsets);
  }
  const Tensor positions(checked_indices("indices", indices, -length, length - 1));
  return gather("take_along_axis", x,
                GatherIndices(x.shape(), to, axis_view(x.shape(), at, at + 1), count,
                              broadcast_to(positions, to).array()));
}

Tensor take_where(const Tensor& x, const Tensor& mask, int64_t axis) {
  const Call call("take_where");
  if (mask.dtype() != DType::boolean) throw TypeError("the mask must be bool, but is ", mask, ".");
  const int first = checked_axis(axis, x, mask.rank() == 0 ? 1 : 0), last = first + mask.rank();
  if (last > x.rank() || x.shape().part(first, last) != mask.shape()) {
    throw IndexError("the mask must have the shape of ", x, " from axis ", first, " on, but is ",
                     mask, ".");
  }
  common_device({x, mask});

  const Array bools = unshared(mask.array());
  const auto count = static_cast<int64_t>(sum(Tensor(bools)).item());
  const Array places = compute({count}, DType::int64, {&bools}, [&](void* out) {
    return kernel::Nonzero{bools.size(), static_cast<const bool*>(bools.data()),
                           static_cast<int64_t*>(out)};
  });
  return take_checked(x, places, first, last);
}

}  // namespace pullback
