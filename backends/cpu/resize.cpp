// Resizing, as one sparse matrix along y and another along x. It goes a band of rows at a time, so
// that the intermediate image stays in the cache.
//
// Along y, an output row is a weighted sum of whole rows. Along x, a vector of outputs takes its
// terms by permuting vectors of the input. That costs more, so it runs on the side with fewer rows.
#include "core/kernels/resize.h"

#include <vector>

#include "backends/cpu/common/vector.h"

namespace pullback::cpu {
namespace {

/// A band fits the cache, and has more rows than any one output row reads when the image grows.
constexpr int64_t band_rows = 16;

/// The pass along x.
template <class T>
class RowResizer {
 public:
  RowResizer(const AxisMap& x, int64_t rows) : x_(x) {
    constexpr int64_t min_rows = 6;  // On fewer rows, planning costs more than it saves.
    if (x.is_identity() || rows < min_rows) return;
    for (int64_t first = 0; first < x.out; first += lanes<T>) {
      int64_t term = 0;
      while (plan_term(first, term)) ++term;
      ends_.push_back(permutations_.size());
    }
  }

  void operator()(const T* in, int64_t rows, T* out) const {
    if (ends_.empty()) return scalar_rows(in, rows, out);
    constexpr int unroll = 4;  // These rows share the loads of each Permutation.
    for (; rows > 0; rows -= unroll, in += unroll * x_.in, out += unroll * x_.out) {
      with_count<unroll>(rows, [&](auto count) { vector_rows<count>(in, out); });
    }
  }

 private:
  /// One term of some lanes of a vector of outputs: `weights` times the input vector that starts at
  /// `source`, permuted by `words`. The other lanes have weight 0.
  struct Permutation {
    Vec<T> weights;
    Vec<int32_t> words;
    int64_t source;
  };

  /// Plans one term of the vector of outputs at `first`. Returns whether any lane has that term.
  bool plan_term(int64_t first, int64_t term) {
    constexpr int words = sizeof(T) / 4;
    Permutation* current = nullptr;
    for (int lane = 0; lane < std::min<int64_t>(lanes<T>, x_.out - first); ++lane) {
      const int64_t entry = x_.starts[first + lane] + term;
      if (entry >= x_.starts[first + lane + 1]) continue;
      const int64_t source = x_.sources[entry];
      if (current == nullptr || source < current->source || source >= current->source + lanes<T>) {
        current = &permutations_.emplace_back();
        current->source = std::max<int64_t>(std::min(source, x_.in - lanes<T>), 0);
      }
      current->weights[lane] = as<T>(x_.weights)[entry];
      for (int w = 0; w < words; ++w) {
        current->words[lane * words + w] =
            static_cast<int32_t>(source - current->source) * words + w;
      }
    }
    return current != nullptr;
  }

  template <int Rows>
  void vector_rows(const T* in, T* out) const {
    const int64_t width = x_.in, new_width = x_.out;
    const Permutation *permutations = permutations_.data(), *next = permutations;
    const size_t* end = ends_.data();
    each_vector<T>(new_width, [&](int64_t first, auto count) {
      Vec<T> sums[Rows] = {};
      for (const Permutation* last = permutations + *end++; next < last; ++next) {
        PULLBACK_UNROLL
        for (int r = 0; r < Rows; ++r) {
          const Vec<T> terms = permute(load(in + r * width + next->source, width), next->words);
          // An unused lane may hold inf or NaN, which a weight of 0 would not cancel.
          sums[r] += next->weights * (next->weights != 0 ? terms : Vec<T>{});
        }
      }
      PULLBACK_UNROLL
      for (int r = 0; r < Rows; ++r) store(out + r * new_width + first, sums[r], count);
    });
  }

  void scalar_rows(const T* in, int64_t rows, T* out) const {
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
  std::vector<Permutation> permutations_;
  std::vector<size_t> ends_;  // where each vector of outputs ends in that list
};

/// Both passes, for some rows of the output. Rows are numbered on from one plane to the next.
template <class T>
class Resizer {
 public:
  Resizer(const Resize& k, const RowResizer<T>& along_x)
      : along_x_(along_x),
        y_(k.y),
        x_(k.x),
        in_(as<T>(k.in)),
        out_(as<T>(k.out)),
        max_rows_(std::min(band_rows, k.planes * std::min(y_.in, y_.out))),
        intermediate_(intermediate_size()) {}

