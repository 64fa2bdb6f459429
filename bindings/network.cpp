// Binds the network ops, under the names of torch.nn.functional.
#include "pullback/network.h"

#include "bindings/define.h"
#include "pullback/matmul.h"

namespace pullback::python {

PULLBACK_CHOICES(Reduction, "'mean', 'sum', 'none'");

namespace {

using Bias = std::optional<Tensor>;

const Bindings bindings([](py::module_& m) {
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
});

}  // namespace
}  // namespace pullback::python
