// The correlation of single pixels, and its gradients, with vectors along x.
//
// One image is fixed and the other is shifted. A task takes a few rows of the fixed one, a whole
// number of shifts apart. Each row of the shifted image then meets several of them, at different
// shifts. It is packed once, padded with zeros, and each load of it feeds a whole register tile.
#pragma once

#include <numeric>
#include <vector>

#include "backends/cpu/common/vector.h"
#include "core/kernels/correlation.h"

namespace pullback::cpu::correlation {

/// A register tile's accumulators and the `tile_rows + 1` loads of a step just fit the registers.
inline constexpr int tile_rows = 3, tile_columns = vector_registers == 32 ? 9 : 4;
inline constexpr double multiply_adds_per_ns = 60;

/// How position i and shift s along one axis map to the three arrays.
struct Axis {
  int64_t positions, shifts;
  // The fixed image's pixel is `origin + i * stride`.
  int64_t origin, stride;
  // The shifted image's is `shifted_origin + i * stride + s * shift_step`, if in `valid`.
  int64_t shifted_origin, shift_step;
  Range valid;
  // The volume's entry is at shift `volume_shift + s * volume_shift_step`, and at position
  // `volume_position + i + s * volume_position_step`.
  int64_t volume_shift = 0, volume_shift_step = 1, volume_position = 0, volume_position_step = 0;
};

/// The axis for the op itself and for the first image's gradient: the first image is the fixed one.
inline Axis forward_axis(const Shifts& s) {
  return {s.positions,  s.count,    s.origin, s.stride, s.origin + s.first_shift,
          s.shift_step, {0, s.size}};
}

/// The axes for the second image's gradient, where that image is the fixed one and the shifts run
/// backwards. Shifts that differ by whole strides form a phase, which touches every stride-th
/// pixel. Each phase gets an Axis, and no two of them share a pixel.
inline std::vector<Axis> swapped_axes(const Shifts& s) {
  const int64_t gcd = std::gcd(s.stride, s.shift_step);
  const int64_t phases = s.stride / gcd, strides_per_shift = s.shift_step / gcd;
  const Range valid{std::max<int64_t>(s.origin, 0),
                    std::min(s.origin + (s.positions - 1) * s.stride + 1, s.size)};
  std::vector<Axis> axes;
  for (int64_t phase = 0; phase < std::min(phases, s.count); ++phase) {
    const int64_t shifts = ceil_div(s.count - phase, phases);
    const int64_t extra_positions = (shifts - 1) * strides_per_shift;
    const int64_t origin = s.origin + s.first_shift + phase * s.shift_step;
    const Range used = inside(origin, s.stride, s.positions + extra_positions, s.size);
    if (used.size() == 0) continue;
    axes.push_back({.positions = used.size(),
                    .shifts = shifts,
                    .origin = origin + used.begin * s.stride,
                    .stride = s.stride,
                    .shifted_origin = s.origin + (used.begin - extra_positions) * s.stride,
                    .shift_step = strides_per_shift * s.stride,
                    .valid = valid,
                    .volume_shift = phase + (shifts - 1) * phases,
                    .volume_shift_step = -phases,
                    .volume_position = used.begin - extra_positions,
                    .volume_position_step = strides_per_shift});
  }
  return axes;
}

/// One image of the batch, in either layout. A packed row of it is [channels, pitch].
template <class T>
struct Image {
  T* data;
  const Correlate& k;

  T* pixel(int64_t y, int64_t x) const {
    return data + (y * k.x.size + x) * (k.channels_last ? k.channels : 1);
  }

  /// Packs `count` pixels of row y, `stride` apart from x on, and skips those outside `valid`.
  void pack(int64_t y, int64_t x, int64_t stride, int64_t count, Range valid, T* packed,
            int64_t pitch) const {
    const Range used = inside(x - valid.begin, stride, count, valid.size());
    if (used.size() == 0) return;
    const T* from = pixel(y, x + used.begin * stride);
    packed += used.begin;
    if (k.channels_last)
      return transpose(from, stride * k.channels, packed, pitch, used.size(), k.channels);
    // The hardware prefetcher follows a long row, but not the jump from one plane to the next.
    constexpr int64_t planes_ahead = 4, max_prefetched = 256;
    const int64_t plane = k.y.size * k.x.size;
    for (int64_t c = 0; c < k.channels; ++c, from += plane, packed += pitch) {
      prefetch(from + planes_ahead * plane, std::min(used.size() * stride, max_prefetched));
      copy_row(from, stride, packed, 1, used.size());
    }
  }

