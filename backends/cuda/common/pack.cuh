// Packs: adjacent elements that a thread reads or writes in one access of up to 16 bytes.
//
// A kernel that is bound by memory needs many bytes in flight, and few instructions for each. A
// pack that is cut short by the end of a row, or is not aligned, goes element by element. So the
// division of the work, and with it every result, is the same wherever an array lies in memory.
#pragma once

#include "backends/cuda/common/launch.cuh"

namespace pullback::cuda {

/// The widest load or store that a thread can make.
inline constexpr int access_bytes = 16;
template <class T>
inline constexpr int pack_size = access_bytes / sizeof(T);

template <class T, int Size = pack_size<T>>
struct alignas(Size * sizeof(T) < access_bytes ? Size * sizeof(T) : access_bytes) Pack {
  T at[Size];

  /// The first `count` elements from memory, and zeros for the rest. `count` may exceed `Size`.
  __device__ __forceinline__ static Pack load(const T* first, int64_t count) {
    if (count >= Size && is_aligned(first)) return load_aligned(first);
    Pack pack;
#pragma unroll
    for (int i = 0; i < Size; ++i) pack.at[i] = i < count ? first[i] : T{};
    return pack;
  }
  /// Writes the first `count` elements to global memory.
  __device__ __forceinline__ void store(T* first, int64_t count) const {
    if (count >= Size && is_aligned(first)) return store_whole(first);
#pragma unroll
    for (int i = 0; i < Size; ++i) {
      if (i < count) first[i] = at[i];
    }
  }

  // For memory that the kernel has laid out in whole packs.
  __device__ __forceinline__ static Pack load_aligned(const T* first) {
    return *reinterpret_cast<const Pack*>(first);
  }
  __device__ __forceinline__ void store_aligned(T* first) const {
    *reinterpret_cast<Pack*>(first) = *this;
  }

 private:
  /// The compiler may merge a plain assignment with the narrow stores beside it, and so lose it.
  __device__ __forceinline__ void store_whole(T* first) const {
    if constexpr (sizeof(Pack) < access_bytes) {
      store_aligned(first);
    } else {
      const auto words = bits_as<Pack<uint4, sizeof(Pack) / access_bytes>>(*this);
#pragma unroll
      for (size_t i = 0; i < sizeof(Pack) / access_bytes; ++i) {
        __stwb(reinterpret_cast<uint4*>(first) + i, words.at[i]);
      }
    }
  }

  __device__ static bool is_aligned(const T* first) {
    return reinterpret_cast<std::uintptr_t>(first) % alignof(Pack) == 0;
  }
};

/// `sum` plus the dot product of two packs.
template <class T>
__device__ __forceinline__ T add_products(T sum, const Pack<T>& a, const Pack<T>& b) {
#pragma unroll
  for (int i = 0; i < pack_size<T>; ++i) sum = std::fma(a.at[i], b.at[i], sum);
  return sum;
}

/// A grid with a thread for each pack of a flat array.
template <class T>
Grid grid_for_packs(int64_t size) {
  return grid_for(ceil_div(size, pack_size<T>));
}

/// The index of the first element of each pack that this thread handles.
template <class T>
__device__ StridedRange pack_stride(int64_t size) {
  const StridedRange packs = grid_stride(size);
  return {packs.current * pack_size<T>, packs.step * pack_size<T>, size};
}

}  // namespace pullback::cuda
