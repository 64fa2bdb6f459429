// Convolution whose groups have few channels, as a depthwise one's do. Its matrix products would be
// many and tiny, so each sum is instead taken straight from the arrays.
#include "backends/cuda/common/reduce.cuh"
#include "backends/cuda/conv/conv.cuh"

namespace pullback::cuda {
namespace {

template <class T>
__global__ void sum_windows(Conv k, Windows windows, IndexSpace<6> outputs) {
  for (const int64_t item : grid_stride(outputs.size)) {
    const auto [n, g, o, d, i, j] = outputs.unravel(item).at;
    const int64_t channel = g * k.out_channels + o;
    const T* plane = as<T>(k.arrays.first) + (n * k.groups + g) * k.in_channels * windows.pixels;
    const T* weight = as<T>(k.arrays.second) + channel * k.in_channels * windows.taps;
    T sum = 0;
    for (int64_t c = 0; c < k.in_channels; ++c, plane += windows.pixels, weight += windows.taps) {
      windows.for_each_tap(d, i, j, [&](int64_t tap, int64_t pixel) {
        sum = std::fma(weight[tap], pixel == Windows::outside ? T{} : plane[pixel], sum);
      });
    }
    as<T>(k.arrays.result)[item] = k.bias == nullptr ? sum : sum + as<T>(k.bias)[channel];
  }
}

template <class T>
__global__ void sum_readers(Conv k, Windows windows, IndexSpace<6> pixels) {
  const int64_t window_size = k.in_channels * windows.taps;
  for (const int64_t item : grid_stride(pixels.size)) {
    const auto [n, g, c, slice, row, column] = pixels.unravel(item).at;
    const T* plane =
        as<T>(k.arrays.output) + (n * k.groups + g) * k.out_channels * windows.positions;
    const T* weight = as<T>(k.arrays.second) + g * k.out_channels * window_size + c * windows.taps;
    T sum = 0;
    for (int64_t o = 0; o < k.out_channels;
         ++o, plane += windows.positions, weight += window_size) {
      windows.for_each_reader(slice, row, column, [&](int64_t tap, int64_t position) {
        sum = std::fma(weight[tap], plane[position], sum);
      });
    }
    const int64_t channel = g * k.in_channels + c;
    as<T>(k.arrays.result)[item] = k.bias == nullptr ? sum : sum + as<T>(k.bias)[channel];
  }
}

/// For each weight, sums over the images and the positions. See common/reduce.cuh.
template <class T>
struct WeightGradient {
  using State = T;
  Conv k;
  Windows windows;
  IndexSpace<6> weights;
  IndexSpace<4> terms;

  __device__ T identity() const { return 0; }
  __device__ T operator()(T a, T b) const { return a + b; }
  __device__ T load(int64_t weight, int64_t term, int64_t) const {
    const auto [g, o, c, tap_z, tap_y, tap_x] = weights.unravel(weight).at;
    const auto [n, d, i, j] = terms.unravel(term).at;
    const int64_t pixel = windows.pixel(d, i, j, tap_z, tap_y, tap_x);
    const int64_t group = n * k.groups + g, position = term - n * windows.positions;
    const T* plane = as<T>(k.arrays.first) + (group * k.in_channels + c) * windows.pixels;
    return (pixel == Windows::outside ? T{} : plane[pixel]) *
           as<T>(k.arrays.output)[(group * k.out_channels + o) * windows.positions + position];
  }
  __device__ void store(int64_t weight, T sum) const { as<T>(k.arrays.result)[weight] = sum; }
};

}  // namespace

void convolve_directly(const Conv& k) {
  const Windows windows(k.z, k.y, k.x);
  with_float(k.arrays.dtype, [&]<class T>(T) {
    if (k.arrays.missing == Missing::output) {
      const IndexSpace<6> outputs(k.batch, k.groups, k.out_channels, k.z.out, k.y.out, k.x.out);
      launch_kernel(sum_windows<T>, grid_for(outputs.size), k, windows, outputs);
    } else if (k.arrays.missing == Missing::first) {
      const IndexSpace<6> pixels(k.batch, k.groups, k.in_channels, k.z.in, k.y.in, k.x.in);
      launch_kernel(sum_readers<T>, grid_for(pixels.size), k, windows, pixels);
    } else {
      const IndexSpace<6> weights(k.groups, k.out_channels, k.in_channels, k.z.taps, k.y.taps,
                                  k.x.taps);
      const IndexSpace<4> terms(k.batch, k.z.out, k.y.out, k.x.out);
      reduce(WeightGradient<T>{k, windows, weights, terms}, {weights.size, terms.size, 1});
    }
  });
}

}  // namespace pullback::cuda
