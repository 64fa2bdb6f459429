// The kernels of point clouds.
#pragma once

#include "core/kernels/views.h"

namespace pullback::kernel {

/// `count` neighbours for each point: `ids` is [batch, count, points], and each is in [0, points).
struct Neighbors {
  int64_t batch, count, points;
  const int32_t* ids;
};

/// out[b, c, n] is the maximum of features[b, c, j] over the neighbours j of point n, and `winner`
/// is that j. All three are [batch, channels, points]. A NaN counts as the maximum, and a tie goes
/// to the neighbour that is listed first.
struct NeighborMax {
  DType dtype;
  Neighbors neighbors;
  int64_t channels;
  const void* features;
  void* out;
  int32_t* winner;
};

/// A product (see `ProductArrays`) of these arrays:
///
///   first   features [batch, points, channels]
///   second  position [batch, dims, points]
///   output  moments  [batch, points, dims + 1, channels]
///
///   moments[b, n, p, c] = the sum over the neighbours j of n of features[b, j, c] * offset[p]
///
/// offset[p] is position[b, p, j] minus that of n's first neighbour, and offset[dims] is
/// `constant`.
struct FlexMoments {
  ProductArrays arrays;
  Neighbors neighbors;
  int64_t channels, dims;
  double constant;
};

/// The k nearest points of finite position [batch, dims, points] to each of the finite queries
/// [batch, dims, query_count]. `ids` and `distances` are [batch, k, query_count], by (squared
/// distance, id). If `queries` is null, each point is a query, and comes first in its own list.
/// Squares are added in float64, axis by axis and without fused multiply-add, so that all back ends
/// agree on ties.
struct Knn {
  DType dtype;
  int64_t batch, dims, points, query_count, k;
  const void *position, *queries;
  int32_t* ids;
  void* distances;
};

#define PULLBACK_POINT_CLOUD_KERNELS(X) X(NeighborMax) X(FlexMoments) X(Knn)

}  // namespace pullback::kernel
