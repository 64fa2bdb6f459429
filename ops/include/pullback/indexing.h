// Ops that pick elements by position. A negative position counts from the end, and one out of range
// is an IndexError. The gradients of an element that is picked twice add up.
#pragma once

#include <optional>

#include "pullback/tape.h"

namespace pullback {

/// Replaces `axis` of x by the axes of `indices`. Only a vector may leave the axis out.
Tensor take(const Tensor& x, const Tensor& indices, std::optional<int64_t> axis = {});

/// out[i, j, k] = x[i, indices[i, j, k], k] for axis 1. The other axes broadcast.
Tensor take_along_axis(const Tensor& x, const Tensor& indices, int64_t axis = -1);

/// Python's `x[mask]`. The mask covers the axes of x from `axis` on. The result has one axis in
/// their place, which lists the elements where the mask is true.
Tensor take_where(const Tensor& x, const Tensor& mask, int64_t axis = 0);

}  // namespace pullback
