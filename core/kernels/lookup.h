// The kernels of lookups: RAFT's correlation lookup, deformable attention and deformable
// convolution. All three are derivatives of one number,
//
//   S = the sum over queries and their points of weight * dot(vector, image at the point)
//
// where each query has one vector, and each point has one weight. The image is read by linear
// interpolation, with zeros outside it, by the rules of `Sample` and `SampleAdjoint`.
#pragma once

#include <span>

#include "core/kernels/sampling.h"

namespace pullback::kernel {

/// An image is a pyramid: the cells of its levels lie one level after another, each row by row.
/// Lengths are at least 1, and below 2^23 in float32 and 2^31 in float64.
struct Level {
  int64_t height, width, first_cell;
};

/// One value for each array of S.
template <class T>
struct LookupArrays {
  T points, weights, image, vectors;
};

/// Each of `results` that is not null gets the derivative of S by that array. The points must be
/// `given`, and so must each other array unless it is the only result.
struct Lookup {
  DType dtype;
  int64_t batch, queries, channels, cells;
  std::span<const Level> levels;  // in host memory
  int order[2];                   // how often S is first differentiated by each point's x and y
  LookupArrays<const void*> given;
  LookupArrays<void*> results;
};

/// Each point has coordinates of its own, and each head has its own image, points and vectors.
///
///   points   [batch, queries, heads, levels, points_per_level, 2], x first
///   weights  [batch, queries, heads, levels, points_per_level]
///   image    [batch, heads, cells, channels]
///   vectors  [batch, queries, heads, channels]
struct PointLookup : Lookup {
  int64_t heads, points_per_level;
  CoordinateSystem coordinates;
  bool add_to_image;  // whether `results.image` is added to, and not overwritten
};

/// The queries are the cells of level 0. On level l, a query's points form a window: they lie up to
/// `radius` whole cells from its centre, which is divided by 2^l. S is multiplied by `scale`.
///
///   points   [batch, 2, queries], the centres in cells, x first
///   weights  [batch, levels, 2 radius + 1, 2 radius + 1, queries], with x on the slower axis
///   image    [batch, cells, channels]
///   vectors  [batch, queries, channels]
///
/// With `along_rows`, a window is one row high and lies in its query's own row. The points then
/// have no y, and the weights no axis for it.
struct WindowLookup : Lookup {
  int64_t radius;
  bool along_rows;
  double scale;
};

#define PULLBACK_LOOKUP_KERNELS(X) X(PointLookup) X(WindowLookup)

}  // namespace pullback::kernel
