#include "backends/cpu/common/gemm.h"

namespace pullback::cpu {
namespace {

constexpr int tile_rows = 6;

template <class T, int Rows, int Vectors>
void gemm_micro_kernel(const Strided<const T>& weights, const Strided<const T>& in,
                       const Strided<T>& out, int64_t depth, int64_t width, bool add) {
  Vec<T> sums[Rows][Vectors] = {};
  const T *weight = weights.data, *term = in.data;
  for (int64_t n = 0; n < depth; ++n, term += in.row, weight += weights.column) {
    PULLBACK_UNROLL
    for (int r = 0; r < Rows; ++r) {
      PULLBACK_UNROLL
      for (int v = 0; v < Vectors; ++v)
        sums[r][v] += weight[r * weights.row] * load(term + v * lanes<T>);
    }
  }
  const Strided<T> to = out;
  PULLBACK_UNROLL
  for (int r = 0; r < Rows; ++r) {
    PULLBACK_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      T* at = to.data + r * to.row + v * lanes<T>;
      const int64_t count = v + 1 < Vectors ? lanes<T> : width - v * lanes<T>;
      store(at, add ? load(at, count) + sums[r][v] : sums[r][v], count);
    }
  }
}

}  // namespace

template <class T>
void gemm_tile(Strided<const T> weights, Strided<const T> in, Strided<T> out, int64_t rows,
               int64_t depth, int64_t width, bool add) {
  for (int64_t x = 0; x < width; x += gemm_tile_vectors * lanes<T>) {
    with_count<gemm_tile_vectors>(
        ceil_div(width - x, lanes<T>), [&]<int Vectors>(std::integral_constant<int, Vectors>) {
          for (int64_t r = 0; r < rows;) {
            // The last two tiles share what is left, since a low one wastes loads.
            const int64_t left = rows - r;
            with_count<tile_rows>(left > tile_rows ? (left + 1) / 2 : left, [&](auto height) {
              gemm_micro_kernel<T, height, Vectors>(
                  {weights.data + r * weights.row, weights.row, weights.column},
                  {in.data + x, in.row}, {out.data + r * out.row + x, out.row}, depth, width - x,
                  add);
              r += height;
            });
          }
        });
  }
}

template void gemm_tile(Strided<const float>, Strided<const float>, Strided<float>, int64_t,
                        int64_t, int64_t, bool);
template void gemm_tile(Strided<const double>, Strided<const double>, Strided<double>, int64_t,
                        int64_t, int64_t, bool);

}  // namespace pullback::cpu
