// What the views that print to a terminal share.
#pragma once

#include <algorithm>
#include <string>

namespace pullback {

/// Replaces control characters, which could break a row or act as terminal commands, with spaces.
inline std::string printable(std::string_view raw) {
  std::string out;
  for (const char c : raw) out += static_cast<unsigned char>(c) < ' ' || c == '\x7f' ? ' ' : c;
  return out;
}

/// The number of UTF-8 characters, which is that of the bytes that do not start with the bits 10.
inline int64_t display_width(std::string_view raw) {
  return std::count_if(raw.begin(), raw.end(), [](char c) { return (c & 0xC0) != 0x80; });
}

}  // namespace pullback
