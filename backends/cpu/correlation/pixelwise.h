// The correlation of single pixels, and its gradients, with vectors along x.
//
// A task takes a few rows and columns of positions. Rows that lie a whole number of shifts apart
// meet the same row of the shifted image, so each of its vectors, loaded once from a zero-padded
// copy, serves a register tile of several rows.
#pragma once

#include <numeric>
#include <vector>

#include "backends/cpu/common/vector.h"
#include "core/kernels/correlation.h"

namespace pullback::cpu::correlation {

inline constexpr int tile_rows = 3, tile_depth = vector_registers == 32 ? 9 : 4;

/// Position i is pixel `origin + i * stride`, and shift k takes it to pixel
/// `first + i * stride + k * step` of the shifted image, which counts as 0 outside `valid`. Its
/// entry in the volume is shift `shift + k * shift_step` of position `position + i + k *
/// position_step`.
struct Axis {
  int64_t positions, origin, stride;
  int64_t count, first, step;
  Range valid;
  int64_t shift = 0, shift_step = 1, position = 0, position_step = 0;
};

/// The axis as the op itself and the first image's gradient see it.
inline Axis plain_axis(const Shifts& s) {
  return {s.positions,  s.origin,   s.stride, s.count, s.origin + s.first_shift,
          s.shift_step, {0, s.size}};
}

/// For the second image's gradient the images swap roles. With a stride, the shifts fall into
/// classes that each reach a lattice of its pixels, and no two lattices meet.
inline std::vector<Axis> reversed_axes(const Shifts& s) {
  const int64_t common = std::gcd(s.stride, s.shift_step);
  const int64_t classes = s.stride / common, hop = s.shift_step / common;
  const Range valid{std::max<int64_t>(s.origin, 0),
                    std::min(s.origin + (s.positions - 1) * s.stride + 1, s.size)};
  std::vector<Axis> axes;
  for (int64_t q = 0; q < std::min(classes, s.count); ++q) {
    const int64_t count = ceil_div(s.count - q, classes), reach = (count - 1) * hop;
    const int64_t origin = s.origin + s.first_shift + q * s.shift_step;
    const Range used = inside(origin, s.stride, s.positions + reach, s.size);
    if (used.size() == 0) continue;
    axes.push_back({used.size(), origin + used.begin * s.stride, s.stride, count,
                    s.origin + (used.begin - reach) * s.stride, hop * s.stride, valid,
                    q + (count - 1) * classes, -classes, used.begin - reach, hop});
  }
  return axes;
}

/// One image of the batch. A packed row holds each channel's pixels side by side, `pitch` apart.
template <class T>
struct Image {
  T* data;
  const Correlate& k;

  T* pixel(int64_t y, int64_t x) const {
    return data + (y * k.x.size + x) * (k.channels_last ? k.channels : 1);
  }

  void pack(int64_t y, int64_t x, int64_t stride, int64_t count, Range valid, T* packed,
            int64_t pitch) const {
    const Range used = inside(x - valid.begin, stride, count, valid.size());
    if (used.size() == 0) return;
    const T* from = pixel(y, x + used.begin * stride);
    packed += used.begin;
    if (k.channels_last)
      return transpose(from, stride * k.channels, packed, pitch, used.size(), k.channels);
    for (int64_t c = 0; c < k.channels; ++c, from += k.y.size * k.x.size, packed += pitch) {
      prefetch(from + 4 * k.y.size * k.x.size, std::min<int64_t>(used.size() * stride, 256));
      copy_row(from, stride, packed, 1, used.size());
    }
  }

  void unpack(const T* packed, int64_t pitch, int64_t y, int64_t x, int64_t stride,
              int64_t count) const {
    const Range used = inside(x, stride, count, k.x.size);
    if (used.size() == 0 || y < 0 || y >= k.y.size) return;
    T* to = pixel(y, x + used.begin * stride);
    packed += used.begin;
    if (k.channels_last)
      return transpose(packed, pitch, to, stride * k.channels, k.channels, used.size());
    for (int64_t c = 0; c < k.channels; ++c, to += k.y.size * k.x.size, packed += pitch) {
      copy_row(packed, 1, to, stride, used.size());
    }
  }

