// Elementwise ops of two inputs, which broadcast against each other.
#include "backends/cuda/common/map.cuh"
#include "core/kernels/elementwise.h"

namespace pullback::cuda {

void run(const Binary& k) {
  with_op(k.op, k.dtype, [&]<class Op, class T>(Op, T) {
    map(Op{k.constants}, with_dense_operand(k.loop), as<decltype(Op{}(T{}, T{}))>(k.out),
        Input<T>(k.a, k.a_on_host), Input<T>(k.b, k.b_on_host));
  });
}

}  // namespace pullback::cuda