  /// The inverse of `pack`. It skips pixels outside the image.
  void unpack(const T* packed, int64_t pitch, int64_t y, int64_t x, int64_t stride,
              int64_t count) const {
    const Range used = inside(x, stride, count, k.x.size);
    if (used.size() == 0 || y < 0 || y >= k.y.size) return;
    T* to = pixel(y, x + used.begin * stride);
    packed += used.begin;
    if (k.channels_last)
      return transpose(packed, pitch, to, stride * k.channels, k.channels, used.size());
    for (int64_t c = 0; c < k.channels; ++c, to += k.y.size * k.x.size, packed += pitch)
      copy_row(packed, 1, to, stride, used.size());
  }

  static void copy_row(const T* from, int64_t from_step, T* to, int64_t to_step, int64_t count) {
    if (from_step == 1 && to_step == 1) return copy_short(from, count, to);
    for (int64_t i = 0; i < count; ++i) to[i * to_step] = from[i * from_step];
  }
};

/// For each x below `width`,
///   out[r, j, x] = scale * sum over n of factors[r, n, x] * shifted[columns[j] + terms[n] + x].
/// In the op, j is the horizontal shift and n the channel. In a gradient it is the other way round.
template <class T>
struct RowProduct {
  const T *factors, *shifted;
  int64_t factor_row_stride, factor_term_stride;
  const int64_t *columns, *terms;
  int64_t term_count, width;
  T* out;
  int64_t out_row_stride, out_column_stride;
  T scale;
};

template <class T, WriteMode Mode, int Rows, int Columns>
[[gnu::noinline]] void micro_kernel(const RowProduct<T>& p) {
  for (int64_t x = 0; x < p.width; x += lanes<T>) {
    Vec<T> sums[Rows][Columns] = {};
    const T* shifted[Columns];
    for (int j = 0; j < Columns; ++j) shifted[j] = p.shifted + p.columns[j] + x;
    const T* factors = p.factors + x;
    for (int64_t n = 0; n < p.term_count; ++n, factors += p.factor_term_stride) {
      Vec<T> factor[Rows];
      for (int r = 0; r < Rows; ++r) factor[r] = load_once(factors + r * p.factor_row_stride);
      PULLBACK_UNROLL
      for (int j = 0; j < Columns; ++j) {
        const Vec<T> pixels = load_once(shifted[j] + p.terms[n]);
        for (int r = 0; r < Rows; ++r) sums[r][j] += factor[r] * pixels;
      }
    }
    const RowProduct<T> q = p;  // A local copy need not be reloaded after each store.
    const auto each_sum = [&](const auto& write) {
      PULLBACK_UNROLL
      for (int r = 0; r < Rows; ++r) {
        PULLBACK_UNROLL
        for (int j = 0; j < Columns; ++j)
          write(q.out + r * q.out_row_stride + j * q.out_column_stride + x, sums[r][j]);
      }
    };
    each_sum([&](T* out, Vec<T> sum) {
      if constexpr (Mode == WriteMode::add) return store(out, load(out) + q.scale * sum);
      store(out, q.scale * sum, q.width - x);
    });
  }
}

/// Covers `rows` by `columns` with register tiles of nearly equal widths.
template <class T, WriteMode Mode>
void multiply_rows(const RowProduct<T>& whole, int64_t rows, int64_t columns) {
  const int64_t parts = ceil_div(columns, tile_columns);
  for (int64_t i = 0; i < parts; ++i) {
    const Range part = nth_part(columns, parts, i);
    for (int64_t r = 0; r < rows; r += tile_rows) {
      RowProduct<T> tile = whole;
      tile.factors += r * tile.factor_row_stride;
      tile.columns += part.begin;
      tile.out += r * tile.out_row_stride + part.begin * tile.out_column_stride;
      with_count<tile_rows>(rows - r, [&]<int Rows>(Int<Rows>) {
        with_count<tile_columns>(part.size(),
                                 [&](auto n) { micro_kernel<T, Mode, Rows, n>(tile); });
      });
    }
  }
}

/// One item of the batch, along one pair of axes. The volume is [shift y, shift x, row, column].
template <class T>
class Pixelwise {
 public:
  Pixelwise(const Correlate& k, const Axis& y, const Axis& x, int threads) : k_(k), y_(y), x_(x) {
    const int64_t gcd = std::gcd(y.stride, y.shift_step);
    row_step_ = y.shift_step / gcd;
    shifts_per_row_ = y.stride / gcd;
    // A task's packed rows should stay in the L2 cache, and there should be a task for each thread.
    constexpr int64_t max_width = 256, cache_budget_bytes = 128 << 10, max_tiles = 8;
    width_ = round_up(ceil_div(x.positions, ceil_div(x.positions, max_width)), lanes<T>);
    const int64_t row_bytes = k.channels * width_ * int64_t{sizeof(T)};
    const int64_t max_rows =
        std::clamp<int64_t>(cache_budget_bytes / row_bytes, 1, max_tiles) * tile_rows;
    const int64_t rows_per_phase = ceil_div(y.positions, row_step_);
    bands_ = round_up(ceil_div(rows_per_phase, max_rows), threads);
    rows_ = std::min(rows_per_phase, round_up(ceil_div(rows_per_phase, bands_), tile_rows));
    lay_out_shifted_row();
  }

