// Unfolds the image that a band of the result reads, so that convolution is a matrix product.
//
// im2col would copy the image once for each tap. Here the taps along y read one copy, some rows
// further on. The taps along x can share copies likewise, if rows are given a few more columns.
#pragma once

#include "backends/cpu/conv/bands.h"

namespace pullback::cpu {

/// The distance between arrays of `size` elements that are read side by side. It leaves a vector
/// to spare, and is an odd number of cache lines, so that they fall into different cache sets.
template <class T>
int64_t spread_pitch(int64_t size) {
  constexpr int64_t line = cache_line_bytes / sizeof(T);
  return (ceil_div(size + lanes<T>, line) | 1) * line;
}

/// Hides the zero from the compiler, which would otherwise call memset for a vector or two.
template <class T>
PULLBACK_INLINE void store_zeros(T* to) {
  store(to, Vec<T>{});
  asm("");
}

/// Kernels may read this many vectors past the end of a band.
inline constexpr int max_tile_vectors = 8;

template <class T>
class UnfoldedBand {
 public:
  /// Makes room for `channels` channels of any of the bands.
  UnfoldedBand(const Pass& pass, const Bands& bands, int64_t channels)
      : pass_(pass),
        x_(bands.copies),
        channels_(channels),
        pitch_(spread_pitch<T>(lay_out_rows(bands[0].rows.size()) * bands[0].width())),
        data_(channels * pass.z.taps * x_.copies * pitch_ + max_tile_vectors * lanes<T>) {}

  const T* data() const { return data_; }
  /// For each term of a window's sum, the offset in `data` of what it reads for the band's first
  /// pixel. The terms are in the order [channel, z tap, y tap, x tap].
  const int64_t* terms() const { return terms_.data(); }

  void move_to(int64_t group, const Band& band) {
    if (band.width() != band_.width()) list_terms(band.width());
    band_ = band;
    const int64_t slices = band.slices.size(), rows = std::ssize(image_rows_);
    const int64_t top = band.rows.begin * pass_.y.stride - pass_.y.padding;
    lines_.resize(pass_.z.taps * rows * slices);
    for (int64_t tz = 0; tz < pass_.z.taps; ++tz) {
      for (int64_t s = 0; s < slices; ++s) {
        const int64_t plane = pass_.image_offset(group, band.slices.begin + s, tz);
        for (int64_t r = 0; r < rows; ++r) {
          const int64_t row = top + image_rows_[r];
          const bool exists = plane >= 0 && row >= 0 && row < pass_.y.in;
          lines_[(tz * rows + r) * slices + s] = exists ? plane + row * pass_.x.in : -1;
        }
      }
    }
  }

  void unfold(const T* image, Range channels) const {
    const int64_t stride = pass_.x.stride;
    if (stride == 1) {
      copy_lines(image, channels, [](const T* from, auto count) { return load(from, count); });
    } else if (stride == 2) {
      copy_lines(image, channels, [](const T* from, auto count) {
        const int64_t readable = 2 * count - 1;
        return even_lanes(load(from, readable),
                          load(from + lanes<T>, std::max<int64_t>(readable - lanes<T>, 0)));
      });
    } else {
      copy_lines(image, channels, [stride](const T* from, auto count) {
        Vec<T> v{};
        for (int i = 0; i < count; ++i) v[i] = from[i * stride];
        return v;
      });
    }
  }

 private:
  /// Lists the image's rows that a copy holds, and returns their number. Taps that are `period`
  /// apart read the same rows, shifted by `shift`, and so share those that overlap.
  int64_t lay_out_rows(int64_t rows) {
    const Window& y = pass_.y;
    const int64_t divisor = std::gcd(y.stride, y.dilation), period = y.stride / divisor;
    const int64_t shift = std::min(y.dilation / divisor, rows);
    first_row_of_tap_.resize(y.taps);
    for (int64_t first_tap = 0; first_tap < std::min(period, y.taps); ++first_tap) {
      for (int64_t tap = first_tap; tap < y.taps; tap += period) {
        const int64_t shared = tap == first_tap ? 0 : rows - shift;
        first_row_of_tap_[tap] = std::ssize(image_rows_) - shared;
        for (int64_t i = shared; i < rows; ++i)
          image_rows_.push_back(i * y.stride + tap * y.dilation);
      }
    }
    return std::ssize(image_rows_);
  }

  void list_terms(int64_t width) {
    const Pass& p = pass_;
    terms_.clear();
    for (int64_t tz = 0; tz < p.z.taps; ++tz) {
      for (int64_t ty = 0; ty < p.y.taps; ++ty) {
        for (int64_t tx = 0; tx < p.x.taps; ++tx) {
          const int64_t copy = tz * x_.copies + tx % x_.copies, column = tx / x_.copies * x_.shift;
          terms_.push_back(copy * pitch_ + first_row_of_tap_[ty] * width + column);
        }
      }
    }
    const int64_t taps = p.taps(), channel_pitch = p.z.taps * x_.copies * pitch_;
    terms_.resize(channels_ * taps);
    for (int64_t i = taps; i < channels_ * taps; ++i) terms_[i] = terms_[i - taps] + channel_pitch;
  }

  /// Stores whole vectors, in rising order, so what spills past a line is overwritten by the next.
  template <class Read>
  void copy_lines(const T* image, Range channels, const Read& read) const {
    const Window x = pass_.x;
    const int64_t columns = band_.line(), pitch = pitch_;
    const int64_t lines = std::ssize(image_rows_) * band_.slices.size();
    T* copy = data_;
    for (int64_t c = channels.begin; c < channels.end; ++c) {
      for (int64_t tz = 0; tz < pass_.z.taps; ++tz) {
        const int64_t* sources = lines_.data() + tz * lines;
        for (int64_t tx = 0; tx < x_.copies; ++tx, copy += pitch) {
          const int64_t left = band_.columns.begin * x.stride - x.padding + tx * x.dilation;
          const Range real = inside(left, x.stride, columns, x.in);
          const int64_t start = c * pass_.image_channel_stride() + left + real.begin * x.stride;
          T* to = copy;
          for (int64_t line = 0; line < lines; ++line, to += columns) {
            int64_t filled = 0;
            if (sources[line] >= 0 && real.size() > 0) {
              const T* from = image + (sources[line] + start);
              for (int64_t i = 0; i < real.begin; i += lanes<T>) store_zeros(to + i);
              each_vector<T>(real.size(), [=](int64_t i, auto count) {
                store(to + real.begin + i, read(from + i * x.stride, count));
              });
              filled = real.end;
            }
            for (int64_t i = filled; i < columns; i += lanes<T>) store_zeros(to + i);
          }
        }
      }
    }
  }

  const Pass& pass_;
  ColumnCopies x_;
  int64_t channels_;
  std::vector<int64_t> image_rows_;  // of each row of a copy, counted from the band's first
  std::vector<int64_t> first_row_of_tap_;
  int64_t pitch_;  // from one copy to the next
  Scratch<T> data_;
  Band band_{};
  std::vector<int64_t> terms_;
  std::vector<int64_t> lines_;  // each [z tap, row, slice]'s offset in the image; -1 for padding
};

}  // namespace pullback::cpu
