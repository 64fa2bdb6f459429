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

/// One value for each array of a flex convolution.
template <class T>
struct FlexArrays {
  T features;  // [batch, channels, points]
  T position;  // [batch, dims, points]
  T weights;   // [outputs, dims + 1, channels]
  T output;    // [batch, outputs, points]
};

/// Flex convolution and its gradients. With the moments
///
///   moments[b, n, p, c] = the sum over the neighbours j of n of features[b, c, j] * offset[p]
///
/// where offset[p] is position[b, p, j] minus that of n's first neighbour, and offset[dims] is
/// `constant`, let S be the sum of output[b, o, n] * weights[o, p, c] * moments[b, n, p, c]. Each
/// of `results` that is not null gets the derivative of S by that array, for which the other three
/// must be `given`. That by the output is the convolution, and the others are its gradients.
struct FlexConv {
  DType dtype;
  Neighbors neighbors;
  int64_t channels, outputs, dims;
  double constant;
  FlexArrays<const void*> given;
  FlexArrays<void*> results;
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

#define PULLBACK_POINT_CLOUD_KERNELS(X) X(NeighborMax) X(FlexConv) X(Knn)

}  // namespace pullback::kernel
