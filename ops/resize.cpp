// `interpolate`, as one sparse matrix per axis. Its gradient uses their transposes.
#include "core/kernels/resize.h"

#include <numeric>

#include "core/taps.h"
#include "ops/common/support.h"
#include "pullback/movement.h"
#include "pullback/sampling.h"

namespace pullback {
namespace {

/// Whether a resize is applied, or its transpose, which is its gradient.
enum class Direction { forward, transposed };

/// The resizing of one axis from `in` pixels to `out`.
struct AxisResize {
  int64_t in, out;
  InterpolateOptions options;

  /// Calls `body(output, source, weight)` for each nonzero weight, by output and then by source.
  template <class Body>
  void for_each_weight(const Body& body) const {
    // Output j lies at (first + j * step) / denominator in the input. That is kept as the pixel on
    // its left and a remainder, because integers are exact on an axis of any length.
    const bool aligned = options.align_corners, cubic = options.mode == Mode::bicubic;
    const int64_t denominator = aligned ? std::max<int64_t>(out - 1, 1) : 2 * out;
    const int64_t first = aligned ? 0 : in - out, step = aligned ? in - 1 : 2 * in;
    int64_t left = kernel::floor_div(first, denominator), remainder = first - left * denominator;
    for (int64_t j = 0; j < out; ++j, left += step / denominator, remainder += step % denominator) {
      if (remainder >= denominator) {
        remainder -= denominator;
        ++left;
      }
      const double fraction = static_cast<double>(remainder) / static_cast<double>(denominator);
      if (!cubic && remainder > 0 && left >= 0 && left + 1 < in) {  // two taps, both inside
        body(j, left, 1 - fraction);
        body(j, left + 1, fraction);
        continue;
      }
      // Taps beyond the border read the end pixel, so their weights are merged with its weight.
      const int64_t first_tap = cubic ? left - 1 : left, taps = cubic ? 4 : 2;
      const auto source = [&](int t) { return std::clamp<int64_t>(first_tap + t, 0, in - 1); };
      double weight = 0;
      for (int t = 0; t < taps; ++t) {
        const double linear_weight = t == 0 ? 1 - fraction : fraction;
        weight += cubic ? kernel::cubic_weight<double>(t, 0, fraction) : linear_weight;
        if (t + 1 < taps && source(t + 1) == source(t)) continue;
        if (weight != 0) body(j, source(t), weight);
        weight = 0;
      }
    }
  }
};

/// Owns the sparse matrix of an `AxisResize`, in the dtype and on the device of `like`.
class AxisMatrix {
 public:
  AxisMatrix(const AxisResize& axis, Direction direction, const Tensor& like)
      : map{axis.in, axis.out} {
    if (axis.in == axis.out) return;  // the identity
    const bool transposed = direction == Direction::transposed;
    if (transposed) std::swap(map.in, map.out);
    starts_ = Array::full({map.out + 2}, 0, DType::int64);
    auto* starts = static_cast<int64_t*>(starts_.mutable_data());
    // A counting sort by row. Row r is counted in starts[r + 2], so that after the prefix sum
    // starts[r + 1] is where it begins. Filling the row advances that to where row r + 1 begins.
    axis.for_each_weight([&](int64_t j, int64_t i, double) { ++starts[(transposed ? i : j) + 2]; });
    std::partial_sum(starts, starts + map.out + 2, starts);
    sources_ = Array::empty({starts[map.out + 1]}, DType::int32);
    weights_ = Array::empty(sources_.shape(), DType::float64);
    auto* sources = static_cast<int32_t*>(sources_.mutable_data());
    auto* weights = static_cast<double*>(weights_.mutable_data());
    axis.for_each_weight([&](int64_t j, int64_t i, double weight) {
      const int64_t entry = starts[(transposed ? i : j) + 1]++;
      sources[entry] = static_cast<int32_t>(transposed ? j : i);
      weights[entry] = weight;
    });

    weights_ = weights_.astype(like.dtype());
    for (Array* table : {&starts_, &sources_, &weights_}) *table = table->to(like.device());
    map.starts = static_cast<const int64_t*>(starts_.data());
    map.sources = static_cast<const int32_t*>(sources_.data());
    map.weights = weights_.data();
  }

