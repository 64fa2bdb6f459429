// Convolution of images [N, C, H, W] and volumes [N, C, D, H, W], as in torch.nn.functional. The
// batch axis N may be left out.
#pragma once

#include <concepts>
#include <string_view>

#include "pullback/pair.h"
#include "pullback/tape.h"

namespace pullback {

/// A Pair or a Triple of the zeros on each side, or one of two names. "valid" is no padding. "same"
/// keeps the input's size at stride 1, and puts an odd zero after the input.
template <class Sizes>
struct ConvPadding : Sizes {
  using Sizes::Sizes;
  ConvPadding(Sizes sizes) : Sizes(sizes) {}
  ConvPadding(const std::convertible_to<std::string_view> auto& name)
      : Sizes(0), same(std::string_view(name) == "same") {
    if (same || std::string_view(name) == "valid") return;
    throw ValueError("padding must be 'same', 'valid' or numbers, but is '", name, "'.");
  }
  bool same = false;
};

struct ConvOptions {
  Pair stride = 1;
  ConvPadding<Pair> padding = 0;
  Pair dilation = 1;
  int64_t groups = 1;
};
/// With weight [out, in / groups, kh, kw], bias [out], and zeros outside the image:
///
///   out[n, o, i, j] = bias[o] + the sum over c, u, v of weight[o, c, u, v] * input[n, c, y, x]
///   y = i * stride - padding + u * dilation, and x likewise
///
/// The input's and the result's channels are each cut into `groups` equal runs, and c counts within
/// the run that matches o's.
Tensor conv2d(const Tensor& input, const Tensor& weight, const Tensor& bias = none,
              const ConvOptions& options = {});

struct Conv3dOptions {
  Triple stride = 1;
  ConvPadding<Triple> padding = 0;
  Triple dilation = 1;
  int64_t groups = 1;
};
/// conv2d with a third axis. weight is [out, in / groups, kd, kh, kw].
Tensor conv3d(const Tensor& input, const Tensor& weight, const Tensor& bias = none,
              const Conv3dOptions& options = {});

struct ConvTransposeOptions {
  Pair stride = 1, padding = 0, output_padding = 0, dilation = 1;
  int64_t groups = 1;
};
/// The transpose of conv2d, which is its gradient by the input. weight is [in, out / groups, kh,
/// kw]. The result's height is (H - 1) stride - 2 padding + (kh - 1) dilation + output_padding + 1.
Tensor conv_transpose2d(const Tensor& input, const Tensor& weight, const Tensor& bias = none,
                        const ConvTransposeOptions& options = {});

struct ConvTranspose3dOptions {
  Triple stride = 1, padding = 0, output_padding = 0, dilation = 1;
  int64_t groups = 1;
};
/// The transpose of conv3d. weight is [in, out / groups, kd, kh, kw].
Tensor conv_transpose3d(const Tensor& input, const Tensor& weight, const Tensor& bias = none,
                        const ConvTranspose3dOptions& options = {});

}  // namespace pullback
