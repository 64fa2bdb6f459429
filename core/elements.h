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

template <class To, class From>
PULLBACK_INLINE To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// ---- Conversion ----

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
  const std::uint32_t sign = (x.bits & 0x8000U) << 16, rest = x.bits & 0x7fffU;
  const float small = static_cast<float>(static_cast<int>(rest)) * 0x1p-24F;
  const std::uint32_t rebiased = (rest << 13) + (rest >= 0x7c00U ? 224U << 23 : 112U << 23);
  return bits_as<float>(sign | (rest < 0x400U ? bits_as<std::uint32_t>(small) : rebiased));
}

PULLBACK_INLINE BFloat16 to_bfloat16(float x) {
  const auto bits = bits_as<std::uint32_t>(x);
  const std::uint32_t rounded = bits + 0x7fffU + ((bits >> 16) & 1);
  return {static_cast<std::uint16_t>((x != x ? bits | 0x400000U : rounded) >> 16)};
}

PULLBACK_INLINE Float16 to_float16(float x) {
  const auto bits = bits_as<std::uint32_t>(x);
  const std::uint32_t rest = bits & 0x7fffffffU;
  // Beside 0.5 a float's last place is 2^-24, so the addition itself rounds a subnormal half.
  const std::uint32_t small = bits_as<std::uint32_t>(bits_as<float>(rest) + 0.5F) - 0x3f000000U;
  const std::uint32_t normal = (rest - (112U << 23) + 0xfffU + ((rest >> 13) & 1)) >> 13;
  const std::uint32_t beyond = rest > 0x7f800000U ? 0x7e00U : 0x7c00U;
  const std::uint32_t half = rest >= (143U << 23) ? beyond : rest < (113U << 23) ? small : normal;
  return {static_cast<std::uint16_t>(half | ((bits >> 16) & 0x8000U))};
}

/// Rounds to the neighbour whose last bit is odd, after which rounding to a half is still exact.
PULLBACK_INLINE float round_to_odd(double x) {
  const auto near = static_cast<float>(x);
  const auto bits = bits_as<std::uint32_t>(near);
  if (near == x || x != x || (bits & 1) != 0) return near;
  return bits_as<float>(::fabs(static_cast<double>(near)) > ::fabs(x) ? bits - 1 : bits + 1);
}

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
    constexpr auto edge = static_cast<From>(largest);
    return x != x ? 0 : x >= edge ? largest : x < -edge ? -largest - 1 : static_cast<To>(x);
  } else {
    return static_cast<To>(x);
  }
}

// ---- Kinds of element ----

template <class T>
inline constexpr bool is_real = std::is_floating_point_v<T>;
template <class T>
inline constexpr bool is_number = !std::is_same_v<T, bool>;

/// Whether `challenger` takes the lead from `leader`: ties stay, and the first NaN wins.
template <bool Largest = true, class T>
PULLBACK_INLINE auto beats(T challenger, T leader) {
  return !(Largest ? challenger <= leader : challenger >= leader) && leader == leader;
}

// ---- Index arithmetic ----

/// Division that rounds down, and up, for a positive divisor.
PULLBACK_INLINE int64_t floor_div(int64_t a, int64_t b) { return a / b - (a % b < 0 ? 1 : 0); }
PULLBACK_INLINE int64_t ceil_div(int64_t a, int64_t b) { return -floor_div(-a, b); }

/// The integers from `begin` up to, but without, `end`, which is never below `begin`.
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
    const int64_t rest = axis == 0 ? 0 : flat / loop.shape[axis];
    const int64_t index = flat - rest * loop.shape[axis];
    for (int i = 0; i < Operands; ++i) offsets[i] += index * loop.strides[i][axis];
    flat = rest;
  }
}

// ---- From run-time tags to types, on the host: each calls `body` with a value of the type ----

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
void with_word(int64_t item_size, Body&& body) {
  if (item_size <= 2) return item_size == 1 ? body(std::uint8_t{}) : body(std::uint16_t{});
  item_size == 4 ? body(std::uint32_t{}) : body(std::uint64_t{});
}

}  // namespace pullback::kernel
