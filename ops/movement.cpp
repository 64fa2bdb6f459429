// Ops that rearrange elements. All but reshaping copy, because every array is dense.
#include "pullback/movement.h"

#include <utility>

#include "autograd/host.h"
#include "core/loop.h"
#include "ops/common/strided_slice.h"
#include "ops/common/support.h"
#include "pullback/elementwise.h"
#include "pullback/reduce.h"

namespace pullback {
namespace {

/// Even an empty tensor takes hundreds of bytes, so more parts than this would take many gigabytes.
constexpr int64_t max_parts = int64_t{1} << 24;

}  // namespace

std::array<bool, max_rank> Axes::of(const Tensor& x) const {
  std::array<bool, max_rank> listed{};
  if (!list_) std::fill_n(listed.begin(), x.rank(), true);
  for (const int64_t axis : list_.value_or(Shape())) {
    if (std::exchange(listed[checked_axis(axis, x)], true)) {
      throw ValueError("the axes ", *list_, " name one axis of ", x, " twice.");
    }
  }
  return listed;
}

Tensor reshape(const Tensor& x, const Shape& shape) {
  const Call call("reshape");
  Shape resolved = shape;
  if (const auto* unknown = std::find(shape.begin(), shape.end(), -1); unknown != shape.end()) {
    if (std::count(unknown, shape.end(), -1) > 1) {
      throw ValueError("only one length may be -1, but the shape is ", shape, ".");
    }
    const int axis = static_cast<int>(unknown - shape.begin());
    const int64_t known = shape.with(axis, 1).elements();
    if (known == 0 || x.size() % known != 0) {
      throw ValueError("", x, " has ", x.size(),
                       " elements, so no one length can stand for the -1 in ", shape, ".");
    }
    resolved[axis] = x.size() / known;
  }
  if (resolved == x.shape()) return x;
  return record(
      "reshape", x.array().reshape(resolved), {x},
      [x_shape = x.shape()](const Tensor& g, Needed) { return Gradients{reshape(g, x_shape)}; });
}

Tensor expand_dims(const Tensor& x, int64_t axis) {
  const Call call("expand_dims");
  const int dim = checked_axis(axis, x, 1);
  return reshape(x, x.shape().part(0, dim) + Shape{1} + x.shape().part(dim, x.rank()));
}

Tensor squeeze(const Tensor& x, const Axes& axis) {
  const Call call("squeeze");
  const auto dropped = axis.of(x);
  Shape shape;
  for (int i = 0; i < x.rank(); ++i) {
    if (!dropped[i]) {
      shape.push_back(x.shape()[i]);
    } else if (x.shape()[i] != 1) {
      throw ValueError("axis ", i, " of ", x, " must have length 1.");
    }
  }
  return reshape(x, shape);
}

Tensor permute_dims(const Tensor& x, const Shape& axes) {
  const Call call("permute_dims");
  if (axes.rank() != x.rank()) throw ValueError("", axes, " must list each axis of ", x, " once.");
  Axes(axes).of(x);  // throws if an axis is out of range or repeated

  const Shape x_strides = dense_strides(x.shape());
  Shape shape, strides, inverse = axes;
  for (int i = 0; i < x.rank(); ++i) {
    const int axis = checked_axis(axes[i], x);
    shape.push_back(x.shape()[axis]);
    strides.push_back(x_strides[axis]);
    inverse[axis] = i;
  }
  Array out = strides == dense_strides(shape) ? x.array().reshape(shape)
                                              : strided_copy(x.array(), shape, strides);

  const auto rule = [inverse](const Tensor& g, Needed) {
    return Gradients{permute_dims(g, inverse)};
  };
  return written_as(record("permute_dims", std::move(out), {x}, rule), [&] {
    return inverse == Shape{1, 0} ? "$0.T" : text("permute_dims($0, ", index_text(axes), ")");
  });
}

Tensor matrix_transpose(const Tensor& x) {
  const Call call("matrix_transpose");
  if (x.rank() < 2) throw ValueError("needs matrices, [..., M, N], but was given ", x, ".");
  Shape axes;
  for (int axis = 0; axis < x.rank(); ++axis) axes.push_back(axis);
  std::swap(axes[-1], axes[-2]);
  return permute_dims(x, axes);
}

Tensor broadcast_to(const Tensor& x, const Shape& shape) {
  const Call call("broadcast_to");
  const int64_t size = shape.elements();
  if (broadcast_shapes(x.shape(), shape) != shape) {
    throw ValueError("", x, " cannot be broadcast to ", shape, ": only lengths of 1 can stretch.");
  }
  if (size == x.size() && size > 0) return reshape(x, shape);

  Array out = strided_copy(x.array(), shape, broadcast_strides(x.shape(), shape.rank()));

  return record(
      "broadcast_to", std::move(out), {x},
      [x_shape = x.shape()](const Tensor& g, Needed) { return Gradients{sum_to(g, x_shape)}; });
}

Tensor flip(const Tensor& x, const Axes& axis) {
  const Call call("flip");
  const auto flipped = axis.of(x);
  StridedSlice reversed(x.shape());
  for (int i = 0; i < x.rank(); ++i) {
    if (flipped[i]) reversed.narrow(i, x.shape()[i] - 1, x.shape()[i], /*step=*/-1);
  }
  return reversed.read("flip", x);
}

Tensor slice(const Tensor& x, int64_t axis, std::optional<int64_t> start,
             std::optional<int64_t> stop, int64_t step) {
  const Call call("slice");
  const StridedSlice part = StridedSlice(x.shape()).slice(checked_axis(axis, x), start, stop, step);
  return part.is_whole() ? x : part.read("slice", x);
}

Tensor concat(Tensors xs, int64_t axis) {
  const Call call("concat");
  if (xs.empty()) throw ValueError("needs at least one tensor.");
  const int dim = checked_axis(axis, xs[0]);
  Shape shape = xs[0].shape().with(dim, 0);
  DType dtype = xs[0].dtype();
  std::vector<int64_t> bounds{0};  // Tensor i fills [bounds[i], bounds[i + 1]) of the axis.
  for (const Tensor& x : xs) {
    if (x.rank() != shape.rank() || x.shape().with(dim, shape[dim]) != shape) {
      throw ValueError("the tensors may differ only along axis ", axis, ", but are ", xs[0],
                       " and ", x, ".");
    }
    shape[dim] += x.shape()[dim];
    bounds.push_back(shape[dim]);
    shape.elements();  // throws before the length could overflow
    dtype = promote(dtype, x.dtype());
  }

  Array out = Array::empty(shape, dtype, common_device(xs));
  std::vector<Tensor> parts;
  for (const Tensor& x : xs) {
    const int64_t first = bounds[parts.size()];
    parts.push_back(astype(x, dtype));
    StridedSlice(shape).narrow(dim, first, x.shape()[dim]).copy_into(out, parts.back().array());
  }

  auto rule = [dim, bounds](const Tensor& g, Needed needed) {
    Gradients out(needed.size());
    for (size_t i = 0; i < out.size(); ++i) {
      if (needed[i]) out[i] = slice(g, dim, bounds[i], bounds[i + 1]);
    }
    return out;
  };
  return written_as(record("concat", std::move(out), parts, std::move(rule)),
                    [&] { return text("concat([$*], axis=", dim, ")"); });
}

Tensor stack(Tensors xs, int64_t axis) {
  const Call call("stack");
  std::vector<Tensor> parts;
  for (const Tensor& x : xs) {
    if (x.shape() != xs[0].shape()) {
      throw ValueError("the tensors must have one shape, but are ", xs[0], " and ", x, ".");
    }
    parts.push_back(expand_dims(x, axis));
  }
  return concat(parts, axis);
}

std::vector<Tensor> split(const Tensor& x, const std::vector<int64_t>& indices, int64_t axis) {
  const Call call("split");
  std::vector<Tensor> parts;
  parts.reserve(indices.size() + 1);
  int64_t start = 0;
  for (const int64_t stop : indices) {
    parts.push_back(slice(x, axis, std::exchange(start, stop), stop));
  }
  parts.push_back(slice(x, axis, start));
  return parts;
}

std::vector<Tensor> split(const Tensor& x, int64_t sections, int64_t axis) {
  const Call call("split");
  const int64_t length = x.shape()[checked_axis(axis, x)];
  check_option("the number of sections", sections, 1, max_parts);
  if (length % sections != 0) {
    throw ValueError("axis ", axis, " of ", x, " does not divide into ", sections,
                     " equal sections. Give the indices at which to cut it.");
  }
  std::vector<int64_t> indices;
  for (int64_t i = 1; i < sections; ++i) indices.push_back(length / sections * i);
  return split(x, indices, axis);
}

std::vector<Tensor> unstack(const Tensor& x, int64_t axis) {
  const Call call("unstack");
  const int64_t length = x.shape()[checked_axis(axis, x)];
  check_option("the length of the axis", length, 0, max_parts);
  std::vector<Tensor> parts;
  for (int64_t i = 0; i < length; ++i) parts.push_back(squeeze(slice(x, axis, i, i + 1), axis));
  return parts;
}

}  // namespace pullback
