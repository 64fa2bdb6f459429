// Runs a strategy on one chunk of points at a time, and moves the chunk's values between the
// caller's layout and the one that the strategy's loop works in.
#pragma once

#include <optional>
#include <variant>

#include "backends/cpu/sampling/along_channels.h"
#include "backends/cpu/sampling/along_points.h"
#include "backends/cpu/sampling/strategy.h"

namespace pullback::cpu {

/// Some consecutive channels of one batch item.
struct Block : BlockPlan {
  int64_t item, first_channel;

  // Where the block begins in each whole array, in elements.
  int64_t image_offset(const Sampling& s) const { return plane(s) * pixel_count(s); }
  int64_t values_offset(const Sampling& s) const { return plane(s) * s.points; }
  int64_t warp_offset(const Sampling& s) const { return item * s.points * s.rank; }
  int64_t plane(const Sampling& s) const { return item * s.channels + first_channel; }
};

/// One thread's buffers for one block. Call `start` for a chunk, and then any of the others.
/// `image` is the block's own, as its strategy wants it. The other pointers are to whole arrays.
template <class T>
class ChunkSampler {
 public:
  ChunkSampler(const Sampling& s, const Block& block, const T* warp, bool with_warp_grad)
      : s_(s),
        block_(block),
        warp_(warp + block.warp_offset(s)),
        caller_layout_(s.channels_last ? Layout::row_per_point : Layout::row_per_channel),
        loop_layout_(block.runs_along_channels() ? Layout::row_per_point : Layout::row_per_channel),
        pixel_stride_(s.channels_last || block.runs_along_channels() ? block.channels : 1),
        taps_(s, with_warp_grad),
        loop_(make_loop()),
        buffer_(block.strategy == Strategy::channels_in_place ? 0 : block.channels * pitch),
        dots_(with_warp_grad ? (taps_.per_point + s.rank) * pitch : 0) {}

  const ChunkTaps<T>& start(int64_t chunk) {
    first_point_ = chunk * chunk_points;
    taps_.compute(warp_ + first_point_ * s_.rank, std::min(chunk_points, s_.points - first_point_),
                  pixel_stride_);
    return taps_;
  }

  /// Writes the chunk's samples to `values`.
  void sample(const T* image, T* values) {
    const Rows<T> out = chunk_of(values), rows = needs_buffer() ? buffer() : out;
    prefetch_next_chunk(out.data);
    image = readable(image);
    std::visit([&](const auto& loop) { loop.sample(image, rows); }, loop_);
    if (needs_buffer()) copy({rows.data, rows.stride}, loop_layout_, out, caller_layout_);
  }

  /// The chunk's part of `values`, in the layout that `splat` and `warp_gradient` take.
  Rows<const T> load_values(const T* values) {
    const Rows<const T> in = chunk_of(values);
    prefetch_next_chunk(in.data);
    if (!needs_buffer()) return in;
    const Rows<T> rows = buffer();
    for (int64_t c = 0; loop_layout_ == Layout::row_per_channel && c < block_.channels; ++c) {
      std::fill_n(rows[c] + taps_.points, taps_.padded_points - taps_.points, T{});
    }
    copy(in, caller_layout_, rows, loop_layout_);
    return {rows.data, rows.stride};
  }

  /// Adds each value, times the weights of its taps, to those of its taps that are in `layers`.
  void splat(Rows<const T> values, T* image, Range layers) const {
    std::visit([&](const auto& loop) { loop.splat(values, image, layers); }, loop_);
  }