  void forward(const Image<T>& a, const Image<T>& b, T* volume) const {
    each_task([&](Task task, T* fixed, T* shifted) {
      pack_fixed_rows(task, a, fixed);
      const int64_t plane = k_.y.positions * k_.x.positions;
      each_shifted_row(task, b, shifted, [&](Range rows, int64_t shift, bool is_inside) {
        T* out = volume + shift * x_.shifts * plane +
                 (task.row + rows.begin * row_step_) * k_.x.positions + task.column;
        // The next row is further down at an earlier shift.
        const int64_t out_row_stride =
            rows.size() > 1 ? row_step_ * k_.x.positions - shifts_per_row_ * x_.shifts * plane : 0;
        if (is_inside) {
          const RowProduct<T> product{.factors = fixed + rows.begin * k_.channels * width_,
                                      .shifted = shifted,
                                      .factor_row_stride = k_.channels * width_,
                                      .factor_term_stride = width_,
                                      .columns = shift_offsets_.data(),
                                      .terms = channel_offsets_.data(),
                                      .term_count = k_.channels,
                                      .width = task.width,
                                      .out = out,
                                      .out_row_stride = out_row_stride,
                                      .out_column_stride = plane,
                                      .scale = static_cast<T>(k_.scale)};
          return multiply_rows<T, WriteMode::overwrite>(product, rows.size(), x_.shifts);
        }
        for (int64_t r = 0; r < rows.size(); ++r) {
          for (int64_t s = 0; s < x_.shifts; ++s)
            std::fill_n(out + r * out_row_stride + s * plane, task.width, T{});
        }
      });
    });
  }

  /// The gradient of the fixed image, where `other` is the shifted one.
  void gradient(const T* cotangent, const Image<T>& other, const Image<T>& out,
                WriteMode mode) const {
    each_task([&](Task task, T* sums, T* shifted) {
      if (mode == WriteMode::add) pack_fixed_rows(task, out, sums);
      const int64_t row_size = k_.channels * width_;
      const Scratch<T> factors(rows_ * x_.shifts * width_);
      std::fill_n<T*>(factors, rows_ * x_.shifts * width_, T{});
      each_shifted_row(task, other, shifted, [&](Range rows, int64_t shift, bool is_inside) {
        if (!is_inside) return;
        for (int64_t r = 0; r < rows.size(); ++r) {
          pack_cotangent(cotangent, task, task.row + (rows.begin + r) * row_step_,
                         shift - r * shifts_per_row_, factors + r * x_.shifts * width_);
        }
        const RowProduct<T> product{.factors = factors,
                                    .shifted = shifted,
                                    .factor_row_stride = x_.shifts * width_,
                                    .factor_term_stride = width_,
                                    .columns = channel_offsets_.data(),
                                    .terms = shift_offsets_.data(),
                                    .term_count = x_.shifts,
                                    .width = task.width,
                                    .out = sums + rows.begin * row_size,
                                    .out_row_stride = row_size,
                                    .out_column_stride = width_,
                                    .scale = static_cast<T>(k_.scale)};
        multiply_rows<T, WriteMode::add>(product, rows.size(), k_.channels);
      });
      for (int64_t r = 0; r < task.rows; ++r) {
        out.unpack(sums + r * row_size, width_, y_.origin + (task.row + r * row_step_) * y_.stride,
                   x_.origin + task.column * x_.stride, x_.stride, task.width);
      }
    });
  }

 private:
  /// `rows` rows of positions, `row_step_` apart from `row` on, by `width` columns.
  struct Task {
    int64_t row, rows, column, width;
  };
  /// `length` pixels of a shifted row, a stride apart from `pixel` on, packed from `offset` on.
  struct Segment {
    int64_t pixel, length, offset;
  };

  /// Shifts of one phase read overlapping pixels, so they share a segment unless far apart.
  void lay_out_shifted_row() {
    const int64_t gcd = std::gcd(x_.stride, x_.shift_step);
    const int64_t phases = x_.stride / gcd, strides_per_shift = x_.shift_step / gcd;
    shift_offsets_.resize(x_.shifts);
    for (int64_t phase = 0; phase < std::min(phases, x_.shifts); ++phase) {
      for (int64_t s = phase; s < x_.shifts; s += phases) {
        if (s == phase || strides_per_shift > width_) {
          segments_.push_back({x_.shifted_origin + s * x_.shift_step, width_, pitch_});
          pitch_ += width_;
        } else {
          segments_.back().length += strides_per_shift;
          pitch_ += strides_per_shift;
        }
        shift_offsets_[s] = pitch_ - width_;
      }
    }
    pitch_ = round_up(pitch_, lanes<T>);
    for (int64_t c = 0; c < k_.channels; ++c) channel_offsets_.push_back(c * pitch_);
  }

