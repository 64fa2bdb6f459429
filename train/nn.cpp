// Sequential, and the layers other than the norms.
#include "pullback/nn.h"

#include <cmath>

#include "ops/common/window.h"
#include "pullback/activations.h"
#include "pullback/elementwise.h"
#include "pullback/matmul.h"
#include "pullback/point_cloud.h"

namespace pullback::nn {
namespace {

/// A parameter that is uniform in [-1 / divisor, 1 / divisor).
Parameter uniform_parameter(const Shape& shape, double divisor, Random& random) {
  return Parameter(random.uniform(shape, -1 / divisor, 1 / divisor));
}

double sqrt_of(int64_t fan_in) { return std::sqrt(static_cast<double>(fan_in)); }

/// The checks that all convolution layers share.
template <class Sizes, class Options>
void check_conv(int64_t c_in, int64_t c_out, Sizes kernel_size, const Options& options) {
  check_option("c_in", c_in, 1);
  check_option("c_out", c_out, 1);
  check_sizes("kernel_size", kernel_size, 1);
  check_sizes("stride", options.stride, 1);
  check_sizes("padding", Sizes(options.padding), 0);
  check_sizes("dilation", options.dilation, 1);
  check_option("groups", options.groups, 1);
  if constexpr (requires { options.padding.same; }) {
    if (options.padding.same && PerAxis(options.stride).elements() > 1) {
      throw ValueError("padding 'same' needs a stride of 1. Give it as numbers.");
    }
  }
  if (c_in % options.groups != 0 || c_out % options.groups != 0) {
    throw ValueError("groups must divide both c_in and c_out, but ", options.groups,
                     " does not divide both ", c_in, " and ", c_out, ".");
  }
}

/// Draws a convolution layer's weight, of shape [filters] + `filter`, and then its bias.
template <class Layer>
void draw_conv(Layer& layer, int64_t filters, const Shape& filter, int64_t c_out, bool with_bias,
               Random& random) {
  const double divisor = sqrt_of(filter.elements());
  layer.weight = uniform_parameter(Shape{filters} + filter, divisor, random);
  if (with_bias) layer.bias = uniform_parameter({c_out}, divisor, random);
}

}  // namespace

Tensor Sequential::operator()(const Tensor& input) const {
  Tensor x = input;
  for (const Layer& layer : layers) x = layer(x);
  return x;
}

Module::Members Sequential::members() const {
  Members modules;
  for (size_t i = 0; i < layers.size(); ++i) {
    if (layers[i].module) modules.emplace_back(text(i), *layers[i].module);
  }
  return modules;
}

Linear::Linear(int64_t n_in, int64_t n_out, Random& random, bool with_bias) {
  const Call call("Linear");
  check_option("n_in", n_in, 1);
  check_option("n_out", n_out, 1);
  weight = uniform_parameter({n_out, n_in}, sqrt_of(n_in), random);
  if (with_bias) bias = uniform_parameter({n_out}, sqrt_of(n_in), random);
}

Tensor Linear::operator()(const Tensor& input) const { return linear(input, weight, bias); }

Conv2d::Conv2d(int64_t c_in, int64_t c_out, Pair kernel_size, Random& random,
               const ConvOptions& options, bool with_bias)
    : options(options) {
  const Call call("Conv2d");
  check_conv(c_in, c_out, kernel_size, options);
  const Shape filter{c_in / options.groups, kernel_size.h, kernel_size.w};
  draw_conv(*this, c_out, filter, c_out, with_bias, random);
}

Tensor Conv2d::operator()(const Tensor& input) const {
  return conv2d(input, weight, bias, options);
}

Conv3d::Conv3d(int64_t c_in, int64_t c_out, Triple kernel_size, Random& random,
               const Conv3dOptions& options, bool with_bias)
    : options(options) {
  const Call call("Conv3d");
  check_conv(c_in, c_out, kernel_size, options);
  const Shape filter{c_in / options.groups, kernel_size.d, kernel_size.h, kernel_size.w};
  draw_conv(*this, c_out, filter, c_out, with_bias, random);
}

Tensor Conv3d::operator()(const Tensor& input) const {
  return conv3d(input, weight, bias, options);
}

ConvTranspose2d::ConvTranspose2d(int64_t c_in, int64_t c_out, Pair kernel_size, Random& random,
                                 const ConvTransposeOptions& options, bool with_bias)
    : options(options) {
  const Call call("ConvTranspose2d");
  check_conv(c_in, c_out, kernel_size, options);
  check_sizes("output_padding", options.output_padding, 0);
  const Shape filter{c_out / options.groups, kernel_size.h, kernel_size.w};
  draw_conv(*this, c_in, filter, c_out, with_bias, random);
}

Tensor ConvTranspose2d::operator()(const Tensor& input) const {
  return conv_transpose2d(input, weight, bias, options);
}

DeformConv2d::DeformConv2d(int64_t c_in, int64_t c_out, Pair kernel_size, Random& random,
                           const ConvOptions& options, bool with_bias)
    : options(options) {
  const Call call("DeformConv2d");
  if (options.padding.same) throw ValueError("padding must be numbers, but is 'same'.");
  check_conv(c_in, c_out, kernel_size, options);
  const Shape filter{c_in / options.groups, kernel_size.h, kernel_size.w};
  draw_conv(*this, c_out, filter, c_out, with_bias, random);
}

Tensor DeformConv2d::operator()(const Tensor& input, const Tensor& offset,
                                const Tensor& mask) const {
  const Call call("DeformConv2d");
  // The op would take any other multiple of the weight's channels for more groups.
  const int64_t c_in = Tensor(weight).shape()[1] * options.groups;
  check_shape("input", input, {any_length, c_in, any_length, any_length},
              text("[N, ", c_in, ", H, W]"));
  return deform_conv2d(input, offset, weight, bias,
                       {options.stride, options.padding, options.dilation}, mask);
}

Tensor ReLU::operator()(const Tensor& input) const { return relu(input); }

Tensor LeakyReLU::operator()(const Tensor& input) const {
  return leaky_relu(input, negative_slope);
}

FlexConvolution::FlexConvolution(int64_t d_in, int64_t d_out, int64_t k, Random& random,
                                 int64_t dims) {
  const Call call("FlexConvolution");
  check_option("d_in", d_in, 1);
  check_option("d_out", d_out, 1);
  check_option("k", k, 1);
  check_option("dims", dims, 1);
  const double divisor = static_cast<double>(k) * sqrt_of(d_in);
  theta = uniform_parameter({dims, d_in, d_out}, divisor, random);
  bias = uniform_parameter({d_in, d_out}, divisor, random);
}

Tensor FlexConvolution::operator()(const Tensor& features, const Tensor& position,
                                   const Tensor& neighborhood) const {
  return flex_convolution(features, position, neighborhood, theta, bias);
}

CorrelationCost::CorrelationCost(const CorrelationOptions& options) : options(options) {
  const Call call("CorrelationCost");
  options.check();
}

Tensor CorrelationCost::operator()(const Tensor& a, const Tensor& b) const {
  return correlation_cost(a, b, options);
}

Shape CorrelationCost::compute_output_shape(const Shape& a, const Shape& b) const {
  const Call call("CorrelationCost.compute_output_shape");
  if (a.rank() != 4 || a != b) {
    throw ValueError("needs two equal shapes of four axes, but was given ", a, " and ", b, ".");
  }
  const Shape known = a[0] == -1 ? a.with(0, 1) : a;  // An unknown batch is passed through.
  return correlation_cost_shape(known, options).with(0, a[0]);
}

}  // namespace pullback::nn
