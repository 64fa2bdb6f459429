// Elementwise ops of one input.
#include "backends/cuda/common/map.cuh"
#include "core/kernels/elementwise.h"

namespace pullback::cuda {

void run(const Unary& k) {
  with_op(k.op, k.dtype, [&]<class Op, class T>(Op, T) {
    map(Op{k.constants}, dense_loop<2>(k.size), as<decltype(Op{}(T{}))>(k.out), Input<T>(k.in));
  });
}

}  // namespace pullback::cuda
