// Local response normalisation. Every window is summed afresh, so a huge element spoils only its
// own.
#include "backends/cuda/common/launch.cuh"
#include "core/kernels/lrn.h"

namespace pullback::cuda {
namespace {

template <class T>
struct Norm {
  explicit Norm(const LrnWindow& w)
      : elements(w.axis.outer, w.axis.length, w.axis.inner),
        length(w.axis.length),
        step(w.axis.inner),
        below(w.below),
        above(w.above),
        bias(static_cast<T>(w.bias)),
        alpha(static_cast<T>(w.alpha)),
        beta(static_cast<T>(w.beta)) {}

  /// The offsets from `down` places below an element to `up` places above it, within its lane.
  __device__ Steps around(int64_t item, int64_t down, int64_t up) const {
    const int64_t j = elements.split(item).at[1];
    return {item - smaller(down, j) * step, step, item + smaller(up, length - 1 - j) * step + 1};
  }

  __device__ T base(const T* x, int64_t item) const {
    T squares = 0;
    for (const int64_t i : around(item, below, above)) squares = std::fma(x[i], x[i], squares);
    return bias + alpha * squares;
  }

  /// base^-beta. The usual exponents need only roots, which cost a fraction of a power.
  __device__ T factor(T base) const {
    if (beta != T(0.5) && beta != T(0.75)) return std::pow(base, -beta);
    const T root = std::sqrt(base);
    return 1 / (beta == T(0.5) ? root : root * std::sqrt(root));
  }

  Box<3> elements;
  int64_t length, step, below, above;
  T bias, alpha, beta;
};

template <class T>
__global__ void normalise(Norm<T> norm, const T* __restrict__ x, T* __restrict__ out) {
  for (const int64_t i : thread_items(norm.elements.size)) {
    out[i] = x[i] * norm.factor(norm.base(x, i));
  }
}

/// The gradient's first term, and the ratios g y / S that its second term adds up.
template <class T>
__global__ void direct_term(Norm<T> norm, LrnGrad k, T* ratios) {
  const T *g = as<T>(k.g), *x = as<T>(k.x), *y = as<T>(k.y);
  for (const int64_t i : thread_items(norm.elements.size)) {
    const T base = norm.base(x, i), factor = norm.factor(base), weight = g[i];
    ratios[i] = weight * (y != nullptr ? y[i] : x[i] * factor) / base;
    as<T>(k.out)[i] = weight * factor;
  }
}

template <class T>
__global__ void window_term(Norm<T> norm, const T* __restrict__ x, const T* __restrict__ ratios,
                            T* __restrict__ out) {
  for (const int64_t i : thread_items(norm.elements.size)) {
    T sum = 0;
    for (const int64_t j : norm.around(i, norm.above, norm.below)) sum += ratios[j];
    out[i] -= 2 * norm.alpha * norm.beta * x[i] * sum;
  }
}

}  // namespace

void run(const Lrn& k) {
  with_float(k.dtype, [&]<class T>(T) {
    const Norm<T> norm(k.window);
    start(normalise<T>, threads_for(norm.elements.size), norm, as<T>(k.x), as<T>(k.out));
  });
}

void run(const LrnGrad& k) {
  with_float(k.dtype, [&]<class T>(T) {
    const Norm<T> norm(k.window);
    const Grid grid = threads_for(norm.elements.size);
    Scratch<T> ratios(norm.elements.size);
    start(direct_term<T>, grid, norm, k, ratios.data());
    start(window_term<T>, grid, norm, as<T>(k.x), ratios.data(), as<T>(k.out));
  });
}

}  // namespace pullback::cuda
