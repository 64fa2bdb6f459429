// Local response normalisation. A window is a few shifted loads from zero-padded scratch rows.
#include "core/kernels/lrn.h"
#include "backends/cpu/common/vector_math.h"

namespace pullback::cpu {
namespace {

/// A tile is some rows of the array, laid out in a buffer so that a window is a few loads a fixed
/// step apart. The rows are whole lanes with zeros between them or, along any axis but the last,
/// the steps of some lanes. Where rows would be too short for vectors, the tile is one stretch of
/// memory, and terms from the neighbouring lanes are masked out.
template <class T>
class Tiles {
 public:
  explicit Tiles(const LrnWindow& w)
      : lanes_(w.axis), reach_(std::max(w.below, w.above)), places_(0) {
    const auto [outer, length, inner] = w.axis;
    constexpr int64_t budget = 4096 / sizeof(T);
    masked_ = inner == 1 ? length < 3 * lanes<T> : inner < lanes<T> && length * inner < 1 << 20;
    across_rows_ = inner > 1 && !masked_;
    if (across_rows_) {
      step_ = pitch_ = width_ =
          round_up(std::clamp<int64_t>(16 * budget / length, 1, inner), lanes<T>);
      rows_ = length;
      count_ = outer * ceil_div(inner, width_);
      return;
    }
    step_ = inner;
    width_ = length * inner;
    pitch_ = masked_ ? width_ : round_up(length + reach_, lanes<T>);
    rows_ = std::clamp<int64_t>(budget / pitch_, 1, outer);
    count_ = ceil_div(outer, rows_);
    if (!masked_) return;
    places_ = Scratch<T>(span());
    for (int64_t i = 0; i < span(); ++i) {
      const int64_t place = i % width_ / inner;
      places_[i] = static_cast<T>(place);
    }
  }

  /// Calls `body(tile, scratch)` for every tile. Each of `Buffers` buffers starts as zeros.
  template <int Buffers, class Body>
  void each(const Body& body) const {
    const int64_t margin = round_up(reach_ * step_, lanes<T>), size = span() + 2 * margin;
    const double per_element = 0.5 + 0.06 * static_cast<double>(reach_);
    parallel_for(count_, static_cast<double>(rows_ * pitch_) * per_element,
                 [&](int64_t begin, int64_t end) {
                   const Scratch<T> scratch(Buffers * size);
                   std::fill_n<T*>(scratch, Buffers * size, T{});
                   T* buffers[Buffers];
                   for (int i = 0; i < Buffers; ++i) buffers[i] = scratch + i * size + margin;
                   for (int64_t tile = begin; tile < end; ++tile) body(tile, buffers);
                 });
  }

  /// Calls `body(offset in the array, offset in a buffer, count)` for each vector of a tile.
  template <class Body>
  PULLBACK_INLINE void vectors(int64_t tile, const Body& body) const {
    const auto [outer, length, inner] = lanes_;
    int64_t first = tile * rows_ * width_, rows = rows_, width = width_, stride = width_;
    const int64_t pitch = pitch_;
    if (across_rows_) {
      const int64_t per_outer = ceil_div(inner, width_), left = tile % per_outer * width_;
      first = tile / per_outer * length * inner + left;
      width = std::min(width_, inner - left);
      stride = inner;
    } else {
      rows = std::min(rows_, outer - tile * rows_);
      if (masked_) width *= std::exchange(rows, 1);
    }
    for (int64_t r = 0; r < rows; ++r) {
      each_vector<T>(width, [&](int64_t i, auto count) {
        body(first + r * stride + i, r * pitch + i, count);
      });
    }
  }

  /// From an element to its place in the next tile. The busiest pass asks for that, so that the
  /// others need not wait for memory.
  int64_t ahead() const { return across_rows_ ? width_ : rows_ * width_; }

  /// sums[i] = the sum of `buffer` over i's window.
  void sum_windows(const T* buffer, int64_t below, int64_t above, T* sums) const {
    masked_ ? add_up<true>(buffer, below, above, sums) : add_up<false>(buffer, below, above, sums);
  }

 private:
  static constexpr int together = 8;

  /// A buffer's size without its margins.
  int64_t span() const { return round_up(rows_ * pitch_, together * lanes<T>); }

