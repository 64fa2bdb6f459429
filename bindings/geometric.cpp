// Binds the geometric ops: correlation, sampling, point clouds and local response normalisation.
#include "bindings/define.h"
#include "pullback/grids.h"
#include "pullback/lrn.h"
#include "pullback/nn.h"
#include "pullback/point_cloud.h"
#include "pullback/sampling.h"

namespace pullback::python {

/// PyTorch's names for the modes of `interpolate`. The first three all mean Mode::bilinear.
enum class InterpolateMode { linear, bilinear, trilinear, bicubic, nearest };

/// `scale_factor`: None, one number, or a sequence of numbers.
struct ScaleFactor {
  std::vector<double> values;
};
template <>
struct Reader<ScaleFactor> {
  static std::string annotation() { return "float | Iterable[float] | None"; }
  static ScaleFactor read(const Argument& argument) {
    if (argument.value.is_none()) return {};
    const py::object value = tolist_if_array(argument.value);
    if (!is_list_or_tuple(value)) return {{Reader<double>::read({value, argument.name})}};
    return {Reader<std::vector<double>>::read({value, argument.name})};
  }
};
/// A factor can make a large result from a small image.
inline bool is_expensive(const ScaleFactor& factor) { return !factor.values.empty(); }

PULLBACK_CHOICES(DataFormat, "'channels_last', 'channels_first'");
PULLBACK_CHOICES(Boundary, "'zeros', 'interior', 'border'");
PULLBACK_CHOICES(Mode, "'bilinear', 'nearest', 'bicubic'");
PULLBACK_CHOICES(Padding, "'zeros', 'border', 'reflection'");
PULLBACK_CHOICES(InterpolateMode, "'linear', 'bilinear', 'trilinear', 'bicubic', 'nearest'");

namespace {

void add_correlation(py::module_& m) {
  def(m,
      "correlation_cost(input_a, input_b, kernel_size, max_displacement, stride_1, stride_2, pad, "
      "data_format='channels_last')",
      "FlowNet's cost volume: how well each window of `input_a` matches shifted windows of\n"
      "`input_b`.\n\n"
      "Both images are `[N, H, W, C]`, or `[N, C, H, W]` with 'channels_first', and are padded\n"
      "with `pad` zeros on each side. Windows have the odd width `kernel_size` and lie\n"
      "`stride_1` apart. With `r = max_displacement // stride_2`, the result has\n"
      "`(2r + 1) ** 2` channels, in the same layout. For u and v from -r to r, channel\n"
      "`(u + r) * (2r + 1) + v + r` is the mean, over the window and the input channels, of\n"
      "`input_a` times `input_b` at an offset of `u * stride_2` rows and `v * stride_2`\n"
      "columns.",
      [](const Tensor& a, const Tensor& b, int64_t size, int64_t displacement, int64_t stride_1,
         int64_t stride_2, int64_t pad, DataFormat format) {
        return correlation_cost(a, b, {size, displacement, stride_1, stride_2, pad, format});
      });
  def(m,
      "_CorrelationCost(shapes, kernel_size, max_displacement, stride_1, stride_2, pad, "
      "data_format)",
      "Checks the layer's options and, given two input shapes, gives that of its output.",
      [](const std::optional<std::vector<Shape>>& shapes, int64_t size, int64_t displacement,
         int64_t stride_1, int64_t stride_2, int64_t pad, DataFormat format) {
        const nn::CorrelationCost layer({size, displacement, stride_1, stride_2, pad, format});
        return shapes ? std::optional(layer.compute_output_shape(shapes->at(0), shapes->at(1)))
                      : std::nullopt;
      });
  def(m,
      "spatial_correlation_sample(input1, input2, kernel_size=1, patch_size=1, stride=1, "
      "padding=0, dilation=1, dilation_patch=1, offset=0, data_format='channels_first')",
      "The cost volume `[N, Ph, Pw, H', W']` of two images `[N, C, H, W]`: for each shift and\n"
      "each window, the sum over the window and the channels of `input1` times the shifted\n"
      "`input2`.\n\n"
      "`kernel_size`, `stride`, `padding` and `dilation` place the windows as in `conv2d`.\n"
      "`patch_size` is `(Ph, Pw)`, the number of shifts along each axis. Shift q is by\n"
      "`(q - (patch_size - 1) // 2) * dilation_patch + offset` pixels. Each option is an\n"
      "integer or an `(h, w)` pair. With 'channels_last', the images are `[N, H, W, C]` and the\n"
      "result is `[N, H', W', Ph, Pw]`.",
      [](const Tensor& a, const Tensor& b, Pair size, Pair patch, Pair stride, Pair padding,
         Pair dilation, Pair dilation_patch, Pair offset, DataFormat format) {
        return spatial_correlation_sample(
            a, b, {size, patch, stride, padding, dilation, dilation_patch, offset, format});
      });
}

void add_sampling(py::module_& m) {
  def(m, "resampler(data, warp, boundary='zeros', data_format='channels_last')",
      "Samples the images `data` `[B, H, W, C]` at the points `warp` `[B, ..., 2]` by linear\n"
      "interpolation, giving `[B, ..., C]`.\n\n"
      "A point is `(x, y)` in pixels, whose centres are the whole numbers. Volumes\n"
      "`[B, D, H, W, C]` take points `(x, y, z)`. With 'channels_first', C is axis 1 of `data`\n"
      "and of the result. `boundary` says what happens at the edges, on each axis:\n\n"
      "    'zeros'     Pixels outside the image are 0.\n"
      "    'interior'  The result is 0 unless 0 <= x < W - 1.\n"
      "    'border'    x is clamped to the range from 0 to W - 1.",
      [](const Tensor& data, const Tensor& warp, Boundary boundary, DataFormat format) {
        return resampler(data, warp, {boundary, format});
      });
  def(m, "resampler_grad(data, warp, grad_output) -> tuple[Tensor, Tensor]",
      "The gradients `(grad_data, grad_warp)` of `resampler(data, warp)`, given `grad_output`,\n"
      "the gradient with respect to its result.",
      [](const Tensor& data, const Tensor& warp, const Tensor& output) {
        const ResamplerGradients gradients = resampler_grad(data, warp, output);
        return std::pair(gradients.data, gradients.warp);
      });
  def(m, "splat(values, warp, size, data_format='channels_last')",
      "Forward warping, the transpose of `resampler`: adds each of `values` `[B, ..., C]` to\n"
      "the pixels around its point in `warp` `[B, ..., 2]`, with the weights of linear\n"
      "interpolation.\n\n"
      "`size` is `(H, W)`, which gives `[B, H, W, C]`, or `(D, H, W)` for points with three\n"
      "coordinates. What falls outside is dropped. With 'channels_first', C is axis 1.",
      splat);
  def(m, "pixel_grid(size, dtype=None, device='cpu')",
      "The `(x, y)` coordinates of every pixel, as `[H, W, 2]` for `size` `(H, W)`, or\n"
      "`[D, H, W, 3]` for a volume. With a batch axis added, it is the warp at which\n"
      "`resampler` returns its input.",
      [](const Shape& size, std::optional<DType> dtype, Device device) {
        return pixel_grid(size, dtype.value_or(DType::float32), device);
      });
  def(m,
      "grid_sample(input, grid, mode='bilinear', padding_mode='zeros', align_corners=False, "
      "data_format='channels_first')",
      "PyTorch's sampler: reads `input` `[N, C, H, W]` at the points `grid` `[N, H', W', 2]`,\n"
      "giving `[N, C, H', W']`. Volumes `[N, C, D, H, W]` take a grid `[N, D', H', W', 3]`.\n\n"
      "A point is `(x, y)` or `(x, y, z)`, scaled so that -1 and 1 are the outer edges of the\n"
      "image or, with `align_corners`, the centres of its outermost pixels. `mode` is\n"
      "'bilinear', 'nearest' or 'bicubic'. `padding_mode` says what lies outside: 'zeros',\n"
      "'border' or 'reflection'. With 'channels_last', C is the last axis of `input` and of the\n"
      "result.",
      [](const Tensor& input, const Tensor& grid, Mode mode, Padding padding,
         std::optional<bool> align_corners, DataFormat format) {
        return grid_sample(input, grid, {mode, padding, align_corners.value_or(false), format});
      });
  def(m, "affine_grid(theta, size, align_corners=False)",
      "The grid with which `grid_sample` applies an affine map: `theta @ (x, y, 1)` at each\n"
      "pixel.\n\n"
      "`theta` `[N, 2, 3]` with `size` `(N, C, H, W)` gives `[N, H, W, 2]`, and `[N, 3, 4]`\n"
      "with `(N, C, D, H, W)` gives `[N, D, H, W, 3]`. `size` is a sequence or an integer\n"
      "tensor. Pass the same `align_corners` to `grid_sample`.",
      [](const Tensor& theta, const Shape& size, std::optional<bool> align_corners) {
        return affine_grid(theta, size, align_corners.value_or(false));
      });
  def(m, "interpolate(input, size=None, mode='bilinear', align_corners=False, scale_factor=None)",
      "Resizes images `[N, C, H, W]` or volumes `[N, C, D, H, W]`, without antialiasing.\n\n"
      "Give either `size`, the new lengths, or `scale_factor`, by which the old ones are\n"
      "multiplied and then rounded down. Each has a number for each spatial axis, or one for\n"
      "all. `mode` is 'nearest', 'bicubic' or 'bilinear', for which 'linear' and 'trilinear'\n"
      "are other names. `align_corners`, which is not for 'nearest', lines up the centres of\n"
      "the outermost pixels instead of their outer edges.",
      [](const Tensor& input, const std::optional<Shape>& lengths, InterpolateMode mode_name,
         std::optional<bool> align_corners, const ScaleFactor& factor) {
        Shape size = lengths.value_or(Shape());
        const bool is_one_length = size.rank() == 1;
        while (is_one_length && size.rank() < input.rank() - 2) size.push_back(size[0]);
        Mode mode = Mode::bilinear;
        if (mode_name == InterpolateMode::bicubic) mode = Mode::bicubic;
        if (mode_name == InterpolateMode::nearest) mode = Mode::nearest;
        return interpolate(input, size, {mode, align_corners.value_or(false), factor.values});
      });
}

void add_point_clouds(py::module_& m) {
  def(m, "flex_pooling(features, neighborhood) -> tuple[Tensor, Tensor]",
      "Max pooling for point clouds. `features` `[B, D, N]` has D channels for each of N\n"
      "points, and `neighborhood` `[B, K, N]` has the indices of each point's K neighbours, as\n"
      "from `knn`.\n\n"
      "It returns `(output, winner)`, both `[B, D, N]`: the largest feature among the\n"
      "neighbours, and the int32 index of the point that has it, which gets the gradient. NaN\n"
      "counts as the largest, and of equal features the earliest neighbour is chosen.",
      [](const Tensor& features, const Tensor& neighborhood) {
        const Pooled pooled = flex_pooling(features, neighborhood);
        return std::pair(pooled.output, pooled.winner);
      });
  def(m, "flex_convolution(features, position, neighborhood, theta, bias)",
      "Convolution for point clouds, whose weights are linear in each neighbour's relative\n"
      "position.\n\n"
      "`features` is `[B, Din, N]`, `position` `[B, P, N]`, `theta` `[P, Din, Dout]`, `bias`\n"
      "`[Din, Dout]` and the result `[B, Dout, N]`. `neighborhood` `[B, K, N]` has the indices\n"
      "of each point's K neighbours, as from `knn`. For each neighbour j of point n, whose\n"
      "first neighbour is c:\n\n"
      "    W = bias + sum over p of theta[p] * (position[p, j] - position[p, c])\n"
      "    out[:, n] += features[:, j] @ W",
      flex_convolution);
  def(m, "flex_convolution_transpose(features, position, neighborhood, theta, bias)",
      "Spreads features out to the neighbours, where `flex_convolution` gathers from them.\n"
      "With the same arguments, shapes and notation, it computes\n"
      "`out[:, j] += features[:, c] @ W`.",
      flex_convolution_transpose);
  def(m, "knn(position, k, queries=None) -> tuple[Tensor, Tensor]",
      "The exact `k` nearest neighbours of each of the N points in `position` `[B, P, N]`.\n\n"
      "It returns `(neighborhood, distances)`, both `[B, k, N]`: int32 point indices and\n"
      "Euclidean distances. Each point comes first in its own list, and the others follow by\n"
      "distance and then by index. There is no gradient.\n\n"
      "With `queries` `[B, P, M]`, both results are `[B, k, M]`, and list the points nearest to\n"
      "each query, by distance and then by index.",
      [](const Tensor& position, int64_t k, const std::optional<Tensor>& queries) {
        const Nearest nearest = knn(position, k, queries.value_or(none));
        return std::pair(nearest.neighborhood, nearest.distances);
      });
}

void add_normalisation(py::module_& m) {
  def(m, "lrn(input, depth_radius=5, bias=1.0, alpha=1.0, beta=0.5)",
      "TensorFlow's local response normalisation, along the last axis:\n\n"
      "    S[j] = bias + alpha * sum of input[i] ** 2 over abs(i - j) <= depth_radius\n"
      "    out[j] = input[j] * S[j] ** -beta",
      [](const Tensor& input, int64_t radius, double bias, double alpha, double beta) {
        return lrn(input, {radius, bias, alpha, beta});
      });
  def(m, "lrn_grad(grads, input, output, depth_radius=5, bias=1.0, alpha=1.0, beta=0.5)",
      "The gradient of `lrn` with respect to `input`, given its result `output` and the\n"
      "gradient `grads` with respect to that. All three have one shape. `output` is used\n"
      "without a check.",
      [](const Tensor& grads, const Tensor& input, const Tensor& output, int64_t radius,
         double bias, double alpha, double beta) {
        return lrn_grad(grads, input, output, {radius, bias, alpha, beta});
      });
  def(m,
      "local_response_norm(input, size, alpha=0.0001, beta=0.75, k=1.0, "
      "data_format='channels_first')",
      "PyTorch's local response normalisation, along axis 1 of `input` `[N, C, ...]`, or with\n"
      "'channels_last' along its last axis:\n\n"
      "    S[j] = k + alpha / size * sum of input[i] ** 2\n"
      "           over j - size // 2 <= i <= j + (size - 1) // 2\n"
      "    out[j] = input[j] * S[j] ** -beta",
      [](const Tensor& input, int64_t size, double alpha, double beta, double k,
         DataFormat format) {
        return local_response_norm(input, size, {alpha, beta, k, format});
      });
}

const Bindings bindings([](py::module_& m) {
  add_correlation(m);
  add_sampling(m);
  add_point_clouds(m);
  add_normalisation(m);
});

}  // namespace
}  // namespace pullback::python
