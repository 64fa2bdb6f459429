// Writes JSON that is safe inside a web page's script element.
#pragma once

#include <cstring>

#include "autograd/host.h"

namespace pullback::json {

/// This also escapes <, > and &, so that no name can close the script element.
inline std::string string(std::string_view raw) {
  std::string out = "\"";
  for (const char c : raw) {
    char escape[8];
    std::snprintf(escape, sizeof escape, "\\u%04x", c);
    const bool is_special =
        static_cast<unsigned char>(c) < ' ' || std::strchr("\"\\<>&", c) != nullptr;
    out += is_special ? escape : std::string(1, c);
  }
  return out + "\"";
}

/// JSON has no NaN or infinity, so those become strings.
inline std::string number(double x) {
  constexpr int digits = 7;  // all that a float32 has
  return std::isfinite(x) ? number_text(x, digits) : string(number_text(x));
}

/// The items and the members' values are JSON already.
inline std::string array(const std::vector<std::string>& items) {
  std::string list;
  for (const std::string& item : items) list += list.empty() ? item : "," + item;
  return text("[", list, "]");
}

using Members = std::vector<std::pair<const char*, std::string>>;

inline std::string object(const Members& members) {
  std::string list;
  for (const auto& [key, value] : members)
    list += text(list.empty() ? "\"" : ",\"", key, "\":", value);
  return text("{", list, "}");
}

}  // namespace pullback::json
