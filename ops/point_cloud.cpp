// Ops on point clouds.
//
// A flex convolution never forms a weight matrix per neighbour. It sums each point's neighbours'
// features times their offsets (the moments), and multiplies those by one matrix of weights.
#include "pullback/point_cloud.h"

#include "core/kernels/point_cloud.h"
#include "ops/common/gather.h"
#include "ops/common/product.h"
#include "pullback/elementwise.h"
#include "pullback/reduce.h"

namespace pullback {
namespace {

/// The largest coordinate that `knn` takes, so that squared distances fit a float64.
constexpr double max_coordinate = 1e150;

/// The neighbour ids as int32, checked against the features.
struct Neighborhood {
  Neighborhood(const Tensor& features, const Tensor& neighborhood) {
    check_shape("features", features, {any_length, any_length, any_length}, "[B, D, N]");
    const int64_t batch = features.shape()[0], points = features.shape()[2];
    check_option("the number of points", points, 0);
    check_shape("neighborhood", neighborhood, {batch, any_length, points},
                text("[B, K, N] for features ", features));
    common_device({features, neighborhood});
    ids = checked_indices("neighborhood", neighborhood, 0, points - 1).astype(DType::int32);
    view = {batch, ids.shape()[1], points, static_cast<const int32_t*>(ids.data())};
  }

  Array ids;
  kernel::Neighbors view;
};

/// The checked arguments of a flex convolution or its transpose.
struct FlexArguments {
  FlexArguments(const Tensor& features, const Tensor& position, const Tensor& neighborhood,
                const Tensor& theta, const Tensor& bias)
      : precision({features, position, theta, bias}), neighbors(features, neighborhood) {
    const Shape& shape = features.shape();
    check_shape("position", position, {shape[0], any_length, shape[2]},
                text("[B, P, N] for features ", features));
    dims = position.shape()[1];
    if (dims == 0) throw ValueError("position ", position, " has no coordinates.");
    check_shape("theta", theta, {dims, shape[1], any_length}, "[P, Din, Dout]");
    check_shape("bias", bias, theta.shape().part(1, 3), "[Din, Dout]");
    // Each offset has a 1 appended, so the bias acts as one more slice of theta.
    weights = concat({precision.in(theta), expand_dims(precision.in(bias), 0)});
  }

  /// The product from features [B, N, channels] and position to moments [B, N, (P + 1) channels].
  Product<kernel::FlexMoments> moments(int64_t channels) const {
    const int64_t batch = neighbors.view.batch, points = neighbors.view.points;
    const kernel::FlexMoments k{{}, neighbors.view, channels, dims, /*constant=*/1};
    const PerArray<Shape> shapes{.first = {batch, points, channels},
                                 .second = {batch, dims, points},
                                 .output = {batch, points, (dims + 1) * channels}};
    const auto drop_constant_term = [](kernel::FlexMoments& linear) { linear.constant = 0; };
    return {"flex_moments", k, shapes, neighbors.ids, drop_constant_term};
  }

