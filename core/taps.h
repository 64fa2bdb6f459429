// From a sampling coordinate to its taps, which are the pixels that it reads, and their weights.
// The CPU and the GPU share this code.
//
// Every filter and boundary rule gives the same form: along each axis, `Taps` neighbouring pixels
// that start inside the image. A tap that falls outside is dropped here, or its weight is moved to
// the pixel that stands in for it, so the kernels have no bounds to test. `V` is float, double or a
// vector of either, so the code selects with `?:` and never branches on a V.
#pragma once

#include "core/elements.h"
#include "core/kernels/sampling.h"

namespace pullback::kernel {

PULLBACK_INLINE constexpr int tap_count(Filter filter) {
  return filter == Filter::nearest ? 1 : filter == Filter::linear ? 2 : 4;
}

/// Calls `body` with the tap count as a compile-time constant.
template <class Body>
void with_tap_count(Filter filter, Body&& body) {
  if (filter == Filter::nearest) return body(std::integral_constant<int, 1>{});
  if (filter == Filter::linear) return body(std::integral_constant<int, 2>{});
  body(std::integral_constant<int, 4>{});
}

/// The weight of tap t, from 0 to 3, in Keys' cubic convolution with a = -0.75, as in PyTorch. It
/// is a polynomial in the fraction f by which the point lies past tap 1, differentiated `order`
/// times.
template <class T, class V>
PULLBACK_INLINE V cubic_weight(int t, int order, V f) {
  const T c3 = t == 0 ? T(-0.75) : t == 1 ? T(1.25) : t == 2 ? T(-1.25) : T(0.75);
  const T c2 = t == 0 ? T(1.5) : t == 1 ? T(-2.25) : t == 2 ? T(1.5) : T(-0.75);
  const T c1 = t == 0 ? T(-0.75) : t == 2 ? T(0.75) : T(0);
  if (order == 0) return ((c3 * f + c2) * f + c1) * f + T(t == 1);
  if (order == 1) return (3 * c3 * f + 2 * c2) * f + c1;
  if (order == 2) return 6 * c3 * f + 2 * c2;
  return V{} + (order == 3 ? 6 * c3 : T(0));
}

template <class V, int Taps>
struct AxisTaps {
  /// The first tap: a whole number in [0, max(size - Taps, 0)]. On an axis shorter than `Taps` the
  /// taps past its end have weight 0 (or NaN), and must not be read.
  V start;
  /// The weights at the requested order, and their derivatives by the coordinate. All are NaN for a
  /// NaN coordinate.
  V weight[Taps], slope[Taps];
};

/// Rounding for plain numbers. A back end that passes vectors brings its own.
struct ScalarRounding {
  template <class T>
  PULLBACK_INLINE static bool all_between(T x, T low, T high) {
    return x > low && x < high;
  }
  template <class T>
  PULLBACK_INLINE static T down(T x) {
    return std::floor(x);
  }
  template <class T>
  PULLBACK_INLINE static T nearest(T x) {
    return std::rint(x);
  }
};

/// Finds taps along one axis of a Sampling, whose elements have the type T.
template <class T, class Rounding = ScalarRounding>
class AxisRule {
 public:
  AxisRule() = default;
  PULLBACK_INLINE AxisRule(const Sampling& s, int axis)
      : out_of_bounds_(s.out_of_bounds),
        order_(s.order[axis]),
        in_pixels_(s.coordinates == CoordinateSystem::pixels),
        like_resampler_(in_pixels_ || s.coordinates == CoordinateSystem::fractions) {
    last_ = static_cast<T>(s.size[axis] - 1);
    low_ = in_pixels_ || s.coordinates == CoordinateSystem::centres ? T(0) : T(-0.5);
    span_ = last_ - 2 * low_;
    shift_ = like_resampler_ ? T(0) : T(1);
    scale_ = in_pixels_ ? T(1) : span_ / (1 + shift_);
  }

  template <int Taps, class V>
  PULLBACK_INLINE AxisTaps<V, Taps> taps(V coordinate) const {
    const V zero{};
    if constexpr (Taps > 1) {
      // Away from the ends no boundary rule applies, and most points are there.
      constexpr T margin = Taps == 4 ? 1 : 0;
      const V x = in_pixels_ ? coordinate : (coordinate + shift_) * scale_ + low_;
      if (order_ == 0 && Rounding::all_between(x, zero + margin, zero + (last_ - margin))) {
        return interior_taps<Taps>(x);
      }
    }
    V x = to_pixels(coordinate);
    // A NaN coordinate, or an infinite one under reflection, names no pixel. It is replaced by 0
    // here, and its weights are made NaN at the end.
    const V zero_or_nan = out_of_bounds_ == OutOfBounds::reflection ? x - x : (x == x ? zero : x);
    x = zero_or_nan == 0 ? x : zero;

    V rate = zero + scale_;  // pixels per unit of the coordinate
    AxisTaps<V, Taps> result;
    if constexpr (Taps == 4) {
      result = cubic(x, rate);
    } else {
      if (out_of_bounds_ == OutOfBounds::reflection) {
        x = nearest_period(x);
        // In a mirror image, the position falls as the coordinate rises.
        rate = (x >= low_ && x < low_ + span_) || x < low_ - span_ ? rate : -rate;
        x = mirror(x);
      }
      if (out_of_bounds_ == OutOfBounds::border || out_of_bounds_ == OutOfBounds::reflection) {
        // On the first pixel resampler takes the right-hand slope, and PyTorch takes 0.
        rate = (like_resampler_ ? x >= 0 : x > 0) && x < last_ ? rate : zero;
        x = clamp(x, 0, last_);
      }
      if constexpr (Taps == 2) {
        result = linear(x, rate);
      } else {
        const V pixel = Rounding::nearest(clamp(x, -1, last_ + 1));
        result.start = clamp(pixel, 0, last_);
        result.weight[0] = pixel == result.start ? zero + T(order_ == 0) : zero;
        result.slope[0] = zero;
      }
    }
    for (int t = 0; t < Taps; ++t) {
      result.weight[t] += zero_or_nan;
      result.slope[t] += zero_or_nan;
    }
    return result;
  }

