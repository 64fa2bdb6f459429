// Sampling with vectors along the channels, which lie side by side. Each tap is then a plain vector
// load, scaled by one weight. A chunk's values are [point, channel].
#pragma once

#include "backends/cpu/sampling/chunk_taps.h"

namespace pullback::cpu {

template <class T>
class AlongChannels {
 public:
  /// The image holds pixel p in slot p % slots. `slots` is the size of a `RingBuffer`, or else the
  /// number of pixels.
  AlongChannels(const ChunkTaps<T>& taps, int64_t channels, int64_t slots)
      : taps_(taps), channels_(channels), slots_(slots), dummy_pixels_(2 * channels) {
    std::fill_n<T*>(dummy_pixels_, 2 * channels, T{});
  }

  void sample(const T* image, Rows<T> values, WriteMode mode = WriteMode::overwrite) const {
    for_each_tap_group([&]<int Taps>(int first, std::integral_constant<int, Taps>) {
      const TapGroup<Taps> group(*this, first);
      const int64_t channels = channels_, count = taps_.points;
      const bool overwrites = first == 0 && mode == WriteMode::overwrite;
      for (int64_t i = 0; i < count; ++i) {
        const T* pixels[Taps];
        T weights[Taps];
        for (int t = 0; t < Taps; ++t) {
          weights[t] = group.weight(t, i);
          pixels[t] = weights[t] != 0 ? image + group.offset(t, i) : group.zeros;
        }
        T* out = values[i];
        const T* upcoming = image + group.prefetch_offset(i);
        each_vector<T>(channels, [&](int64_t c, auto width) {
          __builtin_prefetch(upcoming + c);
          Vec<T> sum = overwrites ? Vec<T>{} : load(out + c, width);
          for (int t = 0; t < Taps; ++t) sum += weights[t] * load(pixels[t] + c, width);
          store(out + c, sum, width);
        });
      }
    });
  }

  /// The dot product of each tap's pixel with the point's values, as [tap, point].
  void dots(const T* image, Rows<const T> values, T* dots) const {
    for_each_tap_group([&]<int Taps>(int first, std::integral_constant<int, Taps>) {
      const TapGroup<Taps> group(*this, first);
      const int64_t channels = channels_, count = taps_.points;
      // A vector's worth of points is summed across lanes at once, which is cheaper than one by
      // one.
      for (int64_t block = 0; block < count; block += lanes<T>) {
        Vec<T> products[Taps][lanes<T>];
        for (int j = 0; j < lanes<T>; ++j) {
          const int64_t i = std::min(block + j, count - 1);
          Vec<T> sums[Taps] = {};
          const T* pixels[Taps];
          for (int t = 0; t < Taps; ++t) pixels[t] = image + group.offset(t, i);
          const T *row = values[i], *upcoming = image + group.prefetch_offset(i);
          each_vector<T>(channels, [&](int64_t c, auto width) {
            __builtin_prefetch(upcoming + c);
            const Vec<T> value = load(row + c, width);
            for (int t = 0; t < Taps; ++t) sums[t] += value * load(pixels[t] + c, width);
          });
          for (int t = 0; t < Taps; ++t) products[t][j] = sums[t];
        }
        for (int t = 0; t < Taps; ++t)
          store(dots + (first + t) * pitch + block, horizontal_sums<T>(products[t]));
      }
    });
  }

