// Local response normalisation, one tile at a time. A window's terms lie a fixed step apart, in the
// input or in a zero-padded buffer of its squares, so a window sum is a few shifted loads.
#include "core/kernels/lrn.h"
#include "backends/cpu/common/vector_math.h"

namespace pullback::cpu {
namespace {

/// How a tile of [outer, length, inner] lies in a buffer. Windows run along `length`.
enum class TileLayout {
  padded_rows,     // a row for each of some outer indices, with zeros between the rows
  masked,          // the same without gaps, for rows too short for vectors: the terms that a window
                   // would take from a neighbouring row are masked out
  column_strip,    // some columns of one outer index, as [length, width]
  streamed_strip,  // the same, summed one row at a time, so that its squares need no buffer
};

/// What a window sums: the squares of the input, or the elements of a buffer.
enum class Terms { squares, buffered };

template <class T>
class Tiles {
 public:
  explicit Tiles(const LrnWindow& w)
      : axis_(w.axis),
        layout_(choose_layout(w)),
        radius_(std::max(w.below, w.above)),
        positions_(0) {
    const auto [outer, length, inner] = w.axis;
    if (is_strip()) {
      // A batch of one is still cut into a few strips, for the threads, while they stay wide.
      constexpr int64_t min_tiles = 8;
      const int64_t widest =
          std::min(std::max<int64_t>((streams() ? streamed_elements : strip_elements) / length, 1),
                   std::clamp(outer * inner / min_tiles, tile_elements / 2, tile_elements));
      width_ = round_up(ceil_div(inner, ceil_div(inner, widest)), streams() ? group : lanes<T>);
      step_ = pitch_ = width_;
      rows_ = length;
      count_ = outer * ceil_div(inner, width_);
      return;
    }
    step_ = inner;
    width_ = length * inner;
    pitch_ = layout_ == TileLayout::masked ? width_ : round_up(width_ + radius_ * inner, lanes<T>);
    rows_ = std::clamp<int64_t>(tile_elements / pitch_, 1, outer);
    count_ = ceil_div(outer, rows_);
    if (layout_ != TileLayout::masked) return;
    positions_ = Scratch<T>(buffer_size());
    for (int64_t i = 0; i < buffer_size(); ++i) {
      const int64_t position = i % width_ / inner;
      positions_[i] = static_cast<T>(position);
    }
  }

  /// Calls `body(tile, buffers)` for every tile, in parallel. The first buffer is for terms.
  template <int Buffers, class Body>
  void each_tile(const Body& body) const {
    const int64_t margin = streams() ? group : round_up(radius_ * step_, lanes<T>);
    const int64_t size = buffer_size() + 2 * margin;
    constexpr double ns_per_element = 0.5, ns_per_unit_of_radius = 0.06;
    const double ns_per_tile =
        static_cast<double>(rows_ * pitch_) *
        (ns_per_element + ns_per_unit_of_radius * static_cast<double>(radius_));
    parallel_for(count_, ns_per_tile, [&](int64_t begin, int64_t end) {
      const Scratch<T> scratch(Buffers * size);
      if (!streams()) std::fill_n<T*>(scratch, size, T{});  // This pads the terms.
      T* buffers[Buffers];
      for (int i = 0; i < Buffers; ++i) buffers[i] = scratch + i * size + margin;
      for (int64_t tile = begin; tile < end; ++tile) body(tile, buffers);
    });
  }

  /// Calls `body(offset in x, offset in a buffer, count, window sums)` for each vector of a tile.
  /// While it gets sums of squares, the body may overwrite that vector of either buffer.
  template <Terms Of, class Body>
  PULLBACK_INLINE void each_window(int64_t tile, const T* x, T* terms, T* sums, int64_t below,
                                   int64_t above, const Body& body) const {
    const auto [outer, length, inner] = axis_;
    int64_t first = tile * rows_ * width_, rows = rows_, width = width_, stride = width_;
    const int64_t pitch = pitch_;
    if (is_strip()) {
      const int64_t strips = ceil_div(inner, width_), left = tile % strips * width_;
      first = tile / strips * length * inner + left;
      width = std::min(width_, inner - left);
      stride = inner;
    } else {
      rows = std::min(rows_, outer - tile * rows_);
      if (layout_ == TileLayout::masked) width *= std::exchange(rows, 1);  // It is one long row.
    }
    if (!streams()) {
      if (Of == Terms::squares) square_rows(x + first, stride, rows, width, terms);
      const auto sum = layout_ == TileLayout::masked
                           ? &Tiles::sum_windows<Terms::buffered, /*Masked=*/true>
                           : &Tiles::sum_windows<Terms::buffered>;
      (this->*sum)(terms, step_, below, above, buffer_size(), sums);
    }
    alignas(vector_bytes) T stream_sums[group + tile_elements];
    for (int64_t r = 0; r < rows; ++r) {
      const int64_t in_array = first + r * stride, in_buffer = r * pitch;
      T* row_sums = streams() ? stream_sums + group : sums + in_buffer;
      if (streams()) {
        constexpr bool reads_x = Of == Terms::squares;
        sum_windows<Of>(reads_x ? x + in_array : terms + in_buffer, reads_x ? stride : pitch,
                        std::min(below, r), std::min(above, rows - 1 - r), width, row_sums);
      }
      each_vector<T>(width, [&](int64_t i, auto count) {
        body(in_array + i, in_buffer + i, count, load(row_sums + i));
      });
    }
  }