  // Several vectors at a time, since each addition waits for the one before.
  template <bool Masked>
  [[gnu::noinline]] void add_up(const T* buffer, int64_t below, int64_t above, T* sums) const {
    const auto length = static_cast<T>(lanes_.length);
    const int64_t step = step_, end = span();
    const T* places = places_;
    for (int64_t here = 0; here < end; here += together * lanes<T>) {
      const auto term = [&](int64_t shift, int j) {
        const Vec<T> value = load(buffer + here + shift * step + j * lanes<T>);
        if constexpr (!Masked) return value;
        const Vec<T> place = load(places + here + j * lanes<T>) + static_cast<T>(shift);
        return place >= 0 && place < length ? value : Vec<T>{};
      };
      Vec<T> sum[together];
      PULLBACK_UNROLL
      for (int j = 0; j < together; ++j) sum[j] = term(-below, j);
      for (int64_t shift = 1 - below; shift <= above; ++shift) {
        PULLBACK_UNROLL
        for (int j = 0; j < together; ++j) sum[j] += term(shift, j);
      }
      PULLBACK_UNROLL
      for (int j = 0; j < together; ++j) store(sums + here + j * lanes<T>, sum[j]);
    }
  }

  AxisView lanes_;
  int64_t reach_;
  bool masked_, across_rows_;
  int64_t width_, rows_, count_;  // of a tile, and how many there are
  int64_t pitch_, step_;          // in a buffer: between rows, and between a window's terms
  Scratch<T> places_;             // where in its lane each element of a masked tile is
};

/// Calls `body(power)`, where `power(s)` is s^-beta.
template <class T, class Body>
void with_power(const LrnWindow& w, const Body& body) {
  const auto beta = static_cast<T>(w.beta);
  if (w.beta == 0.5) return body([](Vec<T> s) { return 1 / vector_sqrt(s); });
  if (w.beta == 0.75 && w.bias >= 1e-30 && w.alpha >= 0)
    return body([](Vec<T> s) { return vector_inverse_three_quarters(s); });
  // A logarithm cannot give 0^0, or the whole powers of a negative number.
  body([beta, plain = w.bias >= 0 && w.alpha >= 0 && beta != 0](Vec<T> s) {
    if (plain) [[likely]]
      return vector_exp(-beta * vector_log(s));
    return each_lane(s, [&](T lane) { return std::pow(lane, -beta); });
  });
}

template <class T>
void square_tile(const Tiles<T>& tiles, int64_t tile, const T* x, T* squares) {
  tiles.vectors(tile, [=](int64_t at, int64_t here, auto count) {
    const Vec<T> v = load(x + at, count);
    store(squares + here, v * v);
  });
}

template <class T>
void normalise(const Lrn& k) {
  const LrnWindow& w = k.window;
  const Tiles<T> tiles(w);
  with_power<T>(w, [&](auto power) {
    tiles.template each<2>([&](int64_t tile, T* const* buffers) {
      const T *x = as<T>(k.x), bias = w.bias, alpha = w.alpha;
      T *squares = buffers[0], *sums = buffers[1], *out = as<T>(k.out);
      const int64_t ahead = tiles.ahead();
      square_tile(tiles, tile, x, squares);
      tiles.sum_windows(squares, w.below, w.above, sums);
      tiles.vectors(tile, [=](int64_t at, int64_t here, auto count) {
        __builtin_prefetch(x + at + ahead);
        __builtin_prefetch(out + at + ahead);
        store(out + at, load(x + at, count) * power(bias + alpha * load(sums + here)), count);
      });
    });
  });
}

template <class T>
void gradient(const LrnGrad& k) {
  const LrnWindow& w = k.window;
  const Tiles<T> tiles(w);
  with_power<T>(w, [&](auto power) {
    tiles.template each<3>([&](int64_t tile, T* const* buffers) {
      const T *g = as<T>(k.g), *x = as<T>(k.x), *y = as<T>(k.y);
      const T bias = w.bias, alpha = w.alpha, rate = 2 * w.alpha * w.beta;
      // Each buffer is overwritten in place once it has been read.
      T *squares = buffers[0], *sums = buffers[1], *holders = buffers[2], *out = as<T>(k.out);
      T *shared = squares, *direct = sums;
      const int64_t ahead = tiles.ahead();
      square_tile(tiles, tile, x, squares);
      tiles.sum_windows(squares, w.below, w.above, sums);
      tiles.vectors(tile, [=](int64_t at, int64_t here, auto count) {
        __builtin_prefetch(x + at + ahead);
        __builtin_prefetch(g + at + ahead);
        const Vec<T> s = bias + alpha * load(sums + here);
        const Vec<T> cotangent = load(g + at, count), scaled = cotangent * power(s);
        store(direct + here, scaled);
        store(shared + here,
              y != nullptr ? cotangent * load(y + at, count) / s : load(x + at, count) / s * scaled,
              count);
      });
      tiles.sum_windows(shared, w.above, w.below, holders);
      tiles.vectors(tile, [=](int64_t at, int64_t here, auto count) {
        __builtin_prefetch(out + at + ahead);
        store(out + at, load(direct + here) - rate * load(x + at, count) * load(holders + here),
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
