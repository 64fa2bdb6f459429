// Softmax and its gradient.
#include "core/kernels/softmax.h"

#include "backends/cpu/common/axis_tiles.h"
#include "backends/cpu/common/vector_math.h"

namespace pullback::cpu {
namespace {

/// Each slice's sum of `term`, which is added up in float64.
template <class T, class Tile, class Term>
PULLBACK_INLINE void rounded_sums(const Tile& tile, Vec<T>* results, const Term& term) {
  Wide<T> sums[max_columns];
  tile.sums(sums, [=](auto... where) { return Wide<T>::of(term(where...)); });
  for (int64_t i = 0; i < tile.columns(); ++i) results[i] = sums[i].rounded();
}

template <class T, class Tile>
[[gnu::noinline]] void softmax(const Tile& tile, const T* x, T* out, bool logarithm) {
  Vec<T> maxima[max_columns], sums[max_columns];
  const Vec<T>*const maximum = maxima, *const sum = sums;
  const auto input = [=](int64_t at, int64_t count, int64_t) {
    return load_padded(x + at, count, minus_infinity<T>);
  };
  tile.maxima(maxima, input);
  rounded_sums<T>(tile, sums, [=, ahead = tile.next()](int64_t at, int64_t count, int64_t column) {
    prefetch<l2_cache>(x + at + ahead, 1);  // Memory would be idle during this pass.
    const Vec<T> exponential = vector_exp(input(at, count, column) - maximum[column]);
    if (!logarithm) store(out + at, exponential, count);
    return exponential;
  });
  if (logarithm) {
    for (int64_t i = 0; i < tile.columns(); ++i) sums[i] = vector_log(sums[i]);
    tile.each([=](int64_t at, int64_t count, int64_t column) {
      store(out + at, load(x + at, count) - maximum[column] - sum[column], count);
    });
  } else {
    tile.each([=](int64_t at, int64_t count, int64_t column) {
      store(out + at, load(out + at, count) / sum[column], count);
    });
  }
}

template <class T, class Tile>
[[gnu::noinline]] void gradient(const Tile& tile, const T* g, const T* y, T* out, bool logarithm) {
  Vec<T> sums[max_columns];
  rounded_sums<T>(tile, sums, [=, ahead = tile.ahead()](int64_t at, int64_t count, int64_t) {
    prefetch(g + at + ahead, 1);
    prefetch(y + at + ahead, 1);
    return logarithm ? load(g + at, count) : load(g + at, count) * load(y + at, count);
  });
  tile.each([=, sum = &sums[0]](int64_t at, int64_t count, int64_t column) {
    const Vec<T> cotangent = load(g + at, count), result = load(y + at, count);
    store(out + at,
          logarithm ? cotangent - vector_exp(result) * sum[column]
                    : result * (cotangent - sum[column]),
          count);
  });
}

}  // namespace

void run(const Softmax& k) {
  with_float(k.dtype, [&]<class T>(T) {
    each_axis_tile<T>(k.axis, as<T>(k.x), nullptr, as<T>(k.out),
                      [&](const auto& tile, const T* x, const T*, T* out) {
                        softmax(tile, x, out, k.logarithm);
                      });
  });
}

void run(const SoftmaxGrad& k) {
  with_float(k.dtype, [&]<class T>(T) {
    each_axis_tile(
        k.axis, as<T>(k.g), as<T>(k.y), as<T>(k.out),
        [&](const auto& tile, auto... arrays) { gradient(tile, arrays..., k.logarithm); });
  });
}

}  // namespace pullback::cpu
