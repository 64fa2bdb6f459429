// Activations, as in torch.nn.functional. `relu` and `sigmoid` are in elementwise.h.
#pragma once

#include "pullback/tape.h"

namespace pullback {

/// x where x > 0, and x * negative_slope elsewhere. The slope at 0 is `negative_slope`.
Tensor leaky_relu(const Tensor& input, double negative_slope = 0.01);

enum class Approximate { none, tanh };
/// x * P(Z <= x) for a standard normal Z. `Approximate::tanh` replaces that probability with
/// (1 + tanh(sqrt(2 / pi) * (x + 0.044715 x^3))) / 2.
Tensor gelu(const Tensor& input, Approximate approximate = Approximate::none);

/// x * sigmoid(x).
Tensor silu(const Tensor& input);

struct SoftplusOptions {
  double beta = 1;
  double threshold = 20;
};
/// log(1 + exp(beta * x)) / beta, or x itself where beta * x > threshold.
Tensor softplus(const Tensor& input, const SoftplusOptions& options = {});

}  // namespace pullback
