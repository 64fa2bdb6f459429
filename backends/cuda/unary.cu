// Kernels that compute each element from those at the same place.
#include "backends/cuda/common/strided_loop.cuh"
#include "core/kernels/elementwise.h"
#include "core/kernels/movement.h"

namespace pullback::cuda {
namespace {

template <class From, class To>
__global__ void cast(int64_t size, const From* in, To* out) {
  for (const int64_t i : thread_items(size)) out[i] = convert<To>(in[i]);
}

template <class Op, class T>
__global__ void unary(int64_t size, const T* in, void* out) {
  for (const int64_t i : thread_items(size)) {
    auto result = Op{}(in[i]);
    as<decltype(result)>(out)[i] = result;
  }
}

template <class Op, class T>
__global__ void binary(Strided<2> loop, const T* a, const T* b, void* out) {
  for (const int64_t i : thread_items(loop.size)) {
    const auto [in_a, in_b] = loop.offsets(i).at;
    auto result = Op{}(a[in_a], b[in_b]);
    as<decltype(result)>(out)[i] = result;
  }
}

}  // namespace

void run(const Cast& k) {
  with_dtype(k.from, [&]<class From>(From) {
    with_dtype(k.to, [&]<class To>(To) {
      if constexpr (!std::is_same_v<From, To>) {
        start(cast<From, To>, threads_for(k.size), k.size, as<From>(k.in), as<To>(k.out));
      }
    });
  });
}

void run(const Unary& k) {
  with_op(k.op, k.dtype, [&]<class Op, class T>(Op, T) {
    start(unary<Op, T>, threads_for(k.size), k.size, as<T>(k.in), k.out);
  });
}

void run(const Binary& k) {
  with_op(k.op, k.dtype, [&]<class Op, class T>(Op, T) {
    start(binary<Op, T>, threads_for(k.loop.size), Strided(k.loop), as<T>(k.a), as<T>(k.b), k.out);
  });
}

}  // namespace pullback::cuda
