// Matrix products, in tiles of the result.
//
// Eigen takes matrices times vectors. Its general product repacks both operands, which on the long,
// thin matrices of flex convolution costs half as much again as the arithmetic.
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC diagnostic ignored "-Wuninitialized"  // g++ 12 says so of its own AVX-512 headers
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <Eigen/Core>

#include "backends/cpu/common/gemm.h"
#include "core/kernels/matmul.h"

namespace pullback::cpu {
namespace {

template <class T>
using Column = Eigen::Matrix<T, Eigen::Dynamic, 1>;
template <class T, int Order>
using Matrix = Eigen::Map<const Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic, Order>, 0,
                          Eigen::OuterStride<>>;

template <class T>
void matrix_times_vector(Strided<const T> matrix, const T* vector, T* result, int64_t rows,
                         int64_t depth) {
  Eigen::Map<Column<T>> out(result, rows);
  const Eigen::Map<const Column<T>> in(vector, depth);
  if (matrix.column == 1) {
    out.noalias() = Matrix<T, Eigen::RowMajor>(matrix.data, rows, depth, matrix.row) * in;
  } else {
    out.noalias() = Matrix<T, Eigen::ColMajor>(matrix.data, rows, depth, matrix.column) * in;
  }
}

/// Where blocks of both operands are laid out for the register tile. A task reuses one.
template <class T>
struct Packed {
  static constexpr int64_t panel_width = gemm_tile_vectors * lanes<T>;

  Packed(const Matmul& k, int64_t height)
      : block(std::min<int64_t>(k.k, 256)),
        pitch(block + lanes<T>),
        panel(block * panel_width),
        rows(k.transpose_a ? height * pitch : 0) {}

