// `interpolate`, as one sparse matrix per axis. Its gradient uses their transposes.
#include "core/kernels/resize.h"

#include <cmath>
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
  int64_t in = 1, out = 1;
  Mode mode = Mode::bilinear;
  bool aligned = false;
  double scale = 0;  // outputs per input pixel, or 0 if that is out / in

  bool is_identity() const { return in == out && scale == 0; }

  /// Calls `body(output, source, weight)` for each nonzero weight, by output and then by source.
  template <class Body>
  void for_each_weight(const Body& body) const {
    if (mode == Mode::nearest) {
      for (int64_t j = 0; j < out; ++j) body(j, nearest_source(j), 1.0);
      return;
    }
    if (scale != 0) {
      for (int64_t j = 0; j < out; ++j) {
        const double position = (static_cast<double>(j) + 0.5) / scale - 0.5;
        const double left = std::floor(position);
        for_each_tap(j, static_cast<int64_t>(left), position - left, body);
      }
      return;
    }
    // Output j lies at (first + j * step) / denominator in the input. That is kept as the pixel on
    // its left and a remainder, because integers are exact on an axis of any length.
    const int64_t denominator = aligned ? std::max<int64_t>(out - 1, 1) : 2 * out;
    const int64_t first = aligned ? 0 : in - out, step = aligned ? in - 1 : 2 * in;
    int64_t left = kernel::floor_div(first, denominator), remainder = first - left * denominator;
    for (int64_t j = 0; j < out; ++j, left += step / denominator, remainder += step % denominator) {
      if (remainder >= denominator) {
        remainder -= denominator;
        ++left;
      }
      const double fraction = static_cast<double>(remainder) / static_cast<double>(denominator);
      for_each_tap(j, left, fraction, body);
    }
  }

  /// floor(j / scale). PyTorch computes it in float32, whose rounding picks the pixel for some
  /// sizes, so this does too, unless the axis keeps or doubles its length.
  int64_t nearest_source(int64_t j) const {
    if (scale == 0 && (out == in || out == 2 * in)) return out == in ? j : j / 2;
    const float step = scale != 0 ? static_cast<float>(1 / scale)
                                  : static_cast<float>(in) / static_cast<float>(out);
    return std::min(static_cast<int64_t>(static_cast<float>(j) * step), in - 1);
  }

  /// The weights of output j, which lies `fraction` of the way from pixel `left` to the next.
  template <class Body>
  void for_each_tap(int64_t j, int64_t left, double fraction, const Body& body) const {
    const bool cubic = mode == Mode::bicubic;
    if (!cubic && fraction > 0 && fraction < 1 && left >= 0 && left + 1 < in) {  // both inside
      body(j, left, 1 - fraction);
      body(j, left + 1, fraction);
      return;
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
};

/// Owns the sparse matrix that resizes the axes `outer` and `inner`, flattened into one. It has the
/// dtype and device of `like`.
class AxisMatrix {
 public:
  AxisMatrix(const AxisResize& outer, const AxisResize& inner, Direction direction,
             const Tensor& like)
      : map{outer.in * inner.in, outer.out * inner.out} {
    if (outer.is_identity() && inner.is_identity()) return;
    const bool transposed = direction == Direction::transposed;
    if (transposed) std::swap(map.in, map.out);
    const auto for_each_entry = [&](const auto& body) {
      outer.for_each_weight([&](int64_t outer_j, int64_t outer_i, double outer_weight) {
        inner.for_each_weight([&](int64_t inner_j, int64_t inner_i, double weight) {
          const int64_t j = outer_j * inner.out + inner_j, i = outer_i * inner.in + inner_i;
          body(transposed ? i : j, transposed ? j : i, outer_weight * weight);
        });
      });
    };
    starts_ = Array::full({map.out + 2}, 0, DType::int64);
    auto* starts = static_cast<int64_t*>(starts_.mutable_data());
    // A counting sort by row. Row r is counted in starts[r + 2], so that after the prefix sum
    // starts[r + 1] is where it begins. Filling the row advances that to where row r + 1 begins.
    for_each_entry([&](int64_t row, int64_t, double) { ++starts[row + 2]; });
    std::partial_sum(starts, starts + map.out + 2, starts);
    map.entries = starts[map.out + 1];
    sources_ = Array::empty({map.entries}, DType::int32);
    weights_ = Array::empty({map.entries}, DType::float64);
    auto* sources = static_cast<int32_t*>(sources_.mutable_data());
    auto* weights = static_cast<double*>(weights_.mutable_data());
    for_each_entry([&](int64_t row, int64_t source, double weight) {
      const int64_t entry = starts[row + 1]++;
      sources[entry] = static_cast<int32_t>(source);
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

/// How an array [planes, z, y, x] is resized in one launch, where z and y together number its rows.
struct Resizing {
  AxisResize z, y, x;
};

/// Launches and records the resizing of `image`.
Tensor resize(const Tensor& image, const Resizing& axes, Direction direction, const Shape& shape) {
  if (axes.z.is_identity() && axes.y.is_identity() && axes.x.is_identity()) return image;
  const bool is_empty = image.size() == 0 || shape.elements() == 0;
  Array out = is_empty ? Array::full(shape, 0, image.dtype(), image.device())
                       : Array::empty(shape, image.dtype(), image.device());
  if (!is_empty) {
    const AxisMatrix y(axes.z, axes.y, direction, image), x({}, axes.x, direction, image);
    const int64_t planes = image.size() / (y.map.in * x.map.in);
    kernel::Resize k{image.dtype(), planes, y.map, x.map, image.array().data(), out.mutable_data()};
    if (k.x.in == 1 && k.x.out == 1) std::swap(k.y, k.x);  // A column lies in memory as a row does.
    launch(image.device(), k);
  }

  const bool forward = direction == Direction::forward;
  const Direction opposite = forward ? Direction::transposed : Direction::forward;
  return record(forward ? "interpolate" : "interpolate_grad", std::move(out), {image},
                [axes, opposite, image_shape = image.shape()](const Tensor& g, Needed) {
                  return Gradients{resize(g, axes, opposite, image_shape)};
                });
}

/// The factor for spatial axis `i`, among one for each axis or one for all.
double factor_of(const std::vector<double>& factors, int i) {
  return factors[factors.size() == 1 ? 0 : i];
}

/// The result's shape, from a checked `size` or scale factors.
Shape resized_shape(const Tensor& input, Shape size, const std::vector<double>& factors) {
  const Shape& from = input.shape();
  const int rank = from.rank() - 2;
  const char* axes = rank == 2 ? "(H, W)" : "(D, H, W)";
  if ((size.rank() == 0) == factors.empty()) {
    throw ValueError("needs either a size ", axes, " or a scale_factor, but was given ",
                     factors.empty() ? "neither." : "both.");
  }
  if (factors.size() > 1 && std::ssize(factors) != rank) {
    throw ValueError("scale_factor must be one number, or one for each of ", axes, " for input ",
                     input, ", but has ", factors.size(), ".");
  }
  for (int i = 0; i < rank && !factors.empty(); ++i) {
    const double factor = factor_of(factors, i), length = static_cast<double>(from[2 + i]) * factor;
    if (!(factor > 0 && length <= largest_option)) {  // NaN fails too
      throw ValueError("scale_factor must be above 0, and give lengths of at most ", largest_option,
                       ", but is ", factor, " for input ", input, ".");
    }
    size.push_back(static_cast<int64_t>(length));
  }
  if (size.rank() != rank) {
    throw ValueError("size must be ", axes, " for input ", input, ", but is ", size, ".");
  }
  for (const int64_t length : size) check_option("each length in size", length, 0, INT64_MAX);
  const Shape to = from.part(0, 2) + size;
  if (to.elements() > 0 && input.size() == 0) {
    throw ValueError("input ", input, " has no pixel to fill a size of ", size, " from.");
  }
  for (const int64_t length : from.part(2, from.rank()) + size) {
    check_option("the length of an image's axis", length, 0);
  }
  return to;
}

/// The resizing of axis `i`. A scale factor whose product with the length was rounded down still
/// spaces the outputs, apart from the cases in which PyTorch on the CPU goes by the lengths.
AxisResize axis_resize(const Shape& from, const Shape& to, int i,
                       const InterpolateOptions& options) {
  AxisResize axis{from[i], to[i], options.mode, options.align_corners};
  if (options.scale_factor.empty() || axis.aligned) return axis;
  const double scale = factor_of(options.scale_factor, i - 2);
  constexpr int64_t max_small_image = 128;  // PyTorch has another kernel up to this H + W.
  const bool is_small_image = to.rank() == 4 && to[2] + to[3] <= max_small_image;
  const bool keeps = axis.out == axis.in, doubles = axis.out == 2 * axis.in;
  const bool goes_by_lengths =
      static_cast<double>(axis.in) * scale == static_cast<double>(axis.out) ||
      (keeps && (axis.mode == Mode::bilinear || axis.in == 1)) ||
      (axis.mode == Mode::nearest && is_small_image && (keeps || doubles));
  if (!goes_by_lengths) axis.scale = scale;
  return axis;
}

}  // namespace

Tensor interpolate(const Tensor& input, const Shape& size, const InterpolateOptions& options) {
  const Call call("interpolate");
  if (input.rank() != 4 && input.rank() != 5) {
    throw ValueError("input must be [N, C, H, W] or [N, C, D, H, W], but is ", input,
                     ". Add a missing axis with expand_dims.");
  }
  if (options.mode == Mode::nearest && options.align_corners) {
    throw ValueError("align_corners has no meaning in the mode nearest. Leave it false.");
  }
  const Precision precision({input});
  const Shape &from = input.shape(), to = resized_shape(input, size, options.scale_factor);

  const auto axis = [&](int i) { return axis_resize(from, to, i, options); };
  const AxisResize y = axis(from.rank() - 2), x = axis(from.rank() - 1);
  const Tensor image = precision.in(input);
  if (input.rank() == 4) return precision.out(resize(image, {{}, y, x}, Direction::forward, to));

  // Where each row of a volume is copied to one or more rows, a single pass does all three axes.
  const AxisResize z = axis(2);
  if (options.mode == Mode::nearest && z.out > z.in && y.out >= y.in &&
      z.out * y.out <= largest_option) {
    return precision.out(resize(image, {z, y, x}, Direction::forward, to));
  }
  const auto resize_planes = [&](const Tensor& volume) {
    return resize(volume, {{}, y, x}, Direction::forward, to.with(2, volume.shape()[2]));
  };
  // A volume's depth is the y axis of an image whose rows are its planes.
  const auto resize_depth = [&](const Tensor& volume) {
    const int64_t area = volume.shape()[-2] * volume.shape()[-1];
    return resize(volume, {{}, z, {area, area}}, Direction::forward, volume.shape().with(2, z.out));
  };
  // The planes are resized when there are the fewest of them.
  return precision.out(z.out < z.in ? resize_planes(resize_depth(image))
                                    : resize_depth(resize_planes(image)));
}

}  // namespace pullback
