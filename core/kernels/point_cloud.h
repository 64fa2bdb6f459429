// The kernels of point clouds.
#pragma once

#include "core/kernels/views.h"

namespace pullback::kernel {

/// Point ids in [0, points), as [batch, count, points].
struct Neighbors {
  int64_t batch, count, points;
  const int32_t* ids;
};

/// Over features [batch, channels, points]: each point's first largest neighbour, where NaN wins,
/// and that neighbour's id.
struct NeighborMax {
  DType dtype;
  Neighbors neighbors;
  int64_t channels;
  const void* features;
  void* out;
  int32_t* winner;
};

/// The sum of features[b, j, d] * offset[p] * moments[b, n, p, d] over the neighbours j of each
/// point n. The arrays are features [batch, points, channels], position [batch, dims, points] and
/// moments [batch, points, dims + 1, channels]. offset[p] is position[b, p, j] less that of n's
/// first neighbour, and offset[dims] is `constant`.
struct FlexMoments {
  ProductArrays arrays;
  Neighbors neighbors;
  int64_t channels, dims;
  double constant;
};

/// From finite position [batch, dims, points], the k nearest of each point and their distances, as
/// [batch, k, points]: itself, then the rest by (squared distance, id). Squares of differences are
/// added in float64, axis by axis and without fused multiply-add, so all back ends agree on ties.
struct Knn {
  DType dtype;
  int64_t batch, dims, points, k;
  const void* position;
  int32_t* ids;
  void* distances;
};

#define PULLBACK_POINT_CLOUD_KERNELS(X) X(NeighborMax) X(FlexMoments) X(Knn)

}  // namespace pullback::kernel
