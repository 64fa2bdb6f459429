#include "pullback/matmul.h"

#include "core/kernels/matmul.h"
#include "ops/common/product.h"
#include "pullback/elementwise.h"
#include "pullback/reduce.h"

namespace pullback {
namespace {

Shape batch_of(const Tensor& x) { return x.shape().part(0, x.rank() - 2); }

/// a [..., k] times one matrix, as a single product.
Tensor rows_times(const Tensor& a, const Tensor& b, bool transpose_b) {
  const Shape rows = a.shape().part(0, a.rank() - 1);
  const Tensor out =
      matrix_product(reshape(a, {rows.elements(), a.shape()[-1]}), false, b, transpose_b);
  return reshape(out, rows + Shape{out.shape()[1]});
}

/// An operand's matrices as op sees them, with `rank` batch axes.
struct Factor {
  Factor(const Tensor& x, bool transposed, int rank)
      : x(x), rows(transposed ? rank + 1 : rank), columns(transposed ? rank : rank + 1) {
    while (shape.rank() + x.rank() < rank + 2) shape.push_back(1);
    shape = shape + x.shape();
  }

  /// As [batch, rows, columns], where each of those three is some of its axes.
  Tensor grouped(const Shape& rest, const std::array<Shape, 3>& groups) const {
    Shape lengths{1, 1, 1};
    for (int i = 0; i < 3; ++i) {
      for (const int64_t axis : groups[i]) lengths[i] *= shape[axis];
    }
    const Shape order = rest + groups[0] + groups[1] + groups[2];
    return reshape(permute_dims(reshape(x, shape), order), lengths);
  }

  Tensor x;
  int rows, columns;  // axes
  Shape shape;
};

/// The product with nothing broadcast: batch axes that only a has join its rows, and those that
/// only b has join its columns. A shared matrix then gets one gradient, and not one per item.
Tensor folded_product(const Factor& a, const Factor& b, const Shape& batch) {
  Shape both, only_a, only_b;
  for (int axis = 0; axis < batch.rank(); ++axis) {
    (a.shape[axis] == b.shape[axis] ? both : b.shape[axis] == 1 ? only_a : only_b).push_back(axis);
  }
  const Tensor out =
      matrix_product(a.grouped(only_b, {both, only_a + Shape{a.rows}, Shape{a.columns}}), false,
                     b.grouped(only_a, {both, Shape{b.rows}, only_b + Shape{b.columns}}), false);

  const Shape shape = batch + Shape{a.shape[a.rows], b.shape[b.columns]};
  const Shape order = both + only_a + Shape{batch.rank()} + only_b + Shape{batch.rank() + 1};
  Shape unfolded, inverse = order;
  for (int i = 0; i < order.rank(); ++i) {
    unfolded.push_back(shape[order[i]]);
    inverse[order[i]] = i;
  }
  return permute_dims(reshape(out, unfolded), inverse);
}

}  // namespace

Tensor matrix_product(const Tensor& a, bool transpose_a, const Tensor& b, bool transpose_b) {
  const Shape batch = broadcast_shapes(batch_of(a), batch_of(b));
  const int64_t m = a.shape()[transpose_a ? -1 : -2], k = a.shape()[transpose_a ? -2 : -1];
  const int64_t n = b.shape()[transpose_b ? -2 : -1];

  // Repeating a matrix costs an array of that size per item, for its gradient if not for a copy.
  // Folding costs a copy of the operands and of the result, so the cheaper of the two is taken.
  const auto items = static_cast<double>(batch.elements());
  const auto total = [&](int64_t rows, int64_t columns) { return items * rows * columns; };
  const auto given = static_cast<double>(a.size() + b.size());
  if (total(m, k) + total(k, n) - given > given + total(m, n)) {
    return folded_product({a, transpose_a, batch.rank()}, {b, transpose_b, batch.rank()}, batch);
  }
  // The kernel takes the whole batch or a single matrix.
  const auto is_partial = [&](const Tensor& x) {
    return batch_of(x).elements() != 1 && batch_of(x).elements() != batch.elements();
  };
  if (is_partial(a) || is_partial(b)) {
    const auto stretched = [&](const Tensor& x) {
      return is_partial(x) ? broadcast_to(x, batch + x.shape().part(x.rank() - 2, x.rank())) : x;
    };
    return matrix_product(stretched(a), transpose_a, stretched(b), transpose_b);
  }

  Array out = compute(batch + Shape{m, n}, a.dtype(), {&a.array(), &b.array()}, [&](void* data) {
    return kernel::Matmul{a.dtype(),
                          batch.elements(),
                          m,
                          n,
                          k,
                          transpose_a,
                          transpose_b,
                          a.size() == m * k ? 0 : m * k,
                          b.size() == k * n ? 0 : k * n,
                          a.array().data(),
                          b.array().data(),
                          data};
  });

  const auto rule = [transpose_a, transpose_b, a_shape = a.shape(), b_shape = b.shape(),
                     a = saved_for(b, a), b = saved_for(a, b)](const Tensor& g, Needed needed) {
    const bool ta = transpose_a, tb = transpose_b;
    Gradients out(2);
    if (needed[0])
      out[0] =
          sum_to(ta ? matrix_product(b, tb, g, true) : matrix_product(g, false, b, !tb), a_shape);
    if (needed[1])
      out[1] =
          sum_to(tb ? matrix_product(g, true, a, ta) : matrix_product(a, !ta, g, false), b_shape);
    return out;
  };
  return record("matmul", std::move(out), {a, b}, rule);
}

Tensor matmul(const Tensor& a, const Tensor& b) {
  const Call call("matmul");
  const Precision precision({a, b});
  if (a.rank() == 0 || b.rank() == 0 || a.shape()[-1] != b.shape()[b.rank() == 1 ? -1 : -2]) {
    throw ValueError("needs [..., m, k] and [..., k, n], or vectors of length k, but was given ", a,
                     " and ", b, ".");
  }
  const Tensor left = precision.in(a), right = precision.in(b);
  if (b.rank() == 1)
    return precision.out(squeeze(rows_times(left, expand_dims(right, 1), false), -1));
  if (b.rank() == 2) return precision.out(rows_times(left, right, false));
  if (a.rank() == 1) return precision.out(squeeze(matmul(expand_dims(left, 0), right), -2));
  return precision.out(matrix_product(left, false, right, false));
}

Tensor linear(const Tensor& input, const Tensor& weight, const Tensor& bias) {
  const Call call("linear");
  const Precision precision({input, weight, bias});
  if (input.rank() == 0) throw ValueError("input must be [..., in], but is ", input, ".");
  check_shape("weight", weight, {-1, input.shape()[-1]}, text("[out, in] for input ", input));
  if (bias) check_shape("bias", bias, {weight.shape()[0]}, "[out]");

  const Tensor out = rows_times(precision.in(input), precision.in(weight), true);
  return precision.out(bias ? out + precision.in(bias) : out);
}

}  // namespace pullback