  /// Calls `body(task, buffer for its fixed rows, buffer for one shifted row)`. Both hold zeros.
  template <class Body>
  void each_task(const Body& body) const {
    constexpr double ns_per_packed_element = 0.5;
    const int64_t phases = std::min(row_step_, y_.positions),
                  strips = ceil_div(x_.positions, width_);
    const auto shifts = static_cast<double>(y_.shifts * x_.shifts);
    const double ns_per_task = static_cast<double>(rows_ * k_.channels * width_) *
                               (ns_per_packed_element + shifts / multiply_adds_per_ns);
    parallel_each(phases * bands_ * strips, ns_per_task, [&](int64_t i) {
      const int64_t phase = i / strips / bands_, rows_before = i / strips % bands_ * rows_;
      const int64_t rows = std::min(rows_, ceil_div(y_.positions - phase, row_step_) - rows_before);
      if (rows <= 0) return;
      const int64_t column = i % strips * width_, width = std::min(width_, x_.positions - column);
      const int64_t fixed_size = rows * k_.channels * width_;
      const Scratch<T> buffers(fixed_size + k_.channels * pitch_);
      std::fill_n<T*>(buffers, fixed_size + k_.channels * pitch_, T{});
      body(Task{phase + rows_before * row_step_, rows, column, width}, buffers,
           buffers + fixed_size);
    });
  }

  void pack_fixed_rows(Task task, const Image<T>& image, T* packed) const {
    for (int64_t r = 0; r < task.rows; ++r) {
      const int64_t y = y_.origin + (task.row + r * row_step_) * y_.stride;
      if (y < 0 || y >= k_.y.size) continue;
      image.pack(y, x_.origin + task.column * x_.stride, x_.stride, task.width, {0, k_.x.size},
                 packed + r * k_.channels * width_, width_);
    }
  }

  /// Packs in turn each row of the shifted image that the task needs, and calls `body(the task's
  /// rows that meet it, the vertical shift of the first of those, whether it is inside the image)`.
  template <class Body>
  void each_shifted_row(Task task, const Image<T>& image, T* packed, const Body& body) const {
    // Shifted row t meets the task's row r at shift t - r * shifts_per_row_.
    for (int64_t t = 0; t < y_.shifts + (task.rows - 1) * shifts_per_row_; ++t) {
      const Range rows = inside(y_.shifts - 1 - t, shifts_per_row_, task.rows, y_.shifts);
      if (rows.size() == 0) {
        t = rows.begin * shifts_per_row_ - 1;  // Skip to the next row's first shift.
        continue;
      }
      const int64_t y = y_.shifted_origin + task.row * y_.stride + t * y_.shift_step;
      const bool is_inside = y >= y_.valid.begin && y < y_.valid.end;
      for (size_t i = 0; is_inside && i < segments_.size(); ++i) {
        image.pack(y, segments_[i].pixel + task.column * x_.stride, x_.stride, segments_[i].length,
                   x_.valid, packed + segments_[i].offset, pitch_);
      }
      body(rows, t - rows.begin * shifts_per_row_, is_inside);
    }
  }

  /// Packs the volume's entries for one row and one vertical shift, as [shift x, width_].
  void pack_cotangent(const T* volume, Task task, int64_t row, int64_t shift, T* packed) const {
    const int64_t columns = k_.x.positions, plane = k_.y.positions * columns;
    volume += (y_.volume_shift + shift * y_.volume_shift_step) * k_.x.count * plane +
              (y_.volume_position + row + shift * y_.volume_position_step) * columns;
    for (int64_t s = 0; s < x_.shifts; ++s, packed += width_) {
      const int64_t first = x_.volume_position + task.column + s * x_.volume_position_step;
      const int64_t begin = std::max<int64_t>(-first, 0),
                    end = std::min(task.width, columns - first);
      if (begin >= end) continue;
      const T* from = volume + (x_.volume_shift + s * x_.volume_shift_step) * plane + first + begin;
      copy_short(from, end - begin, packed + begin);
    }
  }

  const Correlate& k_;
  Axis y_, x_;
  int64_t row_step_, shifts_per_row_;  // This many rows span as many pixels as that many shifts.
  int64_t width_, rows_;               // a task's greatest size
  int64_t bands_;                      // tasks down the rows that are equal modulo `row_step_`
  int64_t pitch_ = 0;                  // the elements per channel of a packed shifted row
  std::vector<Segment> segments_;
  std::vector<int64_t> shift_offsets_, channel_offsets_;  // offsets within that packed row
};

}  // namespace pullback::cpu::correlation