  Precision precision;
  Neighborhood neighbors;
  int64_t dims;    // P
  Tensor weights;  // [P + 1, Din, Dout]
};

/// The coordinates that `knn` searches with, in `dtype`. `name` is for the error.
Tensor searchable(const char* name, const Tensor& coordinates, DType dtype) {
  const Tensor x = astype(coordinates.detach(), dtype);
  const double largest = x.size() > 0 ? max(abs(x)).item() : 0;
  if (!(largest <= max_coordinate)) {  // NaN fails too
    throw ValueError(name, " must be finite, and at most 1e150 in size, but one is ", largest,
                     ". Drop such points first.");
  }
  return x;
}

}  // namespace

Pooled flex_pooling(const Tensor& features, const Tensor& neighborhood) {
  const Call call("flex_pooling");
  const Precision precision({features});
  const Neighborhood neighbors(features, neighborhood);
  if (neighbors.view.count == 0 && features.size() > 0) {
    throw ValueError("there is no maximum over the 0 neighbours of ", neighborhood, ".");
  }

  const Tensor x = precision.in(features);
  const Shape& shape = x.shape();
  Array winner = Array::empty(shape, DType::int32, x.device());
  Array out = compute(shape, x.dtype(), {&x.array()}, [&](void* data) {
    return kernel::NeighborMax{x.dtype(), neighbors.view,
                               shape[1],  x.array().data(),
                               data,      static_cast<int32_t*>(winner.mutable_data())};
  });

  const GatherIndices selection(shape, shape, axis_view(shape, 2, 3), shape[2], winner);
  return {precision.out(record_selection("flex_pooling", std::move(out), x, selection)),
          Tensor(winner)};
}

Tensor flex_convolution(const Tensor& features, const Tensor& position, const Tensor& neighborhood,
                        const Tensor& theta, const Tensor& bias) {
  const Call call("flex_convolution");
  const FlexArguments flex(features, position, neighborhood, theta, bias);
  const int64_t d_in = bias.shape()[0], d_out = bias.shape()[1];

  const Tensor moments = flex.moments(d_in).compute(
      Missing::output, permute_dims(flex.precision.in(features), {0, 2, 1}),
      flex.precision.in(position));
  const Tensor matrix = reshape(flex.weights, {(flex.dims + 1) * d_in, d_out});
  return flex.precision.out(matrix_product(matrix, Transpose::yes, moments, Transpose::yes));
}

Tensor flex_convolution_transpose(const Tensor& features, const Tensor& position,
                                  const Tensor& neighborhood, const Tensor& theta,
                                  const Tensor& bias) {
  const Call call("flex_convolution_transpose");
  const FlexArguments flex(features, position, neighborhood, theta, bias);
  const int64_t d_in = bias.shape()[0], d_out = bias.shape()[1];

  // The convolution's two steps in reverse: each centre's features times the weights give moments,
  // which the transpose of the moments' sum then spreads over the neighbours.
  Tensor centres = flex.precision.in(features);
  if (const Shape& shape = features.shape(); flex.neighbors.view.count > 0) {
    const Tensor ids = broadcast_to(slice(Tensor(flex.neighbors.ids), 1, 0, 1), shape);
    centres = gather("take", centres,
                     GatherIndices(shape, shape, axis_view(shape, 2, 3), shape[2], ids.array()));
  }
  const Tensor matrix =
      reshape(permute_dims(flex.weights, {1, 0, 2}), {d_in, (flex.dims + 1) * d_out});
  const Tensor out =
      flex.moments(d_out).compute(Missing::first, flex.precision.in(position),
                                  matrix_product(centres, Transpose::yes, matrix, Transpose::no));
  return flex.precision.out(permute_dims(out, {0, 2, 1}));
}

Nearest knn(const Tensor& position, int64_t k, const Tensor& queries) {
  const Call call("knn");
  check_shape("position", position, {any_length, any_length, any_length}, "[B, P, N]");
  const Shape& shape = position.shape();
  const int64_t batch = shape[0], dims = shape[1], points = shape[2];
  check_option("the number of points", points, 0);
  check_option("k", k, 1);
  if (k > points) {
    throw ValueError("k is ", k, ", but position [B, P, N] = ", position, " has only ", points,
                     " points.");
  }
  if (dims == 0 && batch > 0) throw ValueError("position ", position, " has no coordinates.");
  const Tensor& centres = queries ? queries : position;
  check_shape("queries", centres, {batch, dims, any_length},
              text("[B, P, M] for position ", position));
  common_device({position, centres});
  const Precision precision(
      promote(Precision::real(position).result, Precision::real(centres).result));
  // Integers are exact in float64, though not in the result's float32.
  const bool are_floats = is_float(position.dtype()) && is_float(centres.dtype());
  const DType dtype = are_floats ? precision.compute : DType::float64;
  const Tensor x = searchable("positions", position, dtype);
  const Tensor q = queries ? searchable("queries", queries, dtype) : none;

  Array ids = Array::empty({batch, k, centres.shape()[2]}, DType::int32, x.device());
  const Array distances = compute(ids.shape(), dtype, {&x.array()}, [&](void* data) {
    return kernel::Knn{.dtype = dtype,
                       .batch = batch,
                       .dims = dims,
                       .points = points,
                       .query_count = centres.shape()[2],
                       .k = k,
                       .position = x.array().data(),
                       .queries = data_or_null(q),
                       .ids = static_cast<int32_t*>(ids.mutable_data()),
                       .distances = data};
  });
  return {Tensor(ids), constant("knn", distances.astype(precision.result), {position, centres})};
}

}  // namespace pullback
