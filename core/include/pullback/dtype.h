// Element types, and plain numbers.
#pragma once

#include <concepts>
#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>

namespace pullback {

using std::int32_t;
using std::int64_t;

/// float16 and bfloat16 are storage types: ops compute in float32 and round once.
enum class DType : std::uint8_t { boolean, int32, int64, float16, bfloat16, float32, float64 };

constexpr bool is_float(DType dtype) { return dtype >= DType::float16; }
constexpr bool is_half(DType dtype) { return dtype == DType::float16 || dtype == DType::bfloat16; }
constexpr bool is_integer(DType dtype) { return dtype == DType::int32 || dtype == DType::int64; }

/// Bytes per element.
constexpr int64_t item_size(DType dtype) {
  if (dtype == DType::boolean) return 1;
  if (is_half(dtype)) return 2;
  return dtype == DType::int32 || dtype == DType::float32 ? 4 : 8;
}

/// NumPy's name for the dtype, and back.
std::string to_text(DType dtype);
DType parse_dtype(std::string_view name);

/// A C++ type that a tensor can be made from and read as.
template <class T>
concept Element = std::same_as<T, bool> || std::same_as<T, int32_t> || std::same_as<T, int64_t> ||
    std::same_as<T, float> || std::same_as<T, double>;

template <Element T>
inline constexpr DType dtype_of = std::same_as<T, bool>      ? DType::boolean
                                  : std::same_as<T, int32_t> ? DType::int32
                                  : std::same_as<T, int64_t> ? DType::int64
                                  : std::same_as<T, float>   ? DType::float32
                                                             : DType::float64;

/// A plain number. It is a bool, an integer or a float, but takes its width from the tensor that it
/// is combined with.
class Scalar {
 public:
  template <std::integral T>
  Scalar(T value)
      : real_(static_cast<double>(value)),
        integer_(static_cast<int64_t>(value)),
        dtype_(std::same_as<T, bool> ? DType::boolean : DType::int64) {}
  template <std::floating_point T>
  Scalar(T value) : real_(static_cast<double>(value)), dtype_(DType::float32) {}

  double real() const { return real_; }
  /// The exact value of a bool or an integer.
  int64_t integer() const { return integer_; }
  /// The dtype that it has on its own: bool, int64 or float32.
  DType dtype() const { return dtype_; }

 private:
  double real_;
  int64_t integer_ = 0;
  DType dtype_;
};

}  // namespace pullback
