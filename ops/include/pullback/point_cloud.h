// Ops on B clouds of N points each: features [B, D, N] of D channels, position [B, P, N] in P
// dimensions, and neighborhood [B, K, N], which lists K int32 or int64 point ids for each point.
// The first of those is called the point's centre.
#pragma once

#include "pullback/tape.h"

namespace pullback {

struct Pooled {
  Tensor output, winner;
};
/// Per channel, the maximum over each point's neighbours and that neighbour's int32 id, both [B, D,
/// N]. A NaN counts as the maximum. On a tie the first one listed gets the gradient.
Pooled flex_pooling(const Tensor& features, const Tensor& neighborhood);

/// With theta [P, Din, Dout], bias [Din, Dout], neighbour j and centre c of point n, let
/// W = bias + the sum over p of theta[p] (position[p, j] - position[p, c]).
/// The convolution adds features[:, j] W to out[:, n]; the transpose adds features[:, c] W to
/// out[:, j].
Tensor flex_convolution(const Tensor& features, const Tensor& position, const Tensor& neighborhood,
                        const Tensor& theta, const Tensor& bias);
Tensor flex_convolution_transpose(const Tensor& features, const Tensor& position,
                                  const Tensor& neighborhood, const Tensor& theta,
                                  const Tensor& bias);

struct Nearest {
  Tensor neighborhood, distances;
};
/// For each point, itself and then its k - 1 nearest others, ordered by Euclidean distance and then
/// by id. Both results are [B, k, N], and ids are int32. The search is exact, and has no gradient.
/// With `queries` [B, P, M], the results are [B, k, M], and list the k nearest points to each.
Nearest knn(const Tensor& position, int64_t k, const Tensor& queries = none);

}  // namespace pullback
