// Scales vectors to unit length. common/along_axis.cuh says what the reducer must provide.
#include "backends/cuda/common/along_axis.cuh"
#include "core/kernels/vector_norm.h"

namespace pullback::cuda {
namespace {

struct SliceSums {
  struct State {
    double squares, products;
  };
  Normalize k;
  NormalizeFactors* results;

  __device__ static State identity() { return {0, 0}; }
  __device__ State operator()(State a, State b) const {
    return {a.squares + b.squares, a.products + b.products};
  }
  __device__ State load(int64_t o, int64_t j, int64_t i) const {
    const int64_t at = (o * k.axis.length + j) * k.axis.inner + i;
    const double x = k.x[at];
    return {x * x, k.g != nullptr ? x * k.g[at] : 0};
  }
  __device__ void store(int64_t slice, State sums) const {
    results[slice] = NormalizeFactors::of(sums.squares, sums.products, k.eps);
  }
  __device__ float element(float x, float g, NormalizeFactors factors) const {
    const auto [scale, radial] = factors;
    return static_cast<float>(k.g != nullptr ? g * scale - x * radial : x * scale);
  }
};

}  // namespace

void run(const Normalize& k) { reduce_and_write(SliceSums{k, nullptr}, k.axis, k.x, k.g, k.out); }

}  // namespace pullback::cuda
