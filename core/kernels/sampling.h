// The kernels of sampling. core/taps.h turns a coordinate into weights.
#pragma once

#include "core/kernels/views.h"

namespace pullback::kernel {

enum class Filter { nearest, linear, cubic };
enum class OutOfBounds { zeros, interior, border, reflection };
/// `pixels` is resampler's convention; the others are grid_sample's, -1 to 1 across the centres of
/// the corner pixels or across their outer edges.
enum class CoordinateSystem { pixels, centres, edges };

/// The image is [batch, channels, pixels], values are [batch, channels, points] (with
/// `channels_last`, the last two axes of both are swapped) and the warp is [batch, points, rank].
/// `size` and `order` list x first. Weights are differentiated `order` times by each coordinate.
struct Sampling {
  DType dtype;
  int rank;  // 2 or 3
  int64_t batch, channels, points;
  int64_t size[3];  // below 2^23 in float32 and 2^31 in float64; 1 past the rank
  int order[3];
  bool channels_last;
  Filter filter;
  OutOfBounds outside;
  CoordinateSystem frame;
};

/// values = the sum over taps of weight * image. A tap whose weight (the product over the axes) is
/// 0 adds nothing, even if it holds inf. NaN weights give NaN.
struct Sample {
  Sampling sampling;
  const void *image, *warp;
  void* values;
};

/// The derivatives of the sum of values * Sample(image, warp), in one pass; either may be null.
/// `image_grad` is the splat, to which weights of 0 or NaN add nothing. `warp_grad` raises the
/// order of each axis in turn, treats weights as Sample does, and is the only one to read `image`.
struct SampleAdjoint {
  Sampling sampling;
  const void *image, *warp, *values;
  void *image_grad, *warp_grad;
};

#define PULLBACK_SAMPLING_KERNELS(X) X(Sample) X(SampleAdjoint)

}  // namespace pullback::kernel
