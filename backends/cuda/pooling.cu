// Sums and maxima over sliding windows. A thread computes one result, so none needs atomics.
#include "backends/cuda/common/launch.cuh"
#include "core/kernels/pooling.h"

namespace pullback::cuda {
namespace {

/// Calls `body(input)` for each input in the window of `output`, in rising order, without padding.
template <class Body>
__device__ void for_each_input(const Window& w, int64_t output, const Body& body) {
  const int64_t first = output * w.stride - w.padding;
  const Range taps = inside(first, w.dilation, w.taps, w.in);
#pragma unroll 1
  for (int64_t tap = taps.begin; tap < taps.end; ++tap) body(first + tap * w.dilation);
}

/// Calls `body(output)` for each output whose window has a tap on `input`.
template <class Body>
__device__ void for_each_output(const Window& w, int64_t input, const Body& body) {
  const int64_t last_tap = (w.taps - 1) * w.dilation, padded = input + w.padding;
  // These windows start at or before the input, and end at or after it.
  const Range outputs = inside(last_tap - padded, w.stride, w.out, last_tap + 1);
#pragma unroll 1
  for (int64_t output = outputs.begin; output < outputs.end; ++output) {
    if (w.dilation == 1 || (padded - output * w.stride) % w.dilation == 0) body(output);
  }
}

template <class T>
__global__ void box_sum(BoxSum k, IndexSpace<4> outputs) {
  for (const int64_t item : grid_stride(outputs.size)) {
    const auto [o, i, j, inner] = outputs.unravel(item).at;
    const T* plane = as<T>(k.in) + o * k.y.in * k.x.in * k.inner + inner;
    const int64_t column = j;  // not every compiler lets a lambda capture a structured binding
    double sum = 0;
    for_each_input(k.y, i, [&](int64_t y) {
      for_each_input(k.x, column, [&](int64_t x) { sum += plane[(y * k.x.in + x) * k.inner]; });
    });
    as<T>(k.out)[item] = static_cast<T>(sum * k.scale);
  }
}

template <class T>
__global__ void box_sum_transposed(BoxSum k, IndexSpace<4> inputs) {
  for (const int64_t item : grid_stride(inputs.size)) {
    const auto [o, y, x, inner] = inputs.unravel(item).at;
    const T* plane = as<T>(k.in) + o * k.y.out * k.x.out * k.inner + inner;
    const int64_t column = x;
    double sum = 0;
    for_each_output(k.y, y, [&](int64_t i) {
      for_each_output(k.x, column, [&](int64_t j) { sum += plane[(i * k.x.out + j) * k.inner]; });
    });
    as<T>(k.out)[item] = static_cast<T>(sum * k.scale);
  }
}

template <class T>
__global__ void window_max(WindowMax k, IndexSpace<4> outputs) {
  for (const int64_t item : grid_stride(outputs.size)) {
    const auto [o, d, i, j] = outputs.unravel(item).at;
    const T* plane = as<T>(k.in) + o * k.z.in * k.y.in * k.x.in;
    const int64_t row = i, column = j;
    T best = 0;
    int64_t argmax = -1;
    for_each_input(k.z, d, [&](int64_t z) {
      for_each_input(k.y, row, [&](int64_t y) {
        for_each_input(k.x, column, [&](int64_t x) {
          const int64_t pixel = (z * k.y.in + y) * k.x.in + x;
          if (argmax >= 0 && !beats(plane[pixel], best)) return;
          best = plane[pixel];
          argmax = pixel;
        });
      });
    });
    as<T>(k.out)[item] = best;
    k.winner[item] = static_cast<int32_t>(argmax);
  }
}

void box_sum_directly(const BoxSum& k) {
  const IndexSpace<4> results(k.outer, k.transposed ? k.y.in : k.y.out,
                              k.transposed ? k.x.in : k.x.out, k.inner);
  with_float(k.dtype, [&]<class T>(T) {
    launch_kernel(k.transposed ? box_sum_transposed<T> : box_sum<T>, grid_for(results.size), k,
                  results);
  });
}

/// Sums along y and then along x, or for the transpose, in the reverse order.
void box_sum_separably(const BoxSum& k) {
  const auto identity = [](int64_t length) {
    return Window{.in = length, .out = length, .taps = 1, .stride = 1, .padding = 0, .dilation = 1};
  };
  BoxSum along_y = k, along_x = k;
  along_y.x = identity(k.x.in);
  along_x.y = identity(k.y.out);
  along_x.scale = 1;
  Array between = Array::empty({k.outer, k.y.out, k.x.in, k.inner}, k.dtype, current_device());
  BoxSum& first = k.transposed ? along_x : along_y;
  BoxSum& second = k.transposed ? along_y : along_x;
  second.in = first.out = between.mutable_data();
  box_sum_directly(first);
  box_sum_directly(second);
}

}  // namespace

void run(const BoxSum& k) {
  // Two passes cost a scratch array, but a thread then adds the taps of one axis, not of both.
  constexpr int64_t max_direct_taps = 256;
  const bool is_large = k.y.taps > 1 && k.x.taps > 1 && k.y.taps * k.x.taps > max_direct_taps;
  is_large ? box_sum_separably(k) : box_sum_directly(k);
}

void run(const WindowMax& k) {
  const IndexSpace<4> outputs(k.planes, k.z.out, k.y.out, k.x.out);
  with_float(k.dtype,
             [&]<class T>(T) { launch_kernel(window_max<T>, grid_for(outputs.size), k, outputs); });
}

}  // namespace pullback::cuda
