// The tile that correlation and its gradients share. Images are planar, that is, channels first.
//
// A tile takes pixels that lie one period apart, where the period is a multiple of both the step
// between positions and the step between shifts. Among those pixels, position m and shift v pair
// column m of the first image with column m + v of the second, whatever the strides are. A thread
// takes 4 columns and 9 shifts, and so makes 36 products from 4 + 12 values of shared memory.
//
// Both kernels load the next stage into registers before they multiply the present one, so that the
// loads are in flight meanwhile. All addresses but one running offset are found once for each tile.
#pragma once

#include "backends/cuda/common/pack.cuh"
#include "core/kernels/correlation.h"

namespace pullback::cuda {

/// Four floats are one 16-byte load, and 9 shifts hold the common displacements of -4 to 4.
inline constexpr int thread_columns = 4, tile_shifts = 9;
/// A row of a tile is 8 threads wide, so that a warp loads it with a lane for each column.
inline constexpr int column_groups = 8, tile_columns = thread_columns * column_groups;
/// The columns of the shifted image that a thread, and a tile, read. The extra ones are the halo.
inline constexpr int thread_columns_with_halo = thread_columns + tile_shifts - 1;
inline constexpr int tile_columns_with_halo = tile_columns + tile_shifts - 1;

/// A step in bytes takes two instructions. For one in elements the compiler would keep an index,
/// and take twice as many to scale it and add it to the array's start.
template <class T>
__device__ __forceinline__ const T* offset_by(const T* pointer, int64_t bytes) {
  return reinterpret_cast<const T*>(reinterpret_cast<const char*>(pointer) + bytes);
}

/// Computes the gradient of the first or second image, for planar arrays and no window.
void correlation_gradient(const Correlate& k);

}  // namespace pullback::cuda
