// Local response normalisation and its gradient, with a thread per element. Each window is summed
// afresh, since a running sum would carry the rounding error of a huge element into later windows.
#include "backends/cuda/common/launch.cuh"
#include "core/kernels/lrn.h"

namespace pullback::cuda {
namespace {

template <class T>
struct LrnPlan {
  explicit LrnPlan(const LrnWindow& w)
      : elements(w.axis.outer, w.axis.length, w.axis.inner),
        length(w.axis.length),
        stride(w.axis.inner),
        below(w.below),
        above(w.above),
        bias(static_cast<T>(w.bias)),
        alpha(static_cast<T>(w.alpha)),
        beta(static_cast<T>(w.beta)) {}

  /// The flat indices from `before` channels below an element to `after` above it, within the axis.
  __device__ StridedRange window(int64_t item, int64_t before, int64_t after) const {
    const int64_t j = elements.unravel(item).at[1];
    const int64_t last = item + smaller(after, length - 1 - j) * stride;
    return {item - smaller(before, j) * stride, stride, last + 1};
  }

  /// S = bias + alpha * the sum of squares over the window.
  __device__ T base(const T* x, int64_t item) const {
    T squares = 0;
    for (const int64_t i : window(item, below, above)) squares = std::fma(x[i], x[i], squares);
    return bias + alpha * squares;
  }

  /// S^-beta. The usual exponents need only square roots, which cost less than `pow`.
  __device__ T factor(T base) const {
    if (beta != T(0.5) && beta != T(0.75)) return std::pow(base, -beta);
    const T root = std::sqrt(base);
    return 1 / (beta == T(0.5) ? root : root * std::sqrt(root));
  }

  IndexSpace<3> elements;
  int64_t length, stride, below, above;
  T bias, alpha, beta;
};

template <class T>
__global__ void normalise(LrnPlan<T> plan, const T* __restrict__ x, T* __restrict__ out) {
  for (const int64_t i : grid_stride(plan.elements.size)) {
    out[i] = x[i] * plan.factor(plan.base(x, i));
  }
}

/// The gradient's first pass. It writes the term g S^-beta, and the ratios g y / S.
template <class T>
__global__ void direct_term(LrnPlan<T> plan, LrnGrad k, T* ratios) {
  const T *g = as<T>(k.g), *x = as<T>(k.x), *y = as<T>(k.y);
  for (const int64_t i : grid_stride(plan.elements.size)) {
    const T base = plan.base(x, i), factor = plan.factor(base), cotangent = g[i];
    ratios[i] = cotangent * (y != nullptr ? y[i] : x[i] * factor) / base;
    as<T>(k.out)[i] = cotangent * factor;
  }
}

/// The second pass subtracts 2 alpha beta x times the sum of the ratios of the windows that hold x.
/// Those form the mirror image of x's own window.
template <class T>
__global__ void window_term(LrnPlan<T> plan, const T* __restrict__ x, const T* __restrict__ ratios,
                            T* __restrict__ out) {
  for (const int64_t i : grid_stride(plan.elements.size)) {
    T sum = 0;
    for (const int64_t j : plan.window(i, plan.above, plan.below)) sum += ratios[j];
    out[i] -= 2 * plan.alpha * plan.beta * x[i] * sum;
  }
}

}  // namespace

void run(const Lrn& k) {
  with_float(k.dtype, [&]<class T>(T) {
    const LrnPlan<T> plan(k.window);
    launch_kernel(normalise<T>, grid_for(plan.elements.size), plan, as<T>(k.x), as<T>(k.out));
  });
}

void run(const LrnGrad& k) {
  with_float(k.dtype, [&]<class T>(T) {
    const LrnPlan<T> plan(k.window);
    const Grid grid = grid_for(plan.elements.size);
    Scratch<T> ratios(plan.elements.size);
    launch_kernel(direct_term<T>, grid, plan, k, ratios.data());
    launch_kernel(window_term<T>, grid, plan, as<T>(k.x), ratios.data(), as<T>(k.out));
  });
}

}  // namespace pullback::cuda
