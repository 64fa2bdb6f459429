// Matrix products. Threads take tiles of the result. Within a tile, the sum is taken a block of
// terms at a time: a narrow panel of b is packed contiguously, and `gemm_tile` multiplies a by it.
//
// Eigen is used only for matrices times vectors. Its general product repacks both operands, which
// on the long, thin matrices of flex convolution costs half as much again as the arithmetic.
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC diagnostic ignored "-Wuninitialized"  // g++ 12 warns in its own AVX-512 headers.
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
void matrix_times_vector(MatrixView<const T> matrix, const T* vector, T* result, int64_t rows,
                         int64_t depth) {
  Eigen::Map<Column<T>> out(result, rows);
  const Eigen::Map<const Column<T>> in(vector, depth);
  if (matrix.column_stride == 1) {
    out.noalias() = Matrix<T, Eigen::RowMajor>(matrix.data, rows, depth, matrix.row_stride) * in;
  } else {
    out.noalias() = Matrix<T, Eigen::ColMajor>(matrix.data, rows, depth, matrix.column_stride) * in;
  }
}

/// The buffers into which blocks of both operands are packed. A task reuses them for all its tiles.
template <class T>
struct PackBuffers {
  /// A panel is reread for every few rows of `a`. At this depth it takes at most 64 KiB of cache.
  static constexpr int64_t max_depth = 256, panel_width = gemm_tile_vectors * lanes<T>;

  PackBuffers(const Matmul& k, int64_t tile_height)
      : depth(std::min(k.k, max_depth)),
        a_pitch(depth + lanes<T>),
        b_panel(depth * panel_width),
        a_block(k.transpose_a ? tile_height * a_pitch : 0) {}

  int64_t depth, a_pitch;
  Scratch<T> b_panel, a_block;
};

/// Copies [depth, width] of `b` into `panel`, and pads its rows with zeros to whole vectors.
template <class T>
PULLBACK_INLINE void pack_panel(MatrixView<const T> b, int64_t depth, int64_t width, T* panel) {
  constexpr int64_t pitch = PackBuffers<T>::panel_width;
  for (int64_t i = 0; width % lanes<T> != 0 && i < depth; ++i)
    store<T>(panel + i * pitch + width / lanes<T> * lanes<T>, Vec<T>{});
  if (b.column_stride != 1) return transpose(b.data, b.column_stride, panel, pitch, width, depth);
  for (int64_t i = 0; i < depth; ++i) copy_short(b.at(i, 0), width, panel + i * pitch);
}

template <class T>
void matrix_times_matrix(MatrixView<const T> a, MatrixView<const T> b, MatrixView<T> out, int64_t m,
                         int64_t n, int64_t k, const PackBuffers<T>& buffers) {
  constexpr int64_t panel_width = PackBuffers<T>::panel_width;
  for (int64_t first = 0; first < k; first += buffers.depth) {
    const int64_t depth = std::min(buffers.depth, k - first);
    MatrixView<const T> a_block{a.at(0, first), a.row_stride};
    if (a.column_stride != 1) {
      transpose<T>(a_block.data, a.column_stride, buffers.a_block, buffers.a_pitch, depth, m);
      a_block = {buffers.a_block, buffers.a_pitch};
    }
    for (int64_t x = 0; x < n; x += panel_width) {
      const int64_t width = std::min(panel_width, n - x);
      pack_panel<T>(b.from(first, x), depth, width, buffers.b_panel);
      gemm_tile<T>(a_block, {buffers.b_panel, panel_width}, out.from(0, x), m, depth, width,
                   first > 0 ? WriteMode::add : WriteMode::overwrite);
    }
  }
}

template <class T>
MatrixView<const T> operand_a(const Matmul& k, int64_t item) {
  return {as<T>(k.a) + item * k.a_stride, k.transpose_a ? 1 : k.k, k.transpose_a ? k.m : 1};
}
template <class T>
MatrixView<const T> operand_b(const Matmul& k, int64_t item) {
  return {as<T>(k.b) + item * k.b_stride, k.transpose_b ? 1 : k.n, k.transpose_b ? k.k : 1};
}

/// out = a[rows, terms] b[terms, columns].
template <class T>
void partial_product(const Matmul& k, int64_t item, Range rows, Range columns, Range terms,
                     MatrixView<T> out, const PackBuffers<T>& buffers) {
  const auto a = operand_a<T>(k, item).from(rows.begin, terms.begin);
  const auto b = operand_b<T>(k, item).from(terms.begin, columns.begin);
  if (k.n == 1) return matrix_times_vector(a, b.data, out.data, rows.size(), terms.size());
  if (k.m == 1) {
    const MatrixView<const T> b_transposed{b.data, b.column_stride, b.row_stride};
    return matrix_times_vector(b_transposed, a.data, out.data, columns.size(), terms.size());
  }
  matrix_times_matrix(a, b, out, rows.size(), columns.size(), terms.size(), buffers);
}

