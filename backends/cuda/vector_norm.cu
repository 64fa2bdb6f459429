// Scales vectors to unit length: a reduction along the axis, and then a thread for each element.
#include "backends/cuda/common/reduce.cuh"
#include "core/kernels/vector_norm.h"

namespace pullback::cuda {
namespace {

struct SliceSums {
  struct State {
    double squares, products;
  };
  Normalize k;
  NormalizeFactors* factors;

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
    factors[slice] = NormalizeFactors::of(sums.squares, sums.products, k.eps);
  }
};

__global__ void write_normalized(SliceSums sums, IndexSpace<3> elements) {
  const Normalize& k = sums.k;
  for (const int64_t at : grid_stride(elements.size)) {
    const auto [o, j, i] = elements.unravel(at).at;
    const auto [scale, radial] = sums.factors[o * k.axis.inner + i];
    k.out[at] =
        static_cast<float>(k.g != nullptr ? k.g[at] * scale - k.x[at] * radial : k.x[at] * scale);
  }
}

}  // namespace

void run(const Normalize& k) {
  Scratch<NormalizeFactors> factors(k.axis.outer * k.axis.inner);
  const SliceSums sums{k, factors.data()};
  reduce(sums, k.axis);
  const IndexSpace<3> elements(k.axis.outer, k.axis.length, k.axis.inner);
  launch_kernel(write_normalized, grid_for(elements.size), sums, elements);
}

}  // namespace pullback::cuda
