// Sampling with vectors along the points, for images with a few channels. Values are
// [channel, point] within a chunk.
#pragma once

#include <vector>

#include "backends/cpu/sampling/chunk_taps.h"

namespace pullback::cpu {

template <class T>
class AlongPoints {
 public:
  using Plan = SamplingPlan<T>;

  /// Lists the elements that a point reads. Two neighbours in memory make one word, which takes
  /// half the loads and is quicker than a hardware gather.
  AlongPoints(const Plan& plan, int64_t channels, int64_t channel_stride, int64_t pixel_stride)
      : plan_(plan),
        channels_(channels),
        ahead_(2 * plan.s.size[0] * pixel_stride),
        pixels_(plan.taps * channels) {
    for (int tap = 0; tap < plan.taps; ++tap) {
      for (int c = 0; c < channels_; ++c) {
        elements_.push_back({plan.tap_pixel[tap] * pixel_stride + c * channel_stride, tap, c});
      }
    }
    // By rows of taps, and then as they lie in memory. Tap 0 and channel 0 stay the first of each.
    std::stable_sort(elements_.begin(), elements_.end(), [&](const Element& a, const Element& b) {
      return std::pair(a.tap / plan.side, a.offset) < std::pair(b.tap / plan.side, b.offset);
    });
    slots_.resize(elements_.size());
    for (int slot = 0; const Element& e : elements_) slots_[e.tap * channels + e.channel] = slot++;
    paired_ = elements_.size() % 2 == 0 && plan.side > 1;
    for (size_t i = 0; paired_ && i < elements_.size(); i += 2) {
      paired_ = elements_[i + 1].offset == elements_[i].offset + 1;
    }
  }

  void sample(const T* image, Rows<T> values) const {
    read(image, [=, weights = plan_.weight(0), taps = plan_.taps, channels = channels_,
                 slots = slots_.data()](int64_t i, const Batch* pixels) {
      for (int64_t c = 0; c < channels; ++c) {
        Batch sums = {};
        for (int tap = 0; tap < taps; ++tap) {
          PULLBACK_UNROLL
          for (int v = 0; v < together; ++v) {
            const Vec<T> weight = load_once(weights + tap * Plan::pitch + i + v * lanes<T>);
            sums[v] += weight * (weight != 0 ? pixels[slots[tap * channels + c]][v] : Vec<T>{});
          }
        }
        PULLBACK_UNROLL
        for (int v = 0; v < together; ++v) store(values[c] + i + v * lanes<T>, sums[v]);
      }
    });
  }

  /// The dot product of each tap's pixel with the point's values, as [tap, point].
  void dots(const T* image, Rows<const T> values, T* dots) const {
    read(image, [=, taps = plan_.taps, channels = channels_, slots = slots_.data()](
                    int64_t i, const Batch* pixels) {
      for (int tap = 0; tap < taps; ++tap) {
        Batch sums = {};
        for (int64_t c = 0; c < channels; ++c) {
          PULLBACK_UNROLL
          for (int v = 0; v < together; ++v)
            sums[v] += load(values[c] + i + v * lanes<T>) * pixels[slots[tap * channels + c]][v];
        }
        PULLBACK_UNROLL
        for (int v = 0; v < together; ++v)
          store(dots + tap * Plan::pitch + i + v * lanes<T>, sums[v]);
      }
    });
  }

  /// Adds to the image's `layers` only.
  void splat(Rows<const T> values, T* image, Range layers) const {
    paired_ ? splat_words<2>(values, image, layers) : splat_words<1>(values, image, layers);
  }

 private:
  struct Element {
    int64_t offset;
    int tap, channel;
  };
  static constexpr int together = Plan::step / lanes<T>;
  using Batch = Vec<T>[together];

  /// Calls `use(i, pixels)` for each batch of points, with their pixels as [tap, channel].
  template <class Use>
  void read(const T* image, const Use& use) const {
    for (int64_t i = 0; i < plan_.padded; i += Plan::step) {
      paired_ ? gather<2>(image, i) : gather<1>(image, i);
      use(i, pixels_);
    }
  }

  /// One vector's offsets stay in registers while it reads every element, in their order.
  template <int Width>
  [[gnu::noinline]] void gather(const T* image, int64_t i) const {
    const Element *begin = elements_.data(), *end = begin + elements_.size();
    for (int v = 0; v < together; ++v) {
      int64_t offset[lanes<T>];
      PULLBACK_UNROLL
      for (int j = 0; j < lanes<T>; ++j) {
        offset[j] = plan_.offset[i + v * lanes<T> + j];
        asm("" : "+r"(offset[j]));
      }
      const int64_t soon = offset[0] + ahead_;
      Batch* pixels = pixels_;
      for (const Element* e = begin; e < end; e += Width, pixels += Width) {
        const T* first = image + e->offset;
        asm("" : "+r"(first));
        __builtin_prefetch(first + soon);
        if constexpr (Width == 1) {
          pixels[0][v] = singles(first, offset, std::make_integer_sequence<int, lanes<T>>());
        } else {
          const Vec<T> low = pairs<0>(first, offset), high = pairs<1>(first, offset);
          pixels[0][v] = unzip<0>(low, high);
          pixels[1][v] = unzip<1>(low, high);
        }
      }
    }
  }

