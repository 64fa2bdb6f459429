// Binds the network ops, under the names of torch.nn.functional.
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
  def(m, "relu(input)", "`max(input, 0)` for each element. The derivative at 0 is taken to be 0.",
      relu);
  def(m, "leaky_relu(input, negative_slope=0.01)",
      "`input` where it is positive, and `negative_slope * input` elsewhere.", leaky_relu);
  def(m, "sigmoid(input)", "`1 / (1 + exp(-input))` for each element.", sigmoid);
  def(m, "softmax(input, dim=-1)", "`exp(input)`, divided by its sum along the axis `dim`.",
      softmax);
  def(m, "log_softmax(input, dim=-1)",
      "The logarithm of `softmax` along the axis `dim`, computed without overflow.", log_softmax);
  def(m, "normalize(input, p=2.0, dim=1, eps=1e-12)",
      "Divides `input` by its `p`-norm along the axis `dim`, or by `eps` if that is larger.",
      [](const Tensor& input, double p, int64_t dim, double eps) {
        return normalize(input, {p, dim, eps});
      });
  def(m, "linear(input, weight, bias=None)",
      "`input @ weight.T + bias`: `input` `[..., in]`, `weight` `[out, in]` and `bias` `[out]`\n"
      "give `[..., out]`.",
      [](const Tensor& input, const Tensor& weight, const Bias& bias) {
        return linear(input, weight, bias.value_or(none));
      });
  def(m, "cross_entropy(input, target, *, ignore_index=-100, reduction='mean')",
      "The classification loss: minus the `log_softmax` of the scores `input` `[N, C, ...]`,\n"
      "at the classes in the integer tensor `target` `[N, ...]`.\n\n"
      "Targets equal to `ignore_index` are left out, also from the count that the mean divides\n"
      "by. `reduction` is 'mean', 'sum', or 'none' for one loss per target.",
      [](const Tensor& input, const Tensor& target, int64_t ignore_index, Reduction reduction) {
        return cross_entropy(input, target, {ignore_index, reduction});
      });
  def(m, "conv2d(input, weight, bias=None, stride=1, padding=0, dilation=1)",
      "Convolves `input` `[N, C, H, W]` with `weight` `[out, C, kh, kw]` and adds `bias`\n"
      "`[out]`, giving `[N, out, H', W']`.\n\n"
      "As in PyTorch, the kernel is not flipped and the padding is zeros. `stride`, `padding`\n"
      "and `dilation` are each an integer or an `(h, w)` pair.",
      [](const Tensor& input, const Tensor& weight, const Bias& bias, Pair stride, Pair padding,
         Pair dilation) {
        return conv2d(input, weight, bias.value_or(none), {stride, padding, dilation});
      });
  def(m,
      "conv_transpose2d(input, weight, bias=None, stride=1, padding=0, output_padding=0, *, "
      "dilation=1)",
      "The transposed convolution, which is the gradient of `conv2d` with respect to its\n"
      "input. `input` `[N, C, H, W]`, `weight` `[C, out, kh, kw]` and `bias` `[out]` give\n"
      "`[N, out, H', W']`.\n\n"
      "`output_padding` adds rows at the bottom of the result and columns on its right. The\n"
      "other options are those of `conv2d`.",
      [](const Tensor& input, const Tensor& weight, const Bias& bias, Pair stride, Pair padding,
         Pair output_padding, Pair dilation) {
        return conv_transpose2d(input, weight, bias.value_or(none),
                                {stride, padding, output_padding, dilation});
      });
  def(m, "max_pool2d(input, kernel_size, stride=None, padding=0, dilation=1)",
      "The largest element in each window of `input` `[N, C, H, W]`, or NaN if there is one.\n"
      "If several are equal, the first gets the gradient.\n\n"
      "Each option is an integer or an `(h, w)` pair, and `stride` defaults to `kernel_size`.",
      [](const Tensor& input, Pair size, std::optional<Pair> stride, Pair padding, Pair dilation) {
        return max_pool2d(input, size, {stride, padding, dilation});
      });
  def(m, "avg_pool2d(input, kernel_size, stride=None, padding=0)",
      "The mean of each window of `input` `[N, C, H, W]`. Padding counts as zeros.\n\n"
      "Each option is an integer or an `(h, w)` pair, and `stride` defaults to `kernel_size`.",
      [](const Tensor& input, Pair size, std::optional<Pair> stride, Pair padding) {
        return avg_pool2d(input, size, {stride, padding});
      });
});

}  // namespace
}  // namespace pullback::python
