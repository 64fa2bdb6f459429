// Sampling with vectors along the points, for images with a few channels. Each lane reads another
// place in the image, so vectors are gathered element by element. A chunk's values are
// [channel, point].
//
// Two elements that are neighbours in memory, such as the left and right taps in a plane, can be
// moved as one. A "word" below is what one load or store moves: `Width` elements, 1 or 2.
#pragma once

#include <vector>

#include "backends/cpu/sampling/chunk_taps.h"

namespace pullback::cpu {

template <class T>
class AlongPoints {
 public:
  /// Lists the elements that a point reads, and finds whether they come in pairs. Loading pairs is
  /// quicker than the processor's gather instruction.
  AlongPoints(const ChunkTaps<T>& taps, int64_t channels, int64_t channel_stride,
              int64_t pixel_stride)
      : taps_(taps),
        channels_(channels),
        prefetch_distance_(prefetch_rows * taps.s.size[0] * pixel_stride),
        pixels_(taps.per_point * channels) {
    for (int tap = 0; tap < taps.per_point; ++tap) {
      for (int c = 0; c < channels_; ++c) {
        elements_.push_back({taps.tap_pixel[tap] * pixel_stride + c * channel_stride, tap, c});
      }
    }
    // Sorted by row of taps, and then by address, so that neighbours in memory come together.
    std::stable_sort(elements_.begin(), elements_.end(), [&](const Element& a, const Element& b) {
      return std::pair(a.tap / taps.per_axis, a.offset) <
             std::pair(b.tap / taps.per_axis, b.offset);
    });
    index_of_.resize(elements_.size());
    for (int index = 0; const Element& e : elements_)
      index_of_[e.tap * channels + e.channel] = index++;
    paired_ = elements_.size() % 2 == 0 && taps.per_axis > 1;
    for (size_t i = 0; paired_ && i < elements_.size(); i += 2) {
      paired_ = elements_[i + 1].offset == elements_[i].offset + 1;
    }
  }

  void sample(const T* image, Rows<T> values) const {
    for_each_gathered(image, [=, weights = taps_.weight(0), per_point = taps_.per_point,
                              channels = channels_,
                              index_of = index_of_.data()](int64_t i, const Vectors* pixels) {
      for (int64_t c = 0; c < channels; ++c) {
        Vectors sums = {};
        for (int tap = 0; tap < per_point; ++tap) {
          PULLBACK_UNROLL
          for (int v = 0; v < unrolled_vectors; ++v) {
            const Vec<T> weight = load_once(weights + tap * pitch + i + v * lanes<T>);
            sums[v] += weight * (weight != 0 ? pixels[index_of[tap * channels + c]][v] : Vec<T>{});
          }
        }
        PULLBACK_UNROLL
        for (int v = 0; v < unrolled_vectors; ++v) store(values[c] + i + v * lanes<T>, sums[v]);
      }
    });
  }

  /// The dot product of each tap's pixel with the point's values, as [tap, point].
  void dots(const T* image, Rows<const T> values, T* dots) const {
    for_each_gathered(image, [=, per_point = taps_.per_point, channels = channels_,
                              index_of = index_of_.data()](int64_t i, const Vectors* pixels) {
      for (int tap = 0; tap < per_point; ++tap) {
        Vectors sums = {};
        for (int64_t c = 0; c < channels; ++c) {
          PULLBACK_UNROLL
          for (int v = 0; v < unrolled_vectors; ++v)
            sums[v] += load(values[c] + i + v * lanes<T>) * pixels[index_of[tap * channels + c]][v];
        }
        PULLBACK_UNROLL
        for (int v = 0; v < unrolled_vectors; ++v)
          store(dots + tap * pitch + i + v * lanes<T>, sums[v]);
      }
    });
  }

  /// Adds each point's values, times the weights of its taps, to those taps that are in `layers`.
  void splat(Rows<const T> values, T* image, Range layers) const {
    paired_ ? splat_words<2>(values, image, layers) : splat_words<1>(values, image, layers);
  }

 private:
  static constexpr int pitch = ChunkTaps<T>::pitch;

  /// A smooth warp will soon read this many rows further down.
  static constexpr int prefetch_rows = 2;
  /// The splat adds up to this many words per point in one loop, whose pointers fit in registers.
  static constexpr int max_words = 4;

  /// One channel of one tap, and its distance in memory from the first.
  struct Element {
    int64_t offset;
    int tap, channel;
  };
  static constexpr int unrolled_vectors = ChunkTaps<T>::unrolled_vectors;
  using Vectors = Vec<T>[unrolled_vectors];

  /// Calls `use(i, pixels)` for a few vectors of points from i on, with their pixels in the order
  /// of `elements_`.
  template <class Use>
  void for_each_gathered(const T* image, const Use& use) const {
    for (int64_t i = 0; i < taps_.padded_points; i += ChunkTaps<T>::unrolled_points) {
      paired_ ? gather<2>(image, i) : gather<1>(image, i);
      use(i, pixels_);
    }
  }