  static void copy_row(const T* from, int64_t from_step, T* to, int64_t to_step, int64_t count) {
    if (from_step == 1 && to_step == 1) {
      return each_vector<T>(
          count, [=](int64_t i, auto width) { store(to + i, load(from + i, width), width); });
    }
    for (int64_t i = 0; i < count; ++i) to[i * to_step] = from[i * from_step];
  }
};

/// sums[r][j] = the sum over n of own[r, n] * shifted[across[j] + along[n]], for one vector.
/// The op sums over channels, with j for the shift; a gradient sums over shifts, with j for the
/// channel.
template <class T>
struct Tile {
  const T *own, *shifted;
  int64_t own_row, own_step;
  const int64_t *across, *along;
  int64_t length;
  T* out;
  int64_t out_row, out_step, width;
  T scale;
};

template <class T, bool Adds, int Rows, int Depth>
[[gnu::noinline]] void run_tile(const Tile<T>& t) {
  for (int64_t x = 0; x < t.width; x += lanes<T>) {
    Vec<T> sums[Rows][Depth] = {};
    const T* shifted[Depth];
    for (int j = 0; j < Depth; ++j) shifted[j] = t.shifted + t.across[j] + x;
    const T* own = t.own + x;
    for (int64_t n = 0; n < t.length; ++n, own += t.own_step) {
      Vec<T> mine[Rows];
      for (int r = 0; r < Rows; ++r) mine[r] = load_once(own + r * t.own_row);
      PULLBACK_UNROLL
      for (int j = 0; j < Depth; ++j) {
        const Vec<T> other = load_once(shifted[j] + t.along[n]);
        for (int r = 0; r < Rows; ++r) sums[r][j] += mine[r] * other;
      }
    }
    const Tile<T> u = t;  // the stores below cannot change a copy
    const auto finish = [&](const auto& write) {
      PULLBACK_UNROLL
      for (int r = 0; r < Rows; ++r) {
        PULLBACK_UNROLL
        for (int j = 0; j < Depth; ++j)
          write(u.out + r * u.out_row + j * u.out_step + x, sums[r][j]);
      }
    };
    finish([&](T* out, Vec<T> sum) {
      Adds ? store(out, load(out) + u.scale * sum) : store(out, u.scale * sum, u.width - x);
    });
  }
}

/// Covers `rows` by `depth` with register tiles of nearly equal sizes.
template <class T, bool Adds>
void run_tiles(const Tile<T>& all, int64_t rows, int64_t depth) {
  const int64_t parts = ceil_div(depth, tile_depth);
  for (int64_t part = 0; part < parts; ++part) {
    const Range mine = nth_part(depth, parts, part);
    for (int64_t r = 0; r < rows; r += tile_rows) {
      Tile<T> t = all;
      t.own += r * t.own_row;
      t.across += mine.begin;
      t.out += r * t.out_row + mine.begin * t.out_step;
      with_count<tile_rows>(rows - r, [&]<int Rows>(std::integral_constant<int, Rows>) {
        with_count<tile_depth>(mine.size(), [&](auto size) { run_tile<T, Adds, Rows, size>(t); });
      });
    }
  }
}

/// One pair of axes of one item of the batch. The volume is [shift y, shift x, row, column].
template <class T>
class Pass {
 public:
  Pass(const Correlate& k, const Axis& y, const Axis& x, int ways) : k_(k), y_(y), x_(x) {
    const int64_t common = std::gcd(y.stride, y.step);
    row_hop_ = y.step / common;
    shift_hop_ = y.stride / common;
    width_ = round_up(ceil_div(x.positions, ceil_div(x.positions, 256)), lanes<T>);
    // As many rows as stay in the second-level cache, but tasks enough for all threads.
    const int64_t in_class = ceil_div(y.positions, row_hop_);
    const int64_t fit =
        std::clamp<int64_t>((128 << 10) / (k.channels * width_ * int64_t{sizeof(T)}), 1, 8) *
        tile_rows;
    groups_ = round_up(ceil_div(in_class, fit), ways);
    rows_ = std::min(in_class, round_up(ceil_div(in_class, groups_), tile_rows));
    lay_out_shifts();
  }

