// Binds the four norms, under the names of torch.nn.functional.
#include "pullback/normalization.h"

#include <utility>

#include "bindings/define.h"

namespace pullback::python {

/// A running statistic of `batch_norm`.
struct Statistic {
  const char* name;
  Tensor value;
  TensorObject* object;  // null for None, or for an array that was copied

  /// The slot through which it gets its new value. A constant becomes a buffer for that purpose,
  /// unless another library owns its elements and would miss the update.
  Parameter slot() const {
    if (!value) return {};
    const py::gil_scoped_acquire gil;
    if (object != nullptr && object->parameter) return object->parameter;
    if (object == nullptr || value.requires_grad() || value.array().is_borrowed()) {
      throw RuntimeError("batch_norm: training gives ", name, " a new value, which another ",
                         "library's array or a tracked result cannot take. Give a tensor of its ",
                         "own, such as zeros(C) or a module's buffer.");
    }
    object->parameter = Parameter::buffer(std::exchange(object->value, none));
    return object->parameter;
  }
};

template <>
struct Reader<Statistic> {
  static std::string annotation() { return Reader<std::optional<Tensor>>::annotation(); }
  static Statistic read(const Argument& argument) {
    return {argument.name, Reader<std::optional<Tensor>>::read(argument).value_or(none),
            as_tensor_object(argument.value)};
  }
};

namespace {

using Optional = std::optional<Tensor>;

const Bindings bindings([](py::module_& m) {
  def(m,
      "batch_norm(input, running_mean, running_var, weight=None, bias=None, training=False, "
      "momentum=0.1, eps=1e-5)",
      "`(input - mean) / sqrt(variance + eps) * weight + bias`, for each channel of `input`\n"
      "`[N, C, ...]`. The other tensors are `[C]`.\n\n"
      "In training, the mean and the biased variance are those of the batch. Each running\n"
      "statistic then becomes `(1 - momentum) * itself + momentum * the batch's`, with the\n"
      "unbiased variance, or both may be None. A plain tensor becomes a buffer to take that\n"
      "value. In evaluation, they are the mean and the variance. They never get a gradient.",
      [](const Tensor& input, const Statistic& mean, const Statistic& variance,
         const Optional& weight, const Optional& bias, bool training, double momentum, double eps) {
        const auto call = [&](const auto& running_mean, const auto& running_var) {
          return batch_norm(input, running_mean, running_var, weight.value_or(none),
                            bias.value_or(none), {training, momentum, eps});
        };
        return training ? call(mean.slot(), variance.slot()) : call(mean.value, variance.value);
      });
  def(m, "instance_norm(input, *, weight=None, bias=None, eps=1e-5)",
      "`(input - mean) / sqrt(variance + eps) * weight + bias`, with the mean and the biased\n"
      "variance of each channel of each sample of `input` `[N, C, ...]`. `weight` and `bias` are\n"
      "`[C]`.",
      [](const Tensor& input, const Optional& weight, const Optional& bias, double eps) {
        return instance_norm(input, weight.value_or(none), bias.value_or(none), eps);
      });
  def(m, "group_norm(input, num_groups, weight=None, bias=None, eps=1e-5)",
      "`instance_norm`, with one mean and variance for each group of `C / num_groups` adjacent\n"
      "channels of each sample.",
      [](const Tensor& input, int64_t groups, const Optional& weight, const Optional& bias,
         double eps) {
        return group_norm(input, groups, weight.value_or(none), bias.value_or(none), eps);
      });
  def(m, "layer_norm(input, normalized_shape, weight=None, bias=None, eps=1e-5)",
      "`(input - mean) / sqrt(variance + eps) * weight + bias`, with the mean and the biased\n"
      "variance over the last axes of `input`. Those axes, `weight` and `bias` have the\n"
      "`normalized_shape`.",
      [](const Tensor& input, const Shape& shape, const Optional& weight, const Optional& bias,
         double eps) {
        return layer_norm(input, shape, weight.value_or(none), bias.value_or(none), eps);
      });
});

}  // namespace
}  // namespace pullback::python
