// Options that have one value for the rows of an image and one for its columns.
#pragma once

#include <cstdint>
#include <string>

namespace pullback {

using std::int64_t;

/// A number for each axis of an image, or one for both.
struct Pair {
  Pair(int64_t both) : h(both), w(both) {}
  Pair(int64_t h, int64_t w) : h(h), w(w) {}
  int64_t h, w;
};
std::string to_text(Pair pair);

}  // namespace pullback
