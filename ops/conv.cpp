// Convolution, and its transpose, which is its gradient by the input.
#include "pullback/conv.h"

#include "core/kernels/conv.h"
#include "ops/common/product.h"
#include "ops/common/window.h"
#include "pullback/elementwise.h"
#include "pullback/movement.h"

namespace pullback {
namespace {

/// Along one axis, the window of the convolution whose transpose is asked for. That convolution's
/// output is the transpose's input, so `in` is the size of the result.
kernel::Window transposed_window(int64_t Pair::*axis, Pair input_size, Pair kernel_size,
                                 const ConvTransposeOptions& options) {
  const int64_t out = input_size.*axis, taps = kernel_size.*axis, stride = options.stride.*axis;
  const int64_t padding = options.padding.*axis, dilation = options.dilation.*axis;
  const int64_t output_padding = options.output_padding.*axis;
  check_option("output_padding", output_padding, 0, std::max(stride, dilation) - 1);
  const int64_t in = (out - 1) * stride - 2 * padding + (taps - 1) * dilation + output_padding + 1;
  if (in < 1) throw ValueError("padding ", options.padding, " leaves no pixel of the result.");
  return {in, out, taps, stride, padding, dilation};
}

Tensor add_bias(const Tensor& out, const Tensor& bias) {
  return bias ? out + reshape(bias, {bias.size(), 1, 1}) : out;
}

}  // namespace

Tensor conv2d(const Tensor& input, const Tensor& weight, const Tensor& bias,
              const ConvOptions& options) {
  const Call call("conv2d");
  const Precision precision({input, weight, bias});
  const ImageShape images(input);
  check_shape("weight", weight, {any_length, images.channels(), any_length, any_length},
              text("[out, in, kh, kw] for input ", input));
  const int64_t out_channels = weight.shape()[0];
  const Pair kernel_size(weight.shape()[2], weight.shape()[3]);
  if (bias) check_shape("bias", bias, {out_channels}, "[out]");
  const auto [y, x] =
      Windows(images.size(), kernel_size, options.stride, options.padding, options.dilation);

  const kernel::Conv conv{{},           images.batch(), 1, images.channels(),
                          out_channels, unit_window,    y, x};
  const Shape out_shape = images.with(out_channels, {y.out, x.out});
  const Product<kernel::Conv> product{"conv2d", conv, {images.shape, weight.shape(), out_shape}};
  const Tensor out = product.compute(Missing::output, precision.in(input), precision.in(weight));
  return precision.out(add_bias(out, precision.in(bias)));
}

Tensor conv_transpose2d(const Tensor& input, const Tensor& weight, const Tensor& bias,
                        const ConvTransposeOptions& options) {
  const Call call("conv_transpose2d");
  const Precision precision({input, weight, bias});
  const ImageShape images(input);
  check_shape("weight", weight, {images.channels(), any_length, any_length, any_length},
              text("[in, out, kh, kw] for input ", input));
  const int64_t out_channels = weight.shape()[1];
  const Pair kernel_size(weight.shape()[2], weight.shape()[3]);
  if (bias) check_shape("bias", bias, {out_channels}, "[out]");
  check_pair("the image's size", images.size(), 1);
  check_pair("kernel_size", kernel_size, 1);
  check_pair("stride", options.stride, 1);
  check_pair("padding", options.padding, 0);
  check_pair("dilation", options.dilation, 1);
  const kernel::Window y = transposed_window(&Pair::h, images.size(), kernel_size, options);
  const kernel::Window x = transposed_window(&Pair::w, images.size(), kernel_size, options);

  // The result takes the place of a convolution's image, and `input` that of its output.
  const kernel::Conv conv{{}, images.batch(), 1, out_channels, images.channels(), unit_window, y,
                          x};
  const Shape out_shape = images.with(out_channels, {y.in, x.in});
  const Product<kernel::Conv> product{"conv2d", conv, {out_shape, weight.shape(), images.shape}};
  const Tensor out = product.compute(Missing::first, precision.in(weight), precision.in(input));
  return precision.out(add_bias(out, precision.in(bias)));
}

}  // namespace pullback
