// Cost volumes: how well each patch of one image matches shifted patches of another. Pixels outside
// the images are 0.
#pragma once

#include "pullback/layout.h"
#include "pullback/pair.h"
#include "pullback/tape.h"

namespace pullback {

struct CorrelationOptions {
  int64_t kernel_size = 1, max_displacement = 0, stride_1 = 1, stride_2 = 1, pad = 0;
  DataFormat data_format = DataFormat::channels_last;

  /// Throws if an option is invalid whatever the size of the images.
  void check() const;
};

/// FlowNet's correlation. With k, m, s1, s2 and p for the options, r = m / s2 and D = 2r + 1:
///
///   out[n, (u + r) D + (v + r), i, j] = mean(a[n, c, y, x] * b[n, c, y + u s2, x + v s2])
///   y = i s1 + m - p + dy        x = j s1 + m - p + dx
///
/// for shifts u and v from -r to r. The mean is over the channels c, and over dy and dx below k.
/// There are ceil((H + 2p - 2m - (k - 1)) / s1) rows, and columns likewise. With `channels_last`,
/// the channel axis of the inputs and of the result comes last.
Tensor correlation_cost(const Tensor& input_a, const Tensor& input_b,
                        const CorrelationOptions& options);
/// The shape of that result for inputs of this shape.
Shape correlation_cost_shape(const Shape& input, const CorrelationOptions& options);

struct SpatialCorrelationOptions {
  Pair kernel_size = 1, patch_size = 1, stride = 1, padding = 0, dilation = 1, dilation_patch = 1;
  Pair offset = 0;
  DataFormat data_format = DataFormat::channels_first;
};

/// From two [N, C, H, W] to [N, Ph, Pw, H', W']: the sum, not the mean, over channels and a
/// convolution's window. Patch position q shifts input2 by (q - (P-1) / 2) dilation_patch + offset.
/// With `channels_last`, it is from two [N, H, W, C] to [N, H', W', Ph, Pw].
Tensor spatial_correlation_sample(const Tensor& input1, const Tensor& input2,
                                  const SpatialCorrelationOptions& options = {});

}  // namespace pullback
