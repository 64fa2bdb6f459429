// Softmax, vector normalisation and the classification loss, as in torch.nn.functional.
#pragma once

#include "pullback/activations.h"
#include "pullback/tape.h"

namespace pullback {

/// exp(x) / sum(exp(x)) along `dim`, and its logarithm. Neither overflows for large x.
Tensor softmax(const Tensor& input, int64_t dim = -1);
Tensor log_softmax(const Tensor& input, int64_t dim = -1);

struct NormalizeOptions {
  double p = 2;
  int64_t dim = 1;
  double eps = 1e-12;
};
/// input / max(its p-norm along dim, eps).
Tensor normalize(const Tensor& input, const NormalizeOptions& options = {});

enum class Reduction { mean, sum, none };
struct CrossEntropyOptions {
  int64_t ignore_index = -100;
  Reduction reduction = Reduction::mean;
};
/// -log_softmax of input [N, C, ...] (or [C]) at the classes in the integer target [N, ...].
/// A target of `ignore_index` adds nothing to the loss, its gradient or the divisor of the mean.
Tensor cross_entropy(const Tensor& input, const Tensor& target,
                     const CrossEntropyOptions& options = {});

}  // namespace pullback
