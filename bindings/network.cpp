// Network ops, under the names of torch.nn.functional.
#include "pullback/network.h"

#include "bindings/define.h"
#include "pullback/conv.h"
#include "pullback/matmul.h"
#include "pullback/pooling.h"

namespace pullback::python {

PULLBACK_CHOICES(Reduction, "'mean', 'sum', 'none'");

namespace {

using Bias = std::optional<Tensor>;

const Bindings bindings([](py::module_& m) {
  def(m, "relu(input)", "max(input, 0). The slope at 0 is 0.", relu);
  def(m, "leaky_relu(input, negative_slope=0.01)",
      "input where it is positive, and negative_slope * input elsewhere.", leaky_relu);
  def(m, "sigmoid(input)", "1 / (1 + exp(-input)).", sigmoid);
  def(m, "softmax(input, dim=-1)", "exp(input) over its sum along dim.", softmax);
  def(m, "log_softmax(input, dim=-1)", "The logarithm of softmax, without overflow.", log_softmax);
  def(m, "normalize(input, p=2.0, dim=1, eps=1e-12)", "input / max(its p-norm along dim, eps).",
      [](const Tensor& input, double p, int64_t dim, double eps) {
        return normalize(input, {p, dim, eps});
      });
  def(m, "linear(input, weight, bias=None)", "input @ weight.T + bias, for weight [out, in].",
      [](const Tensor& input, const Tensor& weight, const Bias& bias) {
        return linear(input, weight, bias.value_or(none));
      });
  def(m, "cross_entropy(input, target, *, ignore_index=-100, reduction='mean')",
      "-log_softmax of input [N, C, ...] at the classes in the integer target [N, ...].\n"
      "Places that hold ignore_index count for nothing. reduction is 'mean', 'sum' or 'none'.",
      [](const Tensor& input, const Tensor& target, int64_t ignore_index, Reduction reduction) {
        return cross_entropy(input, target, {ignore_index, reduction});
      });
  def(m, "conv2d(input, weight, bias=None, stride=1, padding=0, dilation=1)",
      "Convolves input [N, C, H, W] with weight [out, C, kh, kw], which is not flipped.\n"
      "stride, padding and dilation are each an integer or an (h, w) pair.",
      [](const Tensor& input, const Tensor& weight, const Bias& bias, Pair stride, Pair padding,
         Pair dilation) {
        return conv2d(input, weight, bias.value_or(none), {stride, padding, dilation});
      });
  def(m,
      "conv_transpose2d(input, weight, bias=None, stride=1, padding=0, output_padding=0, *, "
      "dilation=1)",
      "conv2d's gradient by its input, as an op. weight is [C, out, kh, kw].",
      [](const Tensor& input, const Tensor& weight, const Bias& bias, Pair stride, Pair padding,
         Pair output_padding, Pair dilation) {
        return conv_transpose2d(input, weight, bias.value_or(none),
                                {stride, padding, output_padding, dilation});
      });
  def(m, "max_pool2d(input, kernel_size, stride=None, padding=0, dilation=1)",
      "Each window's largest element. NaN wins, and the first winner gets the gradient.\n"
      "The stride is the kernel's size by default.",
      [](const Tensor& input, Pair size, std::optional<Pair> stride, Pair padding, Pair dilation) {
        return max_pool2d(input, size, {stride, padding, dilation});
      });
  def(m, "avg_pool2d(input, kernel_size, stride=None, padding=0)",
      "Each window's mean, with padding counted as zeros. The stride is the kernel's size by\n"
      "default.",
      [](const Tensor& input, Pair size, std::optional<Pair> stride, Pair padding) {
        return avg_pool2d(input, size, {stride, padding});
      });
});

}  // namespace
}  // namespace pullback::python
