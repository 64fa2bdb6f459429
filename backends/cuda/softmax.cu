// Softmax and its gradient. common/along_axis.cuh says what the two reducers must provide.
#include "backends/cuda/common/along_axis.cuh"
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
  __device__ T element(T x, T, State slice) const {
    const T shifted = x - slice.maximum;
    return k.logarithm ? shifted - slice.sum : std::exp(shifted) / slice.sum;
  }
};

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
  __device__ T element(T g, T y, T sum) const {
    return k.logarithm ? g - std::exp(y) * sum : y * (g - sum);
  }
};

}  // namespace

void run(const Softmax& k) {
  with_float(k.dtype, [&]<class T>(T) {
    const T* no_input = nullptr;
    reduce_and_write(ExponentialSums<T>{k, nullptr}, k.axis, as<T>(k.x), no_input, as<T>(k.out));
  });
}

void run(const SoftmaxGrad& k) {
  with_float(k.dtype, [&]<class T>(T) {
    reduce_and_write(CotangentSums<T>{k, nullptr}, k.axis, as<T>(k.g), as<T>(k.y), as<T>(k.out));
  });
}

}  // namespace pullback::cuda
