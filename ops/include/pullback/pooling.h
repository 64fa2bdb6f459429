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
/// Each window's maximum, which is NaN if it holds one. Padding is ignored. On a tie, the gradient
/// goes to the first maximum in row-major order.
Tensor max_pool2d(const Tensor& input, Pair kernel_size, const MaxPoolOptions& options = {});

struct AvgPoolOptions {
  std::optional<Pair> stride = {};  // the kernel size by default
  Pair padding = 0;
};
/// Each window's sum over the kernel's area, so padding counts as zeros.
Tensor avg_pool2d(const Tensor& input, Pair kernel_size, const AvgPoolOptions& options = {});

}  // namespace pullback
