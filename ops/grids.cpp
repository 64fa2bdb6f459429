// Grids of coordinates to sample at.
#include "pullback/grids.h"

#include "core/kernels/grids.h"
#include "ops/common/support.h"
#include "pullback/creation.h"
#include "pullback/movement.h"

namespace pullback {
namespace {

/// Launches and records `map` on x. The map from theta to the grid is linear, so it and its
/// transpose are each other's pullbacks.
Tensor apply_affine_map(const Tensor& x, kernel::AffineGrid map, const Shape& out_shape) {
  Array out = compute(out_shape, x.dtype(), {&x.array()}, [&](void* data) {
    map.in = x.array().data();
    map.out = data;
    return map;
  });

  const char* name = map.transposed ? "affine_grid_grad" : "affine_grid";
  map.transposed = !map.transposed;
  return record(name, std::move(out), {x}, [map, x_shape = x.shape()](const Tensor& g, Needed) {
    return Gradients{apply_affine_map(g, map, x_shape)};
  });
}

constexpr const char* bad_size_message = "size must be (N, C, H, W) or (N, C, D, H, W), but is ";

}  // namespace

Tensor affine_grid(const Tensor& theta, const Shape& size, bool align_corners) {
  const Call call("affine_grid");
  if (size.rank() != 4 && size.rank() != 5) throw ValueError(bad_size_message, size, ".");
  for (const int64_t length : size) check_option("each length in size", length, 0, INT64_MAX);
  const int rank = size.rank() - 2;
  check_shape("theta", theta, {size[0], rank, rank + 1},
              text(rank == 2 ? "[N, 2, 3]" : "[N, 3, 4]", " for size ", size));
  const Precision precision({theta});

  const kernel::AffineGrid map{.dtype = precision.compute,
                               .rank = rank,
                               .batch = size[0],
                               .size = {size[-1], size[-2], rank == 3 ? size[-3] : 1},
                               .align_corners = align_corners};
  const Shape shape = Shape{size[0]} + size.part(2, size.rank()) + Shape{rank};
  return precision.out(apply_affine_map(precision.in(theta), map, shape));
}

Tensor affine_grid(const Tensor& theta, const Tensor& size, bool align_corners) {
  const Call call("affine_grid");
  if (size.rank() != 1 || (size.size() != 4 && size.size() != 5)) {
    throw ValueError(bad_size_message, size, ".");
  }
  if (!is_integer(size.dtype())) throw TypeError("size must hold integers, but is ", size, ".");
  return affine_grid(theta, Shape(size.to_vector<int64_t>()), align_corners);
}

Tensor pixel_grid(const Shape& size, DType dtype, Device device) {
  const Call call("pixel_grid");
  if (size.rank() != 2 && size.rank() != 3) {
    throw ValueError("size must be (H, W) or (D, H, W), but is ", size, ".");
  }
  const Shape shape = size + Shape{size.rank()};
  const Array unfilled = Array::empty(shape, dtype, device);  // throws early if it is too large
  if (unfilled.size() == 0) return Tensor(unfilled);

  std::vector<Tensor> axes;
  for (const int64_t length : size) axes.push_back(arange(0, length, 1, dtype, device));
  std::vector<Tensor> coordinates = meshgrid(axes, Indexing::ij);
  std::reverse(coordinates.begin(), coordinates.end());  // x comes first
  return stack(coordinates, -1);
}

}  // namespace pullback
