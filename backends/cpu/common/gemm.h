// The register-tiled product that matmul and convolution share.
#pragma once

#include "backends/cpu/common/vector.h"

namespace pullback::cpu {

template <class T>
struct Strided {
  T* data;
  int64_t row, column = 1;
};

/// The vectors across one register tile.
inline constexpr int gemm_tile_vectors = vector_registers == 32 ? 4 : 2;

/// out[r, x] = the sum over n of weights[r, n] * in[n, x], on top of `out` if `add`. The rows of
/// `in` hold whole vectors.
template <class T>
void gemm_tile(Strided<const T> weights, Strided<const T> in, Strided<T> out, int64_t rows,
               int64_t depth, int64_t width, bool add = false);

}  // namespace pullback::cpu
