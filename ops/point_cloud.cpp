// Ops on point clouds.
//
// A flex convolution never forms a weight matrix per neighbour. It sums each point's neighbours'
// features times their offsets (the moments), and multiplies those by one matrix of weights.
#include "pullback/point_cloud.h"

#include <array>

#include "core/kernels/point_cloud.h"
#include "ops/common/gather.h"
#include "ops/common/support.h"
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

/// A value for each of `kernel::FlexArrays`, in that order.
template <class T>
using PerRole = std::array<T, 4>;
enum Role { features_role, position_role, weights_role, output_role };

/// The number S of `kernel::FlexConv`, for one call's shapes and neighbours. S is linear in each
/// array, so the pullback of one of its derivatives is the other three, with the cotangent in the
/// place of the array that was differentiated by. One kernel therefore serves every order.
struct FlexSum {
  /// Computes and records, as the op `name`, the `wanted` derivatives.
  PerRole<Tensor> derivatives(const char* name, const PerRole<Tensor>& given,
                              const PerRole<bool>& wanted) const {
    const DType dtype = kernel.dtype;
    const auto has_elements = [](const Shape& shape) { return shape.elements() > 0; };
    const bool has_terms = ids.size() > 0 && std::ranges::all_of(shapes, has_elements);
    PerRole<Array> arrays;
    PerRole<void*> data{};
    for (size_t role = 0; role < arrays.size(); ++role) {
      if (!wanted[role]) continue;
      arrays[role] = has_terms ? Array::empty(shapes[role], dtype, ids.device())
                               : Array::full(shapes[role], 0, dtype, ids.device());
      if (has_terms) data[role] = arrays[role].mutable_data();
    }
    kernel::FlexConv k = kernel;
    k.given = {data_or_null(given[0]), data_or_null(given[1]), data_or_null(given[2]),
               data_or_null(given[3])};
    k.results = {data[0], data[1], data[2], data[3]};
    if (has_terms) launch(ids.device(), k);

    PerRole<Tensor> results;
    for (size_t role = 0; role < results.size(); ++role) {
      if (wanted[role]) results[role] = recorded(name, std::move(arrays[role]), role, given);
    }
    return results;
  }

  Tensor recorded(const char* name, Array derivative, size_t role, PerRole<Tensor> inputs) const {
    inputs[role] = none;
    // An input is read only by the gradients of the others.
    const auto is_tracked = [](const Tensor& x) { return x && x.requires_grad(); };
    PerRole<Tensor> saved = inputs;
    if (std::ranges::count_if(inputs, is_tracked) == 1) {
      *std::ranges::find_if(saved, is_tracked) = none;
    }
    FlexSum sum = *this;
    if (role == position_role) sum.kernel.constant = 0;  // That term does not depend on position.
    const auto rule = [sum, role, saved](const Tensor& g, Needed needed) {
      PerRole<Tensor> given = saved;
      given[role] = g;
      PerRole<bool> wanted;
      std::ranges::copy(needed, wanted.begin());
      const PerRole<Tensor> gradients = sum.derivatives("flex_convolution_grad", given, wanted);
      return Gradients(gradients.begin(), gradients.end());
    };
    return record(name, std::move(derivative), inputs, rule);
  }

  kernel::FlexConv kernel;  // with every field set but the arrays
  PerRole<Shape> shapes;
  Array ids;  // keeps alive what the kernel points to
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

  /// The derivative by the array `missing`, from the other three.
  Tensor compute(const char* name, Role missing, const PerRole<Tensor>& given) const {
    const int64_t batch = neighbors.view.batch, points = neighbors.view.points;
    const Shape& matrix = given[weights_role].shape();
    const int64_t outputs = matrix[0], channels = matrix[2];
    const FlexSum sum{
        {precision.compute, neighbors.view, channels, outputs, dims, /*constant=*/1},
        {Shape{batch, channels, points}, {batch, dims, points}, matrix, {batch, outputs, points}},
        neighbors.ids};
    PerRole<bool> wanted{};
    wanted[missing] = true;
    return precision.out(sum.derivatives(name, given, wanted)[missing]);
  }

  Precision precision;
  Neighborhood neighbors;
  int64_t dims;    // P
  Tensor weights;  // [P + 1, Din, Dout]
};

/// The coordinates that `knn` searches with, in `dtype`. `name` is for the error.
Tensor searchable(const char* name, const Tensor& coordinates, DType dtype) {
  Tensor x = astype(coordinates.detach(), dtype);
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
  return flex.compute("flex_convolution", output_role,
                      {flex.precision.in(features), flex.precision.in(position),
                       permute_dims(flex.weights, {2, 0, 1}), none});
}

Tensor flex_convolution_transpose(const Tensor& features, const Tensor& position,
                                  const Tensor& neighborhood, const Tensor& theta,
                                  const Tensor& bias) {
  const Call call("flex_convolution_transpose");
  const FlexArguments flex(features, position, neighborhood, theta, bias);

  // It is the features' gradient of a convolution from Dout channels to Din, with each centre's
  // features as the cotangent.
  Tensor centres = flex.precision.in(features);
  if (const Shape& shape = features.shape(); flex.neighbors.view.count > 0) {
    const Tensor ids = broadcast_to(slice(Tensor(flex.neighbors.ids), 1, 0, 1), shape);
    centres = gather("take", centres,
                     GatherIndices(shape, shape, axis_view(shape, 2, 3), shape[2], ids.array()));
  }
  return flex.compute(
      "flex_convolution_transpose", features_role,
      {none, flex.precision.in(position), permute_dims(flex.weights, {1, 0, 2}), centres});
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
