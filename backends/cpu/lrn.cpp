// Local response normalisation, one tile at a time. A tile's squares go into a zero-padded buffer,
// in which a window's terms lie a fixed step apart, so a window sum is a few shifted loads.
#include "core/kernels/lrn.h"
#include "backends/cpu/common/vector_math.h"

namespace pullback::cpu {
namespace {

/// How a tile of [outer, length, inner] lies in a buffer. Windows run along `length`.
enum class TileLayout {
  padded_rows,   // `inner` is 1: some rows of `length` elements, with zeros between them
  column_strip,  // some columns of one outer index, as [length, width]
  masked,        // for rows too short for vectors: some whole outer indices as they lie in memory,
                 // where the terms that a window would take from a neighbour are masked out
};

template <class T>
TileLayout choose_layout(AxisView axis) {
  // Padding wastes much of a row of few vectors. A masked tile must hold a whole outer index.
  constexpr int64_t min_padded_row = 3 * lanes<T>, max_masked_tile = 1 << 20;
  if (axis.inner == 1)
    return axis.length < min_padded_row ? TileLayout::masked : TileLayout::padded_rows;
  const bool can_mask = axis.length * axis.inner < max_masked_tile;
  return axis.inner < lanes<T> && can_mask ? TileLayout::masked : TileLayout::column_strip;
}

template <class T>
class Tiles {
 public:
  explicit Tiles(const LrnWindow& w)
      : axis_(w.axis),
        layout_(choose_layout<T>(w.axis)),
        radius_(std::max(w.below, w.above)),
        positions_(0) {
    const auto [outer, length, inner] = w.axis;
    // Tiles of rows fit the L1 cache. Strips are larger, to keep their runs in memory long.
    constexpr int64_t tile_elements = 4096 / sizeof(T), strip_elements = 16 * tile_elements;
    if (layout_ == TileLayout::column_strip) {
      width_ = round_up(std::clamp<int64_t>(strip_elements / length, 1, inner), lanes<T>);
      step_ = pitch_ = width_;
      rows_ = length;
      count_ = outer * ceil_div(inner, width_);
      return;
    }
    step_ = inner;
    width_ = length * inner;
    pitch_ = layout_ == TileLayout::masked ? width_ : round_up(length + radius_, lanes<T>);
    rows_ = std::clamp<int64_t>(tile_elements / pitch_, 1, outer);
    count_ = ceil_div(outer, rows_);
    if (layout_ != TileLayout::masked) return;
    positions_ = Scratch<T>(buffer_size());
    for (int64_t i = 0; i < buffer_size(); ++i) {
      const int64_t position = i % width_ / inner;
      positions_[i] = static_cast<T>(position);
    }
  }

  /// Calls `body(tile, buffers)` for every tile, in parallel. The buffers start as zeros.
  template <int Buffers, class Body>
  void each_tile(const Body& body) const {
    const int64_t margin = round_up(radius_ * step_, lanes<T>), size = buffer_size() + 2 * margin;
    constexpr double ns_per_element = 0.5, ns_per_unit_of_radius = 0.06;
    const double ns_per_tile =
        static_cast<double>(rows_ * pitch_) *
        (ns_per_element + ns_per_unit_of_radius * static_cast<double>(radius_));
    parallel_for(count_, ns_per_tile, [&](int64_t begin, int64_t end) {
      const Scratch<T> scratch(Buffers * size);
      std::fill_n<T*>(scratch, Buffers * size, T{});
      T* buffers[Buffers];
      for (int i = 0; i < Buffers; ++i) buffers[i] = scratch + i * size + margin;
      for (int64_t tile = begin; tile < end; ++tile) body(tile, buffers);
    });
  }

  /// Calls `body(offset in the array, offset in a buffer, count)` for each vector of a tile.
  template <class Body>
  PULLBACK_INLINE void each_vector_of(int64_t tile, const Body& body) const {
    const auto [outer, length, inner] = axis_;
    int64_t first = tile * rows_ * width_, rows = rows_, width = width_, stride = width_;
    const int64_t pitch = pitch_;
    if (layout_ == TileLayout::column_strip) {
      const int64_t strips = ceil_div(inner, width_), left = tile % strips * width_;
      first = tile / strips * length * inner + left;
      width = std::min(width_, inner - left);
      stride = inner;
    } else {
      rows = std::min(rows_, outer - tile * rows_);
      if (layout_ == TileLayout::masked) width *= std::exchange(rows, 1);  // It is one long row.
    }
    for (int64_t r = 0; r < rows; ++r) {
      each_vector<T>(width, [&](int64_t i, auto count) {
        body(first + r * stride + i, r * pitch + i, count);
      });
    }
  }

