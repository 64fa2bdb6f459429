// The register-tiled matrix product that matmul and convolution share.
#pragma once

#include "backends/cpu/common/vector.h"

namespace pullback::cpu {

template <class T>
struct MatrixView {
  T* at(int64_t i, int64_t j) const { return data + i * row_stride + j * column_stride; }
  MatrixView from(int64_t i, int64_t j) const { return {at(i, j), row_stride, column_stride}; }

  T* data;
  int64_t row_stride, column_stride = 1;
};

/// The size of a register tile. Its accumulators take three quarters of the vector registers.
inline constexpr int gemm_tile_rows = 6, gemm_tile_vectors = vector_registers == 32 ? 4 : 2;

/// out = a b, where a is [rows, depth] and b is [depth, width]. The rows of `b` and `out` are
/// contiguous, and those of `b` are padded to whole vectors.
template <class T>
void gemm_tile(MatrixView<const T> a, MatrixView<const T> b, MatrixView<T> out, int64_t rows,
               int64_t depth, int64_t width, WriteMode mode = WriteMode::overwrite);

}  // namespace pullback::cpu
