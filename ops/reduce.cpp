// Sums, means and extrema. A maximum is an argmax and then a gather, which supplies its gradient.
#include "pullback/reduce.h"

#include "autograd/host.h"
#include "core/kernels/reduce.h"
#include "ops/common/gather.h"
#include "ops/common/reduction.h"
#include "pullback/elementwise.h"

namespace pullback {
namespace {

enum class Extremum { max, min };

/// Where the extrema are.
struct ArgExtrema {
  Tensor source;            // x, permuted so that the reduced axes are adjacent
  GatherIndices selection;  // into `source`
  Axes source_axes;         // the reduced axes of `source`
};

ArgExtrema find_extrema(const Tensor& x, const Axes& axis, bool keepdims, Extremum which) {
  const ReductionShapes shapes(x, axis, keepdims);
  shapes.check_not_empty(x);

  // The kernel reduces one axis, so the reduced axes are moved up to the first of them and merged.
  Shape before, reduced, after;
  for (int i = 0; i < x.rank(); ++i) {
    Shape& unreduced = reduced.rank() == 0 ? before : after;
    (shapes.is_reduced[i] ? reduced : unreduced).push_back(i);
  }
  const Shape order = before + reduced + after;
  const Tensor source = std::is_sorted(order.begin(), order.end()) ? x : permute_dims(x, order);
  const auto view = axis_view(source.shape(), before.rank(), before.rank() + reduced.rank());

  const Array values = source.array().astype(widened(x.dtype()));
  const Array indices = compute(shapes.out_shape, DType::int64, {&values}, [&](void* out) {
    return kernel::ArgExtreme{values.dtype(), view, which == Extremum::max, values.data(),
                              static_cast<int64_t*>(out)};
  });
  Shape source_axes;
  for (int i = 0; i < reduced.rank(); ++i) source_axes.push_back(before.rank() + i);
  return {source, GatherIndices(source.shape(), shapes.out_shape, view, /*count=*/1, indices),
          source_axes};
}

Tensor extremum(const char* name, const Tensor& x, const Axes& axis, bool keepdims,
                Extremum which) {
  const Call call(name);
  const ArgExtrema found = find_extrema(x, axis, keepdims, which);
  return written_as(gather(name, found.source, found.selection), [&] {
    return text(name, "($0",
                ReductionShapes(found.source, found.source_axes, keepdims).options_text(), ")");
  });
}

Tensor arg_extremum(const char* name, const Tensor& x, std::optional<int64_t> axis, bool keepdims,
                    Extremum which) {
  const Call call(name);
  const ArgExtrema found = find_extrema(x.detach(), axis ? Axes(*axis) : Axes(), keepdims, which);
  return constant(name, found.selection.indices, {x});
}

}  // namespace

std::string ReductionShapes::options_text() const {
  if (out_shape.rank() == 0) return "";
  Shape axes;
  for (int axis = 0; axis < keepdims_shape.rank(); ++axis) {
    if (is_reduced[axis]) axes.push_back(axis);
  }
  return text(", axis=", axes.rank() == 1 ? to_text(axes[0]) : index_text(axes),
              out_shape.rank() == keepdims_shape.rank() ? ", keepdims=True" : "");
}

// The kernel runs once for each run of adjacent reduced axes, from the last. The first pass does
// the division, so that a partial sum does not overflow where the mean would fit.
Array sum_axes(Array x, const ReductionShapes& shapes, double divisor, SumKind kind) {
  const DType dtype = is_float(x.dtype()) ? x.dtype() : DType::int64;
  const bool root_of_squares = kind == SumKind::root_of_squares;
  const auto run_pass = [&](const Shape& shape, kernel::AxisView view) {
    x = compute(shape, dtype, {&x}, [&](void* out) {
      return kernel::Sum{x.dtype(), view, x.data(), out, divisor, root_of_squares};
    });
    divisor = 1;
  };
  // With one element per result the loop runs no pass, but the division and root are still due.
  if (shapes.count == 1 && (divisor != 1 || root_of_squares)) run_pass(x.shape(), {1, 1, x.size()});
  for (int last = x.shape().rank(); last > 0; --last) {
    int first = last;
    Shape shape = x.shape();
    while (first > 0 && (shapes.is_reduced[first - 1] || shape[first - 1] == 1)) shape[--first] = 1;
    if (shape != x.shape()) run_pass(shape, axis_view(x.shape(), first, last));
  }
  return x.astype(dtype).reshape(shapes.out_shape);
}

Tensor divided_sum(const char* name, const Tensor& x, const ReductionShapes& shapes,
                   double divisor) {
  Array out = sum_axes(x.array(), shapes, divisor, SumKind::plain);

  const auto rule = [keepdims_shape = shapes.keepdims_shape, x_shape = x.shape(), divisor](
                        const Tensor& g, Needed) {
    const Tensor scaled = divisor == 1 ? g : g / divisor;
    return Gradients{broadcast_to(reshape(scaled, keepdims_shape), x_shape)};
  };
  const auto notation = [&] {
    const bool shows_divisor = divisor != 1 && std::string_view(name) != "mean";
    return text(name, "($0", shapes.options_text(), ")", shows_divisor ? text(" / ", divisor) : "");
  };
  return written_as(record(name, std::move(out), {x}, rule), notation);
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
  for (int from_end = 1; from_end <= x.rank(); ++from_end) {
    if (from_end > shape.rank() || shape[-from_end] != x.shape()[-from_end])
      axes.push_back(-from_end);
  }
  return reshape(sum(x, axes, /*keepdims=*/shape.rank() == x.rank()), shape);
}

Tensor mean(const Tensor& x, const Axes& axis, bool keepdims) {
  const Call call("mean");
  const ReductionShapes shapes(x, axis, keepdims);
  shapes.check_not_empty(x);
  const Precision precision = Precision::real(x);
  return precision.out(
      divided_sum("mean", precision.in(x), shapes, static_cast<double>(shapes.count)));
}

Tensor any(const Tensor& x, const Axes& axis, bool keepdims) {
  const Call call("any");
  return sum(astype(x, DType::boolean), axis, keepdims) != 0;
}

Tensor all(const Tensor& x, const Axes& axis, bool keepdims) {
  const Call call("all");
  return sum(astype(x, DType::boolean), axis, keepdims) == ReductionShapes(x, axis, keepdims).count;
}

Tensor max(const Tensor& x, const Axes& axis, bool keepdims) {
  return extremum("max", x, axis, keepdims, Extremum::max);
}
Tensor min(const Tensor& x, const Axes& axis, bool keepdims) {
  return extremum("min", x, axis, keepdims, Extremum::min);
}
Tensor argmax(const Tensor& x, std::optional<int64_t> axis, bool keepdims) {
  return arg_extremum("argmax", x, axis, keepdims, Extremum::max);
}
Tensor argmin(const Tensor& x, std::optional<int64_t> axis, bool keepdims) {
  return arg_extremum("argmin", x, axis, keepdims, Extremum::min);
}

}  // namespace pullback