  void operator()(Range rows) const {
    if (x_.is_identity()) return along_y(in_, 0, x_.in, rows, out_ + rows.begin * x_.out);
    if (y_.is_identity()) {
      return along_x_(in_ + rows.begin * x_.in, rows.size(), out_ + rows.begin * x_.out);
    }
    for (int64_t first = rows.begin; first < rows.end;) {
      T* out = out_ + first * x_.out;
      if (y_.out <= y_.in) {
        const Range band{first, std::min(first + max_rows_, rows.end)};
        along_y(in_, 0, x_.in, band, intermediate_);
        along_x_(intermediate_, band.size(), out);
        first = band.end;
      } else {
        const auto [band, sources] = next_band(first, rows.end);
        along_x_(in_ + sources.begin * x_.in, sources.size(), intermediate_);
        along_y(intermediate_, sources.begin, x_.out, band, out);
        first = band.end;
      }
    }
  }

 private:
  int64_t intermediate_size() const {
    if (x_.is_identity() || y_.is_identity()) return 0;
    return max_rows_ * (y_.out <= y_.in ? x_.in : x_.out);
  }

  /// The longest band of output rows from `first` on that reads at most `max_rows_` input rows, and
  /// those input rows.
  std::pair<Range, Range> next_band(int64_t first, int64_t end) const {
    Range sources{0, 0};
    int64_t row = first, plane_start = first / y_.out * y_.in;
    for (int64_t j = first % y_.out; row < end; ++row) {
      if (y_.starts[j] < y_.starts[j + 1]) {
        Range wider{plane_start + y_.sources[y_.starts[j]],
                    plane_start + y_.sources[y_.starts[j + 1] - 1] + 1};
        if (sources.size() > 0) {
          wider = {std::min(wider.begin, sources.begin), std::max(wider.end, sources.end)};
        }
        if (wider.size() > max_rows_) break;
        sources = wider;
      }
      if (++j < y_.out) continue;
      j = 0;
      plane_start += y_.in;
    }
    return {{first, row}, sources};
  }

  /// The pass along y, where `in` starts with input row `first_source`.
  void along_y(const T* in, int64_t first_source, int64_t width, Range rows, T* out) const {
    constexpr int unroll = 4;  // This many input rows are added in one pass.
    // The hardware prefetcher misses these streams, since rows are skipped and bands are short.
    constexpr int64_t out_ahead = 4096 / sizeof(T);  // one page
    int64_t plane_start = rows.begin / y_.out * y_.in - first_source, j = rows.begin % y_.out;
    for (int64_t row = rows.begin; row < rows.end; ++row, out += width) {
      const int64_t begin = y_.starts[j], end = y_.starts[j + 1];
      if (begin == end) std::fill_n(out, width, T{});
      const bool has_next = end < y_.starts[y_.out];
      const int64_t ahead = has_next ? (y_.sources[end] - y_.sources[begin]) * width : 0;
      for (int64_t e = begin; e < end; e += unroll) {
        with_count<unroll>(end - e, [&]<int Count>(Int<Count>) {
          const T* from[Count];
          T weights[Count];
          for (int t = 0; t < Count; ++t) {
            from[t] = in + (plane_start + y_.sources[e + t]) * width;
            weights[t] = as<T>(y_.weights)[e + t];
          }
          each_vector<T>(width, [=, adds = e > begin](int64_t i, auto count) {
            for (int t = 0; t < Count; ++t) __builtin_prefetch(from[t] + i + ahead);
            __builtin_prefetch(out + i + out_ahead);
            Vec<T> sum = weights[0] * load(from[0] + i, count);
            for (int t = 1; t < Count; ++t) sum += weights[t] * load(from[t] + i, count);
            store(out + i, adds ? load(out + i, count) + sum : sum, count);
          });
        });
      }
      if (++j < y_.out) continue;
      j = 0;
      plane_start += y_.in;
    }
  }

  const RowResizer<T>& along_x_;
  AxisMap y_, x_;
  const T* in_;
  T* out_;
  int64_t max_rows_;
  Scratch<T> intermediate_;
};

}  // namespace

void run(const Resize& k) {
  // A task takes whole bands of the image that has fewer rows, unless that leaves too few tasks.
  constexpr int64_t max_bands = 8;
  constexpr double ns_per_row = 8;
  const int64_t rows = k.planes * k.y.out;
  const int64_t task_rows = band_rows * std::min(ceil_div(k.y.out, k.y.in), max_bands);
  const double pixels = static_cast<double>(k.y.in * k.x.in + k.y.out * k.x.out);
  const double pixels_per_row = pixels / static_cast<double>(k.y.out);
  const double ns_per_task = (ns_per_row + ns_per_copied_element * pixels_per_row) * task_rows;
  with_float(k.dtype, [&]<class T>(T) {
    const RowResizer<T> along_x(k.x, k.planes * std::min(k.y.in, k.y.out));
    parallel_for(ceil_div(rows, task_rows), ns_per_task, [&](int64_t begin, int64_t end) {
      Resizer<T>(k, along_x)({begin * task_rows, std::min(end * task_rows, rows)});
    });
  });
}

}  // namespace pullback::cpu
