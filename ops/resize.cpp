// `interpolate`, as one sparse matrix per axis. Its gradient uses their transposes.
#include "core/kernels/resize.h"

#include <numeric>

#include "core/taps.h"
#include "ops/common/support.h"
#include "pullback/movement.h"
#include "pullback/sampling.h"

namespace pullback {
namespace {

/// How one axis changes.
struct AxisResize {
  int64_t in, out;
  InterpolateOptions options;

  /// Calls `body(output, source, weight)` for each weight but 0, with both positions rising.
  template <class Body>
  void each_weight(const Body& body) const {
    // Output j lies at (first + j * step) / unit. Integers place it exactly on any length of axis.
    const bool aligned = options.align_corners, cubic = options.mode == Mode::bicubic;
    const int64_t unit = aligned ? std::max<int64_t>(out - 1, 1) : 2 * out;
    const int64_t first = aligned ? 0 : in - out, step = aligned ? in - 1 : 2 * in;
    int64_t left = kernel::floor_div(first, unit), rest = first - left * unit;
    for (int64_t j = 0; j < out; ++j, left += step / unit, rest += step % unit) {
      if (rest >= unit) ++left, rest -= unit;
      const double fraction = static_cast<double>(rest) / static_cast<double>(unit);
      if (!cubic && rest > 0 && left >= 0 && left + 1 < in) {  // the usual case
        body(j, left, 1 - fraction);
        body(j, left + 1, fraction);
        continue;
      }
      // Taps beyond the border read the end pixel, and so join its weight.
      const int64_t lowest = cubic ? left - 1 : left, taps = cubic ? 4 : 2;
      const auto source = [&](int t) { return std::clamp<int64_t>(lowest + t, 0, in - 1); };
      double weight = 0;
      for (int t = 0; t < taps; ++t) {
        weight += cubic ? kernel::cubic_weight<double>(t, 0, fraction)
                        : (t == 0 ? 1 - fraction : fraction);
        if (t + 1 < taps && source(t + 1) == source(t)) continue;
        if (weight != 0) body(j, source(t), weight);
        weight = 0;
      }
    }
  }
};

/// The matrix of an `AxisResize`, or its transpose, in the dtype and on the device of `like`.
class AxisMatrix {
 public:
  AxisMatrix(const AxisResize& axis, bool transposed, const Tensor& like)
      : map{transposed ? axis.out : axis.in, transposed ? axis.in : axis.out} {
    if (axis.in == axis.out) return;
    starts_ = Array::full({map.out + 2}, 0, DType::int64);
    auto* starts = static_cast<int64_t*>(starts_.mutable_data());
    // A counting sort by row, which leaves the start of row r in starts[r].
    axis.each_weight([&](int64_t j, int64_t i, double) { ++starts[(transposed ? i : j) + 2]; });
    std::partial_sum(starts, starts + map.out + 2, starts);
    sources_ = Array::empty({starts[map.out + 1]}, DType::int32);
    weights_ = Array::empty(sources_.shape(), DType::float64);
    auto* sources = static_cast<int32_t*>(sources_.mutable_data());
    auto* weights = static_cast<double*>(weights_.mutable_data());
    axis.each_weight([&](int64_t j, int64_t i, double weight) {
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

/// Resizes the last two axes of `image` as `y` and `x` see them, giving `shape`.
Tensor resize(const Tensor& image, const AxisResize& y, const AxisResize& x, bool transposed,
              const Shape& shape) {
  if (y.in == y.out && x.in == x.out) return image;
  const bool is_empty = image.size() == 0 || shape.elements() == 0;
  Array out = is_empty ? Array::full(shape, 0, image.dtype(), image.device())
                       : Array::empty(shape, image.dtype(), image.device());
  if (!is_empty) {
    const AxisMatrix down(y, transposed, image), across(x, transposed, image);
    const int64_t planes = image.size() / (down.map.in * across.map.in);
    kernel::Resize k{image.dtype(),     planes, down.map, across.map, image.array().data(),
                     out.mutable_data()};
    if (x.in == 1 && x.out == 1) std::swap(k.y, k.x);  // A column lies in memory as a row does.
    launch(image.device(), k);
  }
  return record(transposed ? "interpolate_grad" : "interpolate", std::move(out), {image},
                [y, x, transposed, before = image.shape()](const Tensor& g, Needed) {
                  return Gradients{resize(g, y, x, !transposed, before)};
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
    return resize(x, axis(-2), axis(-1), false, x.shape().with(-2, to[-2]).with(-1, to[-1]));
  };
  // A volume's depth is the y axis of an image whose rows are its planes.
  const auto resize_depth = [&](const Tensor& x) {
    const int64_t area = x.shape()[-2] * x.shape()[-1];
    return resize(x, axis(2), {area, area, options}, false, x.shape().with(2, to[2]));
  };
  const Tensor x = precision.in(input);
  if (input.rank() == 4) return precision.out(resize_planes(x));
  return precision.out(to[2] < from[2] ? resize_planes(resize_depth(x))
                                       : resize_depth(resize_planes(x)));
}

}  // namespace pullback
