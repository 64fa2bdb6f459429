// Convolution of images [N, C, H, W] or [C, H, W], as in torch.nn.functional.
#pragma once

#include "pullback/pair.h"
#include "pullback/tape.h"

namespace pullback {

struct ConvOptions {
  Pair stride = 1, padding = 0, dilation = 1;
};
/// With weight [out, in, kh, kw], bias [out], and zeros outside the image:
///
///   out[n, o, i, j] = bias[o] + the sum over c, u, v of weight[o, c, u, v] * input[n, c, y, x]
///   y = i * stride - padding + u * dilation, and x likewise
Tensor conv2d(const Tensor& input, const Tensor& weight, const Tensor& bias = none,
              const ConvOptions& options = {});

struct ConvTransposeOptions {
  Pair stride = 1, padding = 0, output_padding = 0, dilation = 1;
};
/// The transpose of conv2d, which is its gradient by the input. weight is [in, out, kh, kw]. The
/// result's height is (H - 1) stride - 2 padding + (kh - 1) dilation + output_padding + 1.
Tensor conv_transpose2d(const Tensor& input, const Tensor& weight, const Tensor& bias = none,
                        const ConvTransposeOptions& options = {});

}  // namespace pullback