  template <int... I>
  PULLBACK_INLINE static Vec<T> singles(const T* first, const int64_t* offset,
                                        std::integer_sequence<int, I...>) {
    return Vec<T>{first[offset[I]]...};
  }

  /// The pairs of half of the points, as `zip` would lay them out.
  template <int Half>
  PULLBACK_INLINE static Vec<T> pairs(const T* first, const int64_t* offset) {
    constexpr int per_piece = 8 / sizeof(T);
#if defined(__AVX2__) && !defined(__AVX512F__)
    if constexpr (per_piece == 2) {
      // A broadcast is a plain load, and a blend is cheaper than an insert.
      const auto word = [&](int j) {
        return _mm256_broadcast_sd(reinterpret_cast<const double*>(first + offset[2 * Half + j]));
      };
      return bits_as<Vec<T>>(_mm256_blend_pd(_mm256_blend_pd(word(0), word(1), 0xa),
                                             _mm256_blend_pd(word(4), word(5), 0xa), 0xc));
    }
#endif
    return join<T>([&](int64_t piece) {
      const int64_t* at = offset + (2 * piece + Half) * per_piece;
      Vec<T, 16 / sizeof(T)> words;
      if constexpr (per_piece == 1) {
        memcpy(&words, first + *at, sizeof words);
      } else {
        using Word [[gnu::aligned(4)]] = double;
        words = bits_as<Vec<T, 4>>(Vec<double, 2>{*reinterpret_cast<const Word*>(first + at[0]),
                                                  *reinterpret_cast<const Word*>(first + at[1])});
      }
      return words;
    });
  }

  /// Takes a few words of one layer at a time, which share the load of each point's offset.
  template <int Width>
  void splat_words(Rows<const T> values, T* image, Range layers) const {
    const auto layer_of = [&](const Element& e) { return plan_.tap_layer[e.tap]; };
    for (const Element *e = elements_.data(), *end = e + elements_.size(); e < end;) {
      const Element* next_layer = std::find_if(
          e, end, [&](const Element& other) { return layer_of(other) != layer_of(*e); });
      const Range wanted{layers.begin - layer_of(*e), layers.end - layer_of(*e)};
      with_count<4>((next_layer - e) / Width, [&](auto words) {
        add_words<Width, words>(e, values, image, wanted);
        e += Width * words;
      });
    }
  }

  /// For the points whose first tap is in `layers`.
  template <int Width, int Words>
  [[gnu::noinline]] void add_words(const Element* elements, Rows<const T> values, T* image,
                                   Range layers) const {
    const int64_t* offset = plan_.offset;
    const int32_t* layer = plan_.layer;
    alignas(64) T terms[Words][Plan::pitch * Width];
    T* targets[Words];
    for (int64_t w = 0; w < Words; ++w) {
      targets[w] = image + elements[w * Width].offset;
      const auto term_of = [&](const Element& e) {
        return [weights = plan_.weight(e.tap), given = values[e.channel]](int64_t i) {
          const Vec<T> weight = load_once(weights + i);
          return weight < 0 || weight > 0 ? weight * load(given + i) : Vec<T>{};
        };
      };
      const auto even = term_of(elements[w * Width]), odd = term_of(elements[(w + 1) * Width - 1]);
      const T* soon = targets[w] + ahead_;
      for (int64_t i = 0, padded = plan_.padded; i < padded; i += lanes<T>) {
        __builtin_prefetch(soon + offset[i]);
        if constexpr (Width == 1) store(terms[w] + i, even(i));
        if constexpr (Width == 2) store_pairs(terms[w] + 2 * i, even(i), odd(i));
      }
    }
    const auto add = [&](int64_t i) {
      const int64_t at = offset[i];
      for (int w = 0; w < Words; ++w) add_to<Width>(targets[w] + at, terms[w] + i * Width);
    };
    constexpr int hop = Width == 1 ? 1 : 8;
    if (plan_.first_layers.begin >= layers.begin && plan_.first_layers.end <= layers.end)
      return in_splat_order(plan_.count, hop, add);
    int64_t mine[Plan::chunk], count = 0;
    in_splat_order(plan_.count, hop, [&](int64_t i) {
      mine[count] = i;
      count += static_cast<std::uint64_t>(layer[i] - layers.begin) <
               static_cast<std::uint64_t>(layers.size());
    });
    std::for_each_n(mine, count, add);
  }

  const Plan& plan_;
  int64_t channels_;
  int64_t ahead_;  // two rows down, where a smooth warp will soon be
  std::vector<Element> elements_;
  std::vector<int> slots_;  // where each [tap, channel] is among the elements
  bool paired_;
  Scratch<Batch> pixels_;
};

}  // namespace pullback::cpu