  void volume(const Image<T>& a, const Image<T>& b, T* volume) const {
    each_task([&](Task task, T* own, T* shifted) {
      pack_own(task, a, own);
      const int64_t plane = k_.y.positions * k_.x.positions;
      each_shifted_row(task, b, shifted, [&](Range rows, int64_t shift, bool is_inside) {
        T* out = volume + shift * x_.count * plane +
                 (task.row + rows.begin * row_hop_) * k_.x.positions + task.column;
        const int64_t out_row =
            rows.size() > 1 ? row_hop_ * k_.x.positions - shift_hop_ * x_.count * plane : 0;
        if (is_inside) {
          return run_tiles<T, false>(
              {own + rows.begin * k_.channels * width_, shifted, k_.channels * width_, width_,
               shift_at_.data(), channel_at_.data(), k_.channels, out, out_row, plane, task.width,
               static_cast<T>(k_.scale)},
              rows.size(), x_.count);
        }
        for (int64_t r = 0; r < rows.size(); ++r) {
          for (int64_t v = 0; v < x_.count; ++v)
            std::fill_n(out + r * out_row + v * plane, task.width, T{});
        }
      });
    });
  }

  void gradient(const T* volume, const Image<T>& other, const Image<T>& out, bool add) const {
    each_task([&](Task task, T* sums, T* shifted) {
      if (add) pack_own(task, out, sums);
      const int64_t row_size = k_.channels * width_;
      const Scratch<T> weights(rows_ * x_.count * width_);
      std::fill_n<T*>(weights, rows_ * x_.count * width_, T{});
      each_shifted_row(task, other, shifted, [&](Range rows, int64_t shift, bool is_inside) {
        if (!is_inside) return;
        for (int64_t r = 0; r < rows.size(); ++r) {
          pack_weights(volume, task, task.row + (rows.begin + r) * row_hop_, shift - r * shift_hop_,
                       weights + r * x_.count * width_);
        }
        run_tiles<T, true>({weights, shifted, x_.count * width_, width_, channel_at_.data(),
                            shift_at_.data(), x_.count, sums + rows.begin * row_size, row_size,
                            width_, task.width, static_cast<T>(k_.scale)},
                           rows.size(), k_.channels);
      });
      for (int64_t r = 0; r < task.rows; ++r) {
        out.unpack(sums + r * row_size, width_, y_.origin + (task.row + r * row_hop_) * y_.stride,
                   x_.origin + task.column * x_.stride, x_.stride, task.width);
      }
    });
  }

 private:
  /// `rows` rows, `row_hop_` apart from `row` on, by `width` columns.
  struct Task {
    int64_t row, rows, column, width;
  };
  /// `length` pixels of a shifted row, a stride apart from `pixel` on, packed from `at` on.
  struct Segment {
    int64_t pixel, length, at;
  };

  /// Shifts that differ by whole strides, and not by too many, read one segment.
  void lay_out_shifts() {
    const int64_t common = std::gcd(x_.stride, x_.step);
    const int64_t classes = x_.stride / common, hop = x_.step / common;
    shift_at_.resize(x_.count);
    for (int64_t first = 0; first < std::min(classes, x_.count); ++first) {
      for (int64_t q = first; q < x_.count; q += classes) {
        if (q == first || hop > width_) {
          segments_.push_back({x_.first + q * x_.step, width_, pitch_});
          pitch_ += width_;
        } else {
          segments_.back().length += hop;
          pitch_ += hop;
        }
        shift_at_[q] = pitch_ - width_;
      }
    }
    pitch_ = round_up(pitch_, lanes<T>);
    for (int64_t c = 0; c < k_.channels; ++c) channel_at_.push_back(c * pitch_);
  }

