// Sums over sliding windows. A box sum is separable: each row of the result adds up some rows of
// the input, and then takes window sums along that one row.
#include <span>
#include <vector>

#include "backends/cpu/common/vector.h"
#include "core/kernels/pooling.h"

namespace pullback::cpu {
namespace {

/// Computes a row of a box sum as a sum of shifted copies of a zero-padded line. With a stride, the
/// op keeps every stride-th sum, and its transpose first spreads its input a stride apart.
template <class T>
class ShiftedLines {
 public:
  explicit ShiftedLines(const BoxSum& k)
      : k_(k),
        last_window_((k.x.out - 1) * k.x.stride),
        taps_(inside(last_window_ - k.x.padding, k.x.dilation, k.x.taps, k.x.in + last_window_)),
        first_tap_(taps_.size() == 0 ? 0 : taps_.begin * k.x.dilation - k.x.padding),
        tap_span_(std::max<int64_t>(taps_.size() - 1, 0) * k.x.dilation),
        margin_(std::max<int64_t>(k.transposed ? first_tap_ + tap_span_ : -first_tap_, 0)),
        size_((margin_ + std::abs(first_tap_) + tap_span_ + last_window_ + k.x.in + 1) * k.inner +
              lanes<T>),
        line_(size_),
        staging_(k.x.stride == 1 ? 0 : (last_window_ + 1) * k.inner) {
    std::fill_n<T*>(line_, size_, T{});
  }

  /// Adds up the input's `rows`, and then takes the window sums along their total.
  void operator()(const std::vector<const T*>& rows, T* out) const {
    const Window& x = k_.x;
    const int64_t inner = k_.inner;
    const bool spreads = k_.transposed && x.stride > 1;
    const bool subsamples = !k_.transposed && x.stride > 1;
    T *line = line_ + margin_ * inner, *staging = staging_, *sums = spreads ? staging : line;
    const std::span<const T* const> terms = rows;
    each_vector<T>((k_.transposed ? x.out : x.in) * inner, [=](int64_t i, auto count) {
      Vec<T> sum{};
      for (const T* row : terms) sum += load(row + i, count);
      store(sums + i, sum, spreads ? count : lanes<T>);
    });
    if (spreads) copy_strided(staging, 1, line, x.stride);

    const T* start = line + (k_.transposed ? -first_tap_ - tap_span_ : first_tap_) * inner;
    const int64_t taps = taps_.size(), step = x.dilation * inner;
    const auto scale = static_cast<T>(k_.scale);
    each_vector<T>((k_.transposed ? x.in : last_window_ + 1) * inner, [=](int64_t i, auto count) {
      Vec<T> sum{};
      for (int64_t t = 0; t < taps; ++t) sum += load(start + i + t * step);
      store((subsamples ? staging : out) + i, scale * sum, count);
    });
    if (subsamples) copy_strided(staging, x.stride, out, 1);
  }

 private:
  void copy_strided(const T* from, int64_t from_step, T* to, int64_t to_step) const {
    const int64_t count = k_.x.out, inner = k_.inner;
    for (int64_t j = 0; inner == 1 && j < count; ++j) to[j * to_step] = from[j * from_step];
    for (int64_t j = 0; inner > 1 && j < count; ++j) {
      copy_short(from + j * from_step * inner, inner, to + j * to_step * inner);
    }
  }

  const BoxSum& k_;
  int64_t last_window_;           // the distance from the first window to the last
  Range taps_;                    // the taps that lie inside the row for at least one window
  int64_t first_tap_, tap_span_;  // the first window's first such tap, and the distance to its last
  int64_t margin_, size_;         // the line's zero pixels on the left, and its size in elements
  Scratch<T> line_;
  Scratch<T> staging_;  // holds the row before it is spread out or subsampled
};

/// Computes the same row one window at a time, in float64.
template <class T>
class SeparateWindows {
 public:
  /// Whether ShiftedLines would drop most of its sums, or they would drift in float32.
  static bool is_preferred(const BoxSum& k) {
    constexpr int64_t min_wasteful_size = 8, max_float32_taps = 1024;
    const bool wastes_sums = k.x.stride >= min_wasteful_size && k.x.taps >= min_wasteful_size;
    return wastes_sums || std::max(k.y.taps, k.x.taps) > max_float32_taps;
  }

