// The kernel of convolution and its gradients.
#pragma once

#include "core/kernels/views.h"

namespace pullback::kernel {

/// A product (see `ProductArrays`) of these arrays, with zeros outside the image:
///
///   first   image  [batch, in_channels, y.in, x.in]
///   second  weight [out_channels, in_channels, y.taps, x.taps]
///   output         [batch, out_channels, y.out, x.out]
///
///   output[n, o, i, j] = the sum over c, u, v of
///                        weight[o, c, u, v] * image[n, c, tap u of window i, tap v of window j]
struct Conv {
  ProductArrays arrays;
  int64_t batch, in_channels, out_channels;
  Window y, x;
};

#define PULLBACK_CONV_KERNELS(X) X(Conv)

}  // namespace pullback::kernel
