// Resizing, a band of rows at a time, so that what lies between its two passes stays in the cache.
//
// Along y, whole rows are mixed. Along x, each vector of outputs picks its terms out of vectors of
// the input. That pass costs more, so it runs where the image has fewer rows.
#include "core/kernels/resize.h"

#include <vector>

#include "backends/cpu/common/vector.h"

namespace pullback::cpu {
namespace {

/// Few enough to stay in the cache, and more than any one row is mixed from when the image grows.
constexpr int64_t band_rows = 16;

/// The pass along x.
template <class T>
class RowResizer {
 public:
  RowResizer(const AxisMap& x, int64_t rows) : x_(x) {
    constexpr int64_t fewest_rows = 6;  // that repay the planning
    if (x.is_identity() || rows < fewest_rows) return;
    for (int64_t first = 0; first < x.out; first += lanes<T>) {
      for (int64_t term = 0; plan(first, term); ++term) {
      }
      ends_.push_back(picks_.size());
    }
  }

  void operator()(const T* in, int64_t rows, T* out) const {
    if (ends_.empty()) return one_by_one(in, rows, out);
    constexpr int together = 4;  // rows that share the loads of each pick
    for (; rows > 0; rows -= together, in += together * x_.in, out += together * x_.out) {
      with_count<together>(rows, [&](auto count) { in_vectors<count>(in, out); });
    }
  }

 private:
  /// One term for some lanes of a vector of outputs, from the vector that starts at `source`. The
  /// other lanes have weight 0.
  struct Pick {
    Vec<T> weights;
    Vec<int32_t> words;
    int64_t source;
  };

  /// Adds the picks for one term of the outputs from `first` on, and tells whether any has it.
  bool plan(int64_t first, int64_t term) {
    constexpr int words = sizeof(T) / 4;
    Pick* pick = nullptr;
    for (int lane = 0; lane < std::min<int64_t>(lanes<T>, x_.out - first); ++lane) {
      const int64_t entry = x_.starts[first + lane] + term;
      if (entry >= x_.starts[first + lane + 1]) continue;
      const int64_t source = x_.sources[entry];
      if (pick == nullptr || source < pick->source || source >= pick->source + lanes<T>) {
        pick = &picks_.emplace_back();
        pick->source = std::max<int64_t>(std::min(source, x_.in - lanes<T>), 0);
      }
      pick->weights[lane] = as<T>(x_.weights)[entry];
      for (int w = 0; w < words; ++w) {
        pick->words[lane * words + w] = static_cast<int32_t>(source - pick->source) * words + w;
      }
    }
    return pick != nullptr;
  }

  template <int Rows>
  void in_vectors(const T* in, T* out) const {
    const int64_t width = x_.in, new_width = x_.out;
    const Pick *picks = picks_.data(), *pick = picks;
    const size_t* end = ends_.data();
    each_vector<T>(new_width, [&](int64_t first, auto count) {
      Vec<T> sums[Rows] = {};
      for (const Pick* last = picks + *end++; pick < last; ++pick) {
        PULLBACK_UNROLL
        for (int r = 0; r < Rows; ++r) {
          const Vec<T> terms = permute(load(in + r * width + pick->source, width), pick->words);
          sums[r] += pick->weights * (pick->weights != 0 ? terms : Vec<T>{});
        }
      }
      PULLBACK_UNROLL
      for (int r = 0; r < Rows; ++r) store(out + r * new_width + first, sums[r], count);
    });
  }

  void one_by_one(const T* in, int64_t rows, T* out) const {
    const AxisMap x = x_;
    for (int64_t row = 0; row < rows; ++row, in += x.in) {
      for (int64_t j = 0, e = 0; j < x.out; ++j) {
        T sum = 0;
        for (; e < x.starts[j + 1]; ++e) sum += as<T>(x.weights)[e] * in[x.sources[e]];
        *out++ = sum;
      }
    }
  }

  AxisMap x_;
  std::vector<Pick> picks_;
  std::vector<size_t> ends_;  // of each vector of outputs' picks
};

/// Rows are numbered through all the planes.
template <class T>
class Resizer {
 public:
  Resizer(const Resize& k, const RowResizer<T>& along_x)
      : along_x_(along_x),
        y_(k.y),
        x_(k.x),
        in_(as<T>(k.in)),
        out_(as<T>(k.out)),
        most_rows_(std::min(band_rows, k.planes * std::min(y_.in, y_.out))),
        between_(x_.is_identity() || y_.is_identity()
                     ? 0
                     : most_rows_ * (y_.out <= y_.in ? x_.in : x_.out)) {}

