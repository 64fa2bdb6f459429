// Solves one linear system, written once for host and device.
#pragma once

#include "core/elements.h"
#include "core/kernels/linalg.h"

namespace pullback::kernel {

/// A row-major matrix whose consecutive elements lie `spacing` apart.
template <class T>
struct Matrix {
  PULLBACK_INLINE T& operator()(int64_t row, int64_t column) const {
    return data[(row * columns + column) * spacing];
  }
  /// row -= factor * other_row, from column `first` on.
  PULLBACK_INLINE void subtract(int64_t row, T factor, int64_t other_row, int64_t first = 0) const {
    for (int64_t j = first; j < columns; ++j) (*this)(row, j) -= factor * (*this)(other_row, j);
  }
  PULLBACK_INLINE void swap_rows(int64_t row, int64_t other_row) const {
    for (int64_t j = 0; j < columns; ++j) {
      const T held = (*this)(row, j);
      (*this)(row, j) = (*this)(other_row, j);
      (*this)(other_row, j) = held;
    }
  }

  T* data;
  int64_t columns, spacing;
};

/// Whether pivot k of the factors `lu` is 0, or is only the rounding error of a product that was
/// subtracted from it. No scaling of rows or columns changes that, so diag(1, 1e-30) is regular.
template <class T>
PULLBACK_INLINE bool pivot_vanishes(const Matrix<T>& lu, int64_t k) {
  // Four times the dtype's epsilon: the product and its two factors have each been rounded.
  constexpr T rounding_error = sizeof(T) == 4 ? 0x1p-21 : 0x1p-50;
  const T pivot = std::abs(lu(k, k));
  bool vanishes = pivot == 0;
  for (int64_t j = 0; j < k; ++j) {
    vanishes |= pivot < rounding_error * std::abs(lu(k, j) * lu(j, k));
  }
  return vanishes;
}

/// Solves system `item` of `k` by Gaussian elimination with partial pivoting. `lu` [n, n] and `x`
/// [n, columns] are working memory.
template <class T>
PULLBACK_INLINE void solve_system(const Solve& k, int64_t item, const Matrix<T>& lu,
                                  const Matrix<T>& x) {
  const int64_t n = lu.columns, x_size = n * x.columns;
  const T* a = static_cast<const T*>(k.a) + item * k.a_stride;
  const T* b = static_cast<const T*>(k.b) + item * k.b_stride;
  for (int64_t i = 0; i < n * n; ++i) lu(0, i) = a[i];
  for (int64_t i = 0; i < x_size; ++i) x(0, i) = b[i];

  bool singular = false;
  for (int64_t step = 0; step < n; ++step) {
    int64_t best = step;
    for (int64_t row = step + 1; row < n; ++row) {
      if (beats(std::abs(lu(row, step)), std::abs(lu(best, step)))) best = row;
    }
    lu.swap_rows(step, best);
    x.swap_rows(step, best);
    singular |= pivot_vanishes(lu, step);
    for (int64_t row = step + 1; row < n; ++row) {
      const T factor = lu(row, step) /= lu(step, step);
      lu.subtract(row, factor, step, /*first=*/step + 1);
      x.subtract(row, factor, step);
    }
  }
  for (int64_t row = n - 1; row >= 0; --row) {
    for (int64_t later = row + 1; later < n; ++later) x.subtract(row, lu(row, later), later);
    const T pivot = lu(row, row);
    for (int64_t j = 0; j < x.columns; ++j) x(row, j) /= pivot;
  }

  T* out = static_cast<T*>(k.out) + item * x_size;
  for (int64_t i = 0; i < x_size; ++i) out[i] = x(0, i);
  k.singular[item] = singular;
}

}  // namespace pullback::kernel