  /// The gradient by the chunk's coordinates is a sum over channels. So the first block writes it
  /// to `warp_grad`, and each later block adds to it.
  void warp_gradient(const T* image, Rows<const T> values, T* warp_grad) {
    const bool is_later_block = block_.first_channel > 0;
    const bool is_zero = s_.filter == Filter::nearest;  // its samples are piecewise constant
    if (is_zero && is_later_block) return;
    T* dots = dots_;
    T* by_axis = dots + taps_.per_point * pitch;  // [axis, point], where `out` is [point, axis]
    T* out = warp_grad + block_.warp_offset(s_) + first_point_ * s_.rank;
    prefetch(out, chunk_points * s_.rank);
    if (!is_zero) {
      image = readable(image);
      std::visit([&](const auto& loop) { loop.dots(image, values, dots); }, loop_);
    }
    if (is_later_block) transpose<T>(out, s_.rank, by_axis, pitch, taps_.points, s_.rank);
    taps_.warp_gradient(dots, by_axis, /*accumulate=*/is_later_block);
    transpose<T>(by_axis, pitch, out, s_.rank, s_.rank, taps_.points);
  }

 private:
  enum class Layout { row_per_point, row_per_channel };
  using Loop = std::variant<AlongPoints<T>, AlongChannels<T>>;
  static constexpr int64_t pitch = ChunkTaps<T>::pitch;

  bool uses_ring() const { return block_.strategy == Strategy::channels_through_ring; }

  Loop make_loop() const {
    const int64_t pixels = pixel_count(s_);
    if (block_.runs_along_channels()) {
      return AlongChannels<T>(taps_, block_.channels, uses_ring() ? block_.ring_pixels : pixels);
    }
    const int64_t channel_stride = s_.channels_last ? 1 : pixels;
    return AlongPoints<T>(taps_, block_.channels, channel_stride, pixel_stride_);
  }

  /// What the loop reads: the image, or the ring buffer once it holds this chunk's pixels.
  const T* readable(const T* image) {
    if (!uses_ring()) return image;
    const int64_t pixels = pixel_count(s_);
    if (!ring_) ring_.emplace(block_.ring_pixels, block_.channels, pixels, Range{0, pixels});
    return ring_->load_up_to(image, taps_.layers.end * layer_size(s_));
  }

  template <class Element>
  Rows<Element> chunk_of(Element* values) const {
    values += block_.values_offset(s_);
    if (s_.channels_last) return {values + first_point_ * s_.channels, s_.channels};
    return {values + first_point_, s_.points};
  }

  /// A loop can work on the caller's values if they have its layout, except that `AlongPoints`
  /// works in whole vectors, which would run past the end of a short chunk.
  bool needs_buffer() const {
    if (loop_layout_ != caller_layout_) return true;
    return loop_layout_ == Layout::row_per_channel && taps_.points != taps_.padded_points;
  }
  Rows<T> buffer() const {
    return {buffer_, loop_layout_ == Layout::row_per_point ? block_.channels : pitch};
  }

  void copy(Rows<const T> from, Layout from_layout, Rows<T> to, Layout to_layout) const {
    int64_t rows = taps_.points, columns = block_.channels;
    if (from_layout == Layout::row_per_channel) std::swap(rows, columns);
    if (from_layout != to_layout) {
      return transpose(from.data, from.stride, to.data, to.stride, rows, columns);
    }
    for (int64_t r = 0; r < rows; ++r) std::copy_n(from[r], columns, to[r]);
  }

  /// `AlongPoints` touches its values in short bursts, which the hardware prefetcher misses.
  void prefetch_next_chunk(const T* values) const {
    if (block_.runs_along_channels()) return;
    const int64_t size = chunk_points * block_.channels;
    if (s_.channels_last) return prefetch(values + size, size);
    for (int64_t c = 0; c < block_.channels; ++c) {
      prefetch(values + c * s_.points + chunk_points, chunk_points);
    }
  }

  const Sampling& s_;
  Block block_;
  const T* warp_;
  Layout caller_layout_, loop_layout_;
  int64_t pixel_stride_;  // in the image that the loop reads
  int64_t first_point_ = 0;
  ChunkTaps<T> taps_;
  Loop loop_;
  Scratch<T> buffer_, dots_;
  std::optional<RingBuffer<T>> ring_;
};

}  // namespace pullback::cpu
