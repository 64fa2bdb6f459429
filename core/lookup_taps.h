// The taps of lookups, for the CPU and the GPU. As in core/taps.h, `V` is T or a vector of T.
//
// The points of a window lie whole cells apart, so they share one fraction, and neighbours share
// taps. K x K points read only (K + 1) x (K + 1) cells. A kernel therefore takes one dot product
// for each of those cells, and blends the dot products instead of the channels.
#pragma once

#include "core/kernels/lookup.h"
#include "core/taps.h"

namespace pullback::kernel {

/// How a `PointLookup` reads one level.
inline Sampling level_sampling(const PointLookup& k, const Level& level) {
  return {.dtype = k.dtype,
          .rank = 2,
          .channels = k.channels,
          .size = {level.width, level.height, 1},
          .order = {k.order[0], k.order[1], 0},
          .channels_last = true,
          .filter = Filter::linear,
          .out_of_bounds = OutOfBounds::zeros,
          .coordinates = k.coordinates};
}

/// A product in which a weight of 0 gives 0, even if the value is inf.
template <class V>
PULLBACK_INLINE V weighted(V weight, V value) {
  return weight != 0 ? weight * value : V{};
}

/// What the windows of one level of a `WindowLookup` have in common.
template <class T>
struct WindowLevel : Level {
  WindowLevel(const WindowLookup& k, int number)
      : Level(k.levels[number]),
        radius(static_cast<int>(k.radius)),
        columns(2 * radius + 2),
        rows(k.along_rows ? 1 : columns),
        rate(std::ldexp(T{1}, -number)),
        scale(static_cast<T>(k.scale)) {}

  PULLBACK_INLINE int axes() const { return rows == 1 ? 1 : 2; }
  PULLBACK_INLINE int64_t window_cells() const { return int64_t{rows} * columns; }
  /// The place of point (i, j) among a window's weights, where i counts along x.
  PULLBACK_INLINE int64_t point(int i, int j) const {
    return rows == 1 ? i : int64_t{i} * (rows - 1) + j;
  }
  PULLBACK_INLINE int64_t window_points() const { return point(columns - 1, 0); }

  int radius;
  int columns, rows;  // of the cells that a window reads
  T rate;             // cells per unit of a coordinate
  T scale;
};

/// One axis of a window. It follows `AxisRule` for pixel coordinates with zeros outside.
template <class T, class V = T, class Rounding = ScalarRounding>
struct WindowAxis {
  PULLBACK_INLINE WindowAxis(const WindowLevel<T>& level, int64_t size, V centre)
      : rate(level.rate) {
    // A window that is further out than this, or NaN, reads nothing, as it does here.
    const V low = V{} - static_cast<T>(level.radius + 2);
    const V high = V{} + static_cast<T>(size + level.radius + 1);
    const V x = centre * rate, raised = x > low ? x : low, near = raised < high ? raised : high;
    const V left = Rounding::down(near);
    first = left - static_cast<T>(level.radius);
    fraction = near - left;
    zero_or_nan = x == x ? V{} : x;
  }

  /// The weight with which a point reads cell `first + point + tap`, differentiated `order` times.
  PULLBACK_INLINE V weight(int order, int point, int tap) const {
    if (order == 0) return tap == 0 ? 1 - fraction : fraction;
    if (order > 1) return V{};
    // A point at exactly -1 is outside, and so has no slope.
    const V slope = V{} + (tap == 0 ? -rate : rate);
    return first + static_cast<T>(point) == -1 && fraction == 0 ? V{} : slope;
  }

  V first;  // a whole number from -columns to size + 1
  V fraction, zero_or_nan;
  T rate;
};

/// One query's window, or a vector of them. For a window along a row, y is 0.
template <class T, class V = T, class Rounding = ScalarRounding>
struct WindowTaps {
  PULLBACK_INLINE WindowTaps(const WindowLevel<T>& level, V centre_x, V centre_y)
      : level(level), x(level, level.width, centre_x), y(level, level.height, centre_y) {}

  PULLBACK_INLINE V zero_or_nan() const { return x.zero_or_nan + y.zero_or_nan; }

  /// From cells to points. It calls `emit(point, value)` for each point of column i, given
  /// `cell(row * columns + column)`, which is 0 outside the image.
  template <class Cell, class Emit>
  PULLBACK_INLINE void blend(int order_x, int order_y, int i, const Cell& cell,
                             const Emit& emit) const {
    const V left = level.scale * x.weight(order_x, i, 0);
    const V right = level.scale * x.weight(order_x, i, 1), spoiled = zero_or_nan();
    const auto along_x = [&](int64_t row) {
      const int64_t at = row * level.columns + i;
      return weighted(left, cell(at)) + weighted(right, cell(at + 1));
    };
    V above = along_x(0);
    if (level.rows == 1) return emit(i, above + spoiled);
    for (int j = 0; j + 1 < level.rows; ++j) {
      const V below = along_x(j + 1);
      emit(level.point(i, j), weighted(y.weight(order_y, j, 0), above) +
                                  weighted(y.weight(order_y, j, 1), below) + spoiled);
      above = below;
    }
  }

  /// The transpose of `blend`. It calls `emit(cell, value)` for each cell of one column, given
  /// `weight(point)`.
  template <class Weight, class Emit>
  PULLBACK_INLINE void spread(int order_x, int order_y, int column, const Weight& weight,
                              const Emit& emit) const {
    // The column is the left tap of point i, and the right tap of the point before it.
    const bool is_first = column == 0, is_last = column == level.columns - 1;
    const int i = is_last ? column - 1 : column, before = is_first ? 0 : column - 1;
    const V left = is_last ? V{} : level.scale * x.weight(order_x, i, 0);
    const V right = is_first ? V{} : level.scale * x.weight(order_x, before, 1);
    const auto along_x = [&](int j) {
      return weighted(left, weight(level.point(i, j))) +
             weighted(right, weight(level.point(before, j)));
    };
    if (level.rows == 1) return emit(column, along_x(0));
    V from_above{};
    int64_t at = column;
    for (int j = 0; j + 1 < level.rows; ++j, at += level.columns) {
      const V value = along_x(j);
      emit(at, from_above + weighted(y.weight(order_y, j, 0), value));
      from_above = weighted(y.weight(order_y, j, 1), value);
    }
    emit(at, from_above);
  }

  /// The derivative of the sum of `weight` times `blend` by one coordinate of the centre.
  template <class Cell, class Weight>
  PULLBACK_INLINE V slope(int order_x, int order_y, int axis, const Cell& cell,
                          const Weight& weight) const {
    V sum{};
    for (int i = 0; i + 1 < level.columns; ++i) {
      blend(order_x + 1 - axis, order_y + axis, i, cell,
            [&](int64_t point, V value) { sum += weighted(value, weight(point)); });
    }
    return sum;
  }

  WindowLevel<T> level;
  WindowAxis<T, V, Rounding> x, y;
};

}  // namespace pullback::kernel
