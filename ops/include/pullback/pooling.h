// Pooling of images [N, C, H, W] and volumes [N, C, D, H, W], as in torch.nn.functional. The batch
// axis N may be left out.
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

struct MaxPool3dOptions {
  std::optional<Triple> stride = {};
  Triple padding = 0, dilation = 1;
};
/// max_pool2d with a third axis.
Tensor max_pool3d(const Tensor& input, Triple kernel_size, const MaxPool3dOptions& options = {});

struct AvgPoolOptions {
  std::optional<Pair> stride = {};  // the kernel size by default
  Pair padding = 0;
};
/// Each window's sum over the kernel's area, so padding counts as zeros.
Tensor avg_pool2d(const Tensor& input, Pair kernel_size, const AvgPoolOptions& options = {});

struct AvgPool3dOptions {
  std::optional<Triple> stride = {};
  Triple padding = 0;
};
/// avg_pool2d with a third axis.
Tensor avg_pool3d(const Tensor& input, Triple kernel_size, const AvgPool3dOptions& options = {});

}  // namespace pullback
