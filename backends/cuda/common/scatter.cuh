// A scatter-add that gives the same bits on every run, by adding in fixed point.
//
// Floating-point atomics round differently for each order of the terms, and integer atomics do not.
// So the caller's kernel runs twice. The first pass finds each destination's largest term. The
// second scales every term by a power of two that suits that largest term, rounds it to an integer
// and adds it atomically. A last kernel scales the sums back.
#pragma once

#include <functional>

#include "backends/cuda/common/launch.cuh"
#include "core/kernels/elementwise.h"

namespace pullback::cuda {

using Word64 = unsigned long long;  // the type that 64-bit atomics take

/// The IEEE layout of a float. Without the sign, its bits sort like its magnitude, with NaN on top.
template <class T>
struct FloatBits {
  using Bits = std::conditional_t<sizeof(T) == 4, unsigned, Word64>;
  static constexpr int fraction_bits = sizeof(T) == 4 ? 23 : 52;
  static constexpr int exponent_bias = sizeof(T) == 4 ? 127 : 1023;
  static constexpr Bits infinity = Bits{2 * exponent_bias + 1} << fraction_bits;
};

class FixedPointScatter {
 public:
  /// Fills `out` with `size` sums of at most `max_terms` terms each. `add_terms` launches a kernel
  /// that calls `add` for every term. It is called twice, and must give the same terms both times.
  static void sum_into(void* out, DType dtype, int64_t size, int64_t max_terms,
                       const std::function<void(const FixedPointScatter&)>& add_terms);

  template <class T>
  __device__ void add(int64_t destination, T term) const {
    using Bits = typename FloatBits<T>::Bits;
    if (term == 0) return;
    Bits* largest = as<Bits>(out_) + destination;
    if (pass_ == Pass::find_largest) {
      const Bits magnitude = bits_as<Bits>(term) << 1 >> 1;
      atomicMax(largest, magnitude);
    } else if (*largest < FloatBits<T>::infinity) {
      const T scaled = std::ldexp(term, scale_exponent<T>(*largest)), rounded = std::rint(scaled);
      atomicAdd(sums_ + destination, to_word(rounded));
      if constexpr (sizeof(T) == 8) {
        const T remainder = (scaled - rounded) * low_word_scale_;
        atomicAdd(sums_ + size_ + destination, to_word(std::rint(remainder)));
      }
    } else if (!op::isfinite{}(term)) {
      const Word64 flag = term > 0 ? plus_infinity : minus_infinity;
      atomicOr(sums_ + destination, term != term ? not_a_number : flag);
    }
  }

  /// Replaces a destination's largest term by its sum, converted back to floating point.
  template <class T>
  __device__ void write_sum(int64_t destination) const {
    using Bits = typename FloatBits<T>::Bits;
    Bits& out = as<Bits>(out_)[destination];
    const Word64 sum = sums_[destination];
    T scaled = static_cast<T>(static_cast<int64_t>(sum));
    if constexpr (sizeof(T) == 8) {
      scaled += static_cast<T>(static_cast<int64_t>(sums_[size_ + destination])) / low_word_scale_;
    }
    const T infinite = sum == plus_infinity ? INFINITY : -INFINITY;
    const T non_finite = sum == not_a_number ? NAN : infinite;
    const bool is_finite = out < FloatBits<T>::infinity;
    out = bits_as<Bits>(is_finite ? std::ldexp(scaled, -scale_exponent<T>(out)) : non_finite);
  }

 private:
  enum class Pass { find_largest, accumulate };
  /// If a term is not finite, the sum holds these flags instead. As in IEEE, inf - inf is NaN.
  static constexpr Word64 plus_infinity = 1, minus_infinity = 2;
  static constexpr Word64 not_a_number = plus_infinity | minus_infinity;

  /// The exponent of the power of two that brings the largest term just below 2^`term_bits_`.
  template <class T>
  __device__ int scale_exponent(typename FloatBits<T>::Bits largest) const {
    const auto biased_exponent = static_cast<int>(largest >> FloatBits<T>::fraction_bits);
    return term_bits_ - 1 + FloatBits<T>::exponent_bias - biased_exponent;
  }
  template <class T>
  __device__ static Word64 to_word(T integer) {
    return static_cast<Word64>(static_cast<int64_t>(integer));
  }

  void* out_;     // holds the magnitude of each destination's largest term until `write_sum`
  Word64* sums_;  // `size_` high words, then as many low words for float64, which needs more bits
  int64_t size_;
  double low_word_scale_;  // 2^term_bits_
  int term_bits_;          // as many as let all of a destination's terms add up in an int64
  Pass pass_;
};

}  // namespace pullback::cuda