 private:
  template <class V>
  PULLBACK_INLINE static V clamp(V x, T low, T high) {
    const V raised = x < low ? V{} + low : x;
    return raised > high ? V{} + high : raised;
  }

  /// Finite coordinates stay finite, and infinite ones stay infinite even where the scale is 0.
  template <class V>
  PULLBACK_INLINE V to_pixels(V coordinate) const {
    if (in_pixels_) return coordinate;
    constexpr T far_outside = 1e28;  // times any image's size, this is still a finite float32
    const V x = (clamp(coordinate, -far_outside, far_outside) + shift_) * scale_ + low_;
    return coordinate - coordinate == 0 ? x : coordinate;
  }

  /// Moves x by whole periods of the reflection to within one span of 0.
  template <class V>
  PULLBACK_INLINE V nearest_period(V x) const {
    if (span_ == 0) return V{};
    return clamp(x - 2 * span_ * Rounding::nearest(x / (2 * span_)), -span_, span_);
  }

  /// Reflects at the low end of the axis, then at the high end.
  template <class V>
  PULLBACK_INLINE V mirror(V x) const {
    x = x < low_ ? 2 * low_ - x : x;
    return x > low_ + span_ ? 2 * (low_ + span_) - x : x;
  }

  /// For a position x, in pixels, whose taps are all inside the image.
  template <int Taps, class V>
  PULLBACK_INLINE AxisTaps<V, Taps> interior_taps(V x) const {
    const V left = Rounding::down(x), fraction = x - left;
    if constexpr (Taps == 2) {
      return {left, {1 - fraction, fraction}, {V{} - scale_, V{} + scale_}};
    } else {
      AxisTaps<V, 4> result{left - 1, {}, {}};
      for (int t = 0; t < 4; ++t) {
        result.weight[t] = cubic_weight<T>(t, 0, fraction);
        result.slope[t] = scale_ * cubic_weight<T>(t, 1, fraction);
      }
      return result;
    }
  }

  template <class V>
  PULLBACK_INLINE AxisTaps<V, 2> linear(V x, V rate) const {
    const V zero{};
    // Points that read nothing move to where both their taps are outside.
    if (out_of_bounds_ == OutOfBounds::interior) x = x >= 0 && x < last_ ? x : zero - 2;
    if (out_of_bounds_ == OutOfBounds::zeros && like_resampler_) x = x > -1 ? x : zero - 2;
    x = clamp(x, -2, last_ + 1);
    const V left = Rounding::down(x), fraction = x - left;

    AxisTaps<V, 2> result;
    result.start = clamp(left, 0, last_ > 0 ? last_ - 1 : 0);
    for (int t = 0; t < 2; ++t) {
      const V pixel = result.start + T(t);
      const auto by_tap = [&](V if_left, V if_right) {
        if (t > last_) return zero;
        return pixel == left ? if_left : pixel == left + 1 ? if_right : zero;
      };
      const V first = by_tap(-rate, rate);
      result.weight[t] = order_ == 0 ? by_tap(1 - fraction, fraction) : order_ == 1 ? first : zero;
      result.slope[t] = order_ == 0 ? first : zero;
    }
    return result;
  }

  /// Here the boundary rule applies to each tap, not to the coordinate. A tap that it drops is
  /// given the pixel -1, and taps that it moves to one pixel add up their weights.
  template <class V>
  PULLBACK_INLINE AxisTaps<V, 4> cubic(V x, V rate) const {
    const V zero{};
    x = out_of_bounds_ == OutOfBounds::reflection ? nearest_period(x) : clamp(x, -3, last_ + 3);
    const V left = Rounding::down(x), fraction = x - left;
    V chain_factor = zero + 1;
    for (int i = 0; i < order_; ++i) chain_factor *= rate;

    V pixels[4], lowest = zero + last_;
    for (int t = 0; t < 4; ++t) {
      V pixel = left + T(t - 1);
      if (out_of_bounds_ == OutOfBounds::reflection) pixel = mirror(nearest_period(pixel));
      const V clamped = clamp(pixel, 0, last_);
      lowest = clamped < lowest ? clamped : lowest;
      pixels[t] =
          out_of_bounds_ != OutOfBounds::zeros ? clamped : (pixel == clamped ? pixel : zero - 1);
    }

    AxisTaps<V, 4> result{clamp(lowest, 0, last_ > 3 ? last_ - 3 : 0), {}, {}};
    for (int t = 0; t < 4; ++t) {
      const V weight = chain_factor * cubic_weight<T>(t, order_, fraction);
      const V slope = chain_factor * rate * cubic_weight<T>(t, order_ + 1, fraction);
      for (int slot = 0; slot < 4; ++slot) {
        const auto lands_here = pixels[t] == result.start + T(slot);
        result.weight[slot] += lands_here ? weight : zero;
        result.slope[slot] += lands_here ? slope : zero;
      }
    }
    return result;
  }

  OutOfBounds out_of_bounds_;
  int order_;
  bool in_pixels_;
  bool like_resampler_;  // whether slopes exactly on an edge are resampler's, and not PyTorch's
  T last_;               // the index of the last pixel
  T low_, span_;  // the image's ends, where a reflection has its mirrors, are low and low + span
  T shift_;       // what brings the coordinate of the low end to 0
  T scale_;       // pixels per unit of the coordinate
};

}  // namespace pullback::kernel
