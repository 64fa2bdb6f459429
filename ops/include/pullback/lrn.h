// Local response normalisation.
#pragma once

#include "pullback/layout.h"
#include "pullback/tape.h"

namespace pullback {

struct LrnOptions {
  int64_t depth_radius = 5;
  double bias = 1, alpha = 1, beta = 0.5;
};

/// TensorFlow's op, along the last axis: y = x S^-beta, where S[j] is bias + alpha times the sum of
/// x[i]^2 for |i - j| <= depth_radius.
Tensor lrn(const Tensor& input, const LrnOptions& options = {});

/// The gradient of `lrn` for the cotangent g = `grads`, where x is `input` and y is `output`:
///
///   g[i] S[i]^-beta - 2 alpha beta x[i] * the sum of g[j] y[j] / S[j] over the window of i
Tensor lrn_grad(const Tensor& grads, const Tensor& input, const Tensor& output,
                const LrnOptions& options = {});

struct LocalResponseNormOptions {
  double alpha = 1e-4, beta = 0.75, k = 1;
  DataFormat data_format = DataFormat::channels_first;  // `channels_last` takes the last axis
};
/// PyTorch's op, along axis 1: y = x S^-beta, where S[j] is k + alpha / size times the sum of
/// x[i]^2 for i from j - size / 2 to j + (size - 1) / 2.
Tensor local_response_norm(const Tensor& input, int64_t size,
                           const LocalResponseNormOptions& options = {});

}  // namespace pullback
