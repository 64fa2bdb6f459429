// Linear algebra on batches of small matrices and vectors.
#pragma once

#include "pullback/tape.h"

namespace pullback::linalg {

/// The x for which `matmul(a, x)` is b, by Gaussian elimination with partial pivoting. `a` is
/// [..., M, M]. `b` is [..., M, K], and the leading axes broadcast, or else it is one vector [M].
/// A singular matrix is a ValueError that gives its place in the batch. That check waits for the
/// device.
Tensor solve(const Tensor& a, const Tensor& b);
/// The inverse of each matrix of [..., M, M], which is `solve` with the identity for b.
Tensor inv(const Tensor& a);

/// The cross product of the vectors along `axis`, which must have length 3 in both. The other axes
/// broadcast.
Tensor cross(const Tensor& a, const Tensor& b, int64_t axis = -1);

}  // namespace pullback::linalg
