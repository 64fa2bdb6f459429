// The tile that correlation and its gradients share, on planar images.
//
// Pixels that lie a whole period apart form a lattice on which one step of the position and one
// step of the shift are the same step. So any strides come down to neighbouring columns: a thread
// takes 4 columns and 9 shifts, and makes their 36 products from 4 + 12 values of shared memory.
#pragma once

#include "backends/cuda/common/launch.cuh"
#include "core/kernels/correlation.h"

namespace pullback::cuda {

inline constexpr int quad = 4, tile_quads = 8, tile_columns = quad * tile_quads, tile_shifts = 9;
/// The columns that a tile's shifts reach.
inline constexpr int tile_reach = tile_columns + tile_shifts - 1;

/// Neighbours in shared memory, read by one wide load.
template <class T, int Count>
struct alignas(16) Run {
  T at[Count];
  __device__ static Run from(const T* first) { return *reinterpret_cast<const Run*>(first); }
};

/// The columns that one thread's shifts reach.
template <class T>
using Reached = Run<T, quad + tile_shifts - 1>;

PULLBACK_INLINE bool within(int64_t pixel, int64_t size) { return pixel >= 0 && pixel < size; }

/// Fills the gradient of the first or second image.
void correlate_back(const Correlate& planar);

}  // namespace pullback::cuda
