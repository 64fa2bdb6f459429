// The optimisers' updates, as plain loops that the compiler vectorises.
#include "core/kernels/optimizers.h"

#include "backends/cpu/common/support.h"

namespace pullback::cpu {
namespace {

/// The arrays are `restrict` parameters, without which the compiler would not vectorise so many.
template <class T>
void sgd_row(SgdRule<T> rule, int64_t begin, int64_t end, const T* __restrict value,
             const T* __restrict gradient, const T* __restrict velocity, T* __restrict next_value,
             T* __restrict next_velocity) {
  if (velocity == nullptr) {
    for (int64_t i = begin; i < end; ++i) next_value[i] = rule(value[i], gradient[i]);
    return;
  }
  for (int64_t i = begin; i < end; ++i) {
    next_velocity[i] = velocity[i];
    next_value[i] = rule(value[i], gradient[i], next_velocity[i]);
  }
}

template <class T>
void adam_row(AdamRule<T> rule, int64_t begin, int64_t end, const T* __restrict value,
              const T* __restrict gradient, const T* __restrict mean, const T* __restrict square,
              T* __restrict next_value, T* __restrict next_mean, T* __restrict next_square) {
  for (int64_t i = begin; i < end; ++i) {
    next_mean[i] = mean[i];
    next_square[i] = square[i];
    next_value[i] = rule(value[i], gradient[i], next_mean[i], next_square[i]);
  }
}

}  // namespace

void run(const SgdStep& k) {
  constexpr double ns_per_element = 0.6;
  parallel_for(k.size, ns_per_element, [&](int64_t begin, int64_t end) {
    with_float(k.dtype, [&]<class T>(T) {
      sgd_row(SgdRule<T>(k), begin, end, as<T>(k.value), as<T>(k.gradient), as<T>(k.velocity),
              as<T>(k.next_value), as<T>(k.next_velocity));
    });
  });
}

void run(const AdamStep& k) {
  constexpr double ns_per_element = 1;
  parallel_for(k.size, ns_per_element, [&](int64_t begin, int64_t end) {
    with_float(k.dtype, [&]<class T>(T) {
      adam_row(AdamRule<T>(k), begin, end, as<T>(k.value), as<T>(k.gradient), as<T>(k.mean),
               as<T>(k.square), as<T>(k.next_value), as<T>(k.next_mean), as<T>(k.next_square));
    });
  });
}

}  // namespace pullback::cpu