  /// Calls `body(task, packed rows, a packed shifted row)`. Both start as zeros.
  template <class Body>
  void each_task(const Body& body) const {
    const int64_t classes = std::min(row_hop_, y_.positions),
                  columns = ceil_div(x_.positions, width_);
    const auto shifts = static_cast<double>(y_.count * x_.count);
    const double nanoseconds =
        static_cast<double>(rows_ * k_.channels * width_) * (0.5 + shifts / 60);
    parallel_each(classes * groups_ * columns, nanoseconds, [&](int64_t i) {
      const int64_t first = i / columns / groups_, skipped = i / columns % groups_ * rows_;
      const int64_t rows = std::min(rows_, ceil_div(y_.positions - first, row_hop_) - skipped);
      if (rows <= 0) return;
      const int64_t column = i % columns * width_, own_size = rows * k_.channels * width_;
      const Scratch<T> scratch(own_size + k_.channels * pitch_);
      std::fill_n<T*>(scratch, own_size + k_.channels * pitch_, T{});
      body(Task{first + skipped * row_hop_, rows, column, std::min(width_, x_.positions - column)},
           scratch, scratch + own_size);
    });
  }

  void pack_own(Task task, const Image<T>& image, T* packed) const {
    for (int64_t r = 0; r < task.rows; ++r) {
      const int64_t y = y_.origin + (task.row + r * row_hop_) * y_.stride;
      if (y < 0 || y >= k_.y.size) continue;
      image.pack(y, x_.origin + task.column * x_.stride, x_.stride, task.width, {0, k_.x.size},
                 packed + r * k_.channels * width_, width_);
    }
  }

  /// Packs each row that the task's shifts reach, and calls `body(the task's rows that meet it, the
  /// first one's shift, whether it is inside the image)`.
  template <class Body>
  void each_shifted_row(Task task, const Image<T>& image, T* packed, const Body& body) const {
    for (int64_t t = 0; t < y_.count + (task.rows - 1) * shift_hop_; ++t) {
      const Range rows = inside(y_.count - 1 - t, shift_hop_, task.rows, y_.count);
      if (rows.size() == 0) {
        t = rows.begin * shift_hop_ - 1;
        continue;
      }
      const int64_t y = y_.first + task.row * y_.stride + t * y_.step;
      const bool is_inside = y >= y_.valid.begin && y < y_.valid.end;
      for (size_t i = 0; is_inside && i < segments_.size(); ++i) {
        image.pack(y, segments_[i].pixel + task.column * x_.stride, x_.stride, segments_[i].length,
                   x_.valid, packed + segments_[i].at, pitch_);
      }
      body(rows, t - rows.begin * shift_hop_, is_inside);
    }
  }

  /// The volume's entries for one row and one vertical shift, as [shift x, column].
  void pack_weights(const T* volume, Task task, int64_t row, int64_t shift, T* packed) const {
    const int64_t columns = k_.x.positions, plane = k_.y.positions * columns;
    volume += (y_.shift + shift * y_.shift_step) * k_.x.count * plane +
              (y_.position + row + shift * y_.position_step) * columns;
    for (int64_t v = 0; v < x_.count; ++v, packed += width_) {
      const int64_t first = x_.position + task.column + v * x_.position_step;
      const int64_t begin = std::max<int64_t>(-first, 0),
                    end = std::min(task.width, columns - first);
      if (begin >= end) continue;
      Image<T>::copy_row(volume + (x_.shift + v * x_.shift_step) * plane + first + begin, 1,
                         packed + begin, 1, end - begin);
    }
  }

  const Correlate& k_;
  Axis y_, x_;
  int64_t row_hop_, shift_hop_;    // this many rows down is that many shifts
  int64_t width_, rows_, groups_;  // of a task; tasks per class of rows
  int64_t pitch_ = 0;              // of a packed shifted row
  std::vector<Segment> segments_;
  std::vector<int64_t> shift_at_, channel_at_;  // offsets within that row
};

}  // namespace pullback::cpu::correlation
