// The taps of a chunk of sampling points: the pixels that each point reads, and their weights.
// core/taps.h has the rule for one axis. Here it is applied to whole vectors of points.
#pragma once

#include "backends/cpu/common/vector.h"
#include "core/taps.h"

namespace pullback::cpu {

/// Enough points to share the cost of starting a chunk, and few enough that their offsets and
/// weights stay in the L1 cache.
inline constexpr int64_t chunk_points = 256;

inline int64_t chunk_count(const Sampling& s) { return ceil_div(s.points, chunk_points); }
inline int64_t pixel_count(const Sampling& s) { return s.size[0] * s.size[1] * s.size[2]; }
/// A layer is one step along an image's slowest axis: a row in 2D, and a slice in 3D.
inline int64_t layer_size(const Sampling& s) { return pixel_count(s) / s.size[s.rank - 1]; }

/// A chunk's values: a row for each channel, or a row for each point.
template <class T>
struct Rows {
  T* operator[](int64_t row) const { return data + row * stride; }

  T* data;
  int64_t stride;
};

/// A point's taps form a square or cube, and are numbered with x running fastest. Tap t of point i
/// has the weight `weight(t)[i]`, and lies `tap_pixel[t]` pixels past the element `offset[i]`.
template <class T>
struct ChunkTaps {
  /// The row stride of every [tap, point] array. The extra vector keeps the rows from all falling
  /// into the same cache sets.
  static constexpr int pitch = chunk_points + lanes<T>;
  /// `AlongPoints` takes this many vectors at once, to have independent sums in flight. A chunk is
  /// padded to a multiple of that many points.
  static constexpr int unrolled_vectors = 4, unrolled_points = unrolled_vectors * lanes<T>;
  /// A cubic filter in a volume has the most taps.
  static constexpr int max_rank = 3, max_per_axis = 4;
  static constexpr int max_per_point = max_per_axis * max_per_axis * max_per_axis;

  /// `warp_gradient` needs `with_slopes`. A slope is the derivative of a weight by its coordinate.
  ChunkTaps(const Sampling& s, bool with_slopes)
      : s(s),
        per_axis(tap_count(s.filter)),
        per_point(per_axis * per_axis * (s.rank == 3 ? per_axis : 1)),
        weights(int64_t{per_point} * pitch),
        with_slopes_(with_slopes) {
    for (int tap = 0; tap < per_point; ++tap) {
      // A tap past the end of a short axis has weight 0, and reads the last pixel instead.
      const auto along = [&](int axis, int t) { return std::min<int64_t>(t, s.size[axis] - 1); };
      const int64_t x = along(0, tap % per_axis), y = along(1, tap / per_axis % per_axis),
                    z = along(2, tap / per_axis / per_axis);
      tap_pixel[tap] = (z * s.size[1] + y) * s.size[0] + x;
      tap_layer[tap] = static_cast<int>(s.rank == 3 ? z : y);
    }
  }

  /// Finds the taps of `count` points, in an image whose pixels are `pixel_stride` elements apart.
  void compute(const T* warp, int64_t count, int64_t pixel_stride) {
    load_coordinates(warp, count);
    compute_taps(warp + chunk_points * s.rank, pixel_stride);
  }
  /// The same for coordinates that are given as [axis, point].
  void compute(Rows<const T> axes, int64_t count, int64_t pixel_stride) {
    start_chunk(count);
    for (int axis = 0; axis < s.rank; ++axis) std::copy_n(axes[axis], count, coordinates_[axis]);
    compute_taps(axes[s.rank], pixel_stride);
  }

  /// Finds only `layer` and `layers`, which is much quicker.
  void compute_layers(const T* warp, int64_t count) {
    load_coordinates(warp, count);
    const Rule rule(s, s.rank - 1);
    with_tap_count(s.filter, [&](auto side) {
      for (int64_t i = 0; i < padded_points; i += lanes<T>) {
        store_as_int32(layer + i,
                       rule.template taps<side>(load(coordinates_[s.rank - 1] + i)).start);
      }
    });
    find_layer_ranges();
  }

  const T* weight(int tap) const { return weights + int64_t{tap} * pitch; }