  /// The distance from an element to its counterpart in the next tile. The pass with the most
  /// arithmetic prefetches that, so that the others need not wait for memory.
  int64_t tile_stride() const {
    return layout_ == TileLayout::column_strip ? width_ : rows_ * width_;
  }

  /// sums[i] = the sum of `buffer` over i's window.
  void sum_windows(const T* buffer, int64_t below, int64_t above, T* sums) const {
    if (layout_ == TileLayout::masked)
      return add_terms</*Masked=*/true>(buffer, below, above, sums);
    add_terms</*Masked=*/false>(buffer, below, above, sums);
  }

 private:
  /// Several vectors are summed at a time, since each addition waits for the one before.
  static constexpr int accumulators = 8;

  /// A buffer's size without its margins.
  int64_t buffer_size() const { return round_up(rows_ * pitch_, accumulators * lanes<T>); }

  template <bool Masked>
  [[gnu::noinline]] void add_terms(const T* buffer, int64_t below, int64_t above, T* sums) const {
    const auto length = static_cast<T>(axis_.length);
    const int64_t step = step_, end = buffer_size();
    const T* positions = positions_;
    for (int64_t in_buffer = 0; in_buffer < end; in_buffer += accumulators * lanes<T>) {
      const auto term = [&](int64_t shift, int j) {
        const Vec<T> value = load(buffer + in_buffer + shift * step + j * lanes<T>);
        if constexpr (!Masked) return value;
        const Vec<T> position = load(positions + in_buffer + j * lanes<T>) + static_cast<T>(shift);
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
      for (int j = 0; j < accumulators; ++j) store(sums + in_buffer + j * lanes<T>, sum[j]);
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
void square_tile(const Tiles<T>& tiles, int64_t tile, const T* x, T* squares) {
  tiles.each_vector_of(tile, [=](int64_t in_array, int64_t in_buffer, auto count) {
    const Vec<T> v = load(x + in_array, count);
    store(squares + in_buffer, v * v);
  });
}

template <class T>
void normalise(const Lrn& k) {
  const LrnWindow& w = k.window;
  const Tiles<T> tiles(w);
  with_power<T>(w, [&](auto power) {
    tiles.template each_tile<2>([&](int64_t tile, T* const* buffers) {
      const T *x = as<T>(k.x), bias = w.bias, alpha = w.alpha;
      T *squares = buffers[0], *sums = buffers[1], *out = as<T>(k.out);
      const int64_t ahead = tiles.tile_stride();
      square_tile(tiles, tile, x, squares);
      tiles.sum_windows(squares, w.below, w.above, sums);
      tiles.each_vector_of(tile, [=](int64_t in_array, int64_t in_buffer, auto count) {
        __builtin_prefetch(x + in_array + ahead);
        __builtin_prefetch(out + in_array + ahead);
        store(out + in_array,
              load(x + in_array, count) * power(bias + alpha * load(sums + in_buffer)), count);
      });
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
      T *squares = buffers[0], *sums = buffers[1], *cross_sums = buffers[2], *out = as<T>(k.out);
      // These hold g y / S and g S^-beta. Each overwrites a buffer that has been read by then.
      T *cross_terms = squares, *direct_terms = sums;
      const int64_t ahead = tiles.tile_stride();
      square_tile(tiles, tile, x, squares);
      tiles.sum_windows(squares, w.below, w.above, sums);
      tiles.each_vector_of(tile, [=](int64_t in_array, int64_t in_buffer, auto count) {
        __builtin_prefetch(x + in_array + ahead);
        __builtin_prefetch(g + in_array + ahead);
        const Vec<T> s = bias + alpha * load(sums + in_buffer);
        const Vec<T> cotangent = load(g + in_array, count), scaled = cotangent * power(s);
        store(direct_terms + in_buffer, scaled);
        const Vec<T> cross_term = y != nullptr ? cotangent * load(y + in_array, count) / s
                                               : load(x + in_array, count) / s * scaled;
        store(cross_terms + in_buffer, cross_term, count);
      });
      // Element i is in the windows of j from i - above to i + below.
      tiles.sum_windows(cross_terms, w.above, w.below, cross_sums);
      tiles.each_vector_of(tile, [=](int64_t in_array, int64_t in_buffer, auto count) {
        __builtin_prefetch(out + in_array + ahead);
        store(out + in_array,
              load(direct_terms + in_buffer) -
                  cross_scale * load(x + in_array, count) * load(cross_sums + in_buffer),
              count);
      });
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
