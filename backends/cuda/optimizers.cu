// The optimisers' updates.
#include "backends/cuda/common/pack.cuh"
#include "core/kernels/optimizers.h"

namespace pullback::cuda {
namespace {

template <class T>
__global__ void sgd_step(SgdStep k, SgdRule<T> rule) {
  const bool has_velocity = k.velocity != nullptr;
  for (const int64_t first : pack_stride<T>(k.size)) {
    const int64_t count = k.size - first;
    const auto load = [&](const void* x) { return Pack<T>::load(as<T>(x) + first, count); };
    Pack<T> value = load(k.value), velocity = has_velocity ? load(k.velocity) : Pack<T>{};
    const Pack<T> gradient = load(k.gradient);
#pragma unroll
    for (int i = 0; i < pack_size<T>; ++i) {
      value.at[i] = has_velocity ? rule(value.at[i], gradient.at[i], velocity.at[i])
                                 : rule(value.at[i], gradient.at[i]);
    }
    value.store(as<T>(k.next_value) + first, count);
    if (has_velocity) velocity.store(as<T>(k.next_velocity) + first, count);
  }
}

template <class T>
__global__ void adam_step(AdamStep k, AdamRule<T> rule) {
  for (const int64_t first : pack_stride<T>(k.size)) {
    const int64_t count = k.size - first;
    const auto load = [&](const void* x) { return Pack<T>::load(as<T>(x) + first, count); };
    Pack<T> value = load(k.value), mean = load(k.mean), square = load(k.square);
    const Pack<T> gradient = load(k.gradient);
#pragma unroll
    for (int i = 0; i < pack_size<T>; ++i) {
      value.at[i] = rule(value.at[i], gradient.at[i], mean.at[i], square.at[i]);
    }
    value.store(as<T>(k.next_value) + first, count);
    mean.store(as<T>(k.next_mean) + first, count);
    square.store(as<T>(k.next_square) + first, count);
  }
}

}  // namespace

void run(const SgdStep& k) {
  with_float(k.dtype, [&]<class T>(T) {
    launch_kernel(sgd_step<T>, grid_for_packs<T>(k.size), k, SgdRule<T>(k));
  });
}

void run(const AdamStep& k) {
  with_float(k.dtype, [&]<class T>(T) {
    launch_kernel(adam_step<T>, grid_for_packs<T>(k.size), k, AdamRule<T>(k));
  });
}

}  // namespace pullback::cuda
