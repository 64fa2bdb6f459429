// Launching a kernel, and dividing its work among threads.
//
// Grids and blocks have one dimension. Every kernel is a grid-stride loop over its items or tiles,
// so no size can pass a launch limit, and no result depends on how many blocks ran.
#pragma once

#include <algorithm>

#include "backends/cuda/common/index_space.cuh"

extern __shared__ __align__(16) unsigned char block_memory[];

namespace pullback::cuda {

inline constexpr int warp_size = 32;
inline constexpr unsigned full_warp_mask = 0xffffffff;
/// The most threads in a block. That many fit on a multiprocessor at any number of registers each.
inline constexpr int block_size = 256;
/// Several times what a multiprocessor runs at once, so that the load evens out among them.
inline constexpr int max_blocks_per_multiprocessor = 64;
/// The shared memory that every supported GPU gives a block without being asked for more.
inline constexpr size_t max_shared_bytes = 48 << 10;

// ---- On the host ----

struct Grid {
  int64_t blocks;
  int threads = block_size;
  size_t shared_bytes = 0;
};

/// A grid of whole warps, with a thread for each item.
inline Grid grid_for(int64_t items) {
  const int64_t threads = std::min<int64_t>(ceil_div(items, warp_size) * warp_size, block_size);
  return {ceil_div(items, threads), static_cast<int>(threads)};
}

/// Queues `kernel` on the current stream. It may get fewer blocks than `grid` asks for.
template <class... Parameters>
void launch_kernel(void (*kernel)(Parameters...), Grid grid,
                   const std::type_identity_t<Parameters>&... arguments) {
  const int64_t max_blocks = max_blocks_per_multiprocessor * current_gpu().multiprocessors;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(std::min(grid.blocks, max_blocks));
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = current_stream();
  cudaError_t status = cudaLaunchKernelEx(&config, kernel, arguments...);
  // The first launch of a kernel loads its code, which takes device memory.
  if (status == cudaErrorMemoryAllocation) {
    empty_cache();
    status = cudaLaunchKernelEx(&config, kernel, arguments...);
  }
  check(status, "a kernel's launch");
}

/// The powers of two at or below, and at or above, a positive number.
inline int64_t floor_power_of_2(int64_t n) { return std::bit_floor(static_cast<std::uint64_t>(n)); }
inline int64_t ceil_power_of_2(int64_t n) { return std::bit_ceil(static_cast<std::uint64_t>(n)); }

/// How many adjacent lanes share a dot product. Each keeps a few terms, to pay for the shuffles.
inline int lanes_for_dot(int64_t length) {
  constexpr int64_t min_lane_terms = 4;
  return static_cast<int>(
      std::min<int64_t>(floor_power_of_2(ceil_div(length, min_lane_terms)), warp_size));
}

// ---- On the host and the device ----

template <class T>
PULLBACK_INLINE const T* as(const void* data) {
  return static_cast<const T*>(data);
}
template <class T>
PULLBACK_INLINE T* as(void* data) {
  return static_cast<T*>(data);
}

// These stand in for `std::min` and `std::max`, which device code cannot call.
PULLBACK_INLINE int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
PULLBACK_INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

PULLBACK_INLINE bool in_bounds(int64_t index, int64_t size) { return index >= 0 && index < size; }

// ---- On the device ----

/// `values[index]`, chosen by comparisons. Plain indexing by a variable would move the array from
/// registers to memory.
template <class T, int Size>
__device__ __forceinline__ T element(const T (&values)[Size], int index) {
  T chosen = values[0];
#pragma unroll
  for (int i = 1; i < Size; ++i) chosen = index == i ? values[i] : chosen;
  return chosen;
}

/// The integers `current`, `current + step`, ... below `limit`. It is its own iterator.
struct StridedRange {
  int64_t current, step, limit;
  __device__ StridedRange begin() const { return *this; }
  __device__ int64_t end() const { return limit; }
  __device__ int64_t operator*() const { return current; }
  __device__ void operator++() { current += step; }
  __device__ bool operator!=(int64_t last) const { return current < last; }
};

/// The items below `count` that this thread handles. Adjacent threads get adjacent items.
__device__ inline StridedRange grid_stride(int64_t count) {
  return {int64_t{blockIdx.x} * blockDim.x + threadIdx.x, int64_t{gridDim.x} * blockDim.x, count};
}

/// The same for a loop that shuffles, which every lane of a warp must enter. `count` is rounded up
/// to whole warps, so the last warp may get items that do not exist.
__device__ inline StridedRange grid_stride_whole_warps(int64_t count) {
  return grid_stride((count + warp_size - 1) / warp_size * warp_size);
}

/// The tiles below `count` that this block handles.
__device__ inline StridedRange tiles_of_block(int64_t count) {
  return {blockIdx.x, gridDim.x, count};
}

/// The block's `Grid::shared_bytes` of shared memory.
template <class T>
__device__ T* shared_memory() {
  return reinterpret_cast<T*>(block_memory);
}

/// Combines the values of each group of `lanes` adjacent lanes by butterfly shuffles, and so in a
/// fixed order. `lanes` is a power of two. Every lane of the warp must call it.
template <class T, class Combine>
__device__ T warp_reduce(T value, int lanes, const Combine& combine) {
  struct Words {
    unsigned at[sizeof(T) / sizeof(unsigned)];
  };
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    auto words = bits_as<Words>(value);
#pragma unroll
    for (unsigned& word : words.at) word = __shfl_xor_sync(full_warp_mask, word, distance);
    value = combine(value, bits_as<T>(words));
  }
  return value;
}

}  // namespace pullback::cuda