template <class T>
void multiply_tile(const Matmul& k, int64_t item, Range rows, Range columns,
                   const PackBuffers<T>& buffers) {
  // A float32 sum of millions of terms would drift by percents. So a long one is taken in parts,
  // which are added in float64. Parts of this length make that extra work negligible.
  constexpr int64_t max_terms = 4096;
  T* out = as<T>(k.out) + (item * k.m + rows.begin) * k.n + columns.begin;
  if (std::is_same_v<T, double> || k.k <= max_terms) {
    return partial_product<T>(k, item, rows, columns, {0, k.k}, {out, k.n}, buffers);
  }
  const int64_t width = columns.size(), size = rows.size() * width;
  const Scratch<T> part(size);
  const Scratch<double> totals(size);
  std::fill_n<double*>(totals, size, 0);
  for (int64_t first = 0; first < k.k; first += max_terms) {
    const Range terms{first, std::min(first + max_terms, k.k)};
    partial_product<T>(k, item, rows, columns, terms, {part, width}, buffers);
    std::transform<T*, double*, double*>(part, part + size, totals, totals, std::plus());
  }
  for (int64_t r = 0; r < rows.size(); ++r) std::copy_n(totals + r * width, width, out + r * k.n);
}

/// Up to this many rows, columns and terms, as in 3-D geometry, plain loops beat packing.
constexpr int max_tiny_size = 4;

template <class T, int Depth, int Width>
void multiply_tiny(const Matmul& k, Range items) {
  auto a = operand_a<T>(k, items.begin), b = operand_b<T>(k, items.begin);
  T* __restrict out = as<T>(k.out) + items.begin * k.m * Width;
  const int64_t height = k.m, a_stride = k.a_stride, b_stride = k.b_stride;
  for (int64_t i = 0; i < items.size(); ++i, a.data += a_stride, b.data += b_stride) {
    for (int64_t r = 0; r < height; ++r) {
      for (int c = 0; c < Width; ++c) {
        T sum = 0;
        for (int t = 0; t < Depth; ++t) sum += *a.at(r, t) * *b.at(t, c);
        *out++ = sum;
      }
    }
  }
}

template <class T>
void tiny_matmul(const Matmul& k) {
  constexpr double ns_per_matrix = 2, ns_per_multiply_add = 0.4;
  const double ns = ns_per_matrix + ns_per_multiply_add * static_cast<double>(k.m * k.n * k.k);
  parallel_for(k.batch, ns, [&](int64_t begin, int64_t end) {
    with_count<max_tiny_size>(k.k, [&]<int Depth>(Int<Depth>) {
      with_count<max_tiny_size>(k.n, [&](auto n) { multiply_tiny<T, Depth, n>(k, {begin, end}); });
    });
  });
}

/// How the result is cut into tiles. They start low enough for a block of `a` to stay in the
/// cache, and are halved until there are enough for many threads or each is too little work.
struct Tiling {
  explicit Tiling(const Matmul& matmul) : k(matmul) {
    while (count() < target_count && ns_per_tile() > serial_nanoseconds &&
           std::max(height, width) > width_step) {
      if (width >= height) {
        width = round_up(width / 2, width_step);
      } else {
        height = ceil_div(height, 2);
      }
    }
  }

  int64_t count() const { return k.batch * ceil_div(k.m, height) * ceil_div(k.n, width); }
  double ns_per_tile() const {
    constexpr double ns_per_call = 200, multiply_adds_per_ns = 50;
    constexpr int64_t extra = 8;  // Packing and padding count as this many more rows and columns.
    const auto b_size = static_cast<double>(std::min(width, k.n + extra) * k.k);
    return ns_per_call + static_cast<double>(height + extra) * b_size / multiply_adds_per_ns;
  }

  static constexpr int64_t max_height = 384, target_count = 16;
  static constexpr int64_t width_step = 64;  // This is a whole number of panels in every build.
  const Matmul& k;
  int64_t height = ceil_div(k.m, ceil_div(k.m, max_height)), width = round_up(k.n, width_step);
};

template <class T>
void tiled_matmul(const Matmul& k) {
  const Tiling tiling(k);
  const int64_t height = tiling.height, width = tiling.width;
  const int64_t tiles_y = ceil_div(k.m, height), tiles_x = ceil_div(k.n, width);
  parallel_for(tiling.count(), tiling.ns_per_tile(), [&](int64_t begin, int64_t end) {
    const PackBuffers<T> buffers(k, height);
    for (int64_t i = begin; i < end; ++i) {
      if (tiles_y * tiles_x == 1) {  // This spares each of many small products three divisions.
        multiply_tile<T>(k, i, {0, k.m}, {0, k.n}, buffers);
        continue;
      }
      const int64_t top = i / tiles_x % tiles_y * height, left = i % tiles_x * width;
      multiply_tile<T>(k, i / tiles_x / tiles_y, {top, std::min(top + height, k.m)},
                       {left, std::min(left + width, k.n)}, buffers);
    }
  });
}

}  // namespace

void run(const Matmul& k) {
  const bool is_tiny = std::max({k.m, k.n, k.k}) <= max_tiny_size;
  with_float(k.dtype, [&]<class T>(T) { is_tiny ? tiny_matmul<T>(k) : tiled_matmul<T>(k); });
}

}  // namespace pullback::cpu
