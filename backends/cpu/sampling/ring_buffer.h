// A transposed copy of only the pixels that a smooth warp is passing over.
#pragma once

#include "backends/cpu/common/support.h"

namespace pullback::cpu {

/// Holds the latest `size` pixels of some planes, with pixel p's channels side by side in slot
/// p % size. It stays in the cache, where a transpose of the whole image would not.
template <class T>
class Ring {
 public:
  /// Pixels move in runs of this many, and `size` is a multiple of it.
  static constexpr int64_t run = 512;

  /// Only the pixels in `mine` are read or written.
  Ring(int64_t size, int64_t channels, int64_t pixels, Range mine)
      : size_(size),
        channels_(channels),
        pixels_(pixels),
        mine_(mine),
        next_(mine.begin / run * run),
        slots_(size * channels) {}

  /// Brings in the pixels before `end`.
  const T* read(const T* planes, int64_t end) {
    for (next_ = std::max(next_, round_up(end, run) - size_); next_ < end; next_ += run) {
      const Range in = run_at(next_);
      transpose(planes + in.begin, pixels_, slot(in.begin), channels_, channels_, in.size());
    }
    return slots_;
  }

  /// Gives zeroed slots to the pixels before `end`, and writes out those that held them.
  T* clear(T* planes, int64_t end) {
    for (; next_ < end; next_ += run) {
      if (const Range out = run_at(next_ - size_); out.size() > 0)
        transpose(slot(out.begin), channels_, planes + out.begin, pixels_, out.size(), channels_);
      if (next_ < mine_.end) std::fill_n(slot(next_), run * channels_, T{});
    }
    return slots_;
  }

  /// Writes out all that is left.
  void drain(T* planes) { clear(planes, mine_.end + size_); }

 private:
  T* slot(int64_t pixel) const { return slots_ + pixel % size_ * channels_; }
  Range run_at(int64_t first) const {
    return {std::max(first, mine_.begin), std::min(first + run, mine_.end)};
  }

  int64_t size_, channels_, pixels_;
  Range mine_;
  int64_t next_;  // the first pixel that has had no slot
  Scratch<T> slots_;
};

}  // namespace pullback::cpu
