// The kernel of correlation and its gradients.
#pragma once

#include "core/kernels/views.h"

namespace pullback::kernel {

/// One axis of a correlation. Position i is pixel `origin + i * stride` of the first image, and
/// shift q moves the second image by `first_shift + q * shift_step`. Both steps are positive.
struct Shifts {
  int64_t size;  // the images' length along this axis
  int64_t positions, origin, stride;
  int64_t count, first_shift, shift_step;  // `count` is the number of shifts
};

/// A product (see `ProductArrays`) of two images a and b, [batch, channels, y.size, x.size], with
/// zeros outside them. At position (i, j), which is the pixel (r, s):
///
///   cost[n, u, v, i, j] = scale * the sum over c of
///                         a[n, c, r, s] * b[n, c, r + shift u, s + shift v]
///
/// The output, [batch, y.count, x.count, window_y.out, window_x.out], is the sum of `cost` over
/// each window of positions. Without `has_windows` it is `cost` itself. With `channels_last`, the
/// images are [n, r, s, c] and the output is [n, i, j, u, v].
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
