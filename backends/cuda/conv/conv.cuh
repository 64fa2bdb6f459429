// What the two ways of computing a convolution share: loops over a window's taps, with no division.
#pragma once

#include "backends/cuda/common/launch.cuh"
#include "core/kernels/conv.h"

namespace pullback::cuda {

/// Computes a convolution with a thread for each result, or several for each weight's gradient.
void convolve_directly(const Conv& k);

/// The windows of all three axes. A pixel is an offset in one channel of the image, a position is
/// one in a channel of the output, and a tap is one in a window.
struct Windows {
  Windows(const Window& z, const Window& y, const Window& x)
      : z(z),
        y(y),
        x(x),
        pixels(z.in * y.in * x.in),
        positions(z.out * y.out * x.out),
        taps(z.taps * y.taps * x.taps),
        strides_{FastDivisor(z.stride), FastDivisor(y.stride), FastDivisor(x.stride)} {}

  static constexpr int64_t outside = -1;

  /// The pixel that a tap of the window at (d, i, j) reads, or `outside`.
  __device__ int64_t pixel(int64_t d, int64_t i, int64_t j, int64_t tap_z, int64_t tap_y,
                           int64_t tap_x) const {
    const int64_t slice = d * z.stride - z.padding + tap_z * z.dilation;
    const int64_t row = i * y.stride - y.padding + tap_y * y.dilation;
    const int64_t column = j * x.stride - x.padding + tap_x * x.dilation;
    const bool exists = in_bounds(slice, z.in) && in_bounds(row, y.in) && in_bounds(column, x.in);
    return exists ? (slice * y.in + row) * x.in + column : outside;
  }

  /// Calls `body(tap, pixel or outside)` for each tap of the window at (d, i, j).
  template <class Body>
  __device__ void for_each_tap(int64_t d, int64_t i, int64_t j, const Body& body) const {
    int64_t tap = 0;
    for (int64_t tap_z = 0; tap_z < z.taps; ++tap_z) {
      for (int64_t tap_y = 0; tap_y < y.taps; ++tap_y) {
        for (int64_t tap_x = 0; tap_x < x.taps; ++tap_x) {
          body(tap++, pixel(d, i, j, tap_z, tap_y, tap_x));
        }
      }
    }
  }

  /// Calls `body(tap, position)` for each window that has a tap on the pixel.
  template <class Body>
  __device__ void for_each_reader(int64_t slice, int64_t row, int64_t column,
                                  const Body& body) const {
    readers_along(z, strides_[0], slice, [&](int64_t tap_z, int64_t d) {
      readers_along(y, strides_[1], row, [&](int64_t tap_y, int64_t i) {
        readers_along(x, strides_[2], column, [&](int64_t tap_x, int64_t j) {
          body((tap_z * y.taps + tap_y) * x.taps + tap_x, (d * y.out + i) * x.out + j);
        });
      });
    });
  }

  Window z, y, x;
  int64_t pixels, positions, taps;  // how many there are of each

 private:
  template <class Body>
  __device__ static void readers_along(const Window& w, const FastDivisor& stride, int64_t input,
                                       const Body& body) {
#pragma unroll 1
    for (int64_t tap = 0; tap < w.taps; ++tap) {
      int64_t output = input + w.padding - tap * w.dilation;
      if (output < 0) return;
      if (stride.divide_in_place(output) == 0 && output < w.out) body(tap, output);
    }
  }

  FastDivisor strides_[3];
};

}  // namespace pullback::cuda
