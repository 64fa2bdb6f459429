#include "ops/common/strided_slice.h"

#include "autograd/host.h"
#include "core/elements.h"
#include "core/kernels/movement.h"
#include "core/loop.h"
#include "ops/common/support.h"

namespace pullback {
namespace {

/// Filling only what lies around a slice takes two launches for each axis and strided writes. That
/// beats filling the whole array once the slice has this many elements, in rows of this length.
constexpr int64_t min_surrounded_size = 1 << 16, min_surrounded_row = 32;

void fill_slice(Array& array, const StridedSlice& slice, const Array& number) {
  if (slice.shape.elements() == 0) return;
  const int64_t bytes = item_size(array.dtype());
  const Shape repeated = broadcast_strides({}, slice.shape.rank());
  launch(array.device(),
         kernel::Copy{bytes, plan_loop<2>(slice.shape, {repeated, slice.strides}), number.data(),
                      static_cast<std::byte*>(array.mutable_data()) + slice.offset * bytes,
                      /*in_on_host=*/true});
}

/// A new array with `values` in the slice, and `fill` everywhere else.
Array surrounded(const StridedSlice& slice, const Array& values, Scalar fill) {
  const Shape& whole = slice.array_shape;
  const bool only_margins = values.size() >= min_surrounded_size &&
                            slice.shape[-1] >= min_surrounded_row &&
                            slice.strides == dense_strides(whole);
  Array out = only_margins ? Array::empty(whole, values.dtype(), values.device())
                           : Array::full(whole, fill, values.dtype(), values.device());
  slice.copy_into(out, values);
  if (!only_margins) return out;

  const Array number = Array::full({}, fill, values.dtype());
  const Shape corner = unravel(slice.offset, whole);
  StridedSlice rest(whole);  // what is still to be filled, and the slice itself
  for (int axis = 0; axis < whole.rank(); ++axis) {
    const int64_t first = corner[axis], end = first + slice.shape[axis];
    fill_slice(out, StridedSlice(rest).narrow(axis, 0, first), number);
    fill_slice(out, StridedSlice(rest).narrow(axis, end, whole[axis] - end), number);
    rest.narrow(axis, first, slice.shape[axis]);
  }
  return out;
}

void add_into(Array& array, const StridedSlice& slice, const Array& values) {
  if (values.size() == 0) return;
  auto* first =
      static_cast<std::byte*>(array.mutable_data()) + slice.offset * item_size(array.dtype());
  launch(array.device(), kernel::AddInto{array.dtype(), plan_loop<1>(slice.shape, {slice.strides}),
                                         values.data(), first});
}

/// "2:5", ":" or "4::-2".
std::string range_text(int64_t first, int64_t count, int64_t step, int64_t length) {
  const int64_t stop = first + (count - 1) * step + (step > 0 ? 1 : -1);
  return text(first == (step > 0 ? 0 : length - 1) ? "" : to_text(first), ":",
              stop < 0 || stop >= length ? "" : to_text(stop), step == 1 ? "" : text(":", step));
}

/// The slice as Python writes it between brackets, such as "1:3, ::2".
std::string subscript_text(const StridedSlice& slice) {
  if (slice.shape.elements() == 0) return "empty";
  const Shape corner = unravel(slice.offset, slice.array_shape);
  const Shape dense = dense_strides(slice.array_shape);
  std::string ranges;
  for (int axis = 0; axis < slice.shape.rank(); ++axis) {
    const int64_t step = slice.shape[axis] > 1 ? slice.strides[axis] / dense[axis] : 1;
    ranges += text(axis == 0 ? "" : ", ",
                   range_text(corner[axis], slice.shape[axis], step, slice.array_shape[axis]));
  }
  return ranges.empty() ? "()" : ranges;
}

}  // namespace

Array strided_copy(const Array& x, const Shape& shape, const Shape& strides, int64_t offset) {
  return compute(shape, x.dtype(), {&x}, [&](void* out) {
    const int64_t bytes = item_size(x.dtype());
    return kernel::Copy{bytes, plan_loop<2>(shape, {strides, dense_strides(shape)}),
                        static_cast<const std::byte*>(x.data()) + offset * bytes, out};
  });
}

StridedSlice::StridedSlice(const Shape& array_shape)
    : array_shape(array_shape), shape(array_shape), strides(dense_strides(array_shape)) {}

StridedSlice& StridedSlice::narrow(int axis, int64_t first, int64_t count, int64_t step) {
  offset += count > 0 ? first * strides[axis] : 0;
  shape[axis] = count;
  strides[axis] *= count > 1 ? step : 1;
  return *this;
}

StridedSlice& StridedSlice::slice(int axis, std::optional<int64_t> start,
                                  std::optional<int64_t> stop, int64_t step) {
  if (step == 0) throw ValueError("the step must not be 0.");
  const int64_t length = shape[axis];
  const bool forwards = step > 0;
  step = std::clamp(step, -length - 1, length + 1);  // A longer step picks the same elements.
  // The ends lie in [0, length] going forwards, and in [-1, length - 1] going backwards.
  const int64_t low = forwards ? 0 : -1, high = length + low;
  const auto resolve = [&](std::optional<int64_t> end, int64_t by_default) {
    return end ? std::clamp(*end < 0 ? *end + length : *end, low, high) : by_default;
  };
  const int64_t first = resolve(start, forwards ? low : high);
  const int64_t last = resolve(stop, forwards ? high : low);
  const int64_t count = kernel::ceil_div(forwards ? last - first : first - last, std::abs(step));
  return narrow(axis, first, std::max<int64_t>(count, 0), step);
}

bool StridedSlice::is_whole() const {
  return shape == array_shape && strides == dense_strides(array_shape);
}

Array StridedSlice::copy_from(const Array& array) const {
  return strided_copy(array, shape, strides, offset);
}

void StridedSlice::copy_into(Array& array, const Array& values) const {
  if (values.size() == 0) return;
  const int64_t bytes = item_size(array.dtype());
  launch(array.device(),
         kernel::Copy{bytes, plan_loop<2>(shape, {dense_strides(shape), strides}), values.data(),
                      static_cast<std::byte*>(array.mutable_data()) + offset * bytes});
}

Tensor StridedSlice::read(const char* name, const Tensor& x) const {
  return written_as(record_selection(name, copy_from(x.array()), x, *this),
                    [&] { return text("$0[", subscript_text(*this), "]"); });
}

Tensor StridedSlice::place(const Tensor& values, Scalar fill) const {
  const auto rule = [*this](const Tensor& g, Needed) { return Gradients{read("slice", g)}; };
  return written_as(record("pad", surrounded(*this, values.array(), fill), {values}, rule), [&] {
    return text("full(", index_text(array_shape), ", ", fill.real(), ").at[", subscript_text(*this),
                "].set($0)");
  });
}

bool StridedSlice::joins(const Selection& other) const {
  return dynamic_cast<const StridedSlice*>(&other) != nullptr;
}

// The slices may overlap, so each cotangent is added to what is already in its place.
Tensor StridedSlice::scatter(std::span<const Piece> pieces) const {
  if (pieces.size() == 1) return place(pieces[0].cotangent);
  const Precision precision({pieces[0].cotangent});
  std::vector<std::shared_ptr<const StridedSlice>> slices;
  std::vector<Tensor> terms;
  for (const Piece& piece : pieces) {
    slices.push_back(std::static_pointer_cast<const StridedSlice>(piece.selection));
    terms.push_back(precision.in(piece.cotangent));
  }
  Array sum = surrounded(*this, terms[0].array(), 0);
  for (size_t i = 1; i < terms.size(); ++i) add_into(sum, *slices[i], terms[i].array());

  auto rule = [slices](const Tensor& g, Needed needed) {
    Gradients gradients(slices.size());
    for (size_t i = 0; i < slices.size(); ++i) {
      if (needed[i]) gradients[i] = slices[i]->read("slice", g);
    }
    return gradients;
  };
  return record("pad", std::move(sum), terms, std::move(rule));
}

}  // namespace pullback
