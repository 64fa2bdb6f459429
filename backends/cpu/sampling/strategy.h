// Chooses how to sample an image. Start reading this folder here.
//
// Points are sampled in chunks of 256, and channels in blocks. For each chunk, `ChunkTaps` finds
// the taps: the pixels that each point reads, and their weights. A vectorised loop then applies
// them to a block of channels. Its vectors run along the points or along the channels, and the
// second needs a pixel's channels side by side in memory:
//
//   channels last --+- few channels ------------------------------> points
//                   +- many channels -----------------------------> channels_in_place
//
//   channels first -+- few channels, or few points ---------------> points
//                   +- many of both -+- large image, upright warp -> channels_through_ring
//                                    +- otherwise -----------------> channels_transposed
//
// A plane is one channel of a channels-first image, and a layer is one row of an image or one slice
// of a volume. The warp holds the points' coordinates. It is upright if it moves steadily down the
// layers, with each chunk touching only a few.
//
// sampling.cpp shares the chunks among threads, and chunk_sampler.h runs one chunk.
#pragma once

#include "backends/cpu/sampling/footprints.h"
#include "backends/cpu/sampling/ring_buffer.h"

namespace pullback::cpu {

enum class Strategy {
  points,                 // `AlongPoints`, on the image as it is
  channels_in_place,      // `AlongChannels`, on the image as it is
  channels_transposed,    // `AlongChannels`, on a channels-last copy of the block
  channels_through_ring,  // `AlongChannels`, on a `RingBuffer` that holds a few rows of that copy
};

/// How to sample the next block of channels.
struct BlockPlan {
  bool runs_along_channels() const { return strategy != Strategy::points; }

  Strategy strategy;
  int64_t channels;
  int64_t ring_pixels = 0;  // the size of the ring buffer, if there is one
};

/// Up to this many channels leave most of a vector along the channels empty.
template <class T>
inline constexpr int64_t few_channels = std::max(lanes<T> / 2 - 1, 4);
/// With more pixels than this for each point, most of a transposed copy would never be read.
inline constexpr int64_t max_pixels_per_point = 4;
/// A block of planes should fit in this much, which is a common size of a core's L2 cache.
inline constexpr int64_t plane_block_bytes = 512 << 10;
/// Taps are computed again for each block, so fewer planes than the first would waste time on that.
/// More than the second would be more streams than the prefetcher follows.
inline constexpr int64_t min_planes = 4, max_planes = 8;
/// A transposed block has this much of each pixel: four cache lines, which share the cost of taps.
inline constexpr int64_t transposed_pixel_bytes = 256;
/// A transposed copy that is smaller than this stays in the cache by itself.
inline constexpr int64_t min_ring_image_bytes = 1 << 20;
/// The threads' ring buffers together must be this many times smaller than the copy they replace.
inline constexpr int64_t min_ring_saving = 2;

/// Plans the next block of one batch item, of whose channels `channels_left` are still to do.
template <class T>
BlockPlan choose_strategy(const Sampling& s, int64_t channels_left, Footprints<T>& footprints,
                          int threads) {
  const int64_t pixels = pixel_count(s), plane_bytes = pixels * int64_t{sizeof(T)};
  const bool has_few_channels = s.channels <= few_channels<T>;

  // A pixel's channels share cache lines, so they all form one block, and no copy is needed.
  if (s.channels_last) {
    return {has_few_channels ? Strategy::points : Strategy::channels_in_place, s.channels};
  }

  // The image is in planes. Transposing it pays only for many channels, of which most are read.
  if (has_few_channels || s.points * max_pixels_per_point < pixels) {
    const int64_t planes = std::clamp(plane_block_bytes / plane_bytes, min_planes, max_planes);
    return {Strategy::points, std::min(planes, channels_left)};
  }

  // Nor does it pay for the few channels that may be left after the last whole block.
  if (channels_left <= few_channels<T>) return {Strategy::points, channels_left};

  // A large copy would leave the cache before it is read. With an upright warp, only the layers
  // that it is passing over need to be transposed at any one time.
  const int64_t channels = std::min(transposed_pixel_bytes / int64_t{sizeof(T)}, channels_left);
  if (plane_bytes * s.channels >= min_ring_image_bytes) {
    const int64_t ring = RingBuffer<T>::size_for(footprints.live_layers() * layer_size(s));
    if (ring * threads * min_ring_saving <= pixels) {
      return {Strategy::channels_through_ring, channels, ring};
    }
  }
  return {Strategy::channels_transposed, channels};
}

}  // namespace pullback::cpu
