// Loops over a sliding window on one axis: from an output to its inputs, and the reverse.
#pragma once

#include "backends/cuda/common/launch.cuh"

namespace pullback::cuda {

/// Calls `body(input)` for each input in the window of `output`, in rising order, without padding.
template <class Body>
__device__ void for_each_input(const Window& w, int64_t output, const Body& body) {
  const int64_t first = output * w.stride - w.padding;
  const Range taps = inside(first, w.dilation, w.taps, w.in);
#pragma unroll 1
  for (int64_t tap = taps.begin; tap < taps.end; ++tap) body(first + tap * w.dilation);
}

/// Calls `body(output, tap)` for each output whose window has a tap on `input`.
template <class Body>
__device__ void for_each_output(const Window& w, int64_t input, const Body& body) {
  const int64_t last_tap = (w.taps - 1) * w.dilation, padded = input + w.padding;
  // These windows start at or before the input, and end at or after it.
  const Range outputs = inside(last_tap - padded, w.stride, w.out, last_tap + 1);
#pragma unroll 1
  for (int64_t output = outputs.begin; output < outputs.end; ++output) {
    const int64_t distance = padded - output * w.stride;
    const int64_t tap = w.dilation == 1 ? distance : distance / w.dilation;
    if (tap * w.dilation == distance) body(output, tap);
  }
}

}  // namespace pullback::cuda
