// The correlation lookup for a caller that keeps the pyramid itself, as the PyTorch bridge does.
#pragma once

#include "pullback/lookup.h"

namespace pullback {

/// `fmap1` is [N, H, W, C]. `levels` [N, cells, C] holds the second map's levels, for the form that
/// `coords` has, one level after another and row by row.
Tensor lookup_in_levels(const Tensor& fmap1, const Tensor& levels, const Tensor& coords,
                        const LookupOptions& options);

}  // namespace pullback