  /// The distance from an element to its counterpart in the next tile or, in a stream, `rows` rows
  /// on. The pass with the most arithmetic prefetches that, so the others need not wait for memory.
  int64_t ahead(int64_t rows) const {
    if (streams()) return rows * axis_.inner;
    return is_strip() ? width_ : rows_ * width_;
  }

 private:
  /// A group of several vectors is summed at a time, since each addition waits for the one before.
  /// A stream is summed in whole groups, which would waste much of a row below `min_stream`.
  static constexpr int64_t accumulators = 8, group = accumulators * lanes<T>,
                           min_stream = 2 * group;
  /// A tile of rows fits the L1 cache, as do a few rows of a stream. Strips are larger, to keep
  /// their runs in memory long, and streamed ones more so, since they need not stay in a cache.
  static constexpr int64_t tile_elements = 4096 / sizeof(T), strip_elements = 16 * tile_elements,
                           streamed_elements = 128 * tile_elements;

  static TileLayout choose_layout(const LrnWindow& w) {
    // Padding wastes much of a row of few vectors. A stream sums a window's rows where they lie,
    // and many more of them than the L1 cache has ways would evict each other.
    constexpr int64_t min_padded_row = 3 * lanes<T>, max_streamed_window = 9;
    const auto [outer, length, inner] = w.axis;
    if (inner < lanes<T>)
      return length < min_padded_row ? TileLayout::masked : TileLayout::padded_rows;
    if (inner < min_stream && length * inner <= 2 * strip_elements) return TileLayout::padded_rows;
    const bool can_stream = inner >= min_stream && length * group <= streamed_elements &&
                            w.below + 1 + w.above <= max_streamed_window;
    return can_stream ? TileLayout::streamed_strip : TileLayout::column_strip;
  }

  bool streams() const { return layout_ == TileLayout::streamed_strip; }
  bool is_strip() const { return layout_ == TileLayout::column_strip || streams(); }

  /// A buffer's size without its margins.
  int64_t buffer_size() const { return round_up(rows_ * pitch_, group); }

  void square_rows(const T* x, int64_t stride, int64_t rows, int64_t width, T* squares) const {
    for (const int64_t pitch = pitch_; rows > 0; --rows, x += stride, squares += pitch) {
      each_vector<T>(width, [=](int64_t i, auto count) {
        const Vec<T> v = load(x + i, count);
        store(squares + i, v * v);
      });
    }
  }

  /// sums[i] = the sum over i's window, whose terms lie `step` apart, for each i below `size`. The
  /// last group is moved back to end there, so it may begin before 0.
  template <Terms Of, bool Masked = false>
  [[gnu::noinline]] void sum_windows(const T* terms, int64_t step, int64_t below, int64_t above,
                                     int64_t size, T* sums) const {
    const auto length = static_cast<T>(axis_.length);
    const T* positions = positions_;
    for (int64_t next = 0; next < size; next += group) {
      const int64_t i = std::min(next, size - group);
      const auto term = [&](int64_t shift, int64_t j) {
        const Vec<T> value = load(terms + i + shift * step + j * lanes<T>);
        if constexpr (!Masked) return Of == Terms::squares ? value * value : value;
        const Vec<T> position = load(positions + i + j * lanes<T>) + static_cast<T>(shift);
        return position >= 0 && position < length ? value : Vec<T>{};
      };
      Vec<T> sum[accumulators];
      PULLBACK_UNROLL
      for (int j = 0; j < accumulators; ++j) sum[j] = term(-below, j);
      for (int64_t shift = 1 - below; shift <= above; ++shift) {
        PULLBACK_UNROLL
        for (int j = 0; j < accumulators; ++j) sum[j] += term(shift, j);
      }
      PULLBACK_UNROLL
      for (int j = 0; j < accumulators; ++j) store(sums + i + j * lanes<T>, sum[j]);
    }
  }

