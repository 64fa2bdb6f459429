// Matrix transposes, which every change of layout comes down to.
#include "backends/cpu/common/vector.h"

namespace pullback::cpu {
namespace {

/// At most one vector each way.
template <class T>
PULLBACK_INLINE void transpose_square(const T* from, int64_t from_stride, T* to, int64_t to_stride,
                                      int64_t rows, int64_t columns) {
  Vec<T> v[lanes<T>];
  PULLBACK_UNROLL
  for (int i = 0; i < lanes<T>; ++i, from += from_stride)
    v[i] = i >= rows ? Vec<T>{} : columns >= lanes<T> ? load_once(from) : load(from, columns);
  transpose<T>(v);
  PULLBACK_UNROLL
  for (int i = 0; i < lanes<T>; ++i, to += to_stride) {
    if (i < columns) store(to, v[i], rows);
  }
}

/// A transpose between planes, which lie far apart, and the same elements interleaved. It follows
/// one vector's worth of planes for a long run, because more streams would evict each other.
template <class T, bool ToPlanes>
struct Planes {
  static constexpr int64_t narrow = 128, long_run = 512;

  void transpose(int64_t planes, int64_t length) const {
    const int64_t band = pitch() <= narrow ? long_run : narrow;
    for (int64_t first = 0; first < length; first += band) {
      const int64_t end = std::min(first + band, length);
      for (int64_t plane = 0; plane < planes; plane += lanes<T>) {
        const int64_t count = planes - plane,
                      whole = count < lanes<T> ? first : end - (end - first) % lanes<T>;
        squares(plane, {first, whole},
                count > lanes<T> ? (plane + lanes<T>)*stride() + first : end);
        for (int64_t i = whole; i < end; i += lanes<T>) edge(plane, i, count, end - i);
      }
    }
  }

  int64_t stride() const { return ToPlanes ? to_stride : from_stride; }
  int64_t pitch() const { return ToPlanes ? from_stride : to_stride; }

  PULLBACK_INLINE void square(int64_t plane, int64_t i, int64_t planes, int64_t length) const {
    const int64_t r = ToPlanes ? i : plane, c = ToPlanes ? plane : i;
    transpose_square(from + r * from_stride + c, from_stride, to + c * to_stride + r, to_stride,
                     ToPlanes ? length : planes, ToPlanes ? planes : length);
  }

  /// The processor is slow to pick up such streams, so this asks for what lies ahead: along the
  /// planes, into the run at offset `next`, and this run's share of the next interleaved band.
  [[gnu::noinline]] void squares(int64_t plane, Range run, int64_t next) const {
    const Planes self = *this;
    const int64_t ahead = std::min<int64_t>(run.size(), 256 / sizeof(T));
    const bool is_streamed = pitch() <= narrow && 2 * run.size() > long_run;
    const T* band = (ToPlanes ? from : to) + run.end * pitch() + plane * run.size();
    for (int64_t i = run.begin; i < run.end; i += lanes<T>) {
      if (self.stride() > long_run && i * sizeof(T) % 64 == 0) {
        const T* line = (ToPlanes ? self.to : self.from) + i + ahead +
                        (i + ahead < run.end ? plane * self.stride() : next - run.end);
        PULLBACK_UNROLL
        for (int p = 0; p < lanes<T>; ++p) __builtin_prefetch(line + p * self.stride());
      }
      if (is_streamed) prefetch<2>(band + (i - run.begin) * lanes<T>, lanes<T> * lanes<T>);
      self.square(plane, i, lanes<T>, lanes<T>);
    }
  }

  [[gnu::noinline]] void edge(int64_t plane, int64_t i, int64_t planes, int64_t length) const {
    square(plane, i, planes, length);
  }

  const T* from;
  int64_t from_stride;
  T* to;
  int64_t to_stride;
};

template <class T>
void transpose_words(const T* __restrict from, int64_t from_stride, T* __restrict to,
                     int64_t to_stride, int64_t rows, int64_t columns) {
  // With a few dense channels on one side, a square would be mostly empty.
  if (columns <= 4 && from_stride == columns) {
    return with_count<4>(columns, [&](auto width) {
      _Pragma("GCC ivdep") for (int64_t r = 0; r < rows; ++r) {
        for (int c = 0; c < width; ++c) to[c * to_stride + r] = from[r * width + c];
      }
    });
  }
  if (rows <= 4 && to_stride == rows) {
    return with_count<4>(rows, [&](auto height) {
      _Pragma("GCC ivdep") for (int64_t c = 0; c < columns; ++c) {
        for (int r = 0; r < height; ++r) to[c * height + r] = from[r * from_stride + c];
      }
    });
  }
  if (to_stride >= from_stride)
    return Planes<T, true>{from, from_stride, to, to_stride}.transpose(columns, rows);
  Planes<T, false>{from, from_stride, to, to_stride}.transpose(rows, columns);
}

}  // namespace

void transpose_bytes(int64_t item_size, const void* from, int64_t from_stride, void* to,
                     int64_t to_stride, int64_t rows, int64_t columns) {
  with_float(item_size == 4 ? DType::float32 : DType::float64, [&]<class T>(T) {
    transpose_words(as<T>(from), from_stride, as<T>(to), to_stride, rows, columns);
  });
}

}  // namespace pullback::cpu