  explicit SeparateWindows(const BoxSum& k)
      : k_(k), pixels_(k.x.in * k.inner), windows_(k.x.out * k.inner) {}

  void operator()(const std::vector<const T*>& rows, T* out) const {
    const Window x = k_.x;
    const int64_t inner = k_.inner, step = x.dilation * inner;
    double *pixels = pixels_, *windows = windows_;
    std::fill_n(pixels, x.in * inner, 0);
    std::fill_n(windows, x.out * inner, 0);
    double* from = k_.transposed ? windows : pixels;
    for (const T* row : rows) {
      std::transform(row, row + (k_.transposed ? x.out : x.in) * inner, from, from, std::plus());
    }
    for (int64_t j = 0; j < x.out; ++j) {
      const int64_t left = j * x.stride - x.padding;
      const Range taps = inside(left, x.dilation, x.taps, x.in);
      for (int64_t i = 0; i < inner; ++i) {
        double sum = windows[j * inner + i];
        const int64_t first = left * inner + i;
        if (k_.transposed) {
          for (int64_t t = taps.begin; t < taps.end; ++t) pixels[first + t * step] += sum;
        } else {
          for (int64_t t = taps.begin; t < taps.end; ++t) sum += pixels[first + t * step];
          windows[j * inner + i] = sum;
        }
      }
    }
    const double* sums = k_.transposed ? pixels : windows;
    std::transform(sums, sums + (k_.transposed ? x.in : x.out) * inner, out,
                   [scale = k_.scale](double sum) { return static_cast<T>(scale * sum); });
  }

 private:
  const BoxSum& k_;
  Scratch<double> pixels_, windows_;
};

template <class T, class RowMethod>
void box_sum(const BoxSum& k) {
  const Window& y = k.y;
  const int64_t rows_in = k.transposed ? y.out : y.in, rows_out = k.transposed ? y.in : y.out;
  const int64_t width_in = (k.transposed ? k.x.out : k.x.in) * k.inner;
  const int64_t width_out = (k.transposed ? k.x.in : k.x.out) * k.inner;
  const auto taps = static_cast<double>(std::min(y.taps, y.in) + std::min(k.x.taps, k.x.in));
  constexpr double ns_per_call = 30, ns_per_term = 0.08;
  const double ns_per_row =
      ns_per_call + ns_per_term * taps * static_cast<double>(k.x.in * k.inner);
  parallel_for(k.outer * rows_out, ns_per_row, [&](int64_t begin, int64_t end) {
    const RowMethod compute_row(k);
    std::vector<const T*> rows;
    for (int64_t row = begin; row < end; ++row) {
      const T* plane = as<T>(k.in) + row / rows_out * rows_in * width_in;
      const int64_t i = row % rows_out;
      rows.clear();
      if (k.transposed) {  // Row i receives from each window that has a tap on it.
        const int64_t span = (y.taps - 1) * y.dilation;
        const Range windows = inside(span - y.padding - i, y.stride, y.out, span + 1);
        for (int64_t w = windows.begin; w < windows.end; ++w) {
          if (y.dilation > 1 && (i + y.padding - w * y.stride) % y.dilation != 0) continue;
          rows.push_back(plane + w * width_in);
        }
      } else {
        const int64_t top = i * y.stride - y.padding;
        const Range y_taps = inside(top, y.dilation, y.taps, y.in);
        for (int64_t t = y_taps.begin; t < y_taps.end; ++t)
          rows.push_back(plane + (top + t * y.dilation) * width_in);
      }
      compute_row(rows, as<T>(k.out) + row * width_out);
    }
  });
}

}  // namespace

void run(const BoxSum& k) {
  with_float(k.dtype, [&]<class T>(T) {
    SeparateWindows<T>::is_preferred(k) ? box_sum<T, SeparateWindows<T>>(k)
                                        : box_sum<T, ShiftedLines<T>>(k);
  });
}

}  // namespace pullback::cpu
