// Binds convolution and pooling, under the names of torch.nn.functional.
#include "bindings/define.h"
#include "pullback/conv.h"
#include "pullback/pooling.h"

namespace pullback::python {

PULLBACK_READER(Triple, "ShapeLike");
Triple Reader<Triple>::read(const Argument& argument) {
  const Shape numbers = Reader<Shape>::read(argument);
  if (numbers.rank() == 1) return numbers[0];
  if (numbers.rank() == 3) return {numbers[0], numbers[1], numbers[2]};
  throw ValueError(argument.name, " must be an integer or a (d, h, w) triple, but is ", numbers,
                   ".");
}

template <class Sizes>
struct Reader<ConvPadding<Sizes>> {
  static std::string annotation() { return "ShapeLike | str"; }
  static ConvPadding<Sizes> read(const Argument& argument) {
    if (PyUnicode_Check(argument.value.ptr())) return Reader<std::string>::read(argument);
    return Reader<Sizes>::read(argument);
  }
};

namespace {

using Bias = std::optional<Tensor>;

const Bindings bindings([](py::module_& m) {
  def(m, "conv2d(input, weight, bias=None, stride=1, padding=0, dilation=1, groups=1)",
      "Convolves `input` `[N, C, H, W]` with `weight` `[out, C / groups, kh, kw]` and adds\n"
      "`bias` `[out]`, giving `[N, out, H', W']`. `N` may be left out.\n\n"
      "As in PyTorch, the kernel is not flipped and the padding is zeros. `stride`, `padding`\n"
      "and `dilation` are each an integer or an `(h, w)` pair. `padding` may also be `\"valid\"`,\n"
      "which is 0, or `\"same\"`, which keeps the size at stride 1. With `groups`, the channels\n"
      "are cut into that many equal runs, and each run is convolved by itself.",
      [](const Tensor& input, const Tensor& weight, const Bias& bias, Pair stride,
         ConvPadding<Pair> padding, Pair dilation, int64_t groups) {
        return conv2d(input, weight, bias.value_or(none), {stride, padding, dilation, groups});
      });
  def(m, "conv3d(input, weight, bias=None, stride=1, padding=0, dilation=1, groups=1)",
      "`conv2d` for volumes: `input` is `[N, C, D, H, W]` and `weight` is\n"
      "`[out, C / groups, kd, kh, kw]`. Options take `(d, h, w)` triples in place of pairs.",
      [](const Tensor& input, const Tensor& weight, const Bias& bias, Triple stride,
         ConvPadding<Triple> padding, Triple dilation, int64_t groups) {
        return conv3d(input, weight, bias.value_or(none), {stride, padding, dilation, groups});
      });
  def(m,
      "conv_transpose2d(input, weight, bias=None, stride=1, padding=0, output_padding=0, "
      "groups=1, dilation=1)",
      "The transposed convolution, which is the gradient of `conv2d` with respect to its\n"
      "input. `input` `[N, C, H, W]`, `weight` `[C, out / groups, kh, kw]` and `bias` `[out]`\n"
      "give `[N, out, H', W']`.\n\n"
      "`output_padding` adds rows at the bottom of the result and columns on its right. The\n"
      "other options are those of `conv2d`, but `padding` must be numbers.",
      [](const Tensor& input, const Tensor& weight, const Bias& bias, Pair stride, Pair padding,
         Pair output_padding, int64_t groups, Pair dilation) {
        return conv_transpose2d(input, weight, bias.value_or(none),
                                {stride, padding, output_padding, dilation, groups});
      });
  def(m,
      "conv_transpose3d(input, weight, bias=None, stride=1, padding=0, output_padding=0, "
      "groups=1, dilation=1)",
      "`conv_transpose2d` for volumes: `input` is `[N, C, D, H, W]` and `weight` is\n"
      "`[C, out / groups, kd, kh, kw]`. Options take `(d, h, w)` triples in place of pairs.",
      [](const Tensor& input, const Tensor& weight, const Bias& bias, Triple stride, Triple padding,
         Triple output_padding, int64_t groups, Triple dilation) {
        return conv_transpose3d(input, weight, bias.value_or(none),
                                {stride, padding, output_padding, dilation, groups});
      });
  def(m, "max_pool2d(input, kernel_size, stride=None, padding=0, dilation=1)",
      "The largest element in each window of `input` `[N, C, H, W]`, or NaN if there is one.\n"
      "If several are equal, the first gets the gradient.\n\n"
      "Each option is an integer or an `(h, w)` pair, and `stride` defaults to `kernel_size`.",
      [](const Tensor& input, Pair size, std::optional<Pair> stride, Pair padding, Pair dilation) {
        return max_pool2d(input, size, {stride, padding, dilation});
      });
  def(m, "max_pool3d(input, kernel_size, stride=None, padding=0, dilation=1)",
      "`max_pool2d` for volumes `[N, C, D, H, W]`, with `(d, h, w)` triples in place of pairs.",
      [](const Tensor& input, Triple size, std::optional<Triple> stride, Triple padding,
         Triple dilation) {
        return max_pool3d(input, size, {stride, padding, dilation});
      });
  def(m, "avg_pool2d(input, kernel_size, stride=None, padding=0)",
      "The mean of each window of `input` `[N, C, H, W]`. Padding counts as zeros.\n\n"
      "Each option is an integer or an `(h, w)` pair, and `stride` defaults to `kernel_size`.",
      [](const Tensor& input, Pair size, std::optional<Pair> stride, Pair padding) {
        return avg_pool2d(input, size, {stride, padding});
      });
  def(m, "avg_pool3d(input, kernel_size, stride=None, padding=0)",
      "`avg_pool2d` for volumes `[N, C, D, H, W]`, with `(d, h, w)` triples in place of pairs.",
      [](const Tensor& input, Triple size, std::optional<Triple> stride, Triple padding) {
        return avg_pool3d(input, size, {stride, padding});
      });
});

}  // namespace
}  // namespace pullback::python
