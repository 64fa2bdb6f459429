// The optimisers' updates. A thread loads several arrays for each element, which keeps enough
// loads in flight without wider ones.
#include "backends/cuda/common/launch.cuh"
#include "core/kernels/optimizers.h"

namespace pullback::cuda {
namespace {

template <class T>
__global__ void sgd_step(SgdStep k, SgdRule<T> rule) {
  for (const int64_t i : grid_stride(k.size)) {
    const T value = as<T>(k.value)[i], gradient = as<T>(k.gradient)[i];
    if (k.velocity == nullptr) {
      as<T>(k.next_value)[i] = rule(value, gradient);
      continue;
    }
    T velocity = as<T>(k.velocity)[i];
    as<T>(k.next_value)[i] = rule(value, gradient, velocity);
    as<T>(k.next_velocity)[i] = velocity;
  }
}

template <class T>
__global__ void adam_step(AdamStep k, AdamRule<T> rule) {
  for (const int64_t i : grid_stride(k.size)) {
    T mean = as<T>(k.mean)[i], square = as<T>(k.square)[i];
    as<T>(k.next_value)[i] = rule(as<T>(k.value)[i], as<T>(k.gradient)[i], mean, square);
    as<T>(k.next_mean)[i] = mean;
    as<T>(k.next_square)[i] = square;
  }
}

}  // namespace

void run(const SgdStep& k) {
  with_float(k.dtype,
             [&]<class T>(T) { launch_kernel(sgd_step<T>, grid_for(k.size), k, SgdRule<T>(k)); });
}

void run(const AdamStep& k) {
  with_float(k.dtype,
             [&]<class T>(T) { launch_kernel(adam_step<T>, grid_for(k.size), k, AdamRule<T>(k)); });
}

}  // namespace pullback::cuda
