// The kernel of correlation and its gradients.
#pragma once

#include "core/kernels/views.h"

namespace pullback::kernel {

/// One axis of a correlation: position i is pixel `origin + i * stride` of the first image, and
/// shift q moves the second by `first_shift + q * shift_step`. Both steps are positive.
struct Shifts {
  int64_t size, positions, origin, stride;
  int64_t count, first_shift, shift_step;
};

/// `scale` times the sum of a[n, c, y, x] * b[n, c, y + shift u, x + shift v] * volume[n, u, v, i,
/// j] where (y, x) is position (i, j), with zeros outside the images. With `channels_last` the
/// arrays are [n, y, x, c] and [n, i, j, u, v]. The volume that is given or written holds the sums
/// of that one over windows of positions, which are single positions if neither has several taps.
struct Correlate {
  ProductArrays arrays;
  int64_t batch, channels;
  bool channels_last;
  Shifts y, x;
  Window window_y, window_x;
  double scale;

  bool has_windows() const { return window_y.taps > 1 || window_x.taps > 1; }
};

#define PULLBACK_CORRELATION_KERNELS(X) X(Correlate)

}  // namespace pullback::kernel
