// Sums and maxima along an axis.
#include "core/kernels/reduce.h"
#include "backends/cpu/common/vector.h"

namespace pullback::cpu {
namespace {

constexpr int64_t tile_width = 256;

/// Calls `body(outer index, first inner index, width)` for tiles of the lanes.
template <class Body>
void each_tile(int64_t outer, int64_t length, int64_t inner, const Body& body) {
  const int64_t tiles = ceil_div(inner, tile_width);
  const double nanoseconds = 5 + 0.3 * static_cast<double>(length * std::min(inner, tile_width));
  parallel_each(outer * tiles, nanoseconds, [&](int64_t i) {
    const int64_t first = tiles == 1 ? 0 : i % tiles * tile_width;
    body(tiles == 1 ? i : i / tiles, first, std::min(tile_width, inner - first));
  });
}

template <class Total, bool Squares, class T>
PULLBACK_INLINE Total term(T element) {
  const auto wide = static_cast<Total>(element);
  return Squares ? wide * wide : wide;
}

template <class Total, bool Squares, class T>
Total sum_run(const T* in, int64_t length) {
  // Many separate totals, since the compiler may not reorder a floating-point sum.
  constexpr int ways = 2 * lanes<double>;
  Total total = 0;
  int64_t i = 0;
  if (length >= ways) {
    Total totals[ways] = {};
    for (; i + ways <= length; i += ways) {
      for (int j = 0; j < ways; ++j) totals[j] += term<Total, Squares>(in[i + j]);
    }
    for (const Total part : totals) total += part;
  }
  for (; i < length; ++i) total += term<Total, Squares>(in[i]);
  return total;
}

/// Sums each of `parts` stretches of the lanes, giving [outer, parts, inner]. Whole sums also get
/// the root and the divisor of `k`.
template <class Total, bool Squares, class T, class Out>
void sum_parts(const Sum& k, const T* in, AxisView shape, int64_t parts, Out* out) {
  const int64_t inner = shape.inner;
  const auto finish = [&](Total* totals, int64_t width) {
    if constexpr (is_real<Total>) {
      if (parts > 1) return;
      for (int64_t x = 0; k.root_of_squares && x < width; ++x) totals[x] = std::sqrt(totals[x]);
      for (int64_t x = 0; k.divisor != 1 && x < width; ++x) totals[x] /= k.divisor;
    }
  };
  each_tile(shape.outer * parts, shape.length / parts, inner,
            [&](int64_t i, int64_t first, int64_t width) {
              const Range part =
                  parts == 1 ? Range{0, shape.length} : nth_part(shape.length, parts, i % parts);
              const T* row =
                  in + ((parts == 1 ? i : i / parts) * shape.length + part.begin) * inner + first;
              if (inner == 1) {
                Total total = sum_run<Total, Squares>(row, part.size());
                finish(&total, 1);
                out[i] = static_cast<Out>(total);
                return;
              }
              Total totals[tile_width];
              std::fill_n(totals, width, 0);
              for (int64_t j = 0; j < part.size(); ++j, row += inner) {
                for (int64_t x = 0; x < width; ++x) totals[x] += term<Total, Squares>(row[x]);
              }
              finish(totals, width);
              for (int64_t x = 0; x < width; ++x)
                out[i * inner + first + x] = static_cast<Out>(totals[x]);
            });
}

template <bool Largest, class T>
void arg_extreme(const ArgExtreme& k) {
  const int64_t length = k.axis.length, inner = k.axis.inner;
  each_tile(k.axis.outer, 3 * length, inner, [&](int64_t outer, int64_t first, int64_t width) {
    const T* row = as<T>(k.in) + outer * length * inner + first;
    int64_t* __restrict winner = k.out + outer * inner + first;
    if (inner == 1) {
      int64_t best = 0;
      T leader = *row;
      for (int64_t j = 1; j < length; ++j) {
        if (beats<Largest>(row[j], leader)) leader = row[best = j];
      }
      *winner = best;
      return;
    }
    T leaders[tile_width];
    std::copy_n(row, width, leaders);
    std::fill_n(winner, width, 0);
    for (int64_t j = 1; j < length; ++j) {
      row += inner;
      for (int64_t x = 0; x < width; ++x) {
        const bool wins = beats<Largest>(row[x], leaders[x]);
        winner[x] = wins ? j : winner[x];
        leaders[x] = wins ? row[x] : leaders[x];
      }
    }
  });
}

template <class T, bool Squares>
void sum(const Sum& k) {
  using Total = std::conditional_t<is_real<T>, double, std::uint64_t>;
  auto* out = as<std::conditional_t<is_real<T>, T, std::uint64_t>>(k.out);
  // A few long lanes are cut into parts, by their shape alone, to give every thread some.
  const AxisView& shape = k.axis;
  const int64_t tiles = shape.outer * ceil_div(shape.inner, tile_width);
  const int64_t parts =
      std::min(64 / tiles, shape.length * std::min(shape.inner, tile_width) >> 15);
  if (parts <= 1) return sum_parts<Total, Squares>(k, as<T>(k.in), shape, 1, out);
  const Scratch<Total> partial(shape.outer * parts * shape.inner);
  sum_parts<Total, Squares, T, Total>(k, as<T>(k.in), shape, parts, partial);
  sum_parts<Total, false, Total>(k, partial, {shape.outer, parts, shape.inner}, 1, out);
}

}  // namespace

void run(const Sum& k) {
  with_arithmetic(
      k.dtype, [&]<class T>(T) { k.root_of_squares ? sum<T, is_real<T>>(k) : sum<T, false>(k); });
}

void run(const ArgExtreme& k) {
  with_arithmetic(
      k.dtype, [&]<class T>(T) { k.largest ? arg_extreme<true, T>(k) : arg_extreme<false, T>(k); });
}

}  // namespace pullback::cpu
