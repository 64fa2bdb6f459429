// Convolution, and its transpose, which is its gradient by the input.
#include "pullback/conv.h"

#include "core/kernels/conv.h"
#include "ops/common/product.h"
#include "ops/common/window.h"
#include "pullback/elementwise.h"
#include "pullback/movement.h"
#include "pullback/reduce.h"

namespace pullback {
namespace {

using Convolution = Product<kernel::Conv>;

/// The convolution from `images` to `outputs`. The arguments are already checked.
Convolution convolution(const Shape& images, const Shape& weight, const Shape& outputs,
                        const Windows& windows, int64_t groups) {
  const kernel::Conv conv{.batch = images.rank() == weight.rank() ? images[0] : 1,
                          .groups = groups,
                          .in_channels = weight[1],
                          .out_channels = weight[0] / groups,
                          .z = windows.z,
                          .y = windows.y,
                          .x = windows.x};
  return {windows.in_size.rank() == 2 ? "conv2d" : "conv3d", conv, {images, weight, outputs}};
}

/// Computes the missing array plus `bias`, which may be `none`, and records both as one step.
Tensor compute_with_bias(const char* name, Convolution conv, Missing missing, const Tensor& a,
                         const Tensor& b, const Tensor& bias) {
  const int image_axes = conv.shapes.second.rank() - 2;
  Shape bias_shape{bias ? bias.size() : 0};  // as it broadcasts to the result
  for (int axis = 0; axis < image_axes; ++axis) bias_shape.push_back(1);
  // No kernel runs on an empty array, and so none would add the bias.
  if (bias && (a.size() == 0 || b.size() == 0)) {
    return conv.compute(missing, a, b) + reshape(bias, bias_shape);
  }

  const auto rule = [product_rule = conv.rule(missing, a, b), bias_shape](const Tensor& g,
                                                                          Needed needed) {
    Gradients gradients = product_rule(g, needed);
    gradients.push_back(needed[2] ? reshape(sum_to(g, bias_shape), {bias_shape[0]}) : none);
    return gradients;
  };
  conv.kernel.bias = data_or_null(bias);  // The rule's copy has none.
  return record(name, conv.result(missing, a, b), {a, b, bias}, rule);
}

void check_groups(int64_t groups, int64_t channels, const char* whose) {
  check_option("groups", groups, 1);
  if (channels % groups == 0) return;
  throw ValueError("groups must divide the ", channels, " ", whose, " channels, but is ", groups,
                   ".");
}

/// Checks that the weight's shape is `channels` and then any kernel size, which it returns.
/// `layout` names the two axes of channels.
PerAxis checked_kernel_size(const Tensor& weight, Shape channels, const char* layout,
                            const Tensor& input, int axes, int64_t groups) {
  for (int axis = 0; axis < axes; ++axis) channels.push_back(any_length);
  check_shape("weight", weight, channels,
              text("[", layout, axes == 2 ? "" : ", kd", ", kh, kw] for input ", input,
                   groups == 1 ? "" : text(" in ", groups, " groups")));
  return PerAxis(weight.shape().part(2, weight.rank()));
}

template <class Options>
Tensor convolve(const char* name, const Tensor& input, const Tensor& weight, const Tensor& bias,
                const Options& options) {
  const Call call(name);
  const Precision precision({input, weight, bias});
  const int axes = PerAxis(options.stride).rank();
  const int64_t groups = options.groups;
  const ImageShape images(input, axes);
  check_groups(groups, images.channels(), "input");
  const PerAxis kernel_size =
      checked_kernel_size(weight, {any_length, images.channels() / groups},
                          groups == 1 ? "out, in" : "out, in / groups", input, axes, groups);
  const int64_t out_channels = weight.shape()[0];
  check_groups(groups, out_channels, "output");
  if (bias) check_shape("bias", bias, {out_channels}, "[out]");
  const Windows windows(images.size(), kernel_size, options.stride, options.padding,
                        options.dilation, options.padding.same);

  const Shape out_shape = images.with(out_channels, windows.out_size);
  const Convolution conv = convolution(images.shape, weight.shape(), out_shape, windows, groups);
  return precision.out(compute_with_bias(name, conv, Missing::output, precision.in(input),
                                         precision.in(weight), precision.in(bias)));
}

/// The windows of the convolution whose transpose is asked for. That convolution's output is the
/// transpose's input, so `in_size` is the size of the result.
Windows transposed_windows(const PerAxis& input_size, const PerAxis& kernel_size,
                           const PerAxis& strides, const PerAxis& paddings,
                           const PerAxis& output_padding, const PerAxis& dilations) {
  check_sizes("the image's size", input_size, 1);
  check_sizes("kernel_size", kernel_size, 1);
  check_sizes("stride", strides, 1);
  check_sizes("padding", paddings, 0);
  check_sizes("dilation", dilations, 1);
  Windows windows;
  for (int axis = 0; axis < input_size.rank(); ++axis) {
    const int64_t out = input_size[axis], taps = kernel_size[axis], stride = strides[axis];
    const int64_t padding = paddings[axis], dilation = dilations[axis],
                  extra = output_padding[axis];
    check_option("output_padding", extra, 0, std::max(stride, dilation) - 1);
    const int64_t in = (out - 1) * stride - 2 * padding + (taps - 1) * dilation + extra + 1;
    if (in < 1) throw ValueError("padding ", paddings, " leaves no pixel of the result.");
    windows.push_back({in, out, taps, stride, padding, dilation});
  }
  return windows;
}

template <class Options>
Tensor convolve_transposed(const char* name, const Tensor& input, const Tensor& weight,
                           const Tensor& bias, const Options& options) {
  const Call call(name);
  const Precision precision({input, weight, bias});
  const int axes = PerAxis(options.stride).rank();
  const int64_t groups = options.groups;
  const ImageShape images(input, axes);
  check_groups(groups, images.channels(), "input");
  const PerAxis kernel_size =
      checked_kernel_size(weight, {images.channels(), any_length},
                          groups == 1 ? "in, out" : "in, out / groups", input, axes, groups);
  const int64_t out_channels = Shape{groups, weight.shape()[1]}.elements();
  if (bias) check_shape("bias", bias, {out_channels}, "[out]");
  const Windows windows =
      transposed_windows(images.size(), kernel_size, options.stride, options.padding,
                         options.output_padding, options.dilation);

  // The result takes the place of a convolution's image, and `input` that of its output.
  const Shape out_shape = images.with(out_channels, windows.in_size);
  const Convolution conv = convolution(out_shape, weight.shape(), images.shape, windows, groups);
  return precision.out(compute_with_bias(name, conv, Missing::first, precision.in(weight),
                                         precision.in(input), precision.in(bias)));
}

}  // namespace

Tensor conv2d(const Tensor& input, const Tensor& weight, const Tensor& bias,
              const ConvOptions& options) {
  return convolve("conv2d", input, weight, bias, options);
}

Tensor conv3d(const Tensor& input, const Tensor& weight, const Tensor& bias,
              const Conv3dOptions& options) {
  return convolve("conv3d", input, weight, bias, options);
}

Tensor conv_transpose2d(const Tensor& input, const Tensor& weight, const Tensor& bias,
                        const ConvTransposeOptions& options) {
  return convolve_transposed("conv_transpose2d", input, weight, bias, options);
}

Tensor conv_transpose3d(const Tensor& input, const Tensor& weight, const Tensor& bias,
                        const ConvTranspose3dOptions& options) {
  return convolve_transposed("conv_transpose3d", input, weight, bias, options);
}

}  // namespace pullback
