// Cuts [outer, length, inner] into tiles for kernels that reduce along the axis and then rescale
// it. A tile is read two or three times while it is in the cache.
#pragma once

#include "backends/cpu/common/summing.h"

namespace pullback::cpu {

inline constexpr double ns_per_vector_visit = 2;

// A tile holds whole slices along the axis, and is a `Row` or a `Strip`. Both have these members:
//
//   each(body)             calls body(offset, count, column) for each vector of `count` elements
//   maxima(results, term)  finds each slice's largest term(offset, count, column), ignoring NaN
//   sums(results, term)    likewise their sum, for a term that is a `Wide` or a pair of them
//   columns()              the number of results: `results[column]` lines up with those vectors
//   next()                 the offset from this tile to the next
//   ahead()                the offset to a vector that a pass will soon reach, for prefetching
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
  int64_t ahead() const { return 16 * cache_line_bytes / sizeof(T); }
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
  template <class Sum, class Term>
  void sums(Sum* result, const Term& term) const {
    *result = reduce(Sum{}, term, std::plus()).across_lanes();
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
inline constexpr int strip_bytes = 4096, max_columns = strip_bytes / vector_bytes;

/// `width` slices side by side, which fill at most `max_columns` vectors.
template <class T>
struct Strip {
  int64_t first, length, stride, width;

  int64_t columns() const { return ceil_div(width, lanes<T>); }
  int64_t next() const { return width; }
  int64_t ahead() const { return stride; }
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
  template <class Sum, class Term>
  void sums(Sum* results, const Term& term) const {
    std::ranges::copy(reduce(Sum{}, term, std::plus()), results);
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

/// Calls `body(tile)` for each tile, on all threads.
template <class T, class Body>
void each_tile_of(AxisView axis, const Body& body) {
  const int64_t length = axis.length, inner = axis.inner;
  const auto ns_for = [](int64_t vectors) {
    constexpr double ns_per_tile = 30, passes = 3;
    return ns_per_tile + passes * ns_per_vector_visit * static_cast<double>(vectors);
  };
  if (inner == 1) {
    return parallel_batch(axis.outer, ns_for(ceil_div(length, lanes<T>)), [&](int64_t i, int) {
      body(Row<T>{i * length, length});
    });
  }
  const int64_t width = std::min<int64_t>(inner, max_columns * lanes<T>);
  const int64_t strips = ceil_div(inner, width), vectors = length * ceil_div(width, lanes<T>);
  parallel_batch(axis.outer * strips, ns_for(vectors), [&](int64_t i, int) {
    const int64_t left = i % strips * width, first = i / strips * length * inner + left;
    body(Strip<T>{first, length, inner, std::min(width, inner - left)});
  });
}

/// Calls `body(axis, a, b, out)` on the arrays as they are or, if their slices are too short to
/// fill vectors, on transposed copies in which the slices lie side by side. `b` may be null.
template <class T, class Body>
void with_full_vectors(AxisView axis, const T* a, const T* b, T* out, const Body& body) {
  constexpr int64_t max_short_row = 4 * lanes<T>;  // Longer ones repay summing across the lanes.
  const int64_t rows = axis.outer, row = axis.length * axis.inner;
  if (axis.inner >= lanes<T> || row > max_short_row * axis.inner || rows < lanes<T>)
    return body(axis, a, b, out);
  // `out` is free until the end, so it holds the copy of `a`.
  const Scratch<T> b_copy(b != nullptr ? rows * row : 0), result(rows * row);
  parallel_transpose(a, row, out, rows, rows, row);
  if (b != nullptr) parallel_transpose<T>(b, row, b_copy, rows, rows, row);
  body(AxisView{1, axis.length, axis.inner * rows}, out, b != nullptr ? b_copy : b, result);
  parallel_transpose<T>(result, rows, out, row, row, rows);
}

/// Calls `body(tile, a, b, out)` for each tile of those arrays, on all threads.
template <class T, class Body>
void each_axis_tile(AxisView given, const T* first, const T* second, T* result, const Body& body) {
  with_full_vectors(given, first, second, result,
                    [&](AxisView axis, const T* a, const T* b, T* out) {
                      each_tile_of<T>(axis, [&](const auto& tile) { body(tile, a, b, out); });
                    });
}

}  // namespace pullback::cpu
