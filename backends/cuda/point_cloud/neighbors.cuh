// Reads the table of each point's neighbours.
#pragma once

#include "backends/cuda/common/launch.cuh"
#include "core/kernels/point_cloud.h"

namespace pullback::cuda {

/// The id of neighbour number `slot` of point `n` in cloud `b`.
__device__ inline int32_t neighbor(const Neighbors& neighbors, int64_t b, int64_t slot, int64_t n) {
  return neighbors.ids[(b * neighbors.count + slot) * neighbors.points + n];
}

}  // namespace pullback::cuda
