// `x[index]`, by NumPy's rules and in NumPy's terms.
//
// Basic indexing (integers, slices, None and ...) selects a strided slice, which is copied.
// Advanced indexing (integer arrays and masks) then gathers from that slice.
#include "bindings/define.h"
#include "bindings/tensor_type.h"
#include "ops/common/gather.h"
#include "ops/common/strided_slice.h"
#include "pullback/creation.h"
#include "pullback/indexing.h"

namespace pullback::python {
namespace {

/// One of the comma-separated items between the square brackets.
struct IndexItem {
  enum Kind { integer, slice, new_axis, ellipsis, array } kind;
  std::optional<int64_t> start = {}, stop = {};  // An integer is kept in `start`.
  int64_t step = 1;
  Tensor tensor = {};  // an array's indices, or its mask

  bool is_mask() const { return kind == array && tensor.dtype() == DType::boolean; }
  /// How many axes of x it indexes. An ellipsis takes those that the other items leave over.
  int axis_count() const {
    if (kind == new_axis || kind == ellipsis) return 0;
    return is_mask() ? tensor.rank() : 1;
  }
};

/// Integers beyond 64 bits are clamped, which leaves them out of range.
std::optional<int64_t> read_position(py::handle value) {
  if (value.is_none()) return std::nullopt;
  const Py_ssize_t position = PyNumber_AsSsize_t(value.ptr(), nullptr);
  if (PyErr_Occurred() != nullptr) throw py::error_already_set();
  return position;
}

bool is_integer_index(py::handle value) {
  if (PyLong_CheckExact(value.ptr())) return true;
  // Bools, arrays and tensors have __index__ too, but they count as advanced indices.
  return PyIndex_Check(value.ptr()) && !PyBool_Check(value.ptr()) && !py::hasattr(value, "__len__");
}

IndexItem read_item(py::handle value, Device device) {
  if (value.is_none()) return {IndexItem::new_axis};
  if (value.ptr() == Py_Ellipsis) return {IndexItem::ellipsis};
  if (PySlice_Check(value.ptr())) {
    const auto* slice = reinterpret_cast<PySliceObject*>(value.ptr());
    return {IndexItem::slice, read_position(slice->start), read_position(slice->stop),
            read_position(slice->step).value_or(1)};
  }
  if (is_integer_index(value)) return {IndexItem::integer, read_position(value)};
  const TensorObject* given = as_tensor_object(value);
  Tensor tensor =
      given != nullptr ? given->current() : copy_to_tensor(value, "an index", {}, device);
  // An empty list would otherwise be float32.
  if (tensor.size() == 0 && PyList_Check(value.ptr())) tensor = astype(tensor, DType::int64);
  if (is_float(tensor.dtype())) {
    throw TypeError("an index must hold integers or bools, but is ", tensor, ". Use astype.");
  }
  return {.kind = IndexItem::array, .tensor = tensor};
}

/// The result of basic indexing, described without copying it.
struct BasicView {
  void keep_axis(int axis) {
    shape.push_back(slice.shape[axis]);
    strides.push_back(slice.strides[axis]);
  }
  Tensor read_from(const Tensor& x) const {
    return reshape(slice.is_whole() ? x : slice.read("slice", x), shape);
  }

