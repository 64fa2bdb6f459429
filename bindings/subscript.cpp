// `x[index]` by NumPy's rules, as one strided copy or one gather where that is enough.
#include "bindings/define.h"
#include "bindings/tensor_type.h"
#include "ops/common/strided_slice.h"
#include "ops/common/gather.h"
#include "pullback/creation.h"
#include "pullback/indexing.h"

namespace pullback::python {
namespace {

struct Item {
  enum Kind { integer, range, new_axis, ellipsis, array } kind;
  std::optional<int64_t> start = {}, stop = {};  // an integer is in `start`
  int64_t step = 1;
  Tensor tensor = {};  // positions, or a mask

  bool is_mask() const { return kind == array && tensor.dtype() == DType::boolean; }
  /// How many axes of x it uses up.
  int axes() const {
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

Item read_item(py::handle value, Device device) {
  if (value.is_none()) return {Item::new_axis};
  if (value.ptr() == Py_Ellipsis) return {Item::ellipsis};
  if (PySlice_Check(value.ptr())) {
    const auto* slice = reinterpret_cast<PySliceObject*>(value.ptr());
    return {Item::range, read_position(slice->start), read_position(slice->stop),
            read_position(slice->step).value_or(1)};
  }
  // Arrays and tensors of one element have __index__ too, but keep their axes.
  const bool is_number =
      PyLong_CheckExact(value.ptr()) ||
      (PyIndex_Check(value.ptr()) && !PyBool_Check(value.ptr()) && !py::hasattr(value, "__len__"));
  if (is_number) return {Item::integer, read_position(value)};
  const TensorObject* given = as_tensor_object(value);
  Tensor tensor = given != nullptr ? given->current() : copy_of(value, "an index", {}, device);
  if (tensor.size() == 0 && PyList_Check(value.ptr())) tensor = astype(tensor, DType::int64);
  if (is_float(tensor.dtype())) {
    throw TypeError("an index must hold integers or bools, but is ", tensor, ". Use astype.");
  }
  return {.kind = Item::array, .tensor = tensor};
}

/// An array of the index, and the axes that it picks from once the other items are applied.
struct Pick {
  Item item;
  int first;
};

/// What the items other than arrays leave of x: a part, with the axes of integers dropped and new
/// ones added.
struct View {
  void keep_axis(int axis) {
    shape.push_back(part.shape[axis]);
    strides.push_back(part.strides[axis]);
  }
  Tensor of(const Tensor& x) const {
    return reshape(part.is_whole() ? x : part.read("slice", x), shape);
  }

  StridedSlice part;
  Shape shape = {}, strides = {};
};

/// A pick's positions among the elements of its own axes, whose lengths these are.
Tensor positions_of(const Item& item, const Shape& lengths) {
  if (!item.is_mask()) return checked_positions(item.tensor, lengths[0]);
  const Tensor all = arange(0, lengths.elements(), 1, DType::int64, item.tensor.device());
  return take_where(reshape(all, lengths), item.tensor);
}

/// The arrays broadcast together, and their axes go to the front or stay where the first one is.
Tensor pick(const Tensor& x, const View& view, const std::vector<Pick>& picks, bool to_front) {
  const int at = to_front ? 0 : picks[0].first;
  for (const Pick& each : picks) common_device({x, each.item.tensor});
  if (picks.size() == 1 && at == picks[0].first && view.part.is_whole()) {
    const Item& item = picks[0].item;
    return item.is_mask() ? take_where(view.of(x), item.tensor, at)
                          : take(view.of(x), item.tensor, at);
  }

  // The picked axes are merged into one. The arrays become positions along that, and offsets in x.
  Shape picked, others, kept, kept_strides;
  Tensor positions = zeros({}, DType::int64, x.device()), offsets = positions + view.part.offset;
  int64_t count = 1;
  for (const Pick& each : picks) {
    const int last = each.first + each.item.axes();
    const Shape lengths = view.shape.part(each.first, last);
    const Tensor next = positions_of(each.item, lengths);
    try {
      positions = positions * lengths.elements() + next;
    } catch (const ValueError&) {
      throw IndexError("the arrays must broadcast together, but their shapes come to ",
                       positions.shape(), " and ", next.shape(), ".");
    }
    int64_t stride = 0;  // of its last axis that has more than one element
    for (int axis = each.first; axis < last; ++axis) {
      picked.push_back(axis);
      if (view.shape[axis] > 1) stride = view.strides[axis];
    }
    offsets = offsets + next * stride;
    count *= lengths.elements();
  }
  for (int axis = 0; axis < view.shape.rank(); ++axis) {
    if (std::count(picked.begin(), picked.end(), axis) > 0) continue;
    others.push_back(axis);
    kept.push_back(view.shape[axis]);
    kept_strides.push_back(view.strides[axis]);
  }
  const auto inserted = [&](const Shape& into, const Shape& middle) {
    return into.part(0, at) + middle + into.part(at, into.rank());
  };

  // An offset for each element of the result costs several times what a copy does. So it pays only
  // where the result is a small share of the view, which then need not be copied at all.
  constexpr int64_t small_share = 8;
  if (positions.size() * small_share < count) {
    Shape ones, unmoved;
    for (int axis = 0; axis < positions.rank(); ++axis) unmoved.push_back(0);
    for (int axis = 0; axis < kept.rank(); ++axis) ones.push_back(1);
    const Tensor around = strided_offsets(inserted(kept, positions.shape()),
                                          inserted(kept_strides, unmoved), x.device());
    const Tensor all = reshape(offsets, inserted(ones, positions.shape())) + around;
    return take_offsets("take", x, broadcast_to(all, inserted(kept, positions.shape())));
  }
  const Tensor merged =
      reshape(permute_dims(view.of(x), inserted(others, picked)), inserted(kept, Shape{count}));
  return take(merged, positions, at);
}

Tensor select(const Tensor& x, const std::vector<Item>& items) {
  int used = 0, ellipses = 0;
  for (const Item& item : items) {
    used += item.axes();
    ellipses += item.kind == Item::ellipsis ? 1 : 0;
  }
  if (ellipses > 1) throw IndexError("an index can hold only one '...'.");
  if (used > x.rank()) throw IndexError("", x, " has too few axes for ", used, " indices.");

  View view{StridedSlice(x.shape())};
  std::vector<Pick> picks;
  int axis = 0, runs = 0;  // of neighbouring arrays and integers, which NumPy counts alike
  bool in_run = false;
  for (const Item& item : items) {
    const bool picks_elements = item.kind == Item::integer || item.kind == Item::array;
    runs += picks_elements && !in_run ? 1 : 0;
    in_run = picks_elements;
    if (item.kind == Item::integer) {
      const int64_t length = x.shape()[axis], position = *item.start;
      if (position < -length || position >= length) {
        throw IndexError("", position, " is out of range for axis ", axis, " of ", x, ".");
      }
      view.part.narrow(axis++, position < 0 ? position + length : position, 1);
      continue;
    }
    if (item.kind == Item::range) view.part.slice(axis, item.start, item.stop, item.step);
    if (item.kind == Item::array) picks.push_back({item, view.shape.rank()});
    if (item.kind == Item::new_axis) {
      view.shape.push_back(1);
      view.strides.push_back(0);
    }
    const int passed = item.kind == Item::ellipsis ? x.rank() - used : item.axes();
    for (int i = 0; i < passed; ++i) view.keep_axis(axis++);
  }
  while (axis < x.rank()) view.keep_axis(axis++);
  return picks.empty() ? view.of(x) : pick(x, view, picks, runs > 1);
}

}  // namespace

Tensor index_tensor(const Tensor& x, py::handle index) {
  const Call call("index");
  std::vector<Item> items;
  if (PyTuple_Check(index.ptr())) {
    for (const py::handle value : index) items.push_back(read_item(value, x.device()));
  } else {
    items.push_back(read_item(index, x.device()));
  }
  const auto heavy = [](const Item& item) { return is_heavy(item.tensor); };
  const Unlocked unlocked(is_heavy(x) || std::any_of(items.begin(), items.end(), heavy));
  return select(x, items);
}

}  // namespace pullback::python
