// The kernels that update a parameter and its running averages in one pass, and their rules for one
// element, written once for host and device. All arrays have `size` elements.
#pragma once

#include "core/elements.h"

namespace pullback::kernel {

///   next_velocity = momentum * velocity + gradient + weight_decay * value
///   next_value = value - lr * next_velocity
///
/// Without momentum, both velocities are null.
struct SgdStep {
  DType dtype;
  int64_t size;
  double lr, momentum, weight_decay;
  const void *value, *gradient, *velocity;
  void *next_value, *next_velocity;
};

///   g = gradient + weight_decay * value
///   next_mean = beta1 * mean + (1 - beta1) * g
///   next_square = beta2 * square + (1 - beta2) * g^2
///   next_value = shrink * value - step_size * next_mean / (root_scale * sqrt(next_square) + eps)
///
/// `step_size` and `root_scale` include the bias corrections. `shrink` is AdamW's decay.
struct AdamStep {
  DType dtype;
  int64_t size;
  double beta1, beta2, eps, weight_decay, shrink, step_size, root_scale;
  const void *value, *gradient, *mean, *square;
  void *next_value, *next_mean, *next_square;
};

#define PULLBACK_OPTIMIZERS_KERNELS(X) X(SgdStep) X(AdamStep)

/// The test keeps an infinite value from making the gradient NaN when there is no decay.
template <class T>
PULLBACK_INLINE T with_decay(T gradient, T weight_decay, T value) {
  return weight_decay == 0 ? gradient : gradient + weight_decay * value;
}

/// A rule holds its kernel's numbers as T. A call updates the averages, and returns the next value.
template <class T>
struct SgdRule {
  explicit SgdRule(const SgdStep& k)
      : lr(T(k.lr)), momentum(T(k.momentum)), weight_decay(T(k.weight_decay)) {}

  PULLBACK_INLINE T operator()(T value, T gradient) const {
    return value - lr * with_decay(gradient, weight_decay, value);
  }
  PULLBACK_INLINE T operator()(T value, T gradient, T& velocity) const {
    velocity = momentum * velocity + with_decay(gradient, weight_decay, value);
    return value - lr * velocity;
  }

  T lr, momentum, weight_decay;
};

template <class T>
struct AdamRule {
  explicit AdamRule(const AdamStep& k)
      : beta1(T(k.beta1)),
        beta2(T(k.beta2)),
        gain1(T(1 - k.beta1)),
        gain2(T(1 - k.beta2)),
        eps(T(k.eps)),
        weight_decay(T(k.weight_decay)),
        shrink(T(k.shrink)),
        step_size(T(k.step_size)),
        root_scale(T(k.root_scale)) {}

  PULLBACK_INLINE T operator()(T value, T gradient, T& mean, T& square) const {
    const T g = with_decay(gradient, weight_decay, value);
    mean = beta1 * mean + gain1 * g;
    square = beta2 * square + gain2 * g * g;
    return shrink * value - step_size * mean / (root_scale * std::sqrt(square) + eps);
  }

  T beta1, beta2, gain1, gain2, eps, weight_decay, shrink, step_size, root_scale;
};

}  // namespace pullback::kernel