  kernel::AxisMap map;

 private:
  Array starts_, sources_, weights_;
};

/// Launches and records the resizing of `image`, seen as [planes, y, x].
Tensor resize(const Tensor& image, const AxisResize& y, const AxisResize& x, Direction direction,
              const Shape& shape) {
  if (y.in == y.out && x.in == x.out) return image;
  const bool is_empty = image.size() == 0 || shape.elements() == 0;
  Array out = is_empty ? Array::full(shape, 0, image.dtype(), image.device())
                       : Array::empty(shape, image.dtype(), image.device());
  if (!is_empty) {
    const AxisMatrix y_matrix(y, direction, image), x_matrix(x, direction, image);
    const int64_t planes = image.size() / (y_matrix.map.in * x_matrix.map.in);
    kernel::Resize k{image.dtype(),     planes, y_matrix.map, x_matrix.map, image.array().data(),
                     out.mutable_data()};
    if (x.in == 1 && x.out == 1) std::swap(k.y, k.x);  // A column lies in memory as a row does.
    launch(image.device(), k);
  }

  const bool forward = direction == Direction::forward;
  const Direction opposite = forward ? Direction::transposed : Direction::forward;
  return record(forward ? "interpolate" : "interpolate_grad", std::move(out), {image},
                [y, x, opposite, image_shape = image.shape()](const Tensor& g, Needed) {
                  return Gradients{resize(g, y, x, opposite, image_shape)};
                });
}

}  // namespace

Tensor interpolate(const Tensor& input, const Shape& size, const InterpolateOptions& options) {
  const Call call("interpolate");
  if (input.rank() != 4 && input.rank() != 5) {
    throw ValueError("input must be [N, C, H, W] or [N, C, D, H, W], but is ", input,
                     ". Add a missing axis with expand_dims.");
  }
  if (size.rank() != input.rank() - 2) {
    throw ValueError("size must be ", input.rank() == 4 ? "(H, W)" : "(D, H, W)", " for input ",
                     input, ", but is ", size, ".");
  }
  if (options.mode == Mode::nearest) {
    throw ValueError("mode must be bilinear or bicubic. For the nearest pixel, use grid_sample.");
  }
  const Precision precision({input});
  for (const int64_t length : size) check_option("each length in size", length, 0, INT64_MAX);
  const Shape &from = input.shape(), to = from.part(0, 2) + size;
  if (to.elements() > 0 && input.size() == 0) {
    throw ValueError("input ", input, " has no pixel to fill a size of ", size, " from.");
  }
  for (const int64_t length : from.part(2, from.rank()) + size) {
    check_option("the length of an image's axis", length, 0);
  }

  const auto axis = [&](int i) { return AxisResize{from[i], to[i], options}; };
  const auto resize_planes = [&](const Tensor& x) {
    const Shape shape = x.shape().with(-2, to[-2]).with(-1, to[-1]);
    return resize(x, axis(-2), axis(-1), Direction::forward, shape);
  };
  // A volume's depth is the y axis of an image whose rows are its planes.
  const auto resize_depth = [&](const Tensor& x) {
    const int64_t area = x.shape()[-2] * x.shape()[-1];
    return resize(x, axis(2), {area, area, options}, Direction::forward, x.shape().with(2, to[2]));
  };
  const Tensor x = precision.in(input);
  if (input.rank() == 4) return precision.out(resize_planes(x));
  // The planes are resized when there are the fewest of them.
  return precision.out(to[2] < from[2] ? resize_planes(resize_depth(x))
                                       : resize_depth(resize_planes(x)));
}

}  // namespace pullback
