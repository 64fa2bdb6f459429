// What kernels do to single elements, written once for host and device.
#pragma once

#include <cmath>
#include <cstring>
#include <type_traits>

#include "core/kernels/views.h"

#ifdef __CUDACC__
#define PULLBACK_INLINE __host__ __device__ __forceinline__
#else
#define PULLBACK_INLINE [[gnu::always_inline]] inline
#endif

namespace pullback::kernel {

/// `std::bit_cast`, in a form that device code can call too.
template <class To, class From>
PULLBACK_INLINE To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// ---- Conversion ----
//
// float32 has 8 exponent bits (bias 127) and 23 fraction bits, and bfloat16 is its upper half.
// float16 has 5 exponent bits (bias 15) and 10 fraction bits. Each conversion computes every case
// and then selects one, which lets a loop of them vectorise.

struct Float16 {
  std::uint16_t bits;
};
struct BFloat16 {
  std::uint16_t bits;
};
template <class T>
inline constexpr bool is_half_type = std::is_same_v<T, Float16> || std::is_same_v<T, BFloat16>;

PULLBACK_INLINE float widen(BFloat16 x) { return bits_as<float>(std::uint32_t{x.bits} << 16); }

PULLBACK_INLINE float widen(Float16 x) {
  constexpr std::uint32_t min_normal = 0x400U, infinity = 0x7c00U;  // as float16 bits
  // What to add to the exponent: the difference of the biases, or of the all-ones exponents.
  constexpr std::uint32_t rebias = (127U - 15U) << 23, rebias_nonfinite = (255U - 31U) << 23;
  const std::uint32_t sign = (x.bits & 0x8000U) << 16, magnitude = x.bits & 0x7fffU;
  const float subnormal = static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24F;
  const std::uint32_t normal =
      (magnitude << 13) + (magnitude >= infinity ? rebias_nonfinite : rebias);
  return bits_as<float>(sign |
                        (magnitude < min_normal ? bits_as<std::uint32_t>(subnormal) : normal));
}

/// Rounds to nearest, ties to even. A NaN gets its quiet bit set, so that it stays a NaN.
PULLBACK_INLINE BFloat16 to_bfloat16(float x) {
  constexpr std::uint32_t quiet_bit = 0x400000U;
  const auto bits = bits_as<std::uint32_t>(x);
  const std::uint32_t rounded = bits + 0x7fffU + ((bits >> 16) & 1);
  return {static_cast<std::uint16_t>((x != x ? bits | quiet_bit : rounded) >> 16)};
}

/// Rounds to nearest, ties to even.
PULLBACK_INLINE Float16 to_float16(float x) {
  // The float32 bits of 0.5, of 2^-14 (float16's smallest normal number), of 2^16 and of infinity.
  constexpr std::uint32_t one_half = 0x3f000000U, min_normal = (127U - 14U) << 23;
  constexpr std::uint32_t overflow = (127U + 16U) << 23, infinity = 0x7f800000U;
  constexpr std::uint32_t rebias = (127U - 15U) << 23, half_nan = 0x7e00U, half_inf = 0x7c00U;
  const auto bits = bits_as<std::uint32_t>(x);
  const std::uint32_t magnitude = bits & 0x7fffffffU;
  // Floats from 0.5 to 1 are 2^-24 apart, as subnormal halves are, so adding 0.5 does the rounding.
  const std::uint32_t subnormal =
      bits_as<std::uint32_t>(bits_as<float>(magnitude) + 0.5F) - one_half;
  const std::uint32_t normal = (magnitude - rebias + 0xfffU + ((magnitude >> 13) & 1)) >> 13;
  const std::uint32_t finite = magnitude < min_normal ? subnormal : normal;
  const std::uint32_t nonfinite = magnitude > infinity ? half_nan : half_inf;
  const std::uint32_t half = magnitude >= overflow ? nonfinite : finite;
  return {static_cast<std::uint16_t>(half | ((bits >> 16) & 0x8000U))};
}

/// Rounds an inexact double to the neighbouring float whose last bit is 1. Rounding that float to a
/// half gives the same as rounding the double directly, which rounding to nearest twice would not.
PULLBACK_INLINE float round_to_odd(double x) {
  const auto nearest = static_cast<float>(x);
  const auto bits = bits_as<std::uint32_t>(nearest);
  if (nearest == x || x != x || (bits & 1) != 0) return nearest;
  return bits_as<float>(::fabs(static_cast<double>(nearest)) > ::fabs(x) ? bits - 1 : bits + 1);
}

/// Floats round to nearest. A float becomes an integer towards zero, saturating, and NaN becomes 0.
template <class To, class From>
PULLBACK_INLINE To convert(From x) {
  if constexpr (is_half_type<From>) {
    return convert<To>(widen(x));
  } else if constexpr (is_half_type<To> && !std::is_same_v<From, float>) {
    return convert<To>(round_to_odd(static_cast<double>(x)));
  } else if constexpr (std::is_same_v<To, Float16>) {
    return to_float16(x);
  } else if constexpr (std::is_same_v<To, BFloat16>) {
    return to_bfloat16(x);
  } else if constexpr (std::is_floating_point_v<From> && std::is_signed_v<To> &&
                       std::is_integral_v<To>) {
    constexpr To largest = sizeof(To) == 4 ? INT32_MAX : static_cast<To>(INT64_MAX);
    constexpr auto limit = static_cast<From>(largest);
    return x != x ? 0 : x >= limit ? largest : x < -limit ? -largest - 1 : static_cast<To>(x);
  } else {
    return static_cast<To>(x);
  }
}

// ---- Kinds of element ----

template <class T>
inline constexpr bool is_real = std::is_floating_point_v<T>;
template <class T>
inline constexpr bool is_number = !std::is_same_v<T, bool>;

/// Whether `candidate` replaces `best` in a running maximum, or minimum unless `Largest`. A tie
/// keeps `best`, and the first NaN replaces any number and is never replaced.
template <bool Largest = true, class T>
PULLBACK_INLINE auto beats(T candidate, T best) {
  return !(Largest ? candidate <= best : candidate >= best) && best == best;
}

// ---- Index arithmetic ----

/// Division that rounds down, and up, for a positive divisor.
PULLBACK_INLINE int64_t floor_div(int64_t a, int64_t b) { return a / b - (a % b < 0 ? 1 : 0); }
PULLBACK_INLINE int64_t ceil_div(int64_t a, int64_t b) { return -floor_div(-a, b); }

/// The integers in [begin, end), where begin <= end.
struct Range {
  int64_t begin, end;
  PULLBACK_INLINE int64_t size() const { return end - begin; }
};

/// Those i in [0, count) for which `first + i * step` is in [0, size). `step` is positive.
PULLBACK_INLINE Range inside(int64_t first, int64_t step, int64_t count, int64_t size) {
  int64_t begin = first >= 0 ? 0 : ceil_div(-first, step);
  int64_t end = first + (count - 1) * step < size ? count : ceil_div(size - first, step);
  begin = begin < count ? begin : count;
  return {begin, end > begin ? end : begin};
}

/// Adds to `offsets` each operand's offset for element number `flat` of the loop.
template <int Operands>
PULLBACK_INLINE void add_offsets(const Loop<Operands>& loop, int64_t flat, int64_t* offsets) {
  for (int axis = loop.rank - 1; axis >= 0; --axis) {
    const int64_t quotient = axis == 0 ? 0 : flat / loop.shape[axis];
    const int64_t index = flat - quotient * loop.shape[axis];
    for (int i = 0; i < Operands; ++i) offsets[i] += index * loop.strides[i][axis];
    flat = quotient;
  }
}

// ---- Dispatch on a dtype, on the host: each calls `body(T{})` for the matching type T ----

template <class Body>
void with_float(DType dtype, Body&& body) {
  dtype == DType::float32 ? body(float{}) : body(double{});
}

template <class Body>
void with_index(DType dtype, Body&& body) {
  dtype == DType::int32 ? body(int32_t{}) : body(int64_t{});
}

/// Every dtype but the halves.
template <class Body>
void with_arithmetic(DType dtype, Body&& body) {
  if (dtype == DType::boolean) return body(bool{});
  is_float(dtype) ? with_float(dtype, body) : with_index(dtype, body);
}

template <class Body>
void with_dtype(DType dtype, Body&& body) {
  if (!is_half(dtype)) return with_arithmetic(dtype, body);
  dtype == DType::float16 ? body(Float16{}) : body(BFloat16{});
}

/// An unsigned integer of that many bytes, for kernels that only move elements.
template <class Body>
void with_unsigned_of_size(int64_t item_size, Body&& body) {
  if (item_size <= 2) return item_size == 1 ? body(std::uint8_t{}) : body(std::uint16_t{});
  item_size == 4 ? body(std::uint32_t{}) : body(std::uint64_t{});
}

}  // namespace pullback::kernel
