// Splits the text of a Python signature, as `def` is given it, into its parts.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace pullback::python {

/// The comments show the parts of "f(x, *, stride=(1, 1)) -> int".
struct Signature {
  std::string name;                     // "f"
  std::string parameter_list;           // "x, *, stride=(1, 1)"
  std::vector<std::string> parameters;  // "x", "*" and "stride=(1, 1)"
  std::string result;                   // "int", or empty if there is no arrow
};

/// A default may hold commas, brackets and quoted strings. Throws std::invalid_argument if the
/// parameter list is missing or is never closed.
Signature parse_signature(std::string_view signature);

}  // namespace pullback::python
