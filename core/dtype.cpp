#include "pullback/dtype.h"

#include <algorithm>
#include <array>

#include "pullback/error.h"

namespace pullback {
namespace {
/// In the order of `DType`.
constexpr std::array<std::string_view, 7> names = {"bool",     "int32",   "int64",  "float16",
                                                   "bfloat16", "float32", "float64"};
}  // namespace

std::string to_text(DType dtype) { return std::string(names.at(static_cast<size_t>(dtype))); }

DType parse_dtype(std::string_view name) {
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) {
    throw TypeError("there is no dtype ", name,
                    ". Use float16, bfloat16, float32, float64, int32, int64 or bool.");
  }
  return static_cast<DType>(found - names.begin());
}

}  // namespace pullback
