// Sums that have the same bits in whatever order their terms arrive, by adding in fixed point.
//
// Floating-point atomics round differently for each order of the terms, and integer atomics do not.
// So the terms are given twice. The first pass finds each sum's largest term. The second scales
// every term by a power of two that suits that largest term, rounds it to an integer and adds it
// atomically. The sums are then scaled back.
#pragma once

#include "backends/cuda/common/launch.cuh"
#include "core/kernels/elementwise.h"

namespace pullback::cuda {

using Word64 = unsigned long long;  // the type that 64-bit atomics take

enum class Pass { find_largest, accumulate };
enum class Memory { global, shared };

/// `size` sums of terms of the type T, in global memory or in a block's shared memory.
template <class T, Memory Where>
struct FixedPointSums {
  /// The bits of a T. Without the sign, they sort like its magnitude, with NaN on top.
  using Bits = std::conditional_t<sizeof(T) == 4, unsigned, Word64>;
  /// float64 has too many digits for one word, so its sums have a second, for the remainders.
  static constexpr int words_per_sum = sizeof(T) / 4;
  static constexpr int bytes_per_sum = sizeof(Bits) + words_per_sum * sizeof(Word64);

  /// The bits that a term may take, so that `max_terms` of them add up within an int64.
  static int term_bits_for(int64_t max_terms) {
    return 63 - static_cast<int>(std::bit_width(static_cast<Word64>(max_terms)));
  }

  /// Sums in `size * bytes_per_sum` bytes of shared memory. They are not cleared.
  __device__ static FixedPointSums at(Word64* memory, int64_t size, int term_bits) {
    return {reinterpret_cast<Bits*>(memory + words_per_sum * size), memory, size, term_bits};
  }

  __device__ __forceinline__ void add(Pass pass, int64_t i, T term) const {
    if (term == 0) return;
    if (pass == Pass::find_largest) {
      atomicMax(largest + i, magnitude(term));
    } else if (const Bits top = largest[i]; top < infinity) {
      add_finite(i, term, top);
    } else if (magnitude(term) >= infinity) {
      const unsigned flag = term > 0 ? plus_infinity : minus_infinity;
      add_flags(i, term != term ? not_a_number : flag);
    }
  }

  /// Readies sum i for a pass. In the second, `top` is its largest term.
  __device__ void clear(int64_t i, Bits top = 0) const {
    largest[i] = top;
    for (int word = 0; word < words_per_sum; ++word) words[word * size + i] = 0;
  }

  /// Adds to sum i what a block has gathered in its own sum j during this pass.
  __device__ __forceinline__ void merge(Pass pass, int64_t i,
                                        const FixedPointSums<T, Memory::shared>& part,
                                        int64_t j) const {
    const Bits top = part.largest[j];
    if (top == 0) return;
    if (pass == Pass::find_largest) return void(atomicMax(largest + i, top));
    for (int word = 0; word < words_per_sum; ++word) {
      const Word64 value = part.words[word * part.size + j];
      if (value == 0) continue;
      top < infinity ? add_word(word * size + i, value)
                     : add_flags(i, static_cast<unsigned>(value));
    }
  }

  __device__ T value(int64_t i) const {
    const Bits top = largest[i];
    const Word64 sum = words[i];
    if (top >= infinity)
      return sum == not_a_number ? NAN : sum == plus_infinity ? INFINITY : -INFINITY;
    T scaled = static_cast<T>(static_cast<int64_t>(sum));
    if constexpr (words_per_sum == 2) {
      scaled += std::ldexp(static_cast<T>(static_cast<int64_t>(words[size + i])), -term_bits);
    }
    return std::ldexp(scaled, -scale_exponent(top));
  }

  Bits* largest;  // the magnitude of each sum's largest term
  Word64* words;  // the first word of every sum, and then any second ones
  int64_t size;
  int term_bits;

 private:
  static constexpr int fraction_bits = sizeof(T) == 4 ? 23 : 52;
  static constexpr int exponent_bias = sizeof(T) == 4 ? 127 : 1023;
  static constexpr Bits infinity = Bits{2 * exponent_bias + 1} << fraction_bits;
  /// If a term is not finite, the sum holds these flags instead. As in IEEE, inf - inf is NaN.
  static constexpr unsigned plus_infinity = 1, minus_infinity = 2;
  static constexpr unsigned not_a_number = plus_infinity | minus_infinity;

  __device__ static Bits magnitude(T term) { return bits_as<Bits>(term) << 1 >> 1; }

  /// The exponent of the power of two that brings the largest term just below 2^`term_bits`.
  __device__ int scale_exponent(Bits top) const {
    return term_bits - 1 + exponent_bias - static_cast<int>(top >> fraction_bits);
  }

  __device__ __forceinline__ void add_finite(int64_t i, T term, Bits top) const {
    if constexpr (words_per_sum == 2) {
      const T scaled = std::ldexp(term, scale_exponent(top)), rounded = std::rint(scaled);
      add_word(i, static_cast<int64_t>(rounded));
      add_word(size + i, static_cast<int64_t>(std::rint(std::ldexp(scaled - rounded, term_bits))));
    } else {
      // The digits are shifted into place, because most GPUs convert a float to an int64 slowly.
      constexpr Bits leading_one = Bits{1} << fraction_bits;
      const Bits bits = magnitude(term);
      const int exponent = bits < leading_one ? 1 : static_cast<int>(bits >> fraction_bits);
      const Bits digits = bits < leading_one ? bits : (bits & (leading_one - 1)) | leading_one;
      const int left = exponent - exponent_bias - fraction_bits + scale_exponent(top);
      if (left < -(fraction_bits + 1)) return;  // It rounds to 0.
      const Word64 rounded =
          left >= 0 ? Word64{digits} << left : ((digits >> (-left - 1)) + 1) >> 1;
      add_word(i, term < 0 ? -rounded : rounded);
    }
  }

  __device__ __forceinline__ void add_word(int64_t i, Word64 value) const {
    if constexpr (Where == Memory::global) {
      atomicAdd(words + i, value);
    } else {
      // Shared memory adds 64 bits only by a loop that retries, so the halves are added apart.
      auto* halves = reinterpret_cast<unsigned*>(words + i);
      const auto low = static_cast<unsigned>(value);
      const bool carries = atomicAdd(halves, low) + low < low;
      atomicAdd(halves + 1, static_cast<unsigned>(value >> 32) + (carries ? 1 : 0));
    }
  }

  __device__ void add_flags(int64_t i, unsigned flags) const {
    atomicOr(reinterpret_cast<unsigned*>(words + i), flags);
  }
};

}  // namespace pullback::cuda
