// Turns a thread's flat index into one index per axis, without a division.
#pragma once

#include <bit>

#include "backends/cuda/common/runtime.h"

namespace pullback::cuda {

/// Divides non-negative numbers by a multiplication and a shift (the method of Granlund and
/// Montgomery), since a GPU has no instruction for dividing integers.
class FastDivisor {
 public:
  explicit FastDivisor(int64_t divisor = 1)
      : divisor_(divisor),
        shift_(static_cast<int>(std::bit_width(static_cast<std::uint64_t>(divisor - 1)))) {
    const __uint128_t excess = (std::uint64_t{1} << shift_) - divisor;
    multiplier_ = static_cast<std::uint64_t>((excess << 64) / divisor) + 1;
    small_multiplier_ = static_cast<unsigned>((excess << 32) / divisor) + 1;
  }

  /// Replaces `n` by the quotient, and returns the remainder.
  __device__ int64_t divide_in_place(int64_t& n) const {
    const auto dividend = static_cast<std::uint64_t>(n);
    n = static_cast<int64_t>((__umul64hi(dividend, multiplier_) + dividend) >> shift_);
    return static_cast<int64_t>(dividend) - n * divisor_;
  }
  __device__ int64_t quotient(int64_t n) const {
    divide_in_place(n);
    return n;
  }
  /// `divide_in_place` in a third of the instructions, for numbers and a divisor below 2^31.
  __device__ unsigned divide_in_place(unsigned& n) const {
    const unsigned dividend = n;
    n = (__umulhi(dividend, small_multiplier_) + dividend) >> shift_;
    return dividend - n * static_cast<unsigned>(divisor_);
  }

 private:
  int64_t divisor_;
  std::uint64_t multiplier_;
  unsigned small_multiplier_;
  int shift_;
};

/// Up to this many items, indices are worked out in 32 bits. It leaves room below 2^31 for the
/// spare lanes of a last warp.
inline constexpr int64_t max_small_size = int64_t{1} << 30;

/// The indices of a row-major array with the given lengths. `unravel` is NumPy's `unravel_index`:
/// `const auto [n, y, x] = pixels.unravel(flat).at`. The first index may pass its axis's length.
template <int Rank>
class IndexSpace {
 public:
  template <std::integral... Lengths>
  explicit IndexSpace(int64_t first, Lengths... rest)
      : size((first * ... * rest)), lengths_{FastDivisor(rest)...} {
    static_assert(sizeof...(rest) == Rank - 1);
  }

  struct Indices {
    int64_t at[Rank];
  };
  __device__ __forceinline__ Indices unravel(int64_t flat) const {
    return size <= max_small_size ? unravel_as(static_cast<unsigned>(flat)) : unravel_as(flat);
  }

  int64_t size;

 private:
  template <class Index>
  __device__ __forceinline__ Indices unravel_as(Index flat) const {
    Indices indices;
#pragma unroll
    for (int axis = Rank - 1; axis > 0; --axis) {
      indices.at[axis] = lengths_[axis - 1].divide_in_place(flat);
    }
    indices.at[0] = flat;
    return indices;
  }

  FastDivisor lengths_[Rank - 1];
};

}  // namespace pullback::cuda
