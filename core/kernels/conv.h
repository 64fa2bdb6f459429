// The kernel of convolution and its gradients.
#pragma once

#include "core/kernels/views.h"

namespace pullback::kernel {

/// The sum of image[n, c, y tap, x tap] * weight[o, c, ty, tx] * result[n, o, i, j], in that order
/// of arrays, with zeros outside the image.
struct Conv {
  ProductArrays arrays;
  int64_t batch, in_channels, out_channels;
  Window y, x;
};

#define PULLBACK_CONV_KERNELS(X) X(Conv)

}  // namespace pullback::kernel
