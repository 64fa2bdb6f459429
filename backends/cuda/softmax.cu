// Softmax and its gradient: a reduction along the axis, and then a thread for each element.
#include "backends/cuda/common/reduce.cuh"
#include "core/kernels/elementwise.h"
#include "core/kernels/softmax.h"

namespace pullback::cuda {
namespace {

/// Finds each slice's maximum and its sum of exp(x - maximum) in one pass. The sum is rescaled
/// whenever the maximum grows.
template <class T>
struct ExponentialSums {
  struct State {
    T maximum, sum;
  };
  Softmax k;
  State* results;  // with the logarithm of each sum, if `k` asks for logarithms

  __device__ State identity() const { return {static_cast<T>(-INFINITY), 0}; }
  __device__ State operator()(State a, State b) const {
    const State high = a.maximum > b.maximum ? a : b, low = a.maximum > b.maximum ? b : a;
    const T factor = low.maximum == high.maximum ? 1 : std::exp(low.maximum - high.maximum);
    return {high.maximum, high.sum + low.sum * factor};
  }
  __device__ State load(int64_t o, int64_t j, int64_t i) const {
    return {as<T>(k.x)[(o * k.axis.length + j) * k.axis.inner + i], 1};
  }
  __device__ void store(int64_t slice, State state) const {
    const T sum = op::isfinite{}(state.maximum) ? state.sum : static_cast<T>(NAN);
    results[slice] = {state.maximum, k.logarithm ? std::log(sum) : sum};
  }
};

template <class T>
__global__ void write_softmax(ExponentialSums<T> sums, IndexSpace<3> elements) {
  const Softmax& k = sums.k;
  for (const int64_t at : grid_stride(elements.size)) {
    const auto [o, j, i] = elements.unravel(at).at;
    const auto slice = sums.results[o * k.axis.inner + i];
    const T shifted = as<T>(k.x)[at] - slice.maximum;
    as<T>(k.out)[at] = k.logarithm ? shifted - slice.sum : std::exp(shifted) / slice.sum;
  }
}

template <class T>
struct CotangentSums {
  using State = T;
  SoftmaxGrad k;
  T* results;

  __device__ T identity() const { return 0; }
  __device__ T operator()(T a, T b) const { return a + b; }
  __device__ T load(int64_t o, int64_t j, int64_t i) const {
    const int64_t at = (o * k.axis.length + j) * k.axis.inner + i;
    return k.logarithm ? as<T>(k.g)[at] : as<T>(k.g)[at] * as<T>(k.y)[at];
  }
  __device__ void store(int64_t slice, T sum) const { results[slice] = sum; }
};

template <class T>
__global__ void write_gradient(CotangentSums<T> sums, IndexSpace<3> elements) {
  const SoftmaxGrad& k = sums.k;
  for (const int64_t at : grid_stride(elements.size)) {
    const auto [o, j, i] = elements.unravel(at).at;
    const T g = as<T>(k.g)[at], y = as<T>(k.y)[at], sum = sums.results[o * k.axis.inner + i];
    as<T>(k.out)[at] = k.logarithm ? g - std::exp(y) * sum : y * (g - sum);
  }
}

template <class Sums, class Kernel>
void reduce_and_write(const Kernel& k, void (*write)(Sums, IndexSpace<3>)) {
  Scratch<typename Sums::State> results(k.axis.outer * k.axis.inner);
  const Sums sums{k, results.data()};
  reduce(sums, k.axis);
  const IndexSpace<3> elements(k.axis.outer, k.axis.length, k.axis.inner);
  launch_kernel(write, grid_for(elements.size), sums, elements);
}

}  // namespace

void run(const Softmax& k) {
  with_float(k.dtype, [&]<class T>(T) { reduce_and_write(k, write_softmax<T>); });
}

void run(const SoftmaxGrad& k) {
  with_float(k.dtype, [&]<class T>(T) { reduce_and_write(k, write_gradient<T>); });
}

}  // namespace pullback::cuda
