// The kernels of sampling. core/taps.h turns a coordinate into weights.
#pragma once

#include "core/kernels/views.h"

namespace pullback::kernel {

enum class Filter { nearest, linear, cubic };

/// What a point gives where its taps, the pixels that it reads, lie outside the image.
enum class OutOfBounds {
  zeros,       // those taps are 0
  interior,    // the whole point is 0
  border,      // the nearest pixel stands in
  reflection,  // the image is mirrored at its ends
};

enum class CoordinateSystem {
  pixels,     // pixel i is at i, as in resampler
  centres,    // -1 and 1 are the centres of the corner pixels, as with align_corners
  edges,      // -1 and 1 are their outer edges
  fractions,  // 0 and 1 are their outer edges, and slopes on an edge are as for pixels
};

/// The image is [batch, channels, pixels], and the sampled values are [batch, channels, points].
/// With `channels_last`, the last two axes of both are swapped. The warp, which holds the points'
/// coordinates, is [batch, points, rank]. Coordinates, `size` and `order` all list x first.
struct Sampling {
  DType dtype;
  int rank;  // 2 or 3
  int64_t batch, channels, points;
  int64_t size[3];  // below 2^23 in float32 and 2^31 in float64; 1 past the rank
  int order[3];     // how often the weights are differentiated by each coordinate; 0 for the op
  bool channels_last;
  Filter filter;
  OutOfBounds out_of_bounds;
  CoordinateSystem coordinates;
  /// The points as an image or a volume, x first. In a smooth warp, those that are close together
  /// there read nearly the same pixels. It affects only speed.
  int64_t lattice[3];
};

/// values = the sum over taps of weight * image. A tap whose weight (the product over the axes) is
/// 0 adds nothing, even if it holds inf. NaN weights give NaN.
struct Sample {
  Sampling sampling;
  const void *image, *warp;
  void* values;
};

/// The derivatives of the sum of values * Sample(image, warp), in one pass. Either may be null.
///
/// `image_grad` is the splat: each value is added to its taps, times their weights, unless those
/// are 0 or NaN. `warp_grad` raises the order of each axis in turn, and treats weights as Sample
/// does. Only `warp_grad` reads `image`.
struct SampleAdjoint {
  Sampling sampling;
  const void *image, *warp, *values;
  void *image_grad, *warp_grad;
};

#define PULLBACK_SAMPLING_KERNELS(X) X(Sample) X(SampleAdjoint)

}  // namespace pullback::kernel