  void operator()(Range rows) const {
    if (x_.is_identity()) return along_y(in_, 0, x_.in, rows, out_ + rows.begin * x_.out);
    if (y_.is_identity()) {
      return along_x_(in_ + rows.begin * x_.in, rows.size(), out_ + rows.begin * x_.out);
    }
    for (int64_t first = rows.begin; first < rows.end;) {
      T* out = out_ + first * x_.out;
      if (y_.out <= y_.in) {
        const Range band{first, std::min(first + most_rows_, rows.end)};
        along_y(in_, 0, x_.in, band, between_);
        along_x_(between_, band.size(), out);
        first = band.end;
      } else {
        const auto [band, sources] = next_band(first, rows.end);
        along_x_(in_ + sources.begin * x_.in, sources.size(), between_);
        along_y(between_, sources.begin, x_.out, band, out);
        first = band.end;
      }
    }
  }

 private:
  /// As many rows from `first` on as are mixed from at most `most_rows_`, and those rows.
  std::pair<Range, Range> next_band(int64_t first, int64_t end) const {
    Range sources{0, 0};
    int64_t row = first, plane = first / y_.out * y_.in;
    for (int64_t j = first % y_.out; row < end; ++row) {
      if (y_.starts[j] < y_.starts[j + 1]) {
        Range wider{plane + y_.sources[y_.starts[j]], plane + y_.sources[y_.starts[j + 1] - 1] + 1};
        if (sources.size() > 0) {
          wider = {std::min(wider.begin, sources.begin), std::max(wider.end, sources.end)};
        }
        if (wider.size() > most_rows_) break;
        sources = wider;
      }
      if (++j == y_.out) j = 0, plane += y_.in;
    }
    return {{first, row}, sources};
  }

  /// `in` starts with row `first_source`.
  void along_y(const T* in, int64_t first_source, int64_t width, Range rows, T* out) const {
    constexpr int together = 4;  // rows that are mixed in one pass
    // The processor does not see these streams coming: rows are skipped, and bands are short.
    constexpr int64_t written_ahead = 4096 / sizeof(T);
    int64_t plane = rows.begin / y_.out * y_.in - first_source, j = rows.begin % y_.out;
    for (int64_t row = rows.begin; row < rows.end; ++row, out += width) {
      const int64_t begin = y_.starts[j], end = y_.starts[j + 1];
      if (begin == end) std::fill_n(out, width, T{});
      const bool has_next = end < y_.starts[y_.out];
      const int64_t ahead = has_next ? (y_.sources[end] - y_.sources[begin]) * width : 0;
      for (int64_t e = begin; e < end; e += together) {
        with_count<together>(end - e, [&]<int Count>(std::integral_constant<int, Count>) {
          const T* from[Count];
          T weights[Count];
          for (int t = 0; t < Count; ++t) {
            from[t] = in + (plane + y_.sources[e + t]) * width;
            weights[t] = as<T>(y_.weights)[e + t];
          }
          each_vector<T>(width, [=, adds = e > begin](int64_t i, auto count) {
            for (int t = 0; t < Count; ++t) __builtin_prefetch(from[t] + i + ahead);
            __builtin_prefetch(out + i + written_ahead);
            Vec<T> sum = weights[0] * load(from[0] + i, count);
            for (int t = 1; t < Count; ++t) sum += weights[t] * load(from[t] + i, count);
            store(out + i, adds ? load(out + i, count) + sum : sum, count);
          });
        });
      }
      if (++j == y_.out) j = 0, plane += y_.in;
    }
  }

  const RowResizer<T>& along_x_;
  AxisMap y_, x_;
  const T* in_;
  T* out_;
  int64_t most_rows_;
  Scratch<T> between_;
};

}  // namespace

void run(const Resize& k) {
  // A task takes whole bands of the image that has fewer rows, unless that leaves too few tasks.
  constexpr int64_t most_bands = 8;
  const int64_t rows = k.planes * k.y.out;
  const int64_t step = band_rows * std::min(ceil_div(k.y.out, k.y.in), most_bands);
  const double pixels = static_cast<double>(k.y.in * k.x.in + k.y.out * k.x.out);
  const double nanoseconds = (8 + 0.3 * pixels / static_cast<double>(k.y.out)) * step;
  with_float(k.dtype, [&]<class T>(T) {
    const RowResizer<T> along_x(k.x, k.planes * std::min(k.y.in, k.y.out));
    parallel_for(ceil_div(rows, step), nanoseconds, [&](int64_t begin, int64_t end) {
      Resizer<T>(k, along_x)({begin * step, std::min(end * step, rows)});
    });
  });
}

}  // namespace pullback::cpu
