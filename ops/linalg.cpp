// Linear systems, whose pullback is another linear system, and the cross product.
#include "pullback/linalg.h"

#include "autograd/host.h"
#include "core/kernels/linalg.h"
#include "ops/common/support.h"
#include "pullback/creation.h"
#include "pullback/elementwise.h"
#include "pullback/matmul.h"
#include "pullback/reduce.h"

namespace pullback::linalg {
namespace {

Shape batch_of(const Tensor& matrices) { return matrices.shape().part(0, matrices.rank() - 2); }

void check_square(const Tensor& a) {
  if (a.rank() >= 2 && a.shape()[-1] == a.shape()[-2]) return;
  throw ValueError("a must be square matrices, [..., M, M], but is ", a, ".");
}

/// `singular` has a flag for each system of the batch, to which that of `a` broadcasts.
void check_regular(const Tensor& a, const Tensor& singular) {
  if (any(singular).item() == 0) return;
  const Shape place = unravel(argmax(singular).to_vector<int64_t>()[0], singular.shape());
  const Shape place_in_a = place.part(place.rank() - batch_of(a).rank(), place.rank());
  throw ValueError(
      a.rank() == 2 ? "the matrix" : text("the matrix at ", place_in_a, " of the batch"),
      " is singular in ", a.dtype(),
      ". Leave it out, or add a small multiple of the identity to it.");
}

/// The kernel can share one matrix among the whole batch. Any other broadcast is copied.
Array broadcast_unless_single(const Tensor& x, const Shape& batch) {
  if (batch_of(x).elements() == 1) return x.array();
  return broadcast_to(x.detach(), batch + Shape{x.shape()[-2], x.shape()[-1]}).array();
}

/// Launches and records the solution. A pullback needs no `check`, since the forward pass has made
/// it, and so does not wait for the device.
Tensor solve_systems(const Tensor& a, const Tensor& b, bool check) {
  const Shape batch = broadcast_shapes(batch_of(a), batch_of(b));
  const int64_t n = a.shape()[-1], columns = b.shape()[-1];
  const Array left = broadcast_unless_single(a, batch), right = broadcast_unless_single(b, batch);
  Array singular;
  Array out = compute(batch + Shape{n, columns}, a.dtype(), {&left, &right}, [&](void* data) {
    singular = Array::empty(batch, DType::boolean, a.device());
    return kernel::Solve{.dtype = a.dtype(),
                         .batch = batch.elements(),
                         .n = n,
                         .columns = columns,
                         .a_stride = left.size() == n * n ? 0 : n * n,
                         .b_stride = right.size() == n * columns ? 0 : n * columns,
                         .a = left.data(),
                         .b = right.data(),
                         .out = data,
                         .singular = static_cast<bool*>(singular.mutable_data())};
  });
  if (check && singular) check_regular(a, Tensor(singular));

  // For x = A^-1 B, the gradient of B is A^-T g, and that of A is minus that times x^T.
  const auto rule = [a, b_shape = b.shape()](const Tensor& g, const Tensor& x, Needed needed) {
    const Tensor by_b = solve_systems(matrix_transpose(a), g, /*check=*/false);
    return Gradients{needed[0] ? sum_to(matmul(-by_b, matrix_transpose(x)), a.shape()) : none,
                     needed[1] ? sum_to(by_b, b_shape) : none};
  };
  return record("solve", std::move(out), {a, b}, rule);
}

}  // namespace

Tensor solve(const Tensor& a, const Tensor& b) {
  const Call call("solve");
  const Precision precision({a, b});
  check_square(a);
  if (b.rank() == 0 || b.shape()[b.rank() == 1 ? -1 : -2] != a.shape()[-1]) {
    throw ValueError("b must be [..., M, K] or [M] for a ", a, ", but is ", b,
                     ". Give a batch of vectors a last axis of length 1.");
  }

  const Tensor columns = b.rank() == 1 ? expand_dims(b, 1) : b;
  const Tensor x = solve_systems(precision.in(a), precision.in(columns), /*check=*/true);
  return precision.out(b.rank() == 1 ? squeeze(x, -1) : x);
}

Tensor inv(const Tensor& a) {
  const Call call("inv");
  check_square(a);
  // An empty batch may be of matrices whose identity would not fit in memory.
  return solve(a, a.size() == 0 ? a : eye(a.shape()[-1], {}, 0, a.dtype(), a.device()));
}

Tensor cross(const Tensor& a, const Tensor& b, int64_t axis) {
  const Call call("cross");
  // The axis is one of the broadcast shape, so it is the same in both when counted from the end.
  const Tensor& longer = a.rank() >= b.rank() ? a : b;
  const int dim = checked_axis(axis, longer) - longer.rank();
  for (const Tensor& x : {a, b}) {
    if (x.rank() >= -dim && x.shape()[dim] == 3) continue;
    throw ValueError("axis ", axis, " must have length 3 in both ", a, " and ", b, ".");
  }
  broadcast_shapes(a.shape(), b.shape());  // throws with the shapes that the caller gave
  const Precision precision(promote(a.dtype(), b.dtype()));

  const auto u = split(precision.in(a), 3, dim), v = split(precision.in(b), 3, dim);
  const auto determinant = [&](int i, int j) { return u[i] * v[j] - u[j] * v[i]; };
  return precision.out(concat({determinant(1, 2), determinant(2, 0), determinant(0, 1)}, dim));
}

}  // namespace pullback::linalg
