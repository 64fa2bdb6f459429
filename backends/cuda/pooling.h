// The gradient of max pooling, which indexing.cu hands to pooling.cu.
#pragma once

#include "core/kernels/indexing.h"

namespace pullback::cuda {

/// A `ScatterAdd` with `windows`, as a gather: each pixel adds the terms of the windows that it
/// won.
void gather_from_windows(const kernel::ScatterAdd& k);

}  // namespace pullback::cuda
