// Elementwise ops of two inputs, which broadcast against each other.
#include "backends/cuda/common/strided_loop.cuh"
#include "core/kernels/elementwise.h"

namespace pullback::cuda {
namespace {

template <class Op, class T>
__global__ void binary(Op op, StridedLoop<2> loop, const T* a, const T* b, void* out) {
  for (const int64_t i : grid_stride(loop.size)) {
    const auto [in_a, in_b] = loop.offsets(i).at;
    auto result = op(a[in_a], b[in_b]);
    as<decltype(result)>(out)[i] = result;
  }
}

}  // namespace

void run(const Binary& k) {
  const Grid grid = grid_for(k.loop.size);
  with_op(k.op, k.dtype, [&]<class Op, class T>(Op, T) {
    launch_kernel(binary<Op, T>, grid, Op{k.constants}, StridedLoop(k.loop), as<T>(k.a), as<T>(k.b),
                  k.out);
  });
}

}  // namespace pullback::cuda
