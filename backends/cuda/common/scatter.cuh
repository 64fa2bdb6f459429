// Sums whose terms arrive in any order, and which still have the same bits on every run.
//
// Integer addition does not depend on order. So a kernel makes its terms twice. The first pass
// finds each destination's largest term. The second scales every term by a power of two that suits
// its own destination, rounds it, and adds it with an integer atomic.
#pragma once

#include <functional>

#include "backends/cuda/common/launch.cuh"
#include "core/kernels/elementwise.h"

namespace pullback::cuda {

using Word64 = unsigned long long;  // the type that 64-bit atomics take

/// How a float is laid out. Without the sign, its bits order like its magnitude, with NaN on top.
template <class T>
struct FloatBits {
  using Bits = std::conditional_t<sizeof(T) == 4, unsigned, Word64>;
  static constexpr int fraction = sizeof(T) == 4 ? 23 : 52, bias = sizeof(T) == 4 ? 127 : 1023;
  static constexpr Bits infinity = Bits{2 * bias + 1} << fraction;
};

class Scatter {
 public:
  /// Fills `out` with `size` sums of at most `most_terms` terms each. `pass` starts a kernel that
  /// calls `add` for every term, and makes the same terms each time.
  static void into(void* out, DType dtype, int64_t size, int64_t most_terms,
                   const std::function<void(const Scatter&)>& pass);

  template <class T>
  __device__ void add(int64_t destination, T term) const {
    using Bits = typename FloatBits<T>::Bits;
    if (term == 0) return;
    Bits* largest = as<Bits>(out_) + destination;
    if (measuring_) {
      atomicMax(largest, bits_as<Bits>(term) << 1 >> 1);
    } else if (*largest < FloatBits<T>::infinity) {
      const T scaled = std::ldexp(term, shift<T>(*largest)), whole = std::rint(scaled);
      atomicAdd(sums_ + destination, word(whole));
      if constexpr (sizeof(T) == 8) {  // one word is too short for a float64
        atomicAdd(sums_ + size_ + destination, word(std::rint((scaled - whole) * unit_)));
      }
    } else if (!op::isfinite{}(term)) {
      atomicOr(sums_ + destination, term > 0 ? plus_infinity : term < 0 ? minus_infinity : both);
    }
  }

  /// Replaces the largest term of a destination by its sum.
  template <class T>
  __device__ void finish(int64_t destination) const {
    using Bits = typename FloatBits<T>::Bits;
    Bits& out = as<Bits>(out_)[destination];
    const Word64 sum = sums_[destination];
    T value = static_cast<T>(static_cast<int64_t>(sum));
    if constexpr (sizeof(T) == 8) {
      value += static_cast<T>(static_cast<int64_t>(sums_[size_ + destination])) / unit_;
    }
    const T beyond = sum == both ? NAN : sum == plus_infinity ? INFINITY : -INFINITY;
    out = bits_as<Bits>(out < FloatBits<T>::infinity ? std::ldexp(value, -shift<T>(out)) : beyond);
  }

 private:
  /// What the sum records in place of a number once a term is not finite. NaN counts as both.
  static constexpr Word64 plus_infinity = 1, minus_infinity = 2, both = 3;

  /// The power of two that brings the largest term just below 2^`bits_`.
  template <class T>
  __device__ int shift(typename FloatBits<T>::Bits largest) const {
    return bits_ - 1 + FloatBits<T>::bias - static_cast<int>(largest >> FloatBits<T>::fraction);
  }
  template <class T>
  __device__ static Word64 word(T whole) {
    return static_cast<Word64>(static_cast<int64_t>(whole));
  }

  void* out_;  // holds the magnitude of each destination's largest term until the end
  Word64* sums_;
  int64_t size_;
  double unit_;  // 2^bits_
  int bits_;     // as many as leave room for all the terms to add up
  bool measuring_;
};

}  // namespace pullback::cuda
