// Reading images and volumes between their pixels.
//
// Coordinates list x first. A tap is one of the pixels that a sample interpolates. A tap of weight
// 0 adds nothing, even if it holds inf. A NaN coordinate gives NaN at its output and in its own
// gradient, and adds nothing to the image's. A half image with float32 coordinates gives a half
// result.
#pragma once

#include "pullback/layout.h"
#include "pullback/tape.h"

namespace pullback {

/// Beyond the image: `zeros` reads taps as 0; `interior` gives 0 unless 0 <= x < W - 1 on every
/// axis; `border` clamps the coordinate.
enum class Boundary { zeros, interior, border };
struct ResamplerOptions {
  Boundary boundary = Boundary::zeros;
  DataFormat data_format = DataFormat::channels_last;
};

/// Linear interpolation of data [B, H, W, C] at warp [B, ..., 2], in pixels, giving [B, ..., C].
/// Volumes [B, D, H, W, C] take three coordinates. At an integer coordinate the slope is that of
/// the interval to the right, except at -1, where it is 0.
Tensor resampler(const Tensor& data, const Tensor& warp, const ResamplerOptions& options = {});

struct ResamplerGradients {
  Tensor data, warp;
};
/// The gradients of `resampler`, with its default options.
ResamplerGradients resampler_grad(const Tensor& data, const Tensor& warp,
                                  const Tensor& grad_output);

/// The transpose of `resampler`: spreads values [B, ..., C] over an image of `size`, which is
/// (H, W) or (D, H, W).
Tensor splat(const Tensor& values, const Tensor& warp, const Shape& size,
             DataFormat data_format = DataFormat::channels_last);

enum class Mode { bilinear, nearest, bicubic };
enum class Padding { zeros, border, reflection };
struct GridSampleOptions {
  Mode mode = Mode::bilinear;
  Padding padding_mode = Padding::zeros;
  bool align_corners = false;
  DataFormat data_format = DataFormat::channels_first;  // of the input and the result
};

/// PyTorch's op: input [N, C, H, W] at grid [N, H', W', 2], or [N, C, D, H, W] at
/// [N, D', H', W', 3], where -1 and 1 are the image's ends. Slopes on an edge are PyTorch's.
Tensor grid_sample(const Tensor& input, const Tensor& grid, const GridSampleOptions& options = {});

struct InterpolateOptions {
  Mode mode = Mode::bilinear;
  bool align_corners = false;             // not for `nearest`
  std::vector<double> scale_factor = {};  // one for each spatial axis, or one for all
};
/// PyTorch's op: resizes input [N, C, H, W] or [N, C, D, H, W] to `size`, without antialiasing.
/// With a `scale_factor`, `size` is `{}`: each length is multiplied and rounded down, and unless
/// corners are aligned, outputs lie 1 / scale_factor pixels apart.
Tensor interpolate(const Tensor& input, const Shape& size, const InterpolateOptions& options = {});

}  // namespace pullback
