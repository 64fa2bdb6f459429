// Kernels that read or write at positions held in an array.
#include "core/kernels/indexing.h"
#include "backends/cpu/common/support.h"

namespace pullback::cpu {
namespace {

/// Calls `move(offset in the whole, offset in the picked)` for the picks `picked` of one outer
/// index and the inner indices `columns`.
template <class Index, class Move>
void each_pick(const AxisView& lanes, const Positions& positions, int64_t outer, Range picked,
               Range columns, const Move& move) {
  const int64_t length = lanes.length, inner = lanes.inner, stride = positions.stride;
  const Index* list = as<Index>(positions.data) + outer * positions.outer_stride;
  const int64_t whole = outer * length * inner, part = outer * positions.count * inner;
  const auto place = [&](int64_t position) { return position < 0 ? position + length : position; };
  if (inner == 1) {
    _Pragma("GCC unroll 4") for (int64_t j = picked.begin; j < picked.end; ++j) {
      move(whole + place(list[j * stride]), part + j);
    }
    return;
  }
  const int64_t step = positions.inner_stride;
  for (int64_t j = picked.begin; j < picked.end; ++j) {
    if (step == 0) {
      const int64_t row = whole + place(list[j * stride]) * inner;
      for (int64_t i = columns.begin; i < columns.end; ++i) move(row + i, part + j * inner + i);
    } else {
      for (int64_t i = columns.begin; i < columns.end; ++i) {
        move(whole + place(list[j * stride + i * step]) * inner + i, part + j * inner + i);
      }
    }
  }
}

/// Up to this many terms, a float32 sum is off by at most a part in 10^5. Past 2^24 it would stop
/// growing altogether.
constexpr int64_t most_float32_terms = 256;

/// Whether most of the result stays 0, so that only the sums that are picked are worth touching.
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
  const auto each_term = [=, width = columns.size()](const auto& body) {
    const auto place = [=](int64_t position) {
      return position < 0 ? position + length : position;
    };
    if (inner == 1 && p.stride == 1) {
      constexpr int64_t line = 16, ahead = 256;  // elements, which are fetched while these add
      for (int64_t first = 0; first < count; first += line) {
        __builtin_prefetch(list + first + ahead);
        __builtin_prefetch(in + first + ahead);
        __builtin_prefetch(out + first, 0, 2);
        for (int64_t j = first; j < std::min(first + line, count); ++j) {
          const int64_t row = place(list[j]);
          body(sums[row], out[row], in[j]);
        }
      }
      return;
    }
    for (int64_t j = 0; j < count; ++j) {
      const int64_t shared = place(list[j * p.stride]);
      for (int64_t i = 0; p.inner_stride == 0 && i < width; ++i) {
        body(sums[shared * width + i], out[shared * inner + i], in[j * inner + i]);
      }
      for (int64_t i = 0; p.inner_stride != 0 && i < width; ++i) {
        const int64_t row = place(list[j * p.stride + i * p.inner_stride]);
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

}  // namespace

void run(const Gather& k) {
  const int64_t count = k.positions.count, inner = k.axis.inner;
  parallel_for(
      k.axis.outer * count, 1 + 0.5 * static_cast<double>(inner), [&](int64_t begin, int64_t end) {
        with_word(k.item_size, [&]<class T>(T) {
          with_index(k.positions.dtype, [&]<class Index>(Index) {
            for (int64_t outer = begin / count; outer * count < end; ++outer) {
              const Range picked{std::max<int64_t>(begin - outer * count, 0),
                                 std::min(end - outer * count, count)};
              each_pick<Index>(k.axis, k.positions, outer, picked, {0, inner},
                               [in = as<T>(k.in), out = as<T>(k.out)](int64_t whole, int64_t part) {
                                 out[part] = in[whole];
                               });
            }
          });
        });
      });
}

// Tasks own whole lanes, so each destination is summed in the order of the picks.
void run(const ScatterAdd& k) {
  const int64_t length = k.axis.length, inner = k.axis.inner, count = k.positions.count;
  const double nanoseconds = inner * (count + 0.1 * length);
  const bool widens = k.dtype == DType::float32 && k.most_terms > most_float32_terms;
  with_float(k.dtype, [&]<class T>(T) {
    with_index(k.positions.dtype, [&]<class Index>(Index) {
      parallel_batch(k.axis.outer, nanoseconds, [&](int64_t outer, int ways) {
        if (!widens || is_sparse(k)) {
          parallel_zero(as<T>(k.out) + outer * length * inner, length * inner);
        }
        if (widens) {
          constexpr int64_t strip = 32;  // columns at a time, which bounds the float64 memory
          const int64_t strips = ceil_div(inner, strip);
          return parallel_each(strips, nanoseconds / static_cast<double>(strips), [&](int64_t i) {
            scatter_in_float64<Index>(k, outer, {i * strip, std::min((i + 1) * strip, inner)});
          });
        }
        const int64_t parts = std::clamp<int64_t>(inner / 32, 1, ways);
        parallel_each(parts, nanoseconds, [&](int64_t i) {
          each_pick<Index>(k.axis, k.positions, outer, {0, count}, nth_part(inner, parts, i),
                           [in = as<T>(k.in), out = as<T>(k.out)](int64_t whole, int64_t part) {
                             out[whole] += in[part];
                           });
        });
      });
    });
  });
}

void run(const FindOutside& k) {
  with_index(k.dtype, [&]<class Index>(Index) {
    const Index *in = as<Index>(k.in), *end = in + k.size;
    Index least = *in, most = *in;
    for (const Index* i = in; i < end; ++i) {
      least = std::min(least, *i);
      most = std::max(most, *i);
    }
    const auto outside = [&](Index i) { return i < k.low || i > k.high; };
    *k.host_offset = outside(least) || outside(most) ? std::find_if(in, end, outside) - in : -1;
  });
}

void run(const Nonzero& k) {
  int64_t* next = k.out;
  for (int64_t i = 0; i < k.size; ++i) {
    if (k.in[i]) *next++ = i;
  }
}

}  // namespace pullback::cpu
