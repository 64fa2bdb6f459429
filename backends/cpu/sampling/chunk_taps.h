// The pixels and weights of a chunk of sampling points, worked out in one vector pass.
#pragma once

#include "backends/cpu/common/vector.h"
#include "core/taps.h"

namespace pullback::cpu {

inline int64_t pixels_of(const Sampling& s) { return s.size[0] * s.size[1] * s.size[2]; }
inline int64_t layer_size(const Sampling& s) { return pixels_of(s) / s.size[s.rank - 1]; }

/// A chunk's values: a row for each channel, or for each point.
template <class T>
struct Rows {
  T* operator[](int64_t row) const { return data + row * stride; }

  T* data;
  int64_t stride;
};

template <class T>
struct SamplingPlan {
  /// Points per chunk, and the distance between two taps' arrays. Cubic volumes have 64 taps.
  static constexpr int chunk = 256, pitch = chunk + lanes<T>, most_taps = 64;
  /// A chunk is padded to a multiple of this many points.
  static constexpr int step = 4 * lanes<T>;

  SamplingPlan(const Sampling& s, bool with_slopes)
      : s(s),
        side(tap_count(s.filter)),
        taps(side * side * (s.rank == 3 ? side : 1)),
        weights(int64_t{taps} * pitch),
        with_slopes_(with_slopes) {
    for (int tap = 0; tap < taps; ++tap) {
      // A tap past the end of a short axis has weight 0, and reads the last pixel instead.
      const auto along = [&](int axis, int t) { return std::min<int64_t>(t, s.size[axis] - 1); };
      const int64_t x = along(0, tap % side), y = along(1, tap / side % side),
                    z = along(2, tap / side / side);
      tap_pixel[tap] = (z * s.size[1] + y) * s.size[0] + x;
      tap_layer[tap] = static_cast<int>(s.rank == 3 ? z : y);
    }
  }

  /// Plans `points` points, for an image whose pixels are `stride` elements apart.
  void make(const T* warp, int64_t points, int64_t stride) {
    count = points;
    padded = round_up(points, step);
    with_tap_count(s.filter, [&](auto side) {
      s.rank == 2 ? weigh<side, 2>(warp, stride) : weigh<side, 3>(warp, stride);
    });
    find_layers();
  }

  /// Only `layer` and `layers`, which is much quicker.
  void make_layers(const T* warp, int64_t points) {
    count = points;
    padded = round_up(points, step);
    split(warp);
    const Rule rule(s, s.rank - 1);
    with_tap_count(s.filter, [&](auto side) {
      for (int64_t i = 0; i < padded; i += lanes<T>) {
        store_ids(layer + i, rule.template taps<side>(load(coordinates_[s.rank - 1] + i)).start);
      }
    });
    find_layers();
  }

  const T* weight(int tap) const { return weights + int64_t{tap} * pitch; }

  /// From the dot product of each tap's pixel with the point's values, as [tap, point], to the
  /// slopes, as [axis, point].
  void find_slopes(const T* dots, T* slopes, bool add) const {
    with_tap_count(s.filter, [&](auto side) {
      s.rank == 2 ? weigh_dots<side, 2>(dots, slopes, add) : weigh_dots<side, 3>(dots, slopes, add);
    });
  }

  const Sampling& s;
  int side, taps;                 // per axis, and in all; x runs fastest
  int64_t tap_pixel[most_taps];   // from a point's first tap
  int tap_layer[most_taps];       // the same along the image's first axis, whose steps are layers
  int64_t count = 0, padded = 0;  // points, and with those that fill the last vector
  alignas(64) int64_t offset[chunk];  // of each point's first tap, in elements
  alignas(64) int32_t layer[chunk];
  Range layers{}, first_layers{};  // that any tap falls on, and any first tap
  Scratch<T> weights;

 private:
  using Rule = AxisRule<T, VectorRounding>;

  void find_layers() {
    int32_t low = layer[0], high = low;
    for (int64_t i = 0; i < count; ++i) {
      low = std::min(low, layer[i]);
      high = std::max(high, layer[i]);
    }
    first_layers = {low, int64_t{high} + 1};
    layers = {low, first_layers.end + tap_layer[taps - 1]};
  }

  void split(const T* warp) {
    for (int axis = 0; axis < s.rank; ++axis)
      std::fill_n(coordinates_[axis] + count, padded - count, T{});
    transpose(warp, s.rank, coordinates_[0], chunk, count, s.rank);
  }

  /// One vector's weights along an axis, which its slopes follow.
  template <int Side, int Rank>
  static int64_t factors_at(int64_t v, int axis) {
    return (v * Rank + axis) * 2 * Side;
  }

