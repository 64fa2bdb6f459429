// Splits a signature at the commas that are outside all brackets and quotes.
#include "bindings/signature.h"

#include <algorithm>
#include <stdexcept>

namespace pullback::python {
namespace {

constexpr size_t not_found = std::string_view::npos;

std::string_view skip_spaces(std::string_view text) {
  return text.substr(std::min(text.find_first_not_of(' '), text.size()));
}

/// The position of the ',' or ')' that ends the parameter which begins at `start`.
size_t find_parameter_end(std::string_view signature, size_t start) {
  int bracket_depth = 0;
  char open_quote = 0;  // inside a string literal, the quote that will close it
  for (size_t i = start; i < signature.size(); ++i) {
    const char c = signature[i];
    if (open_quote != 0) {
      if (c == '\\') ++i;  // An escaped character cannot close the string.
      if (c == open_quote) open_quote = 0;
    } else if (c == '\'' || c == '"') {
      open_quote = c;
    } else if (bracket_depth == 0 && (c == ',' || c == ')')) {
      return i;
    } else if (c == '(' || c == '[' || c == '{') {
      ++bracket_depth;
    } else if (c == ')' || c == ']' || c == '}') {
      --bracket_depth;
    }
  }
  throw std::invalid_argument("a bracket or a quote is not closed in " + std::string(signature));
}

}  // namespace

Signature parse_signature(std::string_view signature) {
  const size_t open = signature.find('(');
  if (open == not_found) {
    throw std::invalid_argument("there is no parameter list in " + std::string(signature));
  }
  Signature parts;
  parts.name = signature.substr(0, open);

  size_t end = open;
  while (signature[end] != ')') {
    const size_t start = end + 1;
    end = find_parameter_end(signature, start);
    const std::string_view parameter = skip_spaces(signature.substr(start, end - start));
    if (!parameter.empty()) parts.parameters.emplace_back(parameter);
  }
  parts.parameter_list = signature.substr(open + 1, end - open - 1);

  const size_t arrow = signature.find("->", end);
  if (arrow != not_found) parts.result = skip_spaces(signature.substr(arrow + 2));
  return parts;
}

}  // namespace pullback::python
