// Reductions over some axes, or all. With `keepdims` those stay, with length 1.
#pragma once

#include "pullback/movement.h"

namespace pullback {

/// Floats are added in float64. Bools and integers give int64.
Tensor sum(const Tensor& x, const Axes& axis = {}, bool keepdims = false);
Tensor mean(const Tensor& x, const Axes& axis = {}, bool keepdims = false);
/// sqrt(sum((x - mean)^2) / (n - correction)), which Python calls `std`. The gradient is 0 where
/// all elements are equal.
Tensor stddev(const Tensor& x, const Axes& axis = {}, bool keepdims = false, double correction = 0);
/// The sum of |x|^ord, to the power 1/ord; `ord` may be 0 or infinite. The gradient at 0 is 0.
Tensor vector_norm(const Tensor& x, const Axes& axis = {}, bool keepdims = false, double ord = 2);

/// NaN if any element is. On a tie, the gradient goes to the first of the tied elements.
Tensor max(const Tensor& x, const Axes& axis = {}, bool keepdims = false);
Tensor min(const Tensor& x, const Axes& axis = {}, bool keepdims = false);
/// The index of that element along the axis or, without an axis, in the flattened x.
Tensor argmax(const Tensor& x, std::optional<int64_t> axis = {}, bool keepdims = false);
Tensor argmin(const Tensor& x, std::optional<int64_t> axis = {}, bool keepdims = false);

/// Whether any element, or every one, is other than 0, as NaN is. Of no elements, `any` is false
/// and `all` is true.
Tensor any(const Tensor& x, const Axes& axis = {}, bool keepdims = false);
Tensor all(const Tensor& x, const Axes& axis = {}, bool keepdims = false);

/// The pullback of `broadcast_to`: sums x over the axes that broadcasting `shape` adds or
/// stretches.
Tensor sum_to(const Tensor& x, const Shape& shape);

}  // namespace pullback