  template <int Side, int Rank>
  void weigh(const T* warp, int64_t stride) {
    split(warp);
    alignas(64) int32_t starts[Rank][chunk];
    Rule rules[Rank];
    for (int axis = 0; axis < Rank; ++axis) rules[axis] = Rule(s, axis);
    T* __restrict out = weights;
    const bool with_slopes = with_slopes_;
    for (int64_t i = 0, points = padded; i < points; i += lanes<T>) {
      prefetch(warp + (chunk + i) * Rank, lanes<T> * Rank);
      AxisTaps<Vec<T>, Side> along[Rank];
      PULLBACK_UNROLL
      for (int axis = 0; axis < Rank; ++axis) {
        along[axis] = rules[axis].template taps<Side>(load(coordinates_[axis] + i));
        store_ids(starts[axis] + i, along[axis].start);
        Vec<T>* factors = factors_ + factors_at<Side, Rank>(i / lanes<T>, axis);
        for (int t = 0; with_slopes && t < Side; ++t) {
          factors[t] = along[axis].weight[t];
          factors[Side + t] = along[axis].slope[t];
        }
      }
      const Vec<T>*x = along[0].weight, *y = along[1].weight, *z = along[Rank - 1].weight;
      for (int row = 0; row < (Rank == 3 ? Side * Side : Side); ++row) {
        const Vec<T> across = Rank == 3 ? y[row % Side] * z[row / Side] : y[row];
        for (int t = 0; t < Side; ++t) store(out + (row * Side + t) * pitch + i, across * x[t]);
      }
    }
    // In doubles, which are exact here, because AVX2 cannot multiply 64-bit integers.
    const auto x_step = static_cast<double>(stride),
               y_step = x_step * static_cast<double>(s.size[0]),
               z_step = y_step * static_cast<double>(s.size[1]);
    for (int64_t i = 0, points = padded; i < points; ++i) {
      double sum = 0x1p52 + starts[0][i] * x_step + starts[1][i] * y_step;
      if constexpr (Rank == 3) sum += starts[2][i] * z_step;
      offset[i] = bits_as<int64_t>(sum) - bits_as<int64_t>(0x1p52);
      layer[i] = starts[Rank - 1][i];
    }
  }

  /// Sums the taps of the first `Axes` axes. `sums[a]` takes the slope along axis a, and
  /// `sums[Axes]` takes none.
  template <int Side, int Axes>
  PULLBACK_INLINE static void fold(const Vec<T>* factors, const T*& dots, Vec<T>* sums) {
    if constexpr (Axes == 0) {
      sums[0] = load(std::exchange(dots, dots + pitch));
    } else {
      const auto add = [](Vec<T>& sum, Vec<T> weight, Vec<T> term) {
        sum = weight != 0 ? sum + weight * term : sum;
      };
      for (int a = 0; a <= Axes; ++a) sums[a] = Vec<T>{};
      for (int t = 0; t < Side; ++t) {
        Vec<T> inner[Axes];
        fold<Side, Axes - 1>(factors, dots, inner);
        const Vec<T>* here = factors + (Axes - 1) * 2 * Side + t;
        for (int a = 0; a < Axes - 1; ++a) add(sums[a], here[0], inner[a]);
        add(sums[Axes - 1], here[Side], inner[Axes - 1]);
        add(sums[Axes], here[0], inner[Axes - 1]);
      }
    }
  }

  template <int Side, int Rank>
  void weigh_dots(const T* dots, T* slopes, bool add) const {
    for (int64_t i = 0; i < padded; i += lanes<T>) {
      Vec<T> sums[Rank + 1];
      const T* next = dots + i;
      fold<Side, Rank>(factors_ + factors_at<Side, Rank>(i / lanes<T>, 0), next, sums);
      // A NaN coordinate must show even where another axis has only weights of 0.
      const Vec<T> poison = load(weight(0) + i) * 0;
      for (int a = 0; a < Rank; ++a) {
        store(slopes + a * pitch + i, sums[a] + (add ? load(slopes + a * pitch + i) : poison));
      }
    }
  }

  bool with_slopes_;
  Vec<T> factors_[chunk / lanes<T> * 3 * 2 * 4];
  alignas(64) T coordinates_[3][chunk];
};

/// The order in which a chunk's points are splatted. Neighbouring points write overlapping words,
/// and a load that overlaps part of a recent store waits for it, so they are kept `hop` apart.
template <class Body>
PULLBACK_INLINE void in_splat_order(int64_t count, int64_t hop, const Body& body) {
  for (int64_t first = 0; first < hop; ++first) {
    _Pragma("GCC unroll 4") for (int64_t i = first; i < count; i += hop) body(i);
  }
}

}  // namespace pullback::cpu
