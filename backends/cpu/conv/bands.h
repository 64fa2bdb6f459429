// How the direct method cuts its work: the result's pixels into bands, and the channels into
// blocks.
#pragma once

#include <numeric>
#include <vector>

#include "backends/cpu/conv/pass.h"

namespace pullback::cpu {

/// Which copy each tap along x reads. Tap t reads copy t % copies, from column t / copies * shift.
struct ColumnCopies {
  static ColumnCopies one_per_tap(const Window& x) { return {x.taps, 0, 0}; }
  static ColumnCopies shared(const Window& x) {
    const int64_t divisor = std::gcd(x.stride, x.dilation), shift = x.dilation / divisor;
    const int64_t copies = std::min(x.stride / divisor, x.taps);
    return {copies, shift, (x.taps - 1) / copies * shift};
  }

  int64_t copies, shift;
  int64_t margin;  // the columns that this adds to each row, whose results are dropped
};

/// A box of the result's pixels, in the order [rows, slices, columns and margin]. Small images thus
/// lie side by side, and fill whole vectors.
struct Band {
  int64_t line() const { return columns.size() + margin; }
  int64_t width() const { return slices.size() * line(); }
  int64_t pixels() const { return rows.size() * width() - margin; }

  Range slices, rows, columns;
  int64_t margin;
};

/// A pass's pixels, cut into nearly equal bands of at most `target` pixels, not counting margins.
class Bands {
 public:
  Bands(const Pass& pass, int64_t target, ColumnCopies copies) : copies(copies), pass_(pass) {
    // A band of one long row would unfold as many rows as it has taps.
    constexpr int64_t enough_rows = 4;  // More would leave the rows too short to copy quickly.
    const int64_t min_rows = std::min({pass.y.taps, pass.y.out, enough_rows});
    column_parts_ = ceil_div(pass.x.out, target / std::max<int64_t>(min_rows, 1));
    const int64_t rows = target / ceil_div(pass.x.out, column_parts_);
    row_parts_ = ceil_div(pass.y.out, rows);
    slice_parts_ = ceil_div(pass.slices(), std::max<int64_t>(rows / pass.y.out, 1));
  }

  int64_t count() const { return slice_parts_ * row_parts_ * column_parts_; }
  /// No band is larger than the first along any axis.
  Band operator[](int64_t i) const {
    return {nth_part(pass_.slices(), slice_parts_, i / column_parts_ / row_parts_),
            nth_part(pass_.y.out, row_parts_, i / column_parts_ % row_parts_),
            nth_part(pass_.x.out, column_parts_, i % column_parts_), copies.margin};
  }

  const ColumnCopies copies;

 private:
  const Pass& pass_;
  int64_t slice_parts_, row_parts_, column_parts_;
};

/// Channels are taken in blocks, so that a block's weights and pixels stay in the L2 cache.
inline constexpr int64_t max_block_outputs = 128, max_block_terms = 192;

struct ChannelBlocks {
  explicit ChannelBlocks(const Pass& pass)
      : of_outputs(ceil_div(pass.outputs, max_block_outputs)),
        of_inputs(
            ceil_div(pass.inputs,
                     std::max<int64_t>(max_block_terms / std::max<int64_t>(pass.taps(), 1), 1))),
        max_outputs(ceil_div(pass.outputs, of_outputs)),
        max_inputs(ceil_div(pass.inputs, of_inputs)) {}

  int64_t of_outputs, of_inputs;    // how many blocks there are
  int64_t max_outputs, max_inputs;  // the most channels in one
};

/// Bands of `usual_pixels`. With few channels they grow until they fill a part of the L2 cache,
/// since memory streams best in long runs. If there would be too few for the threads, they shrink
/// to as little as a quarter. Taps share copies if that spares more than the margins waste.
template <class T>
Bands choose_bands(const Pass& pass, const ChannelBlocks& blocks, int64_t usual_pixels,
                   Sharing sharing) {
  constexpr int64_t cached_elements = (160 << 10) / sizeof(T), min_tasks = 4;
  const int64_t work = pass.groups * blocks.of_outputs * pass.slices() * pass.y.out * pass.x.out;
  const int64_t max_pixels = std::max(ceil_div(work, min_tasks), usual_pixels / 4);
  const auto bands_with = [&](ColumnCopies x) {
    const int64_t per_pixel = blocks.max_inputs * pass.z.taps * x.copies + blocks.max_outputs;
    return Bands(pass, std::min(std::max(cached_elements / per_pixel, usual_pixels), max_pixels),
                 x);
  };
  const auto cost_per_pixel = [&](const Bands& bands) {
    const int64_t copying = copy_cost * bands.copies.copies * std::min(pass.y.stride, pass.y.taps);
    const auto cost = static_cast<double>(copying + blocks.max_outputs * pass.y.taps * pass.x.taps);
    return cost * static_cast<double>(bands[0].line()) /
           static_cast<double>(bands[0].columns.size());
  };
  const Bands separate = bands_with(ColumnCopies::one_per_tap(pass.x));
  const Bands shared = bands_with(ColumnCopies::shared(pass.x));
  const bool shares =
      sharing == Sharing::allowed && cost_per_pixel(shared) < cost_per_pixel(separate);
  return shares ? shared : separate;
}

/// Whether all of a band's pixels are evenly spaced in the result.
inline bool is_one_run(const Pass& pass, const Band& band) {
  return band.slices.size() == 1 && band.margin == 0 &&
         pass.y.result_stride == band.columns.size() * pass.x.result_stride;
}

/// Calls `body(offset in the band, offset in a channel of the result, length)` for each run of a
/// band's pixels that is evenly spaced in the result.
template <class Body>
PULLBACK_INLINE void each_run(const Pass& pass, const Band& band, const int64_t* slice_offsets,
                              const Body& body) {
  const int64_t line = band.line(), slices = band.slices.size();
  int64_t corner = pass.y.result_offset(band.rows.begin) + pass.x.result_offset(band.columns.begin);
  const int64_t rows = is_one_run(pass, band) ? 1 : band.rows.size();
  const int64_t length = is_one_run(pass, band) ? band.pixels() : band.columns.size();
  for (int64_t row = 0; row < rows; ++row, corner += pass.y.result_stride) {
    for (int64_t s = 0; s < slices; ++s)
      body((row * slices + s) * line, slice_offsets[s] + corner, length);
  }
}

inline void list_slice_offsets(const Pass& pass, int64_t group, const Band& band,
                               std::vector<int64_t>& offsets) {
  offsets.clear();
  for (int64_t s = band.slices.begin; s < band.slices.end; ++s)
    offsets.push_back(pass.result_offset(group, s));
}

inline double ns_per_band(const Band& band, int64_t terms, int64_t outputs) {
  const int64_t per_pixel = (terms + copy_cost) * (outputs + copy_cost);
  return ns_per_multiply_add * static_cast<double>(band.pixels() * per_pixel);
}

}  // namespace pullback::cpu
