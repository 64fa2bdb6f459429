#include "pullback/reduce.h"

#include "core/kernels/reduce.h"
#include "ops/common/gather.h"
#include "ops/common/reduction.h"
#include "pullback/elementwise.h"

namespace pullback {
namespace {

struct Winners {
  Tensor source;  // x, with the reduced axes side by side
  GatherIndices picks;
};

Winners find_winners(const Tensor& x, const Axes& axis, bool keepdims, bool largest) {
  const ReductionShapes plan(x, axis, keepdims);
  plan.check_has_value(x);
  Shape before, reduced, after;
  for (int i = 0; i < x.rank(); ++i) {
    (plan.listed[i] ? reduced : reduced.rank() == 0 ? before : after).push_back(i);
  }
  const Shape order = before + reduced + after;
  const Tensor source = std::is_sorted(order.begin(), order.end()) ? x : permute_dims(x, order);
  const auto view = axis_view(source.shape(), before.rank(), before.rank() + reduced.rank());

  const Array wide = source.array().astype(widened(x.dtype()));
  const Array positions = compute(plan.shape, DType::int64, {&wide}, [&](void* out) {
    return kernel::ArgExtreme{wide.dtype(), view, largest, wide.data(), static_cast<int64_t*>(out)};
  });
  return {source, GatherIndices(source.shape(), plan.shape, view, 1, positions)};
}

Tensor extreme(const char* name, const Tensor& x, const Axes& axis, bool keepdims, bool largest) {
  const Call call(name);
  const Winners winners = find_winners(x, axis, keepdims, largest);
  return gather(name, winners.source, winners.picks);
}

Tensor arg_extreme(const char* name, const Tensor& x, std::optional<int64_t> axis, bool keepdims,
                   bool largest) {
  const Call call(name);
  const Winners winners = find_winners(x.detach(), axis ? Axes(*axis) : Axes(), keepdims, largest);
  return constant(name, winners.picks.positions, {x});
}

}  // namespace

// One pass for each run of neighbouring axes, from the last. The first pass divides, so that no
// later one can overflow for want of that.
Array sum_axes(Array x, const ReductionShapes& plan, double divisor, bool root_of_squares) {
  const DType dtype = is_float(x.dtype()) ? x.dtype() : DType::int64;
  const auto pass = [&](const Shape& shape, kernel::AxisView view) {
    x = compute(shape, dtype, {&x}, [&](void* out) {
      return kernel::Sum{x.dtype(), view, x.data(), out, divisor, root_of_squares};
    });
    divisor = 1;
  };
  if (plan.count == 1 && (divisor != 1 || root_of_squares)) pass(x.shape(), {1, 1, x.size()});
  for (int last = x.shape().rank(); last > 0; --last) {
    int first = last;
    Shape shape = x.shape();
    while (first > 0 && (plan.listed[first - 1] || shape[first - 1] == 1)) shape[--first] = 1;
    if (shape != x.shape()) pass(shape, axis_view(x.shape(), first, last));
  }
  return x.astype(dtype).reshape(plan.shape);
}

Tensor divided_sum(const char* name, const Tensor& x, const ReductionShapes& plan, double divisor) {
  return record(name, sum_axes(x.array(), plan, divisor), {x},
                [kept = plan.kept, before = x.shape(), divisor](const Tensor& g, Needed) {
                  const Tensor share = divisor == 1 ? g : g / divisor;
                  return Gradients{broadcast_to(reshape(share, kept), before)};
                });
}

Tensor sum(const Tensor& x, const Axes& axis, bool keepdims) {
  const Call call("sum");
  if (is_half(x.dtype())) return astype(sum(astype(x, DType::float32), axis, keepdims), x.dtype());
  return divided_sum("sum", x, ReductionShapes(x, axis, keepdims), 1);
}

Tensor sum_to(const Tensor& x, const Shape& shape) {
  if (x && x.shape() == shape) return x;
  const Call call("sum_to");
  if (broadcast_shapes(shape, x.shape()) != x.shape()) {
    throw ValueError("", shape, " must broadcast to the shape of ", x, ".");
  }
  Shape axes;
  for (int back = 1; back <= x.rank(); ++back) {
    if (back > shape.rank() || shape[-back] != x.shape()[-back]) axes.push_back(-back);
  }
  return reshape(sum(x, axes, true), shape);
}

Tensor mean(const Tensor& x, const Axes& axis, bool keepdims) {
  const Call call("mean");
  const ReductionShapes plan(x, axis, keepdims);
  plan.check_has_value(x);
  const Precision precision = Precision::real(x);
  return precision.out(divided_sum("mean", precision.in(x), plan, static_cast<double>(plan.count)));
}

Tensor max(const Tensor& x, const Axes& axis, bool keepdims) {
  return extreme("max", x, axis, keepdims, true);
}
Tensor min(const Tensor& x, const Axes& axis, bool keepdims) {
  return extreme("min", x, axis, keepdims, false);
}
Tensor argmax(const Tensor& x, std::optional<int64_t> axis, bool keepdims) {
  return arg_extreme("argmax", x, axis, keepdims, true);
}
Tensor argmin(const Tensor& x, std::optional<int64_t> axis, bool keepdims) {
  return arg_extreme("argmin", x, axis, keepdims, false);
}

}  // namespace pullback
