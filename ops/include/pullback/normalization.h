// The four norms of torch.nn.functional. Each cuts its input into groups, and gives
//
//   (input - mean) / sqrt(variance + eps) * weight + bias
//
// with the mean and the biased variance of each element's group. `weight` and `bias` may be `none`.
#pragma once

#include "pullback/tape.h"

namespace pullback {

struct BatchNormOptions {
  bool training = false;
  double momentum = 0.1, eps = 1e-5;
};
/// For input [N, C, ...], where a group is one channel of the whole batch. The others are [C].
///
/// In training, each running statistic is assigned `(1 - momentum) * itself + momentum * the
/// batch's`, with the unbiased variance, or both may be absent. In evaluation they stand in for the
/// batch's statistics. They never get a gradient. Make them with `Parameter::buffer`.
Tensor batch_norm(const Tensor& input, const Parameter& running_mean, const Parameter& running_var,
                  const Tensor& weight = none, const Tensor& bias = none,
                  const BatchNormOptions& options = {});
/// The same for statistics that never change. In training they must be `none`.
Tensor batch_norm(const Tensor& input, const Tensor& running_mean, const Tensor& running_var,
                  const Tensor& weight = none, const Tensor& bias = none,
                  const BatchNormOptions& options = {});

/// For input [N, C, ...], where a group is one channel of one sample. `weight` and `bias` are [C].
Tensor instance_norm(const Tensor& input, const Tensor& weight = none, const Tensor& bias = none,
                     double eps = 1e-5);

/// The same, where a group is C / num_groups adjacent channels of one sample.
Tensor group_norm(const Tensor& input, int64_t num_groups, const Tensor& weight = none,
                  const Tensor& bias = none, double eps = 1e-5);

/// A group spans the last axes of the input. They, `weight` and `bias` have the `normalized_shape`.
Tensor layer_norm(const Tensor& input, const Shape& normalized_shape, const Tensor& weight = none,
                  const Tensor& bias = none, double eps = 1e-5);

}  // namespace pullback
