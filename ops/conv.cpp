// Convolution, and its transpose, which is its gradient by the input.
#include "pullback/conv.h"

#include "core/kernels/conv.h"
#include "ops/common/product.h"
#include "ops/common/window.h"
#include "pullback/elementwise.h"
#include "pullback/movement.h"

namespace pullback {
namespace {

Tensor plus_bias(const Tensor& out, const Tensor& bias) {
  return bias ? out + reshape(bias, {bias.size(), 1, 1}) : out;
}

}  // namespace

Tensor conv2d(const Tensor& input, const Tensor& weight, const Tensor& bias,
              const ConvOptions& options) {
  const Call call("conv2d");
  const Precision precision({input, weight, bias});
  const Images images(input);
  check_shape("weight", weight, {-1, images.channels(), -1, -1},
              text("[out, in, kh, kw] for input ", input));
  const Shape& w = weight.shape();
  if (bias) check_shape("bias", bias, {w[0]}, "[out]");
  const Windows windows(images.size(), {w[2], w[3]}, options.stride, options.padding,
                        options.dilation);

  const Product<kernel::Conv> product{
      "conv2d",
      {{}, images.batch(), w[1], w[0], windows.y, windows.x},
      {images.shape, w, images.with(w[0], {windows.y.out, windows.x.out})}};
  const Tensor out = product.compute(Missing::output, precision.in(input), precision.in(weight));
  return precision.out(plus_bias(out, precision.in(bias)));
}

Tensor conv_transpose2d(const Tensor& input, const Tensor& weight, const Tensor& bias,
                        const ConvTransposeOptions& options) {
  const Call call("conv_transpose2d");
  const Precision precision({input, weight, bias});
  const Images images(input);
  check_shape("weight", weight, {images.channels(), -1, -1, -1},
              text("[in, out, kh, kw] for input ", input));
  const Shape& w = weight.shape();
  if (bias) check_shape("bias", bias, {w[1]}, "[out]");
  const Pair taps(w[2], w[3]);
  check_pair("the image's size", images.size(), 1);
  check_pair("kernel_size", taps, 1);
  check_pair("stride", options.stride, 1);
  check_pair("padding", options.padding, 0);
  check_pair("dilation", options.dilation, 1);
  const auto along = [&](int64_t Pair::*axis) {
    const int64_t count = images.size().*axis, stride = options.stride.*axis;
    const int64_t padding = options.padding.*axis, dilation = options.dilation.*axis;
    const int64_t extra = options.output_padding.*axis;
    check_option("output_padding", extra, 0, std::max(stride, dilation) - 1);
    const int64_t size =
        (count - 1) * stride - 2 * padding + (taps.*axis - 1) * dilation + extra + 1;
    if (size < 1) throw ValueError("padding ", options.padding, " leaves no pixel of the result.");
    return kernel::Window{size, count, taps.*axis, stride, padding, dilation};
  };
  const kernel::Window y = along(&Pair::h), x = along(&Pair::w);

  const Product<kernel::Conv> product{"conv2d",
                                      {{}, images.batch(), w[1], w[0], y, x},
                                      {images.with(w[1], {y.in, x.in}), w, images.shape}};
  const Tensor out = product.compute(Missing::first, precision.in(weight), precision.in(input));
  return precision.out(plus_bias(out, precision.in(bias)));
}

}  // namespace pullback
