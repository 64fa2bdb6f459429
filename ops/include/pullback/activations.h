// Activations, as in torch.nn.functional. `relu` and `sigmoid` are in elementwise.h.
#pragma once

#include "pullback/tape.h"

namespace pullback {

/// x where x > 0, and x * negative_slope elsewhere. The slope at 0 is `negative_slope`.
Tensor leaky_relu(const Tensor& input, double negative_slope = 0.01);

}  // namespace pullback
