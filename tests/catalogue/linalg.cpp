#include "tests/catalogue/catalogue.h"

namespace pullback::test {
namespace {

using linalg::cross, linalg::inv, linalg::solve;

/// Matrices that are well conditioned, but only with pivoting: row i is dominated by its element in
/// column i + 1, and the last row by its first.
Table regular_matrices(Draw& d, const Shape& batch, int64_t n) {
  Table a = d.values(batch + Shape{n, n}, -1, 1);
  for_each(a.shape, [&](const Index& i) {
    a[i] = i[-1] == (i[-2] + 1) % n ? a[i] + 4 : a[i] / static_cast<double>(n);
  });
  return a;
}

/// Jacobi's iteration, on each row's dominant element. Every round shrinks the error threefold.
Table solved(const Table& a, const Table& b) {
  constexpr int rounds = 36;
  const int64_t n = a.shape[-1], columns = b.shape[-1];
  const Shape batch = broadcast(a.shape.part(0, a.rank() - 2), b.shape.part(0, b.rank() - 2));
  Table x(batch + Shape{n, columns});
  for_each(batch + Shape{columns}, [&](const Index& system) {
    const auto at = [&](int64_t row, int64_t column) {
      return system.with(-1, row) + Shape{column};
    };
    Table matrix({n, n}), right({n}), unknowns({n});
    for (int64_t i = 0; i < n; ++i) {
      right(i) = b[at(i, system[-1])];
      for (int64_t j = 0; j < n; ++j) matrix(i, j) = a[at(i, j)];
    }
    for (int64_t step = 0; step < rounds * n; ++step) {
      const int64_t row = step % n, dominant = (row + 1) % n;
      double residual = right(row);
      for (int64_t j = 0; j < n; ++j) residual -= matrix(row, j) * unknowns(j);
      unknowns(dominant) += residual / matrix(row, dominant);
    }
    for (int64_t i = 0; i < n; ++i) x[at(i, system[-1])] = unknowns(i);
  });
  return x;
}

/// Each size up to 4 has code of its own.
int64_t matrix_size(Draw& d) { return d.every<int64_t>({1, 2, 3, 4, d.by_size(5, 11)}); }

Sample solve_sample(Draw& d) {
  const int64_t n = matrix_size(d);
  const bool is_vector = d.every({false, false, true});
  const Shape shape = d.shape({3, 150, 5}, /*cost=*/10 * n * n), batch = shape.part(0, 2);
  const Shape b_shape = is_vector ? Shape{n} : d.shrunk(batch) + Shape{n, shape[2]};
  return {{regular_matrices(d, d.shrunk(batch), n), d.values(b_shape)},
          [](Tensors x) { return solve(x[0], x[1]); },
          [=](Tables x) {
            const Table result = solved(x[0], is_vector ? x[1].as({n, 1}) : x[1]);
            return is_vector ? result.as(without(result.shape, result.rank() - 1)) : result;
          }};
}

Sample inv_sample(Draw& d) {
  const int64_t n = matrix_size(d);
  return {
      {regular_matrices(d, d.shape({900}, /*cost=*/10 * n * n), n)},
      [](Tensors x) { return inv(x[0]); },
      [=](Tables x) {
        return solved(x[0], tabulate({n, n}, real, [](const Index& i) { return i[0] == i[1]; }));
      }};
}

Sample cross_sample(Draw& d) {
  const Shape others = d.any_shape();
  const int at = d.integer(0, others.rank());
  const int64_t axis = d.axis(at, others.rank() + 1);
  const Shape shape = inserted(others, at, 3);
  const Shape shorter = d.shrunk(others.part(0, at)) + shape.part(at, shape.rank());
  const DType dtype = d.every({real, real, real, DType::int32});
  return {{d.of(dtype, shorter), d.of(dtype, shape)},
          [=](Tensors x) { return cross(x[0], x[1], axis); },
          [=](Tables x) {
            return tabulate(shape, dtype, [&](const Index& i) {
              const Index j = i.with(at, (i[at] + 1) % 3), k = i.with(at, (i[at] + 2) % 3);
              return x[0][j] * x[1][k] - x[0][k] * x[1][j];
            });
          }};
}

const Family family{
    Op{"solve",
       solve_sample,
       {REFUSES(ValueError, "must be square", solve(floats({2, 3}), floats({2}))),
        REFUSES(ValueError, "last axis of length 1", solve(floats({4, 2, 2}), floats({4, 2}))),
        REFUSES(ValueError, "broadcast", solve(floats({4, 2, 2}), floats({3, 2, 1}))),
        REFUSES(ValueError, "the matrix is singular", solve(floats({2, 2}), floats({3, 2, 1}))),
        REFUSES(TypeError, "needs floats", solve(ints({2, 2}), ints({2})))}},
    Op{"inv",
       inv_sample,
       {REFUSES(ValueError, "must be square", inv(floats({2}))),
        REFUSES(ValueError, "at [0] of the batch is singular", inv(floats({3, 2, 2})))}},
    Op{"cross",
       cross_sample,
       {REFUSES(ValueError, "length 3 in both", cross(floats({3}), floats({1}))),
        REFUSES(ValueError, "length 3 in both", cross(floats({3, 3}), floats({3}), 0)),
        REFUSES(ValueError, "broadcast", cross(floats({2, 3}), floats({4, 3})))}},
};

}  // namespace
}  // namespace pullback::test
