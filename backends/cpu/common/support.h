// What the CPU kernels share.
#pragma once

#include <algorithm>

#include "core/backend.h"
#include "core/elements.h"
#include "core/parallel.h"
#include "pullback/array.h"

namespace pullback::cpu {

using namespace kernel;

template <class T>
const T* as(const void* data) {
  return static_cast<const T*>(data);
}
template <class T>
T* as(void* data) {
  return static_cast<T*>(data);
}

inline int64_t round_up(int64_t count, int64_t step) { return ceil_div(count, step) * step; }

/// Uninitialised working memory from the buffer cache, aligned for any vector.
template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t count)
      : array_(Array::empty({std::max<int64_t>(count, 17), sizeof(T)}, DType::boolean)) {}
  operator T*() const { return static_cast<T*>(const_cast<void*>(array_.data())); }

 private:
  Array array_;
};

/// Runs `body(item, ways)` for each item of a batch. While the items alone keep all threads busy,
/// each gets one thread and `ways` is 1. The rest run in turn, and each should split its work that
/// many ways. As this depends on the thread count, the split must not change any result.
template <class Body>
void parallel_batch(int64_t batch, double nanoseconds, const Body& body) {
  const int threads = get_num_threads();
  const bool is_small =
      nanoseconds < serial_nanoseconds * static_cast<double>(std::min<int64_t>(batch, threads));
  const int64_t whole = batch >= 8 * int64_t{threads} || is_small ? batch : batch - batch % threads;
  parallel_each(whole, nanoseconds, [&](int64_t item) { body(item, 1); });
  for (int64_t item = whole; item < batch; ++item) body(item, threads);
}

/// Part `i` of [0, count) in `parts` nearly equal parts.
inline Range nth_part(int64_t count, int64_t parts, int64_t i) {
  const auto edge = [&](int64_t k) { return count / parts * k + std::min(k, count % parts); };
  return {edge(i), edge(i + 1)};
}

/// to[c * to_stride + r] = from[r * from_stride + c], for elements of 4 or 8 bytes.
void transpose_bytes(int64_t item_size, const void* from, int64_t from_stride, void* to,
                     int64_t to_stride, int64_t rows, int64_t columns);
template <class T>
void transpose(const T* from, int64_t from_stride, T* to, int64_t to_stride, int64_t rows,
               int64_t columns) {
  transpose_bytes(sizeof(T), from, from_stride, to, to_stride, rows, columns);
}

/// The same on all threads.
template <class T>
void parallel_transpose(const T* from, int64_t from_stride, T* to, int64_t to_stride, int64_t rows,
                        int64_t columns) {
  constexpr int64_t side = 64;
  const double nanoseconds = 0.3 * side * static_cast<double>(std::min(rows, columns));
  parallel_for(
      ceil_div(std::max(rows, columns), side), nanoseconds, [&](int64_t begin, int64_t end) {
        const int64_t first = begin * side,
                      count = std::min(end * side, std::max(rows, columns)) - first;
        if (rows > columns) {
          transpose(from + first * from_stride, from_stride, to + first, to_stride, count, columns);
        } else {
          transpose(from + first, from_stride, to + first * to_stride, to_stride, rows, count);
        }
      });
}

template <class T>
void parallel_zero(T* data, int64_t count) {
  parallel_for(count, 0.05 * sizeof(T),
               [&](int64_t begin, int64_t end) { std::fill(data + begin, data + end, T{}); });
}

/// Calls `body` with `count`, which is from 1 to Most, as a compile-time constant.
template <int Most, class Body>
void with_count(int64_t count, const Body& body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_count<Most - 1>(count, body);
  }
  body(std::integral_constant<int, Most>{});
}

}  // namespace pullback::cpu
