// Sums and maxima over sliding windows.
#include <vector>

#include "backends/cpu/common/vector.h"
#include "core/kernels/pooling.h"

namespace pullback::cpu {
namespace {

/// Along one row, either direction is a sum of shifted copies of a zero-padded line. The op keeps
/// every stride-th sum; its transpose first spreads its input a stride apart.
template <class T>
class BoxRow {
 public:
  explicit BoxRow(const BoxSum& k)
      : k_(k),
        reach_((k.x.out - 1) * k.x.stride),
        taps_(inside(reach_ - k.x.padding, k.x.dilation, k.x.taps, k.x.in + reach_)),
        first_(taps_.size() == 0 ? 0 : taps_.begin * k.x.dilation - k.x.padding),
        span_(std::max<int64_t>(taps_.size() - 1, 0) * k.x.dilation),
        margin_(std::max<int64_t>(k.transposed ? first_ + span_ : -first_, 0)),
        size_((margin_ + std::abs(first_) + span_ + reach_ + k.x.in + 1) * k.inner + lanes<T>),
        line_(size_),
        spare_(k.x.stride == 1 ? 0 : (reach_ + 1) * k.inner) {
    std::fill_n<T*>(line_, size_, T{});
  }

  /// Adds up the input's `rows`, and then the windows along that sum.
  void operator()(const std::vector<const T*>& rows, T* out) const {
    const Window& x = k_.x;
    const int64_t inner = k_.inner;
    const bool spreads = k_.transposed && x.stride > 1, thins = !k_.transposed && x.stride > 1;
    T *line = line_ + margin_ * inner, *spare = spare_, *sums = spreads ? spare : line;
    const std::span<const T* const> terms = rows;
    each_vector<T>((k_.transposed ? x.out : x.in) * inner, [=](int64_t i, auto count) {
      Vec<T> sum{};
      for (const T* row : terms) sum += load(row + i, count);
      store(sums + i, sum, spreads ? count : lanes<T>);
    });
    if (spreads) copy_strided(spare, 1, line, x.stride);

    const T* start = line + (k_.transposed ? -first_ - span_ : first_) * inner;
    const int64_t taps = taps_.size(), step = x.dilation * inner;
    const auto scale = static_cast<T>(k_.scale);
    each_vector<T>((k_.transposed ? x.in : reach_ + 1) * inner, [=](int64_t i, auto count) {
      Vec<T> sum{};
      for (int64_t t = 0; t < taps; ++t) sum += load(start + i + t * step);
      store((thins ? spare : out) + i, scale * sum, count);
    });
    if (thins) copy_strided(spare, x.stride, out, 1);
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
  int64_t reach_;          // from the first window to the last
  Range taps_;             // those that some window has inside the row
  int64_t first_, span_;   // where the first window's first of those is, and from that to its last
  int64_t margin_, size_;  // of the line
  Scratch<T> line_, spare_;
};

/// The same, one window at a time and in float64. It suits windows that lie far apart, where BoxRow
/// would work out many sums that nobody wants, and those so long that a float32 sum would drift.
template <class T>
class SeparateWindows {
 public:
  static bool suit(const BoxSum& k) {
    constexpr int64_t far_apart = 8, very_long = 1024;
    const bool wastes_sums = k.x.stride >= far_apart && k.x.taps >= far_apart;
    return wastes_sums || std::max(k.y.taps, k.x.taps) > very_long;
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

template <class T, class AddWindows>
void box_sum(const BoxSum& k) {
  const Window& y = k.y;
  const int64_t rows_in = k.transposed ? y.out : y.in, rows_out = k.transposed ? y.in : y.out;
  const int64_t width_in = (k.transposed ? k.x.out : k.x.in) * k.inner;
  const int64_t width_out = (k.transposed ? k.x.in : k.x.out) * k.inner;
  const auto taps = static_cast<double>(std::min(y.taps, y.in) + std::min(k.x.taps, k.x.in));
  const double nanoseconds = 30 + 0.08 * taps * static_cast<double>(k.x.in * k.inner);
  parallel_for(k.outer * rows_out, nanoseconds, [&](int64_t begin, int64_t end) {
    const AddWindows add_windows(k);
    std::vector<const T*> rows;
    for (int64_t row = begin; row < end; ++row) {
      const T* plane = as<T>(k.in) + row / rows_out * rows_in * width_in;
      const int64_t i = row % rows_out;
      rows.clear();
      if (k.transposed) {
        const int64_t span = (y.taps - 1) * y.dilation;
        const Range windows = inside(span - y.padding - i, y.stride, y.out, span + 1);
        for (int64_t w = windows.begin; w < windows.end; ++w) {
          if (y.dilation > 1 && (i + y.padding - w * y.stride) % y.dilation != 0) continue;
          rows.push_back(plane + w * width_in);
        }
      } else {
        const int64_t top = i * y.stride - y.padding;
        const Range down = inside(top, y.dilation, y.taps, y.in);
        for (int64_t t = down.begin; t < down.end; ++t)
          rows.push_back(plane + (top + t * y.dilation) * width_in);
      }
      add_windows(rows, as<T>(k.out) + row * width_out);
    }
  });
}

/// The planes lie side by side in the lanes, so one window of each is searched at once.
template <class T>
void window_max(const WindowMax& k, int64_t first_plane, T* packed, T* best, int32_t* where) {
  const Window y = k.y, x = k.x;
  const int64_t planes = std::min<int64_t>(lanes<T>, k.planes - first_plane);
  const int64_t pixels = y.in * x.in, windows = y.out * x.out;
  transpose(as<T>(k.in) + first_plane * pixels, pixels, packed, planes, planes, pixels);
  for (int64_t i = 0, window = 0; i < y.out; ++i) {
    const int64_t top = i * y.stride - y.padding;
    const Range down = inside(top, y.dilation, y.taps, y.in);
    for (int64_t j = 0; j < x.out; ++j, ++window) {
      const int64_t left = j * x.stride - x.padding;
      const Range along = inside(left, x.dilation, x.taps, x.in);
      const auto pixel = [&](int64_t ty, int64_t tx) {
        return static_cast<SameSizeInt<T>>((top + ty * y.dilation) * x.in + left + tx * x.dilation);
      };
      auto winner = broadcast(pixel(down.begin, along.begin));
      auto leader = load(packed + winner[0] * planes);
      for (int64_t ty = down.begin; ty < down.end; ++ty) {
        for (int64_t tx = along.begin; tx < along.end; ++tx) {
          const auto challenger = load(packed + pixel(ty, tx) * planes);
          const auto wins = beats(challenger, leader);
          winner = wins ? broadcast(pixel(ty, tx)) : winner;
          leader = wins ? challenger : leader;
        }
      }
      store(best + window * planes, leader);
      store_ids(where + window * planes, winner);
    }
  }
  transpose(best, planes, as<T>(k.out) + first_plane * windows, windows, windows, planes);
  transpose(where, planes, k.winner + first_plane * windows, windows, windows, planes);
}

}  // namespace

void run(const BoxSum& k) {
  with_float(k.dtype, [&]<class T>(T) {
    SeparateWindows<T>::suit(k) ? box_sum<T, SeparateWindows<T>>(k) : box_sum<T, BoxRow<T>>(k);
  });
}

void run(const WindowMax& k) {
  with_float(k.dtype, [&]<class T>(T) {
    const int64_t pixels = k.y.in * k.x.in, windows = k.y.out * k.x.out;
    const int64_t planes = std::min<int64_t>(lanes<T>, k.planes);
    parallel_for(ceil_div(k.planes, lanes<T>), 6 * static_cast<double>(pixels + windows),
                 [&](int64_t begin, int64_t end) {
                   const Scratch<T> packed(pixels * planes + lanes<T>),
                       best(windows * planes + lanes<T>);
                   const Scratch<int32_t> where(windows * planes + lanes<T>);
                   store<T>(packed + pixels * planes, Vec<T>{});
                   for (int64_t i = begin; i < end; ++i)
                     window_max<T>(k, i * lanes<T>, packed, best, where);
                 });
  });
}

}  // namespace pullback::cpu
