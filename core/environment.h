// Numeric settings from the environment.
#pragma once

#include <charconv>
#include <cstdlib>
#include <optional>
#include <string_view>

#include "pullback/error.h"

namespace pullback {

/// The variable's value, which must be a whole number in [low, high], or nothing if it is unset.
inline std::optional<int> environment_number(const char* name, int low, int high) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == 0) return std::nullopt;
  const std::string_view digits = value;
  int number = 0;
  const char* digits_end = value + digits.size();
  const auto [end, error] = std::from_chars(value, digits_end, number);
  if (error != std::errc() || end != digits_end || number < low || number > high) {
    throw ValueError(name, " must be a whole number from ", low, " to ", high, ", but is '", digits,
                     "'.");
  }
  return number;
}

}  // namespace pullback
