// Reduces a tensor to what the web page draws of it. page/pictures.js does the drawing.
#pragma once

#include "pullback/tensor.h"

namespace pullback {

/// What a tensor holds, as far as that changes its picture.
enum class Meaning {
  value,
  gradient,
  pixel_positions,  // the warp of `resampler`
  edge_positions,   // the grid of `grid_sample`, where -1 and 1 are the image's edges
  centre_positions  // the same with align_corners, where they are the outer pixels' centres
};

/// The tensor's range, its numbers if they are few, and a picture of at most about `max_cells`.
std::string picture_json(const Tensor& x, Meaning meaning, int64_t max_cells);

}  // namespace pullback