  int64_t block, pitch;
  Scratch<T> panel, rows;
};

template <class T>
void matrix_times_matrix(Strided<const T> a, Strided<const T> b, Strided<T> out, int64_t m,
                         int64_t n, int64_t k, const Packed<T>& packed) {
  constexpr int64_t panel_width = Packed<T>::panel_width;
  const auto& [block, pitch, panel, rows] = packed;
  for (int64_t first = 0; first < k; first += block) {
    const int64_t depth = std::min(block, k - first);
    Strided<const T> left{a.data + first * a.column, a.row};
    if (a.column != 1) {
      transpose<T>(left.data, a.column, rows, pitch, depth, m);
      left = {rows, pitch};
    }
    for (int64_t x = 0; x < n; x += panel_width) {
      const int64_t width = std::min(panel_width, n - x);
      const T* right = b.data + first * b.row + x * b.column;
      for (int64_t i = 0; width % lanes<T> != 0 && i < depth; ++i) {
        store<T>(panel + i * panel_width + width / lanes<T> * lanes<T>, Vec<T>{});
      }
      if (b.column != 1) transpose<T>(right, b.column, panel, panel_width, width, depth);
      for (int64_t i = 0; b.column == 1 && i < depth; ++i)
        copy_short<T>(right + i * b.row, width, panel + i * panel_width);
      gemm_tile<T>(left, {panel, panel_width}, {out.data + x, out.row}, m, depth, width, first > 0);
    }
  }
}

template <class T>
std::pair<Strided<const T>, Strided<const T>> operands(const Matmul& k, int64_t item) {
  return {{as<T>(k.a) + item * k.a_stride, k.transpose_a ? 1 : k.k, k.transpose_a ? k.m : 1},
          {as<T>(k.b) + item * k.b_stride, k.transpose_b ? 1 : k.n, k.transpose_b ? k.k : 1}};
}

/// The terms of one tile of the result whose positions in the sum are `terms`.
template <class T>
void multiply_terms(const Matmul& k, int64_t item, Range rows, Range columns, Range terms,
                    Strided<T> out, const Packed<T>& packed) {
  auto [a, b] = operands<T>(k, item);
  a.data += rows.begin * a.row + terms.begin * a.column;
  b.data += columns.begin * b.column + terms.begin * b.row;
  if (k.n == 1) return matrix_times_vector(a, b.data, out.data, rows.size(), terms.size());
  if (k.m == 1) {
    return matrix_times_vector<T>({b.data, b.column, b.row}, a.data, out.data, columns.size(),
                                  terms.size());
  }
  matrix_times_matrix(a, b, out, rows.size(), columns.size(), terms.size(), packed);
}

template <class T>
void multiply_tile(const Matmul& k, int64_t item, Range rows, Range columns,
                   const Packed<T>& packed) {
  // A float32 sum of millions of terms would drift by percents. So a long one is taken in parts,
  // which are added in float64. Parts of this length make that extra work negligible.
  constexpr int64_t longest_part = 4096;
  T* out = as<T>(k.out) + (item * k.m + rows.begin) * k.n + columns.begin;
  if (std::is_same_v<T, double> || k.k <= longest_part) {
    return multiply_terms<T>(k, item, rows, columns, {0, k.k}, {out, k.n}, packed);
  }
  const int64_t width = columns.size(), size = rows.size() * width;
  const Scratch<T> part(size);
  const Scratch<double> totals(size);
  std::fill_n<double*>(totals, size, 0);
  for (int64_t first = 0; first < k.k; first += longest_part) {
    const Range terms{first, std::min(first + longest_part, k.k)};
    multiply_terms<T>(k, item, rows, columns, terms, {part, width}, packed);
    std::transform<T*, double*, double*>(part, part + size, totals, totals, std::plus());
  }
  for (int64_t r = 0; r < rows.size(); ++r) std::copy_n(totals + r * width, width, out + r * k.n);
}

/// Up to this many rows, columns and terms, as in 3-D geometry, packing costs more than plain
/// loops.
constexpr int tiny = 4;

template <class T>
void multiply_tiny(const Matmul& k, Range items) {
  with_count<tiny>(k.k, [&](auto depth) {
    with_count<tiny>(k.n, [&](auto width) {
      auto [a, b] = operands<T>(k, items.begin);
      T* __restrict out = as<T>(k.out) + items.begin * k.m * width;
      const int64_t height = k.m, a_stride = k.a_stride, b_stride = k.b_stride;
      for (int64_t i = 0; i < items.size(); ++i, a.data += a_stride, b.data += b_stride) {
        for (int64_t r = 0; r < height; ++r) {
          for (int c = 0; c < width; ++c) {
            T sum = 0;
            for (int t = 0; t < depth; ++t) {
              sum += a.data[r * a.row + t * a.column] * b.data[t * b.row + c * b.column];
            }
            *out++ = sum;
          }
        }
      }
    });
  });
}

}  // namespace

void run(const Matmul& k) {
  if (std::max({k.m, k.n, k.k}) <= tiny) {
    return parallel_for(
        k.batch, 2 + 0.4 * static_cast<double>(k.m * k.n * k.k), [&](int64_t begin, int64_t end) {
          with_float(k.dtype, [&]<class T>(T) { multiply_tiny<T>(k, {begin, end}); });
        });
  }
  // Tiles are low enough for the cache, and then halved until there is work for many threads.
  constexpr int64_t step = 64;
  int64_t height = ceil_div(k.m, ceil_div(k.m, 384)), width = round_up(k.n, step);
  const auto tiles = [&] { return k.batch * ceil_div(k.m, height) * ceil_div(k.n, width); };
  const auto nanoseconds = [&] {
    return 200 + static_cast<double>(height + 8) *
                     static_cast<double>(std::min(width, k.n + 8) * k.k) / 50;
  };
  while (tiles() < 16 && nanoseconds() > serial_nanoseconds && std::max(height, width) > step) {
    width >= height ? width = round_up(width / 2, step) : height = ceil_div(height, 2);
  }
  const int64_t down = ceil_div(k.m, height), across = ceil_div(k.n, width);
  parallel_for(tiles(), nanoseconds(), [&](int64_t begin, int64_t end) {
    with_float(k.dtype, [&]<class T>(T) {
      const Packed<T> packed(k, height);
      for (int64_t i = begin; i < end; ++i) {
        if (down * across == 1) {  // spares each of many small products three divisions
          multiply_tile<T>(k, i, {0, k.m}, {0, k.n}, packed);
          continue;
        }
        const int64_t top = i / across % down * height, left = i % across * width;
        multiply_tile<T>(k, i / across / down, {top, std::min(top + height, k.m)},
                         {left, std::min(left + width, k.n)}, packed);
      }
    });
  });
}

}  // namespace pullback::cpu