  /// The gradient by each coordinate, as [axis, point]. `dots` is [tap, point], and holds the dot
  /// product over channels of each tap's pixel with the point's values.
  void warp_gradient(const T* dots, T* gradient, bool accumulate) const {
    with_tap_count(s.filter, [&](auto side) {
      if (s.rank == 2) return weigh_dots<side, 2>(dots, gradient, accumulate);
      weigh_dots<side, 3>(dots, gradient, accumulate);
    });
  }

  /// The same, for a caller that knows the filter's taps per axis and the rank.
  template <int Side, int Rank>
  void weigh_dots(const T* dots, T* gradient, bool accumulate) const {
    for (int64_t i = 0; i < padded_points; i += lanes<T>) {
      Vec<T> sums[Rank + 1];
      const T* next = dots + i;
      sum_taps<Side, Rank>(factors_ + factors_at<Side, Rank>(i / lanes<T>, 0), next, sums);
      // A NaN coordinate must show even where another axis has only weights of 0.
      const Vec<T> zero_or_nan = load(weight(0) + i) * 0;
      for (int a = 0; a < Rank; ++a) {
        T* out = gradient + a * pitch + i;
        store(out, sums[a] + (accumulate ? load(out) : zero_or_nan));
      }
    }
  }

  const Sampling& s;
  int per_axis, per_point;           // the numbers of taps
  int64_t tap_pixel[max_per_point];  // each tap's distance from the first, in pixels
  int tap_layer[max_per_point];      // the same in layers
  int64_t points = 0, padded_points = 0;
  alignas(64) int64_t offset[chunk_points];  // of each point's first tap, in elements
  alignas(64) int32_t layer[chunk_points];   // of each point's first tap
  Range layers{};                            // that any tap falls on
  Range first_tap_layers{};                  // that any point's first tap falls on
  Scratch<T> weights;

 private:
  using Rule = AxisRule<T, VectorRounding>;

  void find_layer_ranges() {
    int32_t low = layer[0], high = low;
    for (int64_t i = 0; i < points; ++i) {
      low = std::min(low, layer[i]);
      high = std::max(high, layer[i]);
    }
    first_tap_layers = {low, int64_t{high} + 1};
    layers = {low, first_tap_layers.end + tap_layer[per_point - 1]};
  }

  /// Sets the number of points, and pads their coordinates with zeros.
  void start_chunk(int64_t count) {
    points = count;
    padded_points = round_up(count, unrolled_points);
    for (int axis = 0; axis < s.rank; ++axis) {
      std::fill_n(coordinates_[axis] + points, padded_points - points, T{});
    }
  }

  /// Transposes the warp from [point, axis] to [axis, point].
  void load_coordinates(const T* warp, int64_t count) {
    start_chunk(count);
    transpose(warp, s.rank, coordinates_[0], chunk_points, points, s.rank);
  }

  /// `upcoming` is the next chunk's coordinates, to prefetch.
  void compute_taps(const T* upcoming, int64_t pixel_stride) {
    with_tap_count(s.filter, [&](auto side) {
      if (s.rank == 2) return compute_weights<side, 2>(upcoming, pixel_stride);
      compute_weights<side, 3>(upcoming, pixel_stride);
    });
    find_layer_ranges();
  }

  /// Where `factors_` holds the `Side` weights, and then the `Side` slopes, of one vector of points
  /// along one axis.
  template <int Side, int Rank>
  static int64_t factors_at(int64_t vector, int axis) {
    return (vector * Rank + axis) * 2 * Side;
  }

