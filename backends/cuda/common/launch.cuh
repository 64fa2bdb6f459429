// Starting a kernel, and sharing its work among threads.
//
// Grids and blocks have one dimension. A kernel loops over its items or tiles with the grid's
// stride, so no size can pass a launch limit, and no result depends on how many blocks ran.
#pragma once

#include <algorithm>
#include <bit>

#include "backends/cuda/common/runtime.h"

extern __shared__ __align__(16) unsigned char block_memory[];

namespace pullback::cuda {

inline constexpr int warp_size = 32;
/// The most threads in a block. That many fit on a processor however many registers they use.
inline constexpr int block_size = 256;

// ---- On the host ----

struct Grid {
  int64_t blocks;
  int threads = block_size;
  size_t shared_bytes = 0;
};

/// Whole warps, with a thread for each item.
inline Grid threads_for(int64_t items) {
  const int64_t threads = std::min<int64_t>(ceil_div(items, warp_size) * warp_size, block_size);
  return {ceil_div(items, threads), static_cast<int>(threads)};
}

/// Queues `kernel` on the legacy default stream, with no more blocks than keep the GPU busy.
template <class... Parameters>
void start(void (*kernel)(Parameters...), Grid grid,
           const std::type_identity_t<Parameters>&... arguments) {
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(std::min(grid.blocks, 64 * current_gpu().processors));
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = cudaStreamLegacy;
  cudaError_t status = cudaLaunchKernelEx(&config, kernel, arguments...);
  if (status == cudaErrorMemoryAllocation) {  // a kernel's code is loaded at its first launch
    empty_cache();
    status = cudaLaunchKernelEx(&config, kernel, arguments...);
  }
  check(status, "a kernel's launch");
}

template <class T>
PULLBACK_INLINE const T* as(const void* data) {
  return static_cast<const T*>(data);
}
template <class T>
PULLBACK_INLINE T* as(void* data) {
  return static_cast<T*>(data);
}

PULLBACK_INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

/// The powers of two at or below, and at or above, a positive number.
inline int64_t power_below(int64_t n) { return std::bit_floor(static_cast<std::uint64_t>(n)); }
inline int64_t power_above(int64_t n) { return std::bit_ceil(static_cast<std::uint64_t>(n)); }

// ---- From an item's number to its indices ----

/// Divides numbers that are not negative by a multiplication and a shift (Granlund and Montgomery),
/// since a GPU has no instruction for dividing integers.
class Divisor {
 public:
  explicit Divisor(int64_t divisor = 1)
      : divisor_(divisor),
        shift_(static_cast<int>(std::bit_width(static_cast<std::uint64_t>(divisor - 1)))) {
    const auto excess = (std::uint64_t{1} << shift_) - divisor;
    magic_ = static_cast<std::uint64_t>((static_cast<__uint128_t>(excess) << 64) / divisor) + 1;
  }

  /// Leaves the quotient in `n`, and returns the remainder.
  __device__ int64_t peel(int64_t& n) const {
    const auto whole = static_cast<std::uint64_t>(n);
    n = static_cast<int64_t>((__umul64hi(whole, magic_) + whole) >> shift_);
    return static_cast<int64_t>(whole) - n * divisor_;
  }

 private:
  int64_t divisor_;
  std::uint64_t magic_;
  int shift_;
};

/// Row-major indices with these lengths: `const auto [n, y, x] = box.split(item).at`.
template <int Rank>
class Box {
 public:
  template <std::integral... Lengths>
  explicit Box(int64_t first, Lengths... rest)
      : size((first * ... * rest)), lengths_{Divisor(rest)...} {
    static_assert(sizeof...(rest) == Rank - 1);
  }

  struct Indices {
    int64_t at[Rank];
  };
  __device__ Indices split(int64_t item) const {
    Indices indices;
#pragma unroll
    for (int axis = Rank - 1; axis > 0; --axis) indices.at[axis] = lengths_[axis - 1].peel(item);
    indices.at[0] = item;
    return indices;
  }

  int64_t size;

 private:
  Divisor lengths_[Rank - 1];
};

// ---- On the device ----

/// A range of integers with a step, and its own iterator.
struct Steps {
  int64_t at, step, limit;
  __device__ Steps begin() const { return *this; }
  __device__ int64_t end() const { return limit; }
  __device__ int64_t operator*() const { return at; }
  __device__ void operator++() { at += step; }
  __device__ bool operator!=(int64_t last) const { return at < last; }
};

/// This thread's share of `count` items. Neighbouring threads get neighbouring items.
__device__ inline Steps thread_items(int64_t count) {
  return {int64_t{blockIdx.x} * blockDim.x + threadIdx.x, int64_t{gridDim.x} * blockDim.x, count};
}

/// The same for a loop that shuffles, in which whole warps must stay together. So the last warp may
/// get items past `count`.
__device__ inline Steps warp_items(int64_t count) {
  return thread_items((count + warp_size - 1) / warp_size * warp_size);
}

/// This block's share of `count` tiles.
__device__ inline Steps block_tiles(int64_t count) { return {blockIdx.x, gridDim.x, count}; }

/// The block's `Grid::shared_bytes` of shared memory.
template <class T>
__device__ T* shared() {
  return reinterpret_cast<T*>(block_memory);
}

inline constexpr unsigned whole_warp = 0xffffffff;

/// Combines the values of each `width` neighbouring lanes, a power of two, in a fixed order. Every
/// lane of the warp must call it.
template <class T, class Combine>
__device__ T across_lanes(T value, int width, const Combine& combine) {
  struct Words {
    unsigned at[sizeof(T) / sizeof(unsigned)];
  };
  for (int distance = width / 2; distance > 0; distance /= 2) {
    auto words = bits_as<Words>(value);
#pragma unroll
    for (unsigned& word : words.at) word = __shfl_xor_sync(whole_warp, word, distance);
    value = combine(value, bits_as<T>(words));
  }
  return value;
}

}  // namespace pullback::cuda
