// Convolution of images [N, C, H, W] or [C, H, W], as in torch.nn.functional.
#pragma once

#include "pullback/pair.h"
#include "pullback/tape.h"

namespace pullback {

struct ConvOptions {
  Pair stride = 1, padding = 0, dilation = 1;
};
/// weight is [out, in, kh, kw] and bias [out]. The kernel is not flipped, and padding is zeros.
Tensor conv2d(const Tensor& input, const Tensor& weight, const Tensor& bias = none,
              const ConvOptions& options = {});

struct ConvTransposeOptions {
  Pair stride = 1, padding = 0, output_padding = 0, dilation = 1;
};
/// conv2d's gradient by its input, as an op. weight is [in, out, kh, kw].
Tensor conv_transpose2d(const Tensor& input, const Tensor& weight, const Tensor& bias = none,
                        const ConvTransposeOptions& options = {});

}  // namespace pullback
