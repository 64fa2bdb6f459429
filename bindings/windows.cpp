// Binds convolution and pooling, under the names of torch.nn.functional.
#include "bindings/define.h"
#include "pullback/conv.h"
#include "pullback/pooling.h"

namespace pullback::python {
namespace {

using Bias = std::optional<Tensor>;

const Bindings bindings([](py::module_& m) {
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
