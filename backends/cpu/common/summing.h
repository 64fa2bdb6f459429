// Long sums: in float64 whatever the elements' type, and on all threads in a fixed order.
#pragma once

#include <functional>
#include <vector>

#include "backends/cpu/common/vector.h"

namespace pullback::cpu {

/// Loads at most `count` elements, with `padding` in any further lanes.
template <class T>
PULLBACK_INLINE Vec<T> load_padded(const T* from, int64_t count, T padding) {
  if (count >= lanes<T>) return load(from);
  Vec<SameSizeInt<T>> lane{};
  for (int i = 0; i < lanes<T>; ++i) lane[i] = i;
  return lane < static_cast<SameSizeInt<T>>(count) ? load(from, count) : broadcast(padding);
}

/// Combines all the lanes of v, and gives the result in each of them.
template <class V, class Combine, int Distance = lanes<ElementOf<V>> / 2>
PULLBACK_INLINE V fold_lanes(V v, const Combine& combine) {
  v = combine(v, shuffle(v, v, [](int i) { return i ^ Distance; }));
  if constexpr (Distance > 1) v = fold_lanes<V, Combine, Distance / 2>(v, combine);
  return v;
}

/// The lanes of a `Vec<T>` in float64, which for float32 takes two registers.
template <class T>
struct Wide {
  static constexpr int width = lanes<double>, parts = lanes<T> / width;
  Vec<double> part[parts];

  PULLBACK_INLINE static Wide all(double value) {
    return make([&](int) { return broadcast(value); });
  }
  PULLBACK_INLINE static Wide of(Vec<T> v) {
    return bits_as<Wide>(__builtin_convertvector(v, Vec<double, lanes<T>>));
  }
  PULLBACK_INLINE Vec<T> rounded() const {
    return __builtin_convertvector(bits_as<Vec<double, lanes<T>>>(*this), Vec<T>);
  }

  PULLBACK_INLINE double lane(int64_t i) const { return part[i / width][i % width]; }
  PULLBACK_INLINE void set(int64_t i, double value) { part[i / width][i % width] = value; }
  PULLBACK_INLINE double sum() const {
    const Vec<double> both = parts == 1 ? part[0] : part[0] + part[parts - 1];
    return fold_lanes(both, std::plus())[0];
  }
  /// That sum in every lane.
  PULLBACK_INLINE Wide across_lanes() const { return all(sum()); }

  PULLBACK_INLINE Wide operator+(const Wide& b) const {
    return make([&](int i) { return part[i] + b.part[i]; });
  }
  PULLBACK_INLINE Wide operator-(const Wide& b) const {
    return make([&](int i) { return part[i] - b.part[i]; });
  }
  PULLBACK_INLINE Wide operator*(const Wide& b) const {
    return make([&](int i) { return part[i] * b.part[i]; });
  }

 private:
  template <class GetPart>
  PULLBACK_INLINE static Wide make(const GetPart& get) {
    Wide result;
    for (int i = 0; i < parts; ++i) result.part[i] = get(i);
    return result;
  }
};

/// `body(0, count)`, or if the work is worth sharing, `body(begin, end)` for some parts of that
/// range, combined from first to last. The parts do not depend on the number of threads.
template <class Body, class Combine = std::plus<>>
auto parallel_reduce(int64_t count, double ns_per_item, const Body& body,
                     const Combine& combine = {}) {
  const double ns = ns_per_item * static_cast<double>(count);
  if (ns < serial_nanoseconds) return body(int64_t{0}, count);
  // More parts balance the load better, but one thread has to combine them.
  constexpr double min_part_nanoseconds = 10'000, max_parts = 64;
  const int64_t parts =
      std::min(count, static_cast<int64_t>(std::min(ns / min_part_nanoseconds, max_parts)));
  std::vector<decltype(body(count, count))> results(parts);
  parallel_each(parts, ns / static_cast<double>(parts), [&](int64_t i) {
    const Range part = nth_part(count, parts, i);
    results[i] = body(part.begin, part.end);
  });
  auto total = results[0];
  for (int64_t i = 1; i < parts; ++i) total = combine(total, results[i]);
  return total;
}

}  // namespace pullback::cpu
