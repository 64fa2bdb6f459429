// Sums, argmax and argmin along one axis. common/reduce.cuh says what a reducer must provide.
#include "backends/cuda/common/reduce.cuh"
#include "core/kernels/elementwise.h"
#include "core/kernels/reduce.h"

namespace pullback::cuda {
namespace {

template <class T>
using Accumulator = std::conditional_t<is_real<T>, double, int64_t>;

template <class T>
struct SumReducer {
  using State = Accumulator<T>;
  using Result = std::conditional_t<is_real<T>, T, int64_t>;
  Sum k;

  __device__ State identity() const { return 0; }
  __device__ State operator()(State a, State b) const { return op::add{}(a, b); }
  __device__ State load(int64_t o, int64_t j, int64_t i) const {
    const State element = as<T>(k.in)[(o * k.axis.length + j) * k.axis.inner + i];
    return k.root_of_squares ? element * element : element;
  }
  __device__ void store(int64_t index, State sum) const {
    if constexpr (is_real<T>) {
      if (k.root_of_squares) sum = std::sqrt(sum);
      if (k.divisor != 1) sum /= k.divisor;
    }
    as<Result>(k.out)[index] = static_cast<Result>(sum);
  }
};

/// A tie goes to the earlier position, in whichever order the states are combined.
template <class T>
struct ArgExtremeReducer {
  struct State {
    Accumulator<T> value;
    int64_t position;
  };
  static constexpr int64_t no_position = INT64_MAX;
  ArgExtreme k;

  __device__ State identity() const { return {0, no_position}; }
  __device__ State operator()(State a, State b) const {
    const bool in_order = a.position < b.position;
    const State earlier = in_order ? a : b, later = in_order ? b : a;
    const bool later_wins = k.largest ? beats</*Largest=*/true>(later.value, earlier.value)
                                      : beats</*Largest=*/false>(later.value, earlier.value);
    return later_wins && later.position != no_position ? later : earlier;
  }
  __device__ State load(int64_t o, int64_t j, int64_t i) const {
    return {as<T>(k.in)[(o * k.axis.length + j) * k.axis.inner + i], j};
  }
  __device__ void store(int64_t index, State best) const { k.out[index] = best.position; }
};

}  // namespace

void run(const Sum& k) {
  with_arithmetic(k.dtype, [&]<class T>(T) { reduce(SumReducer<T>{k}, k.axis); });
}

void run(const ArgExtreme& k) {
  with_arithmetic(k.dtype, [&]<class T>(T) { reduce(ArgExtremeReducer<T>{k}, k.axis); });
}

}  // namespace pullback::cuda
