// The layers that normalise their input.
#include "ops/common/support.h"
#include "pullback/creation.h"
#include "pullback/elementwise.h"
#include "pullback/movement.h"
#include "pullback/nn.h"
#include "pullback/normalization.h"
#include "pullback/reduce.h"

namespace pullback::nn {

Norm::Norm(const char* name, const Shape& shape, double eps, bool with_weight, bool with_bias)
    : eps(eps) {
  const Call call(name);
  for (const int64_t length : shape) check_option("the number of features", length, 1);
  if (with_weight) weight = Parameter(ones(shape));
  if (with_weight && with_bias) bias = Parameter(zeros(shape));
}

RunningNorm::RunningNorm(const char* name, int64_t num_features,
                         const BatchNormLayerOptions& options)
    : Norm(name, {num_features}, options.eps, options.affine, options.affine),
      momentum(options.momentum) {
  if (!options.track_running_stats) return;
  running_mean = register_buffer("running_mean", zeros({num_features}));
  running_var = register_buffer("running_var", ones({num_features}));
  num_batches_tracked = register_buffer("num_batches_tracked", zeros({}, DType::int64));
}

Tensor RunningNorm::normalize_batch(const Tensor& input) const {
  if (!running_mean || !training()) {
    return batch_norm(input, running_mean, running_var, weight, bias,
                      {.training = !running_mean, .eps = eps});
  }
  const Tensor count = num_batches_tracked.value() + 1;
  Tensor output = batch_norm(
      input, running_mean, running_var, weight, bias,
      {.training = true, .momentum = momentum ? *momentum : 1 / count.item(), .eps = eps});
  num_batches_tracked.assign(count);
  return output;
}

BatchNorm2d::BatchNorm2d(int64_t num_features, const BatchNormLayerOptions& options)
    : RunningNorm("BatchNorm2d", num_features, options) {}

Tensor BatchNorm2d::operator()(const Tensor& input) const {
  const Call call("BatchNorm2d");
  if (input.rank() != 4) throw ValueError("input must be [N, C, H, W], but is ", input, ".");
  return normalize_batch(input);
}

BatchNorm3d::BatchNorm3d(int64_t num_features, const BatchNormLayerOptions& options)
    : RunningNorm("BatchNorm3d", num_features, options) {}

Tensor BatchNorm3d::operator()(const Tensor& input) const {
  const Call call("BatchNorm3d");
  if (input.rank() != 5) throw ValueError("input must be [N, C, D, H, W], but is ", input, ".");
  return normalize_batch(input);
}

InstanceNorm2d::InstanceNorm2d(int64_t num_features, const InstanceNormLayerOptions& options)
    : RunningNorm("InstanceNorm2d", num_features,
                  {options.eps, options.momentum, options.affine, options.track_running_stats}) {}

Tensor InstanceNorm2d::operator()(const Tensor& input) const {
  const Call call("InstanceNorm2d");
  if (input.rank() == 3) return squeeze((*this)(expand_dims(input, 0)), 0);
  if (input.rank() != 4) {
    throw ValueError("input must be [N, C, H, W] or [C, H, W], but is ", input, ".");
  }
  if (!running_mean) return instance_norm(input, weight, bias, eps);
  if (!training()) return normalize_batch(input);

  const int64_t channels = running_mean.value().size();
  check_shape("input", input, {any_length, channels, any_length, any_length},
              text("of ", channels, " channels"));
  Tensor output = instance_norm(input, weight, bias, eps);
  if (input.size() == 0) return output;
  const auto follow = [rate = momentum.value_or(0)](const Parameter& running, const Tensor& own) {
    running.assign((1 - rate) * running.value() + rate * mean(own, 0));
  };
  const Tensor x = astype(input.detach(), widened(input.dtype()));
  follow(running_mean, mean(x, {2, 3}));
  follow(running_var, pow(stddev(x, {2, 3}, /*keepdims=*/false, /*correction=*/1), 2));
  return output;
}

GroupNorm::GroupNorm(int64_t num_groups, int64_t num_channels, double eps, bool affine)
    : Norm("GroupNorm", {num_channels}, eps, affine, affine), num_groups(num_groups) {
  if (num_groups < 1 || num_channels % num_groups != 0) {
    throw ValueError("GroupNorm: num_groups must divide the ", num_channels, " channels, but is ",
                     num_groups, ".");
  }
}

Tensor GroupNorm::operator()(const Tensor& input) const {
  return group_norm(input, num_groups, weight, bias, eps);
}

LayerNorm::LayerNorm(const Shape& normalized_shape, double eps, bool elementwise_affine,
                     bool with_bias)
    : Norm("LayerNorm", normalized_shape, eps, elementwise_affine, with_bias),
      normalized_shape(normalized_shape) {}

Tensor LayerNorm::operator()(const Tensor& input) const {
  return layer_norm(input, normalized_shape, weight, bias, eps);
}

}  // namespace pullback::nn
