// Matrix products. The kernel takes a whole batch or a single matrix for each operand, and every
// other case of broadcasting is first reduced to those.
#include "pullback/matmul.h"

#include "core/kernels/matmul.h"
#include "ops/common/support.h"
#include "pullback/elementwise.h"
#include "pullback/reduce.h"

namespace pullback {
namespace {

/// Whether an operand of a matrix product is transposed first.
enum class Transpose { no, yes };

/// The recorded product of float32 or float64 matrices. Leading axes broadcast.
Tensor matrix_product(const Tensor& a, Transpose transpose_a, const Tensor& b,
                      Transpose transpose_b);

Shape batch_of(const Tensor& x) { return x.shape().part(0, x.rank() - 2); }

Transpose flipped(Transpose t) { return t == Transpose::yes ? Transpose::no : Transpose::yes; }

/// a [..., k] times the one matrix b, as a single product with all leading axes of a as its rows.
Tensor times_one_matrix(const Tensor& a, const Tensor& b, Transpose transpose_b) {
  const Shape rows = a.shape().part(0, a.rank() - 1);
  const Tensor matrix = reshape(a, {rows.elements(), a.shape()[-1]});
  const Tensor out = matrix_product(matrix, Transpose::no, b, transpose_b);
  return reshape(out, rows + Shape{out.shape()[1]});
}

/// An operand, with its shape padded by leading 1s to `batch_rank` batch axes.
struct MatrixBatch {
  MatrixBatch(const Tensor& x, bool transposed, int batch_rank)
      : x(x),
        row_axis(batch_rank + (transposed ? 1 : 0)),
        column_axis(batch_rank + (transposed ? 0 : 1)) {
    while (shape.rank() + x.rank() < batch_rank + 2) shape.push_back(1);
    shape = shape + x.shape();
  }

  /// x as [batch, rows, columns], each of which merges one group of its axes. `unit_axes` lists the
  /// remaining axes, which have length 1.
  Tensor regroup(const Shape& unit_axes, const std::array<Shape, 3>& groups) const {
    Shape lengths{1, 1, 1};
    for (int i = 0; i < 3; ++i) {
      for (const int64_t axis : groups[i]) lengths[i] *= shape[axis];
    }
    const Shape order = unit_axes + groups[0] + groups[1] + groups[2];
    return reshape(permute_dims(reshape(x, shape), order), lengths);
  }

