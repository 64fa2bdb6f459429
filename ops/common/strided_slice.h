// Strided parts of an array, which slicing, flipping, padding and joining read or write.
#pragma once

#include <optional>

#include "autograd/selection.h"

namespace pullback {

/// Some elements of a dense array of shape `whole`, each at most once.
struct StridedSlice final : Selection {
  explicit StridedSlice(const Shape& whole);

  StridedSlice& narrow(int axis, int64_t first, int64_t count, int64_t step = 1);
  /// Narrows to Python's `start:stop:step`, whose ends count back if negative and are clamped.
  StridedSlice& slice(int axis, std::optional<int64_t> start, std::optional<int64_t> stop,
                      int64_t step);
  bool is_whole() const;

  /// These two record nothing.
  Array copy_from(const Array& array) const;
  void copy_into(Array& array, const Array& values) const;

  /// Reading a part and placing it in a blank whole are each other's pullbacks.
  Tensor read(const char* name, const Tensor& x) const;
  Tensor place(const Tensor& values, Scalar blank = 0) const;

  bool joins(const Selection& other) const override;
  Tensor scatter(std::span<const Piece> pieces) const override;

  Shape whole, shape, strides;
  int64_t offset = 0;
};

/// A dense copy of the elements of `x` that lie `strides` apart, from `offset` on.
Array strided_copy(const Array& x, const Shape& shape, const Shape& strides, int64_t offset = 0);

}  // namespace pullback
