// Reduces a tensor to what the web page draws of it. page/pictures.js does the drawing.
#pragma once

#include "pullback/tensor.h"

namespace pullback {

/// What a tensor holds, as far as that changes its picture.
enum class Meaning {
  value,
  gradient,
  pixel_positions,      // the warp of `resampler`
  normalized_positions  // the grid of `grid_sample`, which runs from -1 to 1
};

/// The tensor's range, its numbers if they are few, and a picture of at most about `max_cells`.
std::string picture_json(const Tensor& x, Meaning meaning, int64_t max_cells);

}  // namespace pullback