  /// A tap's weight is the product of one weight along each axis. `Side` is `per_axis`.
  template <int Side, int Rank>
  void compute_weights(const T* upcoming, int64_t pixel_stride) {
    alignas(64) int32_t starts[Rank][chunk_points];
    Rule rules[Rank];
    for (int axis = 0; axis < Rank; ++axis) rules[axis] = Rule(s, axis);
    // Members are copied to locals, or the compiler would load them again after every store.
    T* __restrict out = weights;
    const bool with_slopes = with_slopes_;
    for (int64_t i = 0, end = padded_points; i < end; i += lanes<T>) {
      prefetch(upcoming + i * Rank, lanes<T> * Rank);
      AxisTaps<Vec<T>, Side> along[Rank];
      PULLBACK_UNROLL
      for (int axis = 0; axis < Rank; ++axis) {
        along[axis] = rules[axis].template taps<Side>(load(coordinates_[axis] + i));
        store_as_int32(starts[axis] + i, along[axis].start);
        Vec<T>* factors = factors_ + factors_at<Side, Rank>(i / lanes<T>, axis);
        for (int t = 0; with_slopes && t < Side; ++t) {
          factors[t] = along[axis].weight[t];
          factors[Side + t] = along[axis].slope[t];
        }
      }
      const Vec<T>*x = along[0].weight, *y = along[1].weight, *z = along[Rank - 1].weight;
      for (int row = 0; row < (Rank == 3 ? Side * Side : Side); ++row) {
        const Vec<T> row_weight = Rank == 3 ? y[row % Side] * z[row / Side] : y[row];
        for (int t = 0; t < Side; ++t) store(out + (row * Side + t) * pitch + i, row_weight * x[t]);
      }
    }

    // AVX2 can neither multiply 64-bit integers nor convert to them. So offsets are summed in
    // doubles, exactly, on top of 2^52, which leaves the integer in the low bits of the double.
    constexpr double integer_bias = 0x1p52;
    const auto x_step = static_cast<double>(pixel_stride),
               y_step = x_step * static_cast<double>(s.size[0]),
               z_step = y_step * static_cast<double>(s.size[1]);
    for (int64_t i = 0, end = padded_points; i < end; ++i) {
      double sum = integer_bias + starts[0][i] * x_step + starts[1][i] * y_step;
      if constexpr (Rank == 3) sum += starts[2][i] * z_step;
      offset[i] = bits_as<int64_t>(sum) - bits_as<int64_t>(integer_bias);
      layer[i] = starts[Rank - 1][i];
    }
  }

  /// Sums `dots` over the taps of the first `Axes` axes, and advances past them. `sums[Axes]` uses
  /// the weights of every axis. `sums[a]` uses slopes in place of weights along axis a, so it is
  /// the derivative of that sum by coordinate a.
  template <int Side, int Axes>
  PULLBACK_INLINE static void sum_taps(const Vec<T>* factors, const T*& dots, Vec<T>* sums) {
    if constexpr (Axes == 0) {
      sums[0] = load(std::exchange(dots, dots + pitch));
    } else {
      // A factor of 0 adds nothing, even if its pixel holds inf.
      const auto add = [](Vec<T>& sum, Vec<T> factor, Vec<T> term) {
        sum = factor != 0 ? sum + factor * term : sum;
      };
      for (int a = 0; a <= Axes; ++a) sums[a] = Vec<T>{};
      for (int t = 0; t < Side; ++t) {
        Vec<T> inner[Axes];
        sum_taps<Side, Axes - 1>(factors, dots, inner);
        const Vec<T>*weight = factors + (Axes - 1) * 2 * Side + t, *slope = weight + Side;
        for (int a = 0; a < Axes - 1; ++a) add(sums[a], *weight, inner[a]);
        add(sums[Axes - 1], *slope, inner[Axes - 1]);
        add(sums[Axes], *weight, inner[Axes - 1]);
      }
    }
  }

  bool with_slopes_;
  Vec<T> factors_[chunk_points / lanes<T> * max_rank * 2 * max_per_axis];
  alignas(64) T coordinates_[max_rank][chunk_points];
};

/// Neighbouring points add to overlapping memory, and a load that partly overlaps a recent store
/// must wait for it. Points this far apart do not overlap, unless the warp shrinks the image a lot.
inline constexpr int64_t overlap_free_hop = 8;

/// Calls `body(i)` for each point, in the order 0, hop, 2 hop, ..., 1, 1 + hop, and so on.
template <class Body>
PULLBACK_INLINE void in_splat_order(int64_t count, int64_t hop, const Body& body) {
  for (int64_t first = 0; first < hop; ++first) {
    _Pragma("GCC unroll 4") for (int64_t i = first; i < count; i += hop) body(i);
  }
}

}  // namespace pullback::cpu
