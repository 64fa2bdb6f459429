// Lookups: ops that read an image at points that a network has chosen. Each reads by linear
// interpolation with zeros outside the image, as `resampler` does by default.
#pragma once

#include "pullback/pair.h"
#include "pullback/tape.h"

namespace pullback {

struct LookupOptions {
  int64_t num_levels = 4, radius = 4;
};

/// RAFT's correlation lookup between two maps [N, C, H, W], without its all-pairs volume. Level l
/// is fmap2 averaged over 2x2 blocks l times, which drops an odd last row or column. The first
/// lookup prepares the levels for all later ones, and copies of this object share them.
class CorrelationPyramid {
 public:
  CorrelationPyramid(const Tensor& fmap1, const Tensor& fmap2, const LookupOptions& options = {});

  /// `coords` [N, 2, H, W] holds a centre (cx, cy) for each pixel. With K = 2 radius + 1:
  ///
  ///   out[n, (l K + i) K + j, y, x] = dot(fmap1[n, :, y, x], level l at (px, py)) / sqrt(C)
  ///   px = cx / 2^l + i - radius, and py = cy / 2^l + j - radius
  ///
  /// `coords` [N, 1, H, W] gives RAFT-Stereo's form. Then py is y, levels are averaged over 1x2
  /// blocks, and the channel is l K + i.
  Tensor operator()(const Tensor& coords) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

/// One lookup in a pyramid of its own.
Tensor correlation_lookup(const Tensor& fmap1, const Tensor& fmap2, const Tensor& coords,
                          const LookupOptions& options = {});

/// Deformable DETR's multi-scale attention, for M heads of D channels. `value` [N, S, M, D] holds
/// the cells of L levels, one level after another and row by row, and `shapes` their (H, W).
/// `locations` [N, Q, M, L, P, 2] is (x, y), from 0 to 1 across a level, and `weights` is
/// [N, Q, M, L, P].
///
///   out[n, q, m D + d] = the sum over l and p of weights[n, q, m, l, p] *
///                        (level l of value[n, :, m, d] at (x W - 0.5, y H - 0.5))
Tensor deformable_attention(const Tensor& value, const std::vector<Pair>& shapes,
                            const Tensor& locations, const Tensor& weights);

struct DeformConvOptions {
  Pair stride = 1, padding = 0, dilation = 1;
};
/// conv2d of `input` [N, C, H, W], in which each tap reads where `offset` has moved it, and is
/// multiplied by `mask`. The channels are cut into G equal runs, each with offsets of its own. For
/// tap t = i kw + j of run g, channels 2 (g kh kw + t) + (0, 1) of `offset` [N, 2 G kh kw, H', W']
/// are (dy, dx), and `mask` [N, G kh kw, H', W'] has channel g kh kw + t. G, and the groups of
/// `weight` [out, C / groups, kh, kw], follow from the shapes.
Tensor deform_conv2d(const Tensor& input, const Tensor& offset, const Tensor& weight,
                     const Tensor& bias = none, const DeformConvOptions& options = {},
                     const Tensor& mask = none);

}  // namespace pullback