  /// Fills `pixels_`. The offsets of one vector of points stay in registers while all its elements
  /// are read. The empty `asm` statements keep the compiler from computing each address anew.
  template <int Width>
  [[gnu::noinline]] void gather(const T* image, int64_t i) const {
    const Element *begin = elements_.data(), *end = begin + elements_.size();
    for (int v = 0; v < unrolled_vectors; ++v) {
      int64_t offset[lanes<T>];
      PULLBACK_UNROLL
      for (int j = 0; j < lanes<T>; ++j) {
        offset[j] = taps_.offset[i + v * lanes<T> + j];
        asm("" : "+r"(offset[j]));
      }
      const int64_t upcoming = offset[0] + prefetch_distance_;
      Vectors* pixels = pixels_;
      for (const Element* e = begin; e < end; e += Width, pixels += Width) {
        const T* first = image + e->offset;
        asm("" : "+r"(first));
        __builtin_prefetch(first + upcoming);
        if constexpr (Width == 1) {
          pixels[0][v] = gather_singles(first, offset, std::make_integer_sequence<int, lanes<T>>());
        } else {
          const Vec<T> low = gather_pairs<0>(first, offset), high = gather_pairs<1>(first, offset);
          pixels[0][v] = unzip<0>(low, high);
          pixels[1][v] = unzip<1>(low, high);
        }
      }
    }
  }

  template <int... I>
  PULLBACK_INLINE static Vec<T> gather_singles(const T* first, const int64_t* offset,
                                               std::integer_sequence<int, I...>) {
    return Vec<T>{first[offset[I]]...};
  }

  /// The pairs of half of the points, laid out as `zip<Half>` would, so that `unzip` parts them.
  template <int Half>
  PULLBACK_INLINE static Vec<T> gather_pairs(const T* first, const int64_t* offset) {
    constexpr int per_piece = 16 / (2 * sizeof(T));  // pairs in a 16-byte piece of a vector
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
    const auto layer_of = [&](const Element& e) { return taps_.tap_layer[e.tap]; };
    for (const Element *e = elements_.data(), *end = e + elements_.size(); e < end;) {
      const Element* next_layer = std::find_if(
          e, end, [&](const Element& other) { return layer_of(other) != layer_of(*e); });
      const Range wanted{layers.begin - layer_of(*e), layers.end - layer_of(*e)};
      with_count<max_words>((next_layer - e) / Width, [&](auto words) {
        add_words<Width, words>(e, values, image, wanted);
        e += Width * words;
      });
    }
  }

  /// Splats `Words` words of each point whose first tap is in `layers`. The terms are computed with
  /// vectors, and then added point by point, since two lanes may add to one pixel.
  template <int Width, int Words>
  [[gnu::noinline]] void add_words(const Element* elements, Rows<const T> values, T* image,
                                   Range layers) const {
    const int64_t* offset = taps_.offset;
    const int32_t* layer = taps_.layer;
    alignas(64) T terms[Words][pitch * Width];
    T* targets[Words];
    for (int64_t w = 0; w < Words; ++w) {
      targets[w] = image + elements[w * Width].offset;
      const auto term_of = [&](const Element& e) {
        return [weights = taps_.weight(e.tap), row = values[e.channel]](int64_t i) {
          const Vec<T> weight = load_once(weights + i);
          return weight < 0 || weight > 0 ? weight * load(row + i) : Vec<T>{};  // neither 0 nor NaN
        };
      };
      const auto even = term_of(elements[w * Width]), odd = term_of(elements[(w + 1) * Width - 1]);
      const T* upcoming = targets[w] + prefetch_distance_;
      for (int64_t i = 0, padded = taps_.padded_points; i < padded; i += lanes<T>) {
        __builtin_prefetch(upcoming + offset[i]);
        if constexpr (Width == 1) store(terms[w] + i, even(i));
        if constexpr (Width == 2) store_pairs(terms[w] + 2 * i, even(i), odd(i));
      }
    }
    const auto add = [&](int64_t i) {
      const int64_t at = offset[i];
      for (int w = 0; w < Words; ++w) add_to<Width>(targets[w] + at, terms[w] + i * Width);
    };
    constexpr int64_t hop = Width == 1 ? 1 : overlap_free_hop;
    if (taps_.first_tap_layers.begin >= layers.begin && taps_.first_tap_layers.end <= layers.end)
      return in_splat_order(taps_.points, hop, add);
    // Some points belong to other threads. List the rest without a branch: as an unsigned number,
    // a negative distance is too large.
    int64_t owned[chunk_points], count = 0;
    in_splat_order(taps_.points, hop, [&](int64_t i) {
      owned[count] = i;
      count += static_cast<std::uint64_t>(layer[i] - layers.begin) <
               static_cast<std::uint64_t>(layers.size());
    });
    std::for_each_n(owned, count, add);
  }

  const ChunkTaps<T>& taps_;
  int64_t channels_;
  int64_t prefetch_distance_;  // in elements
  std::vector<Element> elements_;
  std::vector<int> index_of_;  // where each [tap, channel] is among the elements
  bool paired_;
  Scratch<Vectors> pixels_;  // what `gather` has read
};

}  // namespace pullback::cpu
