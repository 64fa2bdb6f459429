// Softmax and its gradient. A tile of the array is read two or three times while it is in cache.
#include "core/kernels/softmax.h"

#include "backends/cpu/common/summing.h"
#include "backends/cpu/common/vector_math.h"

namespace pullback::cpu {
namespace {

constexpr double ns_per_vector_visit = 2;

// A tile holds whole slices along the axis, and is a `Row` or a `Strip`. Both have these members:
//
//   each(body)             calls body(offset, count, column) for each vector of `count` elements
//   maxima(results, term)  finds each slice's largest term(offset, count, column), ignoring NaN
//   sums(results, term)    likewise, their sum
//   columns()              the number of results: `results[column]` lines up with those vectors
//   next()                 the offset from this tile to the next
//
// Bodies capture by value and are copied into the loops, where stores cannot alias them.

template <class T>
constexpr T minus_infinity = -std::numeric_limits<T>::infinity();

/// One slice along the last axis.
template <class T>
struct Row {
  int64_t first, length;

  int64_t columns() const { return 1; }
  int64_t next() const { return length; }
  template <class Body>
  void each(const Body& body) const {
    parallel_for(length, ns_per_element, [&](int64_t from, int64_t to) { visit(from, to, body); });
  }
  template <class Term>
  void maxima(Vec<T>* result, const Term& term) const {
    const auto larger = [](Vec<T> a, Vec<T> b) { return vector_max(b, a); };
    const Vec<T> largest = reduce(broadcast(minus_infinity<T>), term, larger);
    *result = fold_lanes(largest, larger);
  }
  template <class Term>
  void sums(Vec<T>* result, const Term& term) const {
    const auto wide_term = [=](auto... where) { return Wide<T>::of(term(where...)); };
    *result = broadcast(static_cast<T>(reduce(Wide<T>{}, wide_term, std::plus()).sum()));
  }

 private:
  static constexpr double ns_per_element = ns_per_vector_visit / lanes<T>;

  template <class Body>
  [[gnu::flatten]] void visit(int64_t from, int64_t to, const Body body) const {
    const int64_t end = first + to;
    int64_t at = first + from;
    for (; at + lanes<T> <= end; at += lanes<T>) body(at, lanes<T>, 0);
    if (at < end) body(at, end - at, 0);
  }
  template <class State, class Term, class Combine>
  State reduce(const State& identity, const Term& term, const Combine& combine) const {
    const auto part = [&](int64_t from, int64_t to) __attribute__((flatten)) {
      State state = identity;
      visit(from, to, [=, &state](auto... where) { state = combine(state, term(where...)); });
      return state;
    };
    return parallel_reduce(length, ns_per_element, part, combine);
  }
};

/// Memory streams at full speed only in runs of about a page.
constexpr int strip_bytes = 4096, max_columns = strip_bytes / vector_bytes;

/// `width` slices side by side, which fill at most `max_columns` vectors.
template <class T>
struct Strip {
  int64_t first, length, stride, width;

  int64_t columns() const { return ceil_div(width, lanes<T>); }
  int64_t next() const { return width; }
  template <class Body>
  void each(const Body& body) const {
    parallel_for(length, ns_per_row(), [&](int64_t from, int64_t to) { visit(from, to, body); });
  }
  template <class Term>
  void maxima(Vec<T>* results, const Term& term) const {
    const auto larger = [](Vec<T> a, Vec<T> b) { return vector_max(b, a); };
    const auto largest = reduce(broadcast(minus_infinity<T>), term, larger);
    std::copy(largest.begin(), largest.end(), results);
  }
  template <class Term>
  void sums(Vec<T>* results, const Term& term) const {
    const auto wide_term = [=](auto... where) { return Wide<T>::of(term(where...)); };
    for (const Wide<T>& sum : reduce(Wide<T>{}, wide_term, std::plus())) *results++ = sum.rounded();
  }

 private:
  double ns_per_row() const { return ns_per_vector_visit * static_cast<double>(columns()); }

  template <class Body>
  [[gnu::flatten]] void visit(int64_t from, int64_t to, const Body body) const {
    const int64_t whole = width / lanes<T>, rest = width % lanes<T>;
    for (int64_t row = first + from * stride; row < first + to * stride; row += stride) {
      for (int64_t i = 0; i < whole; ++i) body(row + i * lanes<T>, lanes<T>, i);
      if (rest > 0) body(row + whole * lanes<T>, rest, whole);
    }
  }
  template <class State, class Term, class Combine>
  std::vector<State> reduce(const State& identity, const Term& term, const Combine& combine) const {
    const auto part = [&](int64_t from, int64_t to) {
      std::vector<State> states(columns(), identity);
      visit(from, to, [=, state = states.data()](int64_t at, int64_t count, int64_t column) {
        state[column] = combine(state[column], term(at, count, column));
      });
      return states;
    };
    return parallel_reduce(length, ns_per_row(), part, [&](auto a, const auto& b) {
      std::transform(a.begin(), a.end(), b.begin(), a.begin(), combine);
      return a;
    });
  }
};

template <class T, class Tile>
[[gnu::noinline]] void compute(const Softmax& k, const Tile& tile) {
  const T* const x = as<T>(k.x);
  T* const out = as<T>(k.out);
  const bool logarithm = k.logarithm;
  Vec<T> maxima[max_columns], sums[max_columns];
  const Vec<T>*const maximum = maxima, *const sum = sums;
  const auto input = [=](int64_t at, int64_t count, int64_t) {
    return load_padded(x + at, count, minus_infinity<T>);
  };
  tile.maxima(maxima, input);
  tile.sums(sums, [=, ahead = tile.next()](int64_t at, int64_t count, int64_t column) {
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
[[gnu::noinline]] void compute(const SoftmaxGrad& k, const Tile& tile) {
  const T *const g = as<T>(k.g), *const y = as<T>(k.y);
  T* const out = as<T>(k.out);
  const bool logarithm = k.logarithm;
  Vec<T> sums[max_columns];
  tile.sums(sums, [=](int64_t at, int64_t count, int64_t) {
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

template <class Kernel>
void compute_tiles(const Kernel& k) {
  with_float(k.dtype, [&]<class T>(T) {
    const int64_t length = k.axis.length, inner = k.axis.inner;
    const auto ns_for = [](int64_t vectors) {
      constexpr double ns_per_tile = 30, passes = 3;
      return ns_per_tile + passes * ns_per_vector_visit * static_cast<double>(vectors);
    };
    if (inner == 1) {
      return parallel_batch(k.axis.outer, ns_for(ceil_div(length, lanes<T>)), [&](int64_t i, int) {
        compute<T>(k, Row<T>{i * length, length});
      });
    }
    const int64_t width = std::min<int64_t>(inner, max_columns * lanes<T>);
    const int64_t strips = ceil_div(inner, width), vectors = length * ceil_div(width, lanes<T>);
    parallel_batch(k.axis.outer * strips, ns_for(vectors), [&](int64_t i, int) {
      const int64_t left = i % strips * width, first = i / strips * length * inner + left;
      compute<T>(k, Strip<T>{first, length, inner, std::min(width, inner - left)});
    });
  });
}

}  // namespace

void run(const Softmax& k) { compute_tiles(k); }
void run(const SoftmaxGrad& k) { compute_tiles(k); }

}  // namespace pullback::cpu
