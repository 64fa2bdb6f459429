// Gather, scatter-add and searches of index arrays. A scatter is split among threads by outer index
// and by column, so no two threads share a destination and each sum is taken in index order.
#include "core/kernels/indexing.h"
#include "backends/cpu/common/vector.h"

namespace pullback::cpu {
namespace {

/// A negative position counts from the end.
PULLBACK_INLINE int64_t wrap(int64_t position, int64_t length) {
  return position < 0 ? position + length : position;
}

/// Calls `body(offset in the indexed array, offset in the gathered array)` for some `entries` of
/// the positions of one outer index, and for the inner indices `columns`.
template <class Index, class Body>
void each_position(const AxisView& axis, const Positions& positions, int64_t outer, Range entries,
                   Range columns, const Body& body) {
  const int64_t length = axis.length, inner = axis.inner, stride = positions.stride;
  const Index* list = as<Index>(positions.data) + outer * positions.outer_stride;
  const int64_t indexed = outer * length * inner, gathered = outer * positions.count * inner;
  if (inner == 1) {
    _Pragma("GCC unroll 4") for (int64_t j = entries.begin; j < entries.end; ++j) {
      body(indexed + wrap(list[j * stride], length), gathered + j);
    }
    return;
  }
  const int64_t inner_stride = positions.inner_stride;
  for (int64_t j = entries.begin; j < entries.end; ++j) {
    if (inner_stride == 0) {
      const int64_t row = indexed + wrap(list[j * stride], length) * inner;
      for (int64_t i = columns.begin; i < columns.end; ++i) body(row + i, gathered + j * inner + i);
    } else {
      for (int64_t i = columns.begin; i < columns.end; ++i) {
        const int64_t row = indexed + wrap(list[j * stride + i * inner_stride], length) * inner;
        body(row + i, gathered + j * inner + i);
      }
    }
  }
}

template <class T, class Index>
void gather(const Gather& k) {
  constexpr double ns_per_position = 1, ns_per_element = 0.5;
  const int64_t count = k.positions.count, inner = k.axis.inner;
  const double ns_per_row = ns_per_position + ns_per_element * static_cast<double>(inner);
  parallel_for(k.axis.outer * count, ns_per_row, [&](int64_t begin, int64_t end) {
    const T* in = as<T>(k.in);
    T* out = as<T>(k.out);
    for (int64_t outer = begin / count; outer * count < end; ++outer) {
      const Range entries{std::max<int64_t>(begin - outer * count, 0),
                          std::min(end - outer * count, count)};
      each_position<Index>(k.axis, k.positions, outer, entries, {0, inner},
                           [=](int64_t from, int64_t to) { out[to] = in[from]; });
    }
  });
}

/// Up to this many terms, a float32 sum is off by at most a part in 10^5. Past 2^24 it would stop
/// growing altogether.
constexpr int64_t max_float32_terms = 256;

/// Whether most of the result stays 0, so that only the indexed sums are worth visiting.
bool is_sparse(const ScatterAdd& k) { return 2 * k.positions.count < k.axis.length; }

/// Adds to some columns of one outer index in float64, and rounds once.
template <class Index>
void scatter_in_float64(const ScatterAdd& k, int64_t outer, Range columns) {
  const int64_t length = k.axis.length, inner = k.axis.inner, count = k.positions.count;
  const Scratch<double> scratch(length * columns.size());
  double* sums = scratch;
  const float* in = as<float>(k.in) + outer * count * inner + columns.begin;
  float* out = as<float>(k.out) + outer * length * inner + columns.begin;
  const Positions& p = k.positions;
  const Index* list = as<Index>(p.data) + outer * p.outer_stride + columns.begin * p.inner_stride;
  // Calls `body(float64 sum, element of the result, term)` for each term.
  const auto each_term = [=, width = columns.size()](const auto& body) {
    if (inner == 1 && p.stride == 1) {
      constexpr int64_t line = cache_line_bytes / sizeof(float), ahead = 16 * line;
      for (int64_t first = 0; first < count; first += line) {
        __builtin_prefetch(list + first + ahead);
        __builtin_prefetch(in + first + ahead);
        __builtin_prefetch(out + first, 0, l2_cache);
        for (int64_t j = first; j < std::min(first + line, count); ++j) {
          const int64_t row = wrap(list[j], length);
          body(sums[row], out[row], in[j]);
        }
      }
      return;
    }
    for (int64_t j = 0; j < count; ++j) {
      const int64_t common_row = wrap(list[j * p.stride], length);
      for (int64_t i = 0; p.inner_stride == 0 && i < width; ++i) {
        body(sums[common_row * width + i], out[common_row * inner + i], in[j * inner + i]);
      }
      for (int64_t i = 0; p.inner_stride != 0 && i < width; ++i) {
        const int64_t row = wrap(list[j * p.stride + i * p.inner_stride], length);
        body(sums[row * width + i], out[row * inner + i], in[j * inner + i]);
      }
    }
  };
  const auto add = [](double& sum, float&, float term) { sum += term; };
  if (is_sparse(k)) {
    each_term([](double& sum, float&, float) { sum = 0; });
    each_term(add);
    each_term([](double& sum, float& result, float) { result = static_cast<float>(sum); });
    return;
  }
  std::fill_n(sums, length * columns.size(), 0.0);
  each_term(add);
  if (columns.size() == inner) return void(std::copy_n(sums, length * inner, out));
  for (int64_t row = 0; row < length; ++row) {
    std::copy_n(sums + row * columns.size(), columns.size(), out + row * inner);
  }
}

template <class T, class Index>
void scatter_add(const ScatterAdd& k) {
  constexpr double ns_per_term = 1, ns_per_cleared_element = 0.1;
  // This many columns span two cache lines in float32. A thread takes no fewer, to limit false
  // sharing, and the float64 path takes no more at a time, to bound its memory.
  constexpr int64_t strip = 32;
  const int64_t length = k.axis.length, inner = k.axis.inner, count = k.positions.count;
  const double ns_per_outer = inner * (ns_per_term * count + ns_per_cleared_element * length);
  const bool needs_float64 = k.dtype == DType::float32 && k.max_terms > max_float32_terms;
  const T* in = as<T>(k.in);
  T* out = as<T>(k.out);
  parallel_batch(k.axis.outer, ns_per_outer, [&](int64_t outer, int threads) {
    if (!needs_float64 || is_sparse(k)) parallel_zero(out + outer * length * inner, length * inner);
    if (needs_float64) {
      const int64_t strips = ceil_div(inner, strip);
      return parallel_each(strips, ns_per_outer / static_cast<double>(strips), [&](int64_t i) {
        scatter_in_float64<Index>(k, outer, {i * strip, std::min((i + 1) * strip, inner)});
      });
    }
    const int64_t parts = std::clamp<int64_t>(inner / strip, 1, threads);
    parallel_each(parts, ns_per_outer, [&](int64_t i) {
      each_position<Index>(k.axis, k.positions, outer, {0, count}, nth_part(inner, parts, i),
                           [=](int64_t to, int64_t from) { out[to] += in[from]; });
    });
  });
}

}  // namespace

void run(const Gather& k) {
  with_unsigned_of_size(k.item_size, [&]<class T>(T) {
    with_index(k.positions.dtype, [&]<class Index>(Index) { gather<T, Index>(k); });
  });
}

void run(const ScatterAdd& k) {
  with_float(k.dtype, [&]<class T>(T) {
    with_index(k.positions.dtype, [&]<class Index>(Index) { scatter_add<T, Index>(k); });
  });
}

// Nearly always all is in range, which a vectorised pass for the extremes shows quickly.
void run(const FindOutOfRange& k) {
  with_index(k.dtype, [&]<class Index>(Index) {
    const Index *in = as<Index>(k.in), *end = in + k.size;
    Index lowest = *in, highest = *in;
    for (const Index* i = in; i < end; ++i) {
      lowest = std::min(lowest, *i);
      highest = std::max(highest, *i);
    }
    const auto outside = [&](Index i) { return i < k.low || i > k.high; };
    *k.host_offset = outside(lowest) || outside(highest) ? std::find_if(in, end, outside) - in : -1;
  });
}

void run(const Nonzero& k) {
  int64_t* next = k.out;
  for (int64_t i = 0; i < k.size; ++i) {
    if (k.in[i]) *next++ = i;
  }
}

}  // namespace pullback::cpu
