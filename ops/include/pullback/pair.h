// Options that have one value for each axis of an image or of a volume.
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

/// A number for each axis of a volume, or one for all three.
struct Triple {
  Triple(int64_t all) : d(all), h(all), w(all) {}
  Triple(int64_t d, int64_t h, int64_t w) : d(d), h(h), w(w) {}
  int64_t d, h, w;
};

}  // namespace pullback
