// Pooling of images [N, C, H, W] or [C, H, W], as in torch.nn.functional.
#pragma once

#include <optional>

#include "pullback/pair.h"
#include "pullback/tape.h"

namespace pullback {

struct MaxPoolOptions {
  std::optional<Pair> stride = {};  // the kernel size by default
  Pair padding = 0, dilation = 1;
};
/// NaN wins, and the gradient goes to each window's first winner.
Tensor max_pool2d(const Tensor& input, Pair kernel_size, const MaxPoolOptions& options = {});

struct AvgPoolOptions {
  std::optional<Pair> stride = {};  // the kernel size by default
  Pair padding = 0;
};
/// Padding counts as zeros.
Tensor avg_pool2d(const Tensor& input, Pair kernel_size, const AvgPoolOptions& options = {});

}  // namespace pullback
