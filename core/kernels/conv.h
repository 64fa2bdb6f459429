// The kernel of convolution and its gradients.
#pragma once

#include "core/kernels/views.h"

namespace pullback::kernel {

/// A product (see `ProductArrays`) of these arrays, with zeros outside the image:
///
///   first   image  [batch, groups, in_channels, z.in, y.in, x.in]
///   second  weight [groups, out_channels, in_channels, z.taps, y.taps, x.taps]
///   output         [batch, groups, out_channels, z.out, y.out, x.out]
///
///   output[n, g, o, window] = the sum over c and the window's taps of
///                             weight[g, o, c, tap] * image[n, g, c, the pixel that the tap reads]
///
/// The channel counts are those of one group. A 2-D convolution has a z of one input and one tap.
struct Conv {
  ProductArrays arrays;
  int64_t batch, groups, in_channels, out_channels;
  Window z, y, x;
  /// Null, or a value to add to each channel of the result: [groups, out_channels] if the output is
  /// missing, and [groups, in_channels] if the image is. It is null if the weight is missing.
  const void* bias;
};

#define PULLBACK_CONV_KERNELS(X) X(Conv)

}  // namespace pullback::kernel
