// Elementwise ops of one input.
#include "backends/cuda/common/launch.cuh"
#include "core/kernels/elementwise.h"

namespace pullback::cuda {
namespace {

template <class Op, class T>
__global__ void unary(Op op, int64_t size, const T* in, void* out) {
  for (const int64_t i : grid_stride(size)) {
    auto result = op(in[i]);
    as<decltype(result)>(out)[i] = result;
  }
}

}  // namespace

void run(const Unary& k) {
  with_op(k.op, k.dtype, [&]<class Op, class T>(Op, T) {
    launch_kernel(unary<Op, T>, grid_for(k.size), Op{k.constants}, k.size, as<T>(k.in), k.out);
  });
}

}  // namespace pullback::cuda
