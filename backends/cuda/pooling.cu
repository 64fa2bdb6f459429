// Sums and maxima over sliding windows. A thread computes one result, so none needs atomics.
#include "backends/cuda/pooling.h"

#include "backends/cuda/common/launch.cuh"
#include "core/kernels/elementwise.h"
#include "core/kernels/pooling.h"

namespace pullback::cuda {
namespace {

/// A `Window` that finds its taps without a division.
struct WindowAxis : Window {
  explicit WindowAxis(const Window& w) : Window(w), by_stride(stride), by_dilation(dilation) {}

  /// Calls `body(input)` for each input in the window of `output`, in rising order.
  template <class Body>
  __device__ __forceinline__ void for_each_input(int64_t output, const Body& body) const {
    int64_t first = output * stride - padding;
    const int64_t end = smaller(first + (taps - 1) * dilation + 1, in);
    if (first < 0) first += by_dilation.quotient(dilation - 1 - first) * dilation;
#pragma unroll 1
    for (int64_t input = first; input < end; input += dilation) body(input);
  }

  /// Calls `body(output)` for each output whose window has a tap on `input`, in rising order.
  template <class Body>
  __device__ __forceinline__ void for_each_output(int64_t input, const Body& body) const {
    // These windows end at or after the input, and start at or before it.
    const int64_t padded = input + padding, lowest_start = padded - (taps - 1) * dilation;
    int64_t output = lowest_start > 0 ? by_stride.quotient(lowest_start + stride - 1) : 0;
#pragma unroll 1
    for (; output < out && output * stride <= padded; ++output) {
      int64_t distance = padded - output * stride;
      if (dilation == 1 || by_dilation.divide_in_place(distance) == 0) body(output);
    }
  }

  FastDivisor by_stride, by_dilation;
};

struct WindowAxes {
  WindowAxis z, y, x;
};

/// Kahan's summation, whose error does not grow with the number of terms. It spares a sum of floats
/// the use of float64.
template <class T>
struct CompensatedSum {
  __device__ void add(T term) {
    const T corrected = term - excess, next = total + corrected;
    excess = op::isfinite{}(next) ? (next - total) - corrected : 0;
    total = next;
  }

  T total = 0, excess = 0;
};

template <class T, bool Transposed>
__global__ void box_sum(BoxSum k, WindowAxis along_y, WindowAxis along_x, T scale,
                        IndexSpace<4> results) {
  const int64_t height = Transposed ? k.y.out : k.y.in, width = Transposed ? k.x.out : k.x.in;
  const auto for_each_term = [](const WindowAxis& axis, int64_t result, const auto& body) {
    Transposed ? axis.for_each_output(result, body) : axis.for_each_input(result, body);
  };
  for (const int64_t item : grid_stride(results.size)) {
    const auto [o, i, j, inner] = results.unravel(item).at;
    const T* plane = as<T>(k.in) + o * height * width * k.inner + inner;
    const int64_t column = j;  // not every compiler lets a lambda capture a structured binding
    CompensatedSum<T> sum;
    for_each_term(along_y, i, [&](int64_t y) {
      // Each term is scaled, so that a mean that fits in T does not overflow on the way.
      for_each_term(along_x, column,
                    [&](int64_t x) { sum.add(plane[(y * width + x) * k.inner] * scale); });
    });
    as<T>(k.out)[item] = sum.total;
  }
}

template <class T>
__global__ void window_max(WindowMax k, WindowAxes axes, IndexSpace<4> outputs) {
  for (const int64_t item : grid_stride(outputs.size)) {
    const auto [o, d, i, j] = outputs.unravel(item).at;
    const T* plane = as<T>(k.in) + o * k.z.in * k.y.in * k.x.in;
    const int64_t row = i, column = j;
    T best = 0;
    int32_t argmax = -1;
    axes.z.for_each_input(d, [&](int64_t z) {
      axes.y.for_each_input(row, [&](int64_t y) {
        axes.x.for_each_input(column, [&](int64_t x) {
          const auto pixel = static_cast<int32_t>((z * k.y.in + y) * k.x.in + x);
          if (argmax >= 0 && !beats(plane[pixel], best)) return;
          best = plane[pixel];
          argmax = pixel;
        });
      });
    });
    as<T>(k.out)[item] = best;
    k.winner[item] = argmax;
  }
}

template <class T>
__global__ void window_max_gradient(ScatterAdd k, WindowAxes axes, IndexSpace<4> inputs) {
  for (const int64_t item : grid_stride(inputs.size)) {
    const auto [o, z, y, x] = inputs.unravel(item).at;
    const int64_t first = o * k.positions.count, row = y, column = x;
    const auto pixel = static_cast<int32_t>(item - o * k.axis.length);
    CompensatedSum<T> sum;
    axes.z.for_each_output(z, [&](int64_t d) {
      axes.y.for_each_output(row, [&](int64_t i) {
        axes.x.for_each_output(column, [&](int64_t j) {
          const int64_t window = first + (d * axes.y.out + i) * axes.x.out + j;
          if (as<int32_t>(k.positions.data)[window] == pixel) sum.add(as<T>(k.in)[window]);
        });
      });
    });
    as<T>(k.out)[item] = sum.total;
  }
}

void box_sum_directly(const BoxSum& k) {
  const IndexSpace<4> results(k.outer, k.transposed ? k.y.in : k.y.out,
                              k.transposed ? k.x.in : k.x.out, k.inner);
  with_float(k.dtype, [&]<class T>(T) {
    launch_kernel(k.transposed ? box_sum<T, true> : box_sum<T, false>, grid_for(results.size), k,
                  WindowAxis(k.y), WindowAxis(k.x), static_cast<T>(k.scale), results);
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
  const WindowAxes axes{WindowAxis(k.z), WindowAxis(k.y), WindowAxis(k.x)};
  with_float(k.dtype, [&]<class T>(T) {
    launch_kernel(window_max<T>, grid_for(outputs.size), k, axes, outputs);
  });
}

void gather_from_windows(const ScatterAdd& k) {
  const WindowAxes axes{WindowAxis(k.windows[0]), WindowAxis(k.windows[1]),
                        WindowAxis(k.windows[2])};
  const IndexSpace<4> inputs(k.axis.outer, axes.z.in, axes.y.in, axes.x.in);
  with_float(k.dtype, [&]<class T>(T) {
    launch_kernel(window_max_gradient<T>, grid_for(inputs.size), k, axes, inputs);
  });
}

}  // namespace pullback::cuda
