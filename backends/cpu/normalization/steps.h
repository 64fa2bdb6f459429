// The two passes of a norm or its gradient, for one vector: adding up sums, and writing results.
//
// Both kernels need the sums of u and of u * d over a group, where d is x minus an origin. In the
// gradient, the origin is the mean and u is g * weight. In the norm, u is d itself and the origin
// is the group's first element. That origin is within sqrt(count) deviations of the mean, so the
// variance loses few of the bits that float64 sums have to spare for float32. For float64 there
// are none to spare, and the sums are taken again from the mean that the first ones gave.
#pragma once

#include "backends/cpu/common/summing.h"
#include "core/kernels/normalization.h"

namespace pullback::cpu {

/// The cost of either pass.
inline constexpr double ns_per_normalized_element = 0.25;

template <class S>
struct NormSums {
  S u, ud;
  PULLBACK_INLINE NormSums operator+(const NormSums& b) const { return {u + b.u, ud + b.ud}; }
};

template <class T, class Kernel>
struct NormSteps {
  static constexpr bool is_gradient = std::is_same_v<Kernel, NormGrad>;

  explicit NormSteps(const Kernel& k)
      : x(as<T>(k.x)),
        weight(as<T>(k.weight)),
        mean(k.mean),
        variance(k.variance),
        eps(k.eps),
        share(1 / static_cast<double>(k.view.count())),
        fixed(k.fixed_statistics) {
    if constexpr (is_gradient) {
      g = as<T>(k.g);
      out = as<T>(k.x_grad);
      rounds = !fixed || k.weight_grad != nullptr ? 1 : 0;
    } else {
      bias = as<T>(k.bias);
      out = as<T>(k.out);
      rounds = fixed ? 0 : sizeof(T) == sizeof(double) ? 2 : 1;
    }
  }

  T weight_of(int64_t channel) const { return weight != nullptr ? weight[channel] : 1; }
  T bias_of(int64_t channel) const { return bias != nullptr ? bias[channel] : 0; }

  /// Sets the origin of a group whose first element is at `first`. `mean` holds the origins.
  void start(int64_t group, int64_t first) const {
    if (!is_gradient && !fixed) mean[group] = x[first];
  }

  /// What a vector adds to the sums. `padding` must be the origin if unused lanes are to add 0.
  PULLBACK_INLINE NormSums<Wide<T>> summands(int64_t at, int64_t size, const Wide<T>& origin,
                                             T padding, const T* weights = nullptr) const {
    const Wide<T> d = Wide<T>::of(load_padded(x + at, size, padding)) - origin;
    Wide<T> u = is_gradient ? Wide<T>::of(load(g + at, size)) : d;
    if (is_gradient && weights != nullptr) u = u * Wide<T>::of(load(weights, size));
    return {u, u * d};
  }

  /// Ends a round of sums.
  void finish(int64_t group, const NormSums<double>& sums) const {
    if (is_gradient) return;
    const double shift = sums.u * share;
    mean[group] += shift;
    variance[group] = std::max(sums.ud * share - shift * shift, 0.0);
  }

  double scale(int64_t group) const { return 1 / std::sqrt(variance[group] + eps); }

  NormTerms<T> terms(int64_t group, const NormSums<double>& sums) const {
    const double factor = scale(group);
    auto result = NormTerms<T>::of(mean[group], factor);
    result.mean_u = static_cast<T>(sums.u * share);
    result.mean_uz = static_cast<T>(sums.ud * share * factor);
    return result;
  }

  PULLBACK_INLINE void write(int64_t at, int64_t size, const NormTerms<Vec<T>>& group,
                             Vec<T> weights, Vec<T> biases) const {
    if constexpr (is_gradient) {
      const Vec<T> u = load(g + at, size) * weights;
      store(out + at, fixed ? u * group.scale : group.x_grad(u, group.z(load(x + at, size))), size);
    } else {
      store(out + at, group.z(load(x + at, size)) * weights + biases, size);
    }
  }

  const T *x, *weight, *bias = nullptr, *g = nullptr;
  T* out;  // null if only the weights' gradients are wanted
  double *mean, *variance;
  double eps, share;  // the latter is one element's in a mean
  bool fixed;
  int rounds;  // how many times the sums are taken
};

}  // namespace pullback::cpu
