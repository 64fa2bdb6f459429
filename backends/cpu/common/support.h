// What all CPU kernels share: scratch memory, ways to split work among threads, and transposes.
//
// Constants named `ns_per_...` are rough costs in nanoseconds on one core. From them `parallel_for`
// decides whether to use threads and how to cut the work. A poor estimate costs only speed.
#pragma once

#include <algorithm>

#include "core/backend.h"
#include "core/elements.h"
#include "core/parallel.h"
#include "pullback/array.h"

namespace pullback::cpu {

using namespace kernel;

inline constexpr int64_t cache_line_bytes = 64;
inline constexpr double ns_per_filled_byte = 0.05, ns_per_copied_element = 0.3;

enum class WriteMode { overwrite, add };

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
      : array_(Array::empty({std::max(count, min_count), sizeof(T)}, DType::boolean)) {}
  operator T*() const { return static_cast<T*>(const_cast<void*>(array_.data())); }

 private:
  /// An Array of up to 16 bytes is stored inline, where it is not aligned for vectors.
  static constexpr int64_t min_count = 17;
  Array array_;
};

/// Calls `body(item, threads)` for each item of a batch. As long as there is an item for every
/// thread, items run side by side and `threads` is 1. The items that are left over run one after
/// another, and each should split its work among `threads`. That split must not change any result.
template <class Body>
void parallel_batch(int64_t batch, double ns_per_item, const Body& body) {
  // With this many items per thread, an uneven last round wastes too little to matter.
  constexpr int64_t many_items = 8;
  const int threads = get_num_threads();
  const auto busy_threads = static_cast<double>(std::min<int64_t>(batch, threads));
  const bool too_cheap_to_split = ns_per_item < serial_nanoseconds * busy_threads;
  const int64_t left_over =
      batch >= many_items * threads || too_cheap_to_split ? 0 : batch % threads;
  parallel_each(batch - left_over, ns_per_item, [&](int64_t item) { body(item, 1); });
  for (int64_t item = batch - left_over; item < batch; ++item) body(item, threads);
}

/// Part `i` of [0, count) in `parts` nearly equal parts.
inline Range nth_part(int64_t count, int64_t parts, int64_t i) {
  const auto start = [&](int64_t k) { return count / parts * k + std::min(k, count % parts); };
  return {start(i), start(i + 1)};
}

/// to[c * to_stride + r] = from[r * from_stride + c], for elements of 4 or 8 bytes.
void transpose_bytes(int64_t item_size, const void* from, int64_t from_stride, void* to,
                     int64_t to_stride, int64_t rows, int64_t columns);
template <class T>
void transpose(const T* from, int64_t from_stride, T* to, int64_t to_stride, int64_t rows,
               int64_t columns) {
  transpose_bytes(sizeof(T), from, from_stride, to, to_stride, rows, columns);
}

/// `transpose` on all threads, each of which takes some strips across the longer side.
template <class T>
void parallel_transpose(const T* from, int64_t from_stride, T* to, int64_t to_stride, int64_t rows,
                        int64_t columns) {
  constexpr int64_t strip = 64;  // This is a whole number of vectors and of cache lines.
  const int64_t longer = std::max(rows, columns), shorter = std::min(rows, columns);
  const double ns_per_strip = ns_per_copied_element * strip * static_cast<double>(shorter);
  parallel_for(ceil_div(longer, strip), ns_per_strip, [&](int64_t begin, int64_t end) {
    const int64_t first = begin * strip, count = std::min(end * strip, longer) - first;
    if (rows > columns) {
      transpose(from + first * from_stride, from_stride, to + first, to_stride, count, columns);
    } else {
      transpose(from + first, from_stride, to + first * to_stride, to_stride, rows, count);
    }
  });
}

template <class T>
void parallel_zero(T* data, int64_t count) {
  parallel_for(count, ns_per_filled_byte * sizeof(T),
               [&](int64_t begin, int64_t end) { std::fill(data + begin, data + end, T{}); });
}

template <int Value>
using Int = std::integral_constant<int, Value>;

/// Calls `body(Int<min(count, Max)>{})`, which turns a positive count into a compile-time constant.
template <int Max, class Body>
void with_count(int64_t count, const Body& body) {
  if constexpr (Max > 1) {
    if (count < Max) return with_count<Max - 1>(count, body);
  }
  body(Int<Max>{});
}

}  // namespace pullback::cpu
