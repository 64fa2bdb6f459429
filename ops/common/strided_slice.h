// Strided slices of an array, which slicing, flipping, padding and concatenation read or write.
#pragma once

#include <optional>

#include "autograd/selection.h"

namespace pullback {

/// Element (i, j, ...) of the slice is at `offset + i * strides[0] + j * strides[1] + ...` in a
/// dense array of `array_shape`. No element of the array is in the slice twice.
struct StridedSlice final : Selection {
  /// The slice that is the whole array.
  explicit StridedSlice(const Shape& array_shape);

  /// Keeps `count` elements of `axis`: first, first + step, and so on.
  StridedSlice& narrow(int axis, int64_t first, int64_t count, int64_t step = 1);
  /// Narrows to Python's `start:stop:step`, whose ends count back if negative and are clamped.
  StridedSlice& slice(int axis, std::optional<int64_t> start, std::optional<int64_t> stop,
                      int64_t step);
  bool is_whole() const;

  /// Copy the slice out of an array, and into one. They record nothing.
  Array copy_from(const Array& array) const;
  void copy_into(Array& array, const Array& values) const;

  /// The recorded ops, which are each other's pullbacks. `read` takes the slice of x. `place` puts
  /// `values` into the slice of a new array whose other elements are `fill`.
  Tensor read(const char* name, const Tensor& x) const;
  Tensor place(const Tensor& values, Scalar fill = 0) const;

  bool joins(const Selection& other) const override;
  bool adds_in_place() const override { return true; }
  Tensor scatter(std::span<const Piece> pieces) const override;

  Shape array_shape, shape, strides;
  int64_t offset = 0;
};

/// A dense copy of the elements of `x` that lie `strides` apart, from `offset` on.
Array strided_copy(const Array& x, const Shape& shape, const Shape& strides, int64_t offset = 0);

}  // namespace pullback
