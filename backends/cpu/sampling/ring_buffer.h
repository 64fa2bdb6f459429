// A channels-last copy of only those pixels that an upright warp is passing over.
#pragma once

#include "backends/cpu/common/support.h"

namespace pullback::cpu {

/// Holds the latest `size` pixels of some planes, with pixel p's channels side by side in slot
/// p % size. It stays in the cache, where a transposed copy of the whole image would not. One ring
/// serves either for reading (`load_up_to`) or for summing (`zero_up_to`, then `flush`).
template <class T>
class RingBuffer {
 public:
  /// The smallest size that can hold any `pixels` consecutive pixels.
  static int64_t size_for(int64_t pixels) { return round_up(pixels, group) + group; }

  /// Each plane has `plane_size` pixels, of which only those in `owned` are read or written.
  RingBuffer(int64_t size, int64_t channels, int64_t plane_size, Range owned)
      : size_(size),
        channels_(channels),
        plane_size_(plane_size),
        owned_(owned),
        next_(owned.begin / group * group),
        slots_(size * channels) {}

  /// Copies in the pixels before `end`, and gives the slots.
  const T* load_up_to(const T* planes, int64_t end) {
    for (next_ = std::max(next_, round_up(end, group) - size_); next_ < end; next_ += group) {
      const Range in = group_at(next_);
      transpose(planes + in.begin, plane_size_, slot(in.begin), channels_, channels_, in.size());
    }
    return slots_;
  }

  /// Zeroes the slots of the pixels before `end`, and gives the slots. The sums of the earlier
  /// pixels that held those slots are first written out to the planes.
  T* zero_up_to(T* planes, int64_t end) {
    for (; next_ < end; next_ += group) {
      if (const Range out = group_at(next_ - size_); out.size() > 0) {
        transpose(slot(out.begin), channels_, planes + out.begin, plane_size_, out.size(),
                  channels_);
      }
      if (next_ < owned_.end) std::fill_n(slot(next_), group * channels_, T{});
    }
    return slots_;
  }

  /// Writes out all the sums that are left.
  void flush(T* planes) { zero_up_to(planes, owned_.end + size_); }

 private:
  /// Pixels move in groups of this many, so that each plane is read in runs of many cache lines.
  static constexpr int64_t group = 512;

  T* slot(int64_t pixel) const { return slots_ + pixel % size_ * channels_; }
  Range group_at(int64_t first) const {
    return {std::max(first, owned_.begin), std::min(first + group, owned_.end)};
  }

  int64_t size_, channels_, plane_size_;
  Range owned_;
  int64_t next_;  // the first pixel that has not had a slot yet
  Scratch<T> slots_;
};

}  // namespace pullback::cpu
