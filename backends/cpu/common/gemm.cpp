// A register tile of the result is accumulated over the whole depth and stored once. Each step
// loads a few vectors of one row of `b`, and multiplies them by a few scalars of one column of `a`.
#include "backends/cpu/common/gemm.h"

namespace pullback::cpu {
namespace {

template <class T, int Rows, int Vectors>
void gemm_micro_kernel(const MatrixView<const T>& a, const MatrixView<const T>& b,
                       const MatrixView<T>& out, int64_t depth, int64_t width, WriteMode mode) {
  Vec<T> sums[Rows][Vectors] = {};
  const T *a_column = a.data, *b_row = b.data;
  for (int64_t n = 0; n < depth; ++n, b_row += b.row_stride, a_column += a.column_stride) {
    PULLBACK_UNROLL
    for (int r = 0; r < Rows; ++r) {
      PULLBACK_UNROLL
      for (int v = 0; v < Vectors; ++v)
        sums[r][v] += a_column[r * a.row_stride] * load(b_row + v * lanes<T>);
    }
  }
  const MatrixView<T> tile = out;  // A local copy need not be reloaded after each store.
  PULLBACK_UNROLL
  for (int r = 0; r < Rows; ++r) {
    PULLBACK_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      T* to = tile.data + r * tile.row_stride + v * lanes<T>;
      const int64_t count = v + 1 < Vectors ? lanes<T> : width - v * lanes<T>;
      store(to, mode == WriteMode::add ? load(to, count) + sums[r][v] : sums[r][v], count);
    }
  }
}

}  // namespace

template <class T>
void gemm_tile(MatrixView<const T> a, MatrixView<const T> b, MatrixView<T> out, int64_t rows,
               int64_t depth, int64_t width, WriteMode mode) {
  for (int64_t x = 0; x < width; x += gemm_tile_vectors * lanes<T>) {
    with_count<gemm_tile_vectors>(ceil_div(width - x, lanes<T>), [&]<int Vectors>(Int<Vectors>) {
      for (int64_t r = 0, height = 0; r < rows; r += height) {
        // The last two tiles split the remaining rows evenly, since a tile with few rows does
        // little arithmetic per load.
        const int64_t remaining = rows - r;
        height = remaining;
        if (remaining > gemm_tile_rows)
          height = std::min<int64_t>((remaining + 1) / 2, gemm_tile_rows);
        with_count<gemm_tile_rows>(height, [&]<int Rows>(Int<Rows>) {
          gemm_micro_kernel<T, Rows, Vectors>(a.from(r, 0), b.from(0, x), out.from(r, x), depth,
                                              width - x, mode);
        });
      }
    });
  }
}

template void gemm_tile(MatrixView<const float>, MatrixView<const float>, MatrixView<float>,
                        int64_t, int64_t, int64_t, WriteMode);
template void gemm_tile(MatrixView<const double>, MatrixView<const double>, MatrixView<double>,
                        int64_t, int64_t, int64_t, WriteMode);

}  // namespace pullback::cpu