  Tensor x;
  int row_axis, column_axis;  // once x is transposed, if it is
  Shape shape;
};

/// The product with nothing broadcast: batch axes that only a has are folded into its rows, and
/// those that only b has into its columns. A shared matrix then gets one gradient, not one per
/// item.
Tensor folded_product(const MatrixBatch& a, const MatrixBatch& b, const Shape& batch) {
  Shape both, only_a, only_b;  // lists of batch axes
  for (int axis = 0; axis < batch.rank(); ++axis) {
    Shape& only_one = b.shape[axis] == 1 ? only_a : only_b;
    (a.shape[axis] == b.shape[axis] ? both : only_one).push_back(axis);
  }
  const std::array a_groups{both, only_a + Shape{a.row_axis}, Shape{a.column_axis}};
  const std::array b_groups{both, Shape{b.row_axis}, only_b + Shape{b.column_axis}};
  const Tensor out = matrix_product(a.regroup(only_b, a_groups), Transpose::no,
                                    b.regroup(only_a, b_groups), Transpose::no);

  // `out` holds the result's axes in this order. They are split apart and permuted back.
  const Shape order = both + only_a + Shape{batch.rank()} + only_b + Shape{batch.rank() + 1};
  const Shape out_shape = batch + Shape{a.shape[a.row_axis], b.shape[b.column_axis]};
  Shape unfolded, inverse = order;
  for (int i = 0; i < order.rank(); ++i) {
    unfolded.push_back(out_shape[order[i]]);
    inverse[order[i]] = i;
  }
  return permute_dims(reshape(out, unfolded), inverse);
}

/// Whether `folded_product` makes fewer elements than broadcasting does. Broadcasting needs a
/// matrix per item, for the gradient if not for a copy. Folding copies the operands and the result.
bool folding_is_cheaper(int64_t batch, int64_t m, int64_t n, int64_t k, int64_t operand_elements) {
  const auto items = static_cast<double>(batch), operands = static_cast<double>(operand_elements);
  const double broadcasting_cost = items * m * k + items * k * n - operands;
  const double folding_cost = operands + items * m * n;
  return broadcasting_cost > folding_cost;
}

Tensor matrix_product(const Tensor& a, Transpose transpose_a, const Tensor& b,
                      Transpose transpose_b) {
  const bool a_transposed = transpose_a == Transpose::yes,
             b_transposed = transpose_b == Transpose::yes;
  const Shape batch = broadcast_shapes(batch_of(a), batch_of(b));
  const int64_t m = a.shape()[a_transposed ? -1 : -2], k = a.shape()[a_transposed ? -2 : -1];
  const int64_t n = b.shape()[b_transposed ? -2 : -1];
  if (folding_is_cheaper(batch.elements(), m, n, k, a.size() + b.size())) {
    return folded_product({a, a_transposed, batch.rank()}, {b, b_transposed, batch.rank()}, batch);
  }
  const auto needs_broadcast = [&](const Tensor& x) {
    return batch_of(x).elements() != 1 && batch_of(x).elements() != batch.elements();
  };
  if (needs_broadcast(a) || needs_broadcast(b)) {
    const auto broadcast = [&](const Tensor& x) {
      return needs_broadcast(x) ? broadcast_to(x, batch + Shape{x.shape()[-2], x.shape()[-1]}) : x;
    };
    return matrix_product(broadcast(a), transpose_a, broadcast(b), transpose_b);
  }

  Array out = compute(batch + Shape{m, n}, a.dtype(), {&a.array(), &b.array()}, [&](void* data) {
    return kernel::Matmul{.dtype = a.dtype(),
                          .batch = batch.elements(),
                          .m = m,
                          .n = n,
                          .k = k,
                          .transpose_a = a_transposed,
                          .transpose_b = b_transposed,
                          .a_stride = a.size() == m * k ? 0 : m * k,
                          .b_stride = b.size() == k * n ? 0 : k * n,
                          .a = a.array().data(),
                          .b = b.array().data(),
                          .out = data};
  });

  // For A B the gradients are g B^T and A^T g. A transposed operand gets the transpose of its own.
  const auto rule = [transpose_a, transpose_b, a_shape = a.shape(), b_shape = b.shape(),
                     a = saved_for(b, a), b = saved_for(a, b)](const Tensor& g, Needed needed) {
    const auto grad_a = [&] {
      if (transpose_a == Transpose::yes) return matrix_product(b, transpose_b, g, Transpose::yes);
      return matrix_product(g, Transpose::no, b, flipped(transpose_b));
    };
    const auto grad_b = [&] {
      if (transpose_b == Transpose::yes) return matrix_product(g, Transpose::yes, a, transpose_a);
      return matrix_product(a, flipped(transpose_a), g, Transpose::no);
    };
    return Gradients{needed[0] ? sum_to(grad_a(), a_shape) : none,
                     needed[1] ? sum_to(grad_b(), b_shape) : none};
  };
  const auto notation = [&] {
    const auto mark = [](const Tensor& x) { return x.rank() == 2 ? ".T" : ".mT"; };
    return text("$0", a_transposed ? mark(a) : "", " @ $1", b_transposed ? mark(b) : "");
  };
  return written_as(record("matmul", std::move(out), {a, b}, rule), notation);
}

}  // namespace

Tensor matmul(const Tensor& a, const Tensor& b) {
  const Call call("matmul");
  const Precision precision({a, b});
  if (a.rank() == 0 || b.rank() == 0 || a.shape()[-1] != b.shape()[b.rank() == 1 ? -1 : -2]) {
    throw ValueError("needs [..., m, k] and [..., k, n], or vectors of length k, but was given ", a,
                     " and ", b, ".");
  }

  const Tensor left = precision.in(a), right = precision.in(b);
  if (b.rank() == 1) {
    return precision.out(squeeze(times_one_matrix(left, expand_dims(right, 1), Transpose::no), -1));
  }
  if (b.rank() == 2) return precision.out(times_one_matrix(left, right, Transpose::no));
  if (a.rank() == 1) return precision.out(squeeze(matmul(expand_dims(left, 0), right), -2));
  return precision.out(matrix_product(left, Transpose::no, right, Transpose::no));
}

Tensor linear(const Tensor& input, const Tensor& weight, const Tensor& bias) {
  const Call call("linear");
  const Precision precision({input, weight, bias});
  if (input.rank() == 0) throw ValueError("input must be [..., in], but is ", input, ".");
  check_shape("weight", weight, {any_length, input.shape()[-1]},
              text("[out, in] for input ", input));
  if (bias) check_shape("bias", bias, {weight.shape()[0]}, "[out]");

  const Tensor out = times_one_matrix(precision.in(input), precision.in(weight), Transpose::yes);
  return precision.out(bias ? out + precision.in(bias) : out);
}

}  // namespace pullback
