// Sums and argmax along an axis, with one accumulator per column of a tile. If there are too few
// tiles for the threads, a sum is cut into parts that are then added in order.
#include "core/kernels/reduce.h"
#include "backends/cpu/common/vector.h"

namespace pullback::cpu {
namespace {

constexpr int64_t tile_width = 256;  // A tile's accumulators stay in the L1 cache.
constexpr double ns_per_summed_element = 0.3, ns_per_compared_element = 0.9;

/// Calls `body(outer index, first inner index, width)` for each tile, in parallel.
template <class Body>
void each_tile(AxisView axis, double ns_per_element, const Body& body) {
  constexpr double ns_per_call = 5;
  const int64_t inner = axis.inner, tiles = ceil_div(inner, tile_width);
  const auto tile_size = static_cast<double>(axis.length * std::min(inner, tile_width));
  parallel_each(axis.outer * tiles, ns_per_call + ns_per_element * tile_size, [&](int64_t i) {
    const int64_t first = tiles == 1 ? 0 : i % tiles * tile_width;
    body(tiles == 1 ? i : i / tiles, first, std::min(tile_width, inner - first));
  });
}

enum class Terms { elements, squares };

template <class Total, Terms Kind, class T>
PULLBACK_INLINE Total term(T element) {
  const auto wide = static_cast<Total>(element);
  return Kind == Terms::squares ? wide * wide : wide;
}

template <class Total, Terms Kind, class T>
Total sum_contiguous(const T* in, int64_t length) {
  // The compiler may not reorder a floating-point sum, so it needs separate totals to vectorise.
  constexpr int accumulators = 2 * lanes<double>;
  Total total = 0;
  int64_t i = 0;
  if (length >= accumulators) {
    Total totals[accumulators] = {};
    for (; i + accumulators <= length; i += accumulators) {
      for (int j = 0; j < accumulators; ++j) totals[j] += term<Total, Kind>(in[i + j]);
    }
    for (const Total part : totals) total += part;
  }
  for (; i < length; ++i) total += term<Total, Kind>(in[i]);
  return total;
}

/// Cuts the reduction axis into `parts` and sums each, giving [outer, parts, inner]. If there is
/// one part, the sums are final, so the root and the divisor of `k` are applied.
template <class Total, Terms Kind, class T, class Out>
void sum_parts(const Sum& k, const T* in, AxisView axis, int64_t parts, Out* out) {
  const int64_t inner = axis.inner;
  const auto finish = [&](Total* totals, int64_t width) {
    if constexpr (is_real<Total>) {
      if (parts > 1) return;
      for (int64_t x = 0; k.root_of_squares && x < width; ++x) totals[x] = std::sqrt(totals[x]);
      for (int64_t x = 0; k.divisor != 1 && x < width; ++x) totals[x] /= k.divisor;
    }
  };
  const auto sum_tile = [&](int64_t i, int64_t first, int64_t width) {
    // With one part, this spares each of many short sums its divisions.
    const int64_t outer = parts == 1 ? i : i / parts;
    const Range part = parts == 1 ? Range{0, axis.length} : nth_part(axis.length, parts, i % parts);
    const T* row = in + (outer * axis.length + part.begin) * inner + first;
    if (inner == 1) {
      Total total = sum_contiguous<Total, Kind>(row, part.size());
      finish(&total, 1);
      out[i] = static_cast<Out>(total);
      return;
    }
    Total totals[tile_width];
    std::fill_n(totals, width, 0);
    for (int64_t j = 0; j < part.size(); ++j, row += inner) {
      for (int64_t x = 0; x < width; ++x) totals[x] += term<Total, Kind>(row[x]);
    }
    finish(totals, width);
    for (int64_t x = 0; x < width; ++x) out[i * inner + first + x] = static_cast<Out>(totals[x]);
  };
  each_tile({axis.outer * parts, axis.length / parts, inner}, ns_per_summed_element, sum_tile);
}

template <bool Largest, class T>
void arg_extreme(const ArgExtreme& k) {
  const int64_t length = k.axis.length, inner = k.axis.inner;
  each_tile(k.axis, ns_per_compared_element, [&](int64_t outer, int64_t first, int64_t width) {
    const T* row = as<T>(k.in) + outer * length * inner + first;
    int64_t* __restrict indices = k.out + outer * inner + first;
    if (inner == 1) {
      int64_t best_index = 0;
      T best = *row;
      for (int64_t j = 1; j < length; ++j) {
        if (!beats<Largest>(row[j], best)) continue;
        best = row[j];
        best_index = j;
      }
      *indices = best_index;
      return;
    }
    T best[tile_width];
    std::copy_n(row, width, best);
    std::fill_n(indices, width, 0);
    for (int64_t j = 1; j < length; ++j) {
      row += inner;
      for (int64_t x = 0; x < width; ++x) {
        const bool is_better = beats<Largest>(row[x], best[x]);
        indices[x] = is_better ? j : indices[x];
        best[x] = is_better ? row[x] : best[x];
      }
    }
  });
}

template <class T, Terms Kind>
void sum(const Sum& k) {
  using Total = std::conditional_t<is_real<T>, double, std::uint64_t>;
  auto* out = as<std::conditional_t<is_real<T>, T, std::uint64_t>>(k.out);
  // The parts depend on the shape alone, so the result does not depend on the number of threads.
  constexpr int64_t target_tasks = 64, min_task_elements = 1 << 15;
  const AxisView& axis = k.axis;
  const int64_t tiles = axis.outer * ceil_div(axis.inner, tile_width);
  const int64_t tile_size = axis.length * std::min(axis.inner, tile_width);
  const int64_t parts = std::min(target_tasks / tiles, tile_size / min_task_elements);
  if (parts <= 1) return sum_parts<Total, Kind>(k, as<T>(k.in), axis, 1, out);
  const Scratch<Total> partial(axis.outer * parts * axis.inner);
  sum_parts<Total, Kind, T, Total>(k, as<T>(k.in), axis, parts, partial);
  sum_parts<Total, Terms::elements, Total>(k, partial, {axis.outer, parts, axis.inner}, 1, out);
}

}  // namespace

void run(const Sum& k) {
  with_arithmetic(k.dtype, [&]<class T>(T) {
    if constexpr (is_real<T>) {
      if (k.root_of_squares) return sum<T, Terms::squares>(k);
    }
    sum<T, Terms::elements>(k);
  });
}

void run(const ArgExtreme& k) {
  with_arithmetic(k.dtype, [&]<class T>(T) {
    k.largest ? arg_extreme</*Largest=*/true, T>(k) : arg_extreme</*Largest=*/false, T>(k);
  });
}

}  // namespace pullback::cpu