  StridedSlice slice;  // has the rank of x
  /// Those of `slice`, without the axes that integers index and with the axes that None adds.
  Shape shape = {}, strides = {};
};

/// An integer array or a mask, and the first axis of the BasicView that it indexes.
struct AdvancedIndex {
  IndexItem item;
  int first_axis;
};

/// The row-major positions that an array selects within the axes that it indexes.
Tensor flat_positions(const IndexItem& item, const Shape& axis_lengths) {
  if (!item.is_mask()) return checked_positions(item.tensor, axis_lengths[0]);
  const Tensor all = arange(0, axis_lengths.elements(), 1, DType::int64, item.tensor.device());
  return take_where(reshape(all, axis_lengths), item.tensor);
}

/// All the advanced indices, broadcast together, as one index into their axes merged into one.
struct MergedIndex {
  Shape axes;          // of the BasicView
  int64_t length = 1;  // the product of those axes' lengths
  Tensor positions;    // along the merged axis
  Tensor offsets;      // of the same elements in the memory of x
};

MergedIndex merge_indices(const BasicView& view, const std::vector<AdvancedIndex>& indices,
                          Device device) {
  MergedIndex merged;
  merged.positions = zeros({}, DType::int64, device);
  merged.offsets = merged.positions + view.slice.offset;
  for (const AdvancedIndex& index : indices) {
    const int end_axis = index.first_axis + index.item.axis_count();
    const Shape lengths = view.shape.part(index.first_axis, end_axis);
    const Tensor positions = flat_positions(index.item, lengths);
    try {
      merged.positions = merged.positions * lengths.elements() + positions;
    } catch (const ValueError&) {
      throw IndexError("the arrays must broadcast together, but their shapes come to ",
                       merged.positions.shape(), " and ", positions.shape(), ".");
    }
    // A mask's axes are whole and adjacent in x, so one stride covers them all: that of the last
    // one with more than one element.
    int64_t stride = 0;
    for (int axis = index.first_axis; axis < end_axis; ++axis) {
      merged.axes.push_back(axis);
      if (view.shape[axis] > 1) stride = view.strides[axis];
    }
    merged.offsets = merged.offsets + positions * stride;
    merged.length *= lengths.elements();
  }
  return merged;
}

/// Computing an offset for each element of the result costs several times as much as copying one.
/// It pays only if the view, which then need not be copied, is this many times the result's size.
constexpr int64_t min_ratio_for_offsets = 8;

/// Applies the advanced indices. Their broadcast shape goes into the result at `result_axis`.
Tensor gather_advanced(const Tensor& x, const BasicView& view,
                       const std::vector<AdvancedIndex>& indices, int result_axis) {
  for (const AdvancedIndex& index : indices) common_device({x, index.item.tensor});
  if (indices.size() == 1 && result_axis == indices[0].first_axis && view.slice.is_whole()) {
    const IndexItem& item = indices[0].item;
    return item.is_mask() ? take_where(view.read_from(x), item.tensor, result_axis)
                          : take(view.read_from(x), item.tensor, result_axis);
  }

  const MergedIndex merged = merge_indices(view, indices, x.device());
  Shape kept_axes, kept_shape, kept_strides;  // of the axes that no array indexes
  for (int axis = 0; axis < view.shape.rank(); ++axis) {
    if (std::count(merged.axes.begin(), merged.axes.end(), axis) > 0) continue;
    kept_axes.push_back(axis);
    kept_shape.push_back(view.shape[axis]);
    kept_strides.push_back(view.strides[axis]);
  }
  const auto splice = [&](const Shape& kept, const Shape& indexed) {
    return kept.part(0, result_axis) + indexed + kept.part(result_axis, kept.rank());
  };

  if (merged.positions.size() * min_ratio_for_offsets < merged.length) {
    const Shape& index_shape = merged.positions.shape();
    const Shape result_shape = splice(kept_shape, index_shape);
    Shape unit_lengths, zero_strides;
    for (int axis = 0; axis < index_shape.rank(); ++axis) zero_strides.push_back(0);
    for (int axis = 0; axis < kept_shape.rank(); ++axis) unit_lengths.push_back(1);
    const Tensor kept_offsets =
        strided_offsets(result_shape, splice(kept_strides, zero_strides), x.device());
    const Tensor offsets =
        reshape(merged.offsets, splice(unit_lengths, index_shape)) + kept_offsets;
    return take_offsets("take", x, broadcast_to(offsets, result_shape));
  }
  const Tensor permuted = permute_dims(view.read_from(x), splice(kept_axes, merged.axes));
  const Tensor with_merged_axis = reshape(permuted, splice(kept_shape, Shape{merged.length}));
  return take(with_merged_axis, merged.positions, result_axis);
}

/// Whether another kind of item stands between two advanced indices. NumPy then puts their axes
/// first in the result. For this rule, an integer counts as an advanced index too.
bool are_advanced_indices_separated(const std::vector<IndexItem>& items) {
  int groups = 0;
  bool previous_is_advanced = false;
  for (const IndexItem& item : items) {
    const bool is_advanced = item.kind == IndexItem::integer || item.kind == IndexItem::array;
    if (is_advanced && !previous_is_advanced) ++groups;
    previous_is_advanced = is_advanced;
  }
  return groups > 1;
}

Tensor apply_index(const Tensor& x, const std::vector<IndexItem>& items) {
  int indexed_axes = 0, ellipses = 0;
  for (const IndexItem& item : items) {
    indexed_axes += item.axis_count();
    if (item.kind == IndexItem::ellipsis) ++ellipses;
  }
  if (ellipses > 1) throw IndexError("an index can hold only one '...'.");
  if (indexed_axes > x.rank()) {
    throw IndexError("", x, " has too few axes for ", indexed_axes, " indices.");
  }

  BasicView view{StridedSlice(x.shape())};
  std::vector<AdvancedIndex> advanced;
  int axis = 0;
  for (const IndexItem& item : items) {
    if (item.kind == IndexItem::integer) {
      const int64_t length = x.shape()[axis], position = *item.start;
      if (position < -length || position >= length) {
        throw IndexError("", position, " is out of range for axis ", axis, " of ", x, ".");
      }
      view.slice.narrow(axis++, position < 0 ? position + length : position, 1);
      continue;
    }
    if (item.kind == IndexItem::slice) view.slice.slice(axis, item.start, item.stop, item.step);
    if (item.kind == IndexItem::array) advanced.push_back({item, view.shape.rank()});
    if (item.kind == IndexItem::new_axis) {
      view.shape.push_back(1);
      view.strides.push_back(0);
    }
    const int kept = item.kind == IndexItem::ellipsis ? x.rank() - indexed_axes : item.axis_count();
    for (int i = 0; i < kept; ++i) view.keep_axis(axis++);
  }
  while (axis < x.rank()) view.keep_axis(axis++);

  if (advanced.empty()) return view.read_from(x);
  const int result_axis = are_advanced_indices_separated(items) ? 0 : advanced[0].first_axis;
  return gather_advanced(x, view, advanced, result_axis);
}

}  // namespace

Tensor index_tensor(const Tensor& x, py::handle index) {
  const Call call("index");
  std::vector<IndexItem> items;
  if (PyTuple_Check(index.ptr())) {
    for (const py::handle value : index) items.push_back(read_item(value, x.device()));
  } else {
    items.push_back(read_item(index, x.device()));
  }
  const auto is_large_array = [](const IndexItem& item) { return is_expensive(item.tensor); };
  const GilRelease no_gil(is_expensive(x) ||
                          std::any_of(items.begin(), items.end(), is_large_array));
  return apply_index(x, items);
}

}  // namespace pullback::python