  AxisView axis_;
  TileLayout layout_;
  int64_t radius_;
  int64_t width_, rows_, count_;  // a tile's size, and the number of tiles
  int64_t pitch_, step_;          // a buffer's strides between rows and between a window's terms
  Scratch<T> positions_;          // each element's position along the axis, in a masked tile
};

/// Calls `body(power)`, where `power(s)` is s^-beta.
template <class T, class Body>
void with_power(const LrnWindow& w, const Body& body) {
  const auto beta = static_cast<T>(w.beta);
  if (w.beta == 0.5) return body([](Vec<T> s) { return 1 / vector_sqrt(s); });
  // AlexNet's beta has a fast form, if s cannot fall below what that accepts.
  if (w.beta == 0.75 && w.bias >= min_for_inverse_three_quarters && w.alpha >= 0)
    return body([](Vec<T> s) { return vector_inverse_three_quarters(s); });
  // A logarithm cannot give 0^0, or the whole powers of a negative number.
  body([beta, can_use_log = w.bias >= 0 && w.alpha >= 0 && beta != 0](Vec<T> s) {
    if (can_use_log) [[likely]]
      return vector_exp(-beta * vector_log(s));
    return each_lane(s, [&](T lane) { return std::pow(lane, -beta); });
  });
}

template <class T>
void normalise(const Lrn& k) {
  const LrnWindow& w = k.window;
  const Tiles<T> tiles(w);
  with_power<T>(w, [&](auto power) {
    tiles.template each_tile<2>([&](int64_t tile, T* const* buffers) {
      const T *x = as<T>(k.x), bias = w.bias, alpha = w.alpha;
      T* out = as<T>(k.out);
      const int64_t ahead = tiles.ahead(1), x_ahead = tiles.ahead(w.above + 1);
      const auto scale = [=](int64_t in_array, int64_t, auto count, Vec<T> sum) {
        __builtin_prefetch(x + in_array + x_ahead);
        __builtin_prefetch(out + in_array + ahead);
        store(out + in_array, load(x + in_array, count) * power(bias + alpha * sum), count);
      };
      tiles.template each_window<Terms::squares>(tile, x, buffers[0], buffers[1], w.below, w.above,
                                                 scale);
    });
  });
}

template <class T>
void gradient(const LrnGrad& k) {
  const LrnWindow& w = k.window;
  const Tiles<T> tiles(w);
  with_power<T>(w, [&](auto power) {
    tiles.template each_tile<3>([&](int64_t tile, T* const* buffers) {
      const T *g = as<T>(k.g), *x = as<T>(k.x), *y = as<T>(k.y);
      const T bias = w.bias, alpha = w.alpha, cross_scale = 2 * w.alpha * w.beta;
      // These hold g y / S and g S^-beta, in place of the squares and their sums.
      T *cross_terms = buffers[0], *direct_terms = buffers[1], *out = as<T>(k.out);
      const int64_t ahead = tiles.ahead(1), x_ahead = tiles.ahead(w.above + 1);
      const auto find_terms = [=](int64_t in_array, int64_t in_buffer, auto count, Vec<T> sum) {
        __builtin_prefetch(x + in_array + x_ahead);
        __builtin_prefetch(g + in_array + ahead);
        __builtin_prefetch(out + in_array + ahead);
        const Vec<T> s = bias + alpha * sum;
        const Vec<T> cotangent = load(g + in_array, count), scaled = cotangent * power(s);
        store(direct_terms + in_buffer, scaled);
        const Vec<T> cross_term = y != nullptr ? cotangent * load(y + in_array, count) / s
                                               : load(x + in_array, count) / s * scaled;
        store(cross_terms + in_buffer, cross_term, count);
      };
      const auto combine = [=](int64_t in_array, int64_t in_buffer, auto count, Vec<T> sum) {
        const Vec<T> direct_term = load(direct_terms + in_buffer);
        store(out + in_array, direct_term - cross_scale * load(x + in_array, count) * sum, count);
      };
      tiles.template each_window<Terms::squares>(tile, x, cross_terms, direct_terms, w.below,
                                                 w.above, find_terms);
      // Element i is in the windows of j from i - above to i + below.
      tiles.template each_window<Terms::buffered>(tile, x, cross_terms, buffers[2], w.above,
                                                  w.below, combine);
    });
  });
}

}  // namespace

void run(const Lrn& k) {
  with_float(k.dtype, [&]<class T>(T) { normalise<T>(k); });
}

void run(const LrnGrad& k) {
  with_float(k.dtype, [&]<class T>(T) { gradient<T>(k); });
}

}  // namespace pullback::cpu
