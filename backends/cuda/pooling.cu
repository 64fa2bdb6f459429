// Sums and maxima over sliding windows. Each thread gathers one element, so nothing is scattered.
#include "backends/cuda/common/window.cuh"
#include "core/kernels/pooling.h"

namespace pullback::cuda {
namespace {

template <class T>
__global__ void box_sum(BoxSum k, Box<4> outputs) {
  for (const int64_t item : thread_items(outputs.size)) {
    const auto [o, i, j, inner] = outputs.split(item).at;
    const T* plane = as<T>(k.in) + o * k.y.in * k.x.in * k.inner + inner;
    const int64_t column = j;
    double sum = 0;
    for_each_input(k.y, i, [&](int64_t y) {
      for_each_input(k.x, column, [&](int64_t x) { sum += plane[(y * k.x.in + x) * k.inner]; });
    });
    as<T>(k.out)[item] = static_cast<T>(sum * k.scale);
  }
}

template <class T>
__global__ void box_sum_transposed(BoxSum k, Box<4> inputs) {
  for (const int64_t item : thread_items(inputs.size)) {
    const auto [o, y, x, inner] = inputs.split(item).at;
    const T* plane = as<T>(k.in) + o * k.y.out * k.x.out * k.inner + inner;
    const int64_t column = x;
    double sum = 0;
    for_each_output(k.y, y, [&](int64_t i, int64_t) {
      for_each_output(k.x, column,
                      [&](int64_t j, int64_t) { sum += plane[(i * k.x.out + j) * k.inner]; });
    });
    as<T>(k.out)[item] = static_cast<T>(sum * k.scale);
  }
}

template <class T>
__global__ void window_max(WindowMax k, Box<3> outputs) {
  for (const int64_t item : thread_items(outputs.size)) {
    const auto [number, i, j] = outputs.split(item).at;
    const T* plane = as<T>(k.in) + number * k.y.in * k.x.in;
    const int64_t column = j;
    T best = 0;
    int64_t winner = -1;
    for_each_input(k.y, i, [&](int64_t y) {
      for_each_input(k.x, column, [&](int64_t x) {
        const T value = plane[y * k.x.in + x];
        if (winner >= 0 && !beats(value, best)) return;
        best = value;
        winner = y * k.x.in + x;
      });
    });
    as<T>(k.out)[item] = best;
    k.winner[item] = static_cast<int32_t>(winner);
  }
}

}  // namespace

void run(const BoxSum& k) {
  // One thread would take too long over a larger window, so that is summed one axis at a time.
  constexpr int64_t largest_window = 256;
  if (k.y.taps > 1 && k.x.taps > 1 && k.y.taps * k.x.taps > largest_window) {
    const auto unchanged = [](int64_t length) { return Window{length, length, 1, 1, 0, 1}; };
    BoxSum down = k, across = k;
    down.x = unchanged(k.x.in);
    across.y = unchanged(k.y.out);
    across.scale = 1;
    Array between = Array::empty({k.outer, k.y.out, k.x.in, k.inner}, k.dtype, current_device());
    BoxSum &first = k.transposed ? across : down, &second = k.transposed ? down : across;
    second.in = first.out = between.mutable_data();
    run(first);
    return run(second);
  }
  const Box<4> results(k.outer, k.transposed ? k.y.in : k.y.out, k.transposed ? k.x.in : k.x.out,
                       k.inner);
  with_float(k.dtype, [&]<class T>(T) {
    start(k.transposed ? box_sum_transposed<T> : box_sum<T>, threads_for(results.size), k, results);
  });
}

void run(const WindowMax& k) {
  const Box<3> outputs(k.planes, k.y.out, k.x.out);
  with_float(k.dtype,
             [&]<class T>(T) { start(window_max<T>, threads_for(outputs.size), k, outputs); });
}

}  // namespace pullback::cuda
