#include "ops/common/gather.h"

#include "pullback/creation.h"
#include "pullback/elementwise.h"
#include "pullback/movement.h"

namespace pullback {
namespace {

/// The transpose of `gather`: adds each element of `cotangent` to the place it was read from.
Tensor scatter_add(const Tensor& cotangent, const GatherIndices& selection) {
  const Precision precision({cotangent});
  const Tensor x = precision.in(cotangent);

  Array out = compute(selection.input_shape, x.dtype(), {&x.array()}, [&](void* data) {
    return kernel::ScatterAdd{
        x.dtype(),        selection.axis, selection.view,         selection.max_repeats,
        x.array().data(), data,           selection.windows.get()};
  });

  return precision.out(record(
      "scatter_add", std::move(out), {x},
      [selection](const Tensor& g, Needed) { return Gradients{gather("gather", g, selection)}; }));
}

}  // namespace

GatherIndices::GatherIndices(const Shape& input_shape, const Shape& output_shape,
                             kernel::AxisView axis, int64_t count, Array indices)
    : input_shape(input_shape),
      output_shape(output_shape),
      axis(axis),
      indices(std::move(indices)),
      view{this->indices.dtype(), count, count * axis.inner, axis.inner, 1, this->indices.data()},
      max_repeats(count) {}

GatherIndices GatherIndices::shared(const Shape& input_shape, const Shape& output_shape,
                                    kernel::AxisView axis, Array indices) {
  const int64_t count = indices.size();
  GatherIndices selection(input_shape, output_shape, axis, count, std::move(indices));
  selection.view.outer_stride = selection.view.inner_stride = 0;
  selection.view.stride = 1;
  return selection;
}

bool GatherIndices::joins(const Selection& other) const {
  const auto* that = dynamic_cast<const GatherIndices*>(&other);
  return that != nullptr && that->is_shared() == is_shared() && that->axis.outer == axis.outer &&
         that->axis.inner == axis.inner;
}

// Several gathers along one axis are one gather whose indices are theirs, concatenated.
Tensor GatherIndices::scatter(std::span<const Piece> pieces) const {
  if (pieces.size() == 1) return scatter_add(pieces[0].cotangent, *this);
  std::vector<Tensor> all_indices, cotangents;
  for (const Piece& piece : pieces) {
    const auto& each = static_cast<const GatherIndices&>(*piece.selection);
    const Shape shape{axis.outer, each.view.count, axis.inner};
    all_indices.emplace_back(each.indices.reshape(is_shared() ? Shape{1, each.view.count} : shape));
    cotangents.push_back(reshape(piece.cotangent, shape));
  }
  const Tensor g = concat(cotangents, 1);
  const Array joined = concat(all_indices, 1).array();
  if (is_shared()) return scatter_add(g, shared(input_shape, g.shape(), axis, joined));
  return scatter_add(g, GatherIndices(input_shape, g.shape(), axis, g.shape()[1], joined));
}

Tensor gather(const char* name, const Tensor& x, const GatherIndices& selection) {
  Array out = compute(selection.output_shape, x.dtype(), {&x.array()}, [&](void* data) {
    return kernel::Gather{item_size(x.dtype()), selection.axis, selection.view, x.array().data(),
                          data};
  });
  return record_selection(name, std::move(out), x, selection);
}

Tensor checked_positions(const Tensor& indices, int64_t length) {
  const Tensor index(checked_indices("indices", indices, -length, length - 1).astype(DType::int64));
  return where(index < 0, index + length, index);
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
  const kernel::AxisView flat{.outer = 1, .length = x.size(), .inner = 1};
  return gather(name, x, GatherIndices::shared(x.shape(), offsets.shape(), flat, offsets.array()));
}

}  // namespace pullback
