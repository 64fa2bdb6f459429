// Sampling with vectors along the channels, which lie side by side. Values are [point, channel].
#pragma once

#include "backends/cpu/sampling/chunk_taps.h"

namespace pullback::cpu {

template <class T>
class AlongChannels {
 public:
  using Plan = SamplingPlan<T>;

  /// Images hold pixel p in slot p % slots. See Ring.
  AlongChannels(const Plan& plan, int64_t channels, int64_t slots)
      : plan_(plan), channels_(channels), slots_(slots), blank_(2 * channels) {
    std::fill_n<T*>(blank_, 2 * channels, T{});
  }

  void sample(const T* image, Rows<T> values) const {
    each_tap_group([&]<int Taps>(int first, std::integral_constant<int, Taps>) {
      const Group<Taps> group(*this, first);
      const int64_t channels = channels_, count = plan_.count;
      for (int64_t i = 0; i < count; ++i) {
        const T* pixels[Taps];
        T weights[Taps];
        for (int t = 0; t < Taps; ++t) {
          weights[t] = group.weight(t, i);
          pixels[t] = weights[t] != 0 ? image + group.offset(t, i) : group.zeros;
        }
        T* out = values[i];
        const T* soon = image + group.soon(i);
        each_vector<T>(channels, [&](int64_t c, auto width) {
          __builtin_prefetch(soon + c);
          Vec<T> sum = first == 0 ? Vec<T>{} : load(out + c, width);
          for (int t = 0; t < Taps; ++t) sum += weights[t] * load(pixels[t] + c, width);
          store(out + c, sum, width);
        });
      }
    });
  }

  /// The dot product of each tap's pixel with the point's values, as [tap, point].
  void dots(const T* image, Rows<const T> values, T* dots) const {
    each_tap_group([&]<int Taps>(int first, std::integral_constant<int, Taps>) {
      const Group<Taps> group(*this, first);
      const int64_t channels = channels_, count = plan_.count;
      for (int64_t block = 0; block < count; block += lanes<T>) {
        Vec<T> products[Taps][lanes<T>];
        for (int j = 0; j < lanes<T>; ++j) {
          const int64_t i = std::min(block + j, count - 1);
          Vec<T> sums[Taps] = {};
          const T* soon = image + group.soon(i);
          each_vector<T>(channels, [&](int64_t c, auto width) {
            __builtin_prefetch(soon + c);
            const Vec<T> given = load(values[i] + c, width);
            for (int t = 0; t < Taps; ++t)
              sums[t] += given * load(image + group.offset(t, i) + c, width);
          });
          for (int t = 0; t < Taps; ++t) products[t][j] = sums[t];
        }
        for (int t = 0; t < Taps; ++t)
          store(dots + (first + t) * Plan::pitch + block, sums_of<T>(products[t]));
      }
    });
  }

  /// Adds to the image's `layers` only.
  void splat(Rows<const T> values, T* image, Range layers) const {
    each_tap_group([&]<int Taps>(int first, std::integral_constant<int, Taps>) {
      const Group<Taps> group(*this, first);
      const int64_t channels = channels_;
      in_splat_order(plan_.count, channels % lanes<T> == 0 ? 1 : 8, [&](int64_t i) {
        T* pixels[Taps];
        T weights[Taps];
        bool any = false;
        for (int t = 0; t < Taps; ++t) {
          weights[t] = group.weight(t, i);
          const int64_t layer = plan_.layer[i] + plan_.tap_layer[first + t];
          const bool adds =
              std::islessgreater(weights[t], T{}) & (layer >= layers.begin) & (layer < layers.end);
          pixels[t] = adds ? image + group.offset(t, i) : group.zeros + channels;
          any |= adds;
        }
        if (!any) return;
        each_vector<T>(channels, [&](int64_t c, auto width) {
          const Vec<T> given = load(values[i] + c, width);
          // All loads come first, since a load waits for a masked store nearby.
          Vec<T> sums[Taps];
          for (int t = 0; t < Taps; ++t) sums[t] = load(pixels[t] + c, width) + weights[t] * given;
          for (int t = 0; t < Taps; ++t) store(pixels[t] + c, sums[t], width);
        });
      });
    });
  }

 private:
  /// Some taps, with what their loops read held apart from anything that they write.
  template <int Taps>
  struct Group {
    Group(const AlongChannels& owner, int first)
        : weights(owner.plan_.weight(first)), zeros(owner.blank_) {
      const Plan& plan = owner.plan_;
      const int64_t pixel = owner.channels_, lap = owner.slots_ * pixel, count = plan.padded;
      const int64_t lowest = plan.layers.begin * layer_size(plan.s),
                    passed = lowest - lowest % owner.slots_;
      for (int t = 0; t < Taps; ++t) {
        const int64_t step = (plan.tap_pixel[first + t] - passed) * pixel;
        for (int64_t i = 0; i < count; ++i) {
          const int64_t at = plan.offset[i] + step;
          offsets[t][i] = at < lap ? at : at - lap;
        }
      }
      for (int64_t i = plan.count; i < plan.count + ahead; ++i)
        offsets[Taps - 1][i] = offsets[Taps - 1][i - 1] + pixel;
    }
    T weight(int t, int64_t i) const { return weights[t * Plan::pitch + i]; }
    int64_t offset(int t, int64_t i) const { return offsets[t][i]; }
    /// A later point's last tap, which in a smooth warp is the one that is not yet in the cache.
    int64_t soon(int64_t i) const { return offsets[Taps - 1][i + ahead]; }

    static constexpr int ahead = 8;
    const T* weights;
    T* zeros;
    alignas(64) int64_t offsets[Taps][Plan::chunk + ahead];
  };

  template <class Body>
  void each_tap_group(const Body& body) const {
    if (plan_.taps == 1) return body(0, std::integral_constant<int, 1>{});
    for (int first = 0; first < plan_.taps; first += 4)
      body(first, std::integral_constant<int, 4>{});
  }

  const Plan& plan_;
  int64_t channels_, slots_;
  Scratch<T> blank_;  // a pixel of zeros that taps of weight 0 read, then one that they write
};

}  // namespace pullback::cpu