  /// Adds each point's values, times the weights of its taps, to those taps that are in `layers`.
  /// A weight of 0 adds nothing, and with `DropNan` nor does one that is NaN.
  template <bool DropNan = true>
  void splat(Rows<const T> values, T* image, Range layers) const {
    for_each_tap_group([&]<int Taps>(int first, std::integral_constant<int, Taps>) {
      const TapGroup<Taps> group(*this, first);
      const int64_t channels = channels_;
      // Pixels that fill whole vectors never overlap partly.
      const int64_t hop = channels % lanes<T> == 0 ? 1 : overlap_free_hop;
      in_splat_order(taps_.points, hop, [&](int64_t i) {
        T* pixels[Taps];
        T weights[Taps];
        bool any_tap_adds = false;
        for (int t = 0; t < Taps; ++t) {
          weights[t] = group.weight(t, i);
          const int64_t layer = taps_.layer[i] + taps_.tap_layer[first + t];
          // `islessgreater` is false for 0 and for NaN. Using & rather than && avoids branches.
          const bool counts = DropNan ? std::islessgreater(weights[t], T{}) : weights[t] != 0;
          const bool adds = counts & (layer >= layers.begin) & (layer < layers.end);
          pixels[t] = adds ? image + group.offset(t, i) : group.zeros + channels;
          any_tap_adds |= adds;
        }
        if (!any_tap_adds) return;
        const T* row = values[i];
        each_vector<T>(channels, [&](int64_t c, auto width) {
          const Vec<T> value = load(row + c, width);
          // All loads come first, since a load waits for a masked store nearby.
          Vec<T> sums[Taps];
          for (int t = 0; t < Taps; ++t) sums[t] = load(pixels[t] + c, width) + weights[t] * value;
          for (int t = 0; t < Taps; ++t) store(pixels[t] + c, sums[t], width);
        });
      });
    });
  }

 private:
  static constexpr int64_t pitch = ChunkTaps<T>::pitch;

  /// The weights and offsets of `Taps` consecutive taps. It is a local object, so the compiler
  /// knows that no store to the image or the values changes it.
  template <int Taps>
  struct TapGroup {
    TapGroup(const AlongChannels& owner, int first)
        : weights(owner.taps_.weight(first)), zeros(owner.dummy_pixels_) {
      const ChunkTaps<T>& taps = owner.taps_;
      const int64_t channels = owner.channels_, ring_elements = owner.slots_ * channels;
      const int64_t count = taps.padded_points;
      // A chunk's pixels wrap round the ring at most once, so after taking off the whole turns
      // before its lowest pixel, one comparison does the work of a division.
      const int64_t lowest = taps.layers.begin * layer_size(taps.s);
      const int64_t whole_turns = lowest - lowest % owner.slots_;
      for (int t = 0; t < Taps; ++t) {
        const int64_t step = (taps.tap_pixel[first + t] - whole_turns) * channels;
        for (int64_t i = 0; i < count; ++i) {
          const int64_t at = taps.offset[i] + step;
          offsets[t][i] = at < ring_elements ? at : at - ring_elements;
        }
      }
      // For prefetching, guess that the next chunk goes on along the row.
      for (int64_t i = taps.points; i < taps.points + prefetch_points; ++i) {
        offsets[Taps - 1][i] = offsets[Taps - 1][i - 1] + channels;
      }
    }
    T weight(int t, int64_t i) const { return weights[t * pitch + i]; }
    int64_t offset(int t, int64_t i) const { return offsets[t][i]; }
    /// A later point's last tap, which in a smooth warp is the one that is not yet in the cache.
    int64_t prefetch_offset(int64_t i) const { return offsets[Taps - 1][i + prefetch_points]; }

    static constexpr int prefetch_points = 8;  // far enough ahead to hide a read from memory
    const T* weights;
    T* zeros;
    alignas(64) int64_t offsets[Taps][chunk_points + prefetch_points];
  };

  /// Calls `body(first_tap, count)` for groups of four taps, whose pointers and weights fit in
  /// registers. Every filter but the nearest has a multiple of four.
  template <class Body>
  void for_each_tap_group(const Body& body) const {
    if (taps_.per_point == 1) return body(0, std::integral_constant<int, 1>{});
    for (int first = 0; first < taps_.per_point; first += 4)
      body(first, std::integral_constant<int, 4>{});
  }

  const ChunkTaps<T>& taps_;
  int64_t channels_, slots_;
  // Taps that must have no effect read the first of these, which is zeros, and write the second.
  Scratch<T> dummy_pixels_;
};

}  // namespace pullback::cpu
