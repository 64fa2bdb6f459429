// Ops that rearrange elements. Negative axes count from the end.
#pragma once

#include <array>
#include <optional>

#include "pullback/tape.h"

namespace pullback {

/// One axis, a list of axes or, by default, all of them.
class Axes {
 public:
  Axes() = default;
  Axes(int64_t axis) : list_(Shape{axis}) {}
  Axes(std::initializer_list<int64_t> axes) : list_(axes) {}
  Axes(const Shape& axes) : list_(axes) {}

  /// For each axis of `x`, whether it is listed. Throws if one is out of range or repeated.
  std::array<bool, max_rank> of(const Tensor& x) const;

 private:
  std::optional<Shape> list_;
};

/// One length may be -1, to be worked out. The elements are shared, not copied.
Tensor reshape(const Tensor& x, const Shape& shape);
Tensor expand_dims(const Tensor& x, int64_t axis = 0);
/// Drops the listed axes, which must have length 1.
Tensor squeeze(const Tensor& x, const Axes& axis);
/// Axis i of the result is axis `axes[i]` of x.
Tensor permute_dims(const Tensor& x, const Shape& axes);
/// Swaps the last two axes, which is Python's `x.mT`.
Tensor matrix_transpose(const Tensor& x);
Tensor broadcast_to(const Tensor& x, const Shape& shape);
Tensor flip(const Tensor& x, const Axes& axis = {});

/// Python's `x[start:stop:step]` on one axis: ends count back if negative and are clamped.
Tensor slice(const Tensor& x, int64_t axis, std::optional<int64_t> start,
             std::optional<int64_t> stop = {}, int64_t step = 1);

/// What `pad` adds: a number, the mirror image about the end element, or copies of that element.
enum class PadMode { constant, reflect, edge };
/// Adds {before, after} elements on each axis, as NumPy does. A single pair serves every axis.
/// `value` is the number of `PadMode::constant`, and must be 0 in the other modes.
Tensor pad(const Tensor& x, const std::vector<std::array<int64_t, 2>>& pad_width, Scalar value = 0,
           PadMode mode = PadMode::constant);

/// Joins along an existing axis, and along a new one. Dtypes promote.
Tensor concat(Tensors xs, int64_t axis = 0);
Tensor stack(Tensors xs, int64_t axis = 0);

/// Cuts x along `axis` into that many equal parts.
std::vector<Tensor> split(const Tensor& x, int64_t sections, int64_t axis = 0);
/// The slices `[:indices[0]]`, `[indices[0]:indices[1]]`, ... and `[indices.back():]` of `axis`.
std::vector<Tensor> split(const Tensor& x, const std::vector<int64_t>& indices, int64_t axis = 0);
/// Without this overload, the list `{2}` would be taken for a number of sections.
inline std::vector<Tensor> split(const Tensor& x, std::initializer_list<int64_t> indices,
                                 int64_t axis = 0) {
  return split(x, std::vector(indices), axis);
}
/// The inverse of `stack`: x at each position of `axis`, without that axis.
std::vector<Tensor> unstack(const Tensor& x, int64_t axis = 0);

}  // namespace pullback
