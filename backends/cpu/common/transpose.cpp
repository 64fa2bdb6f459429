// Matrix transposes, which every change of layout comes down to. Squares of one vector each way are
// transposed in registers, in an order that suits the cache.
#include "backends/cpu/common/vector.h"

namespace pullback::cpu {
namespace {

/// `rows` and `columns` are cut off at the vector width.
template <class T>
PULLBACK_INLINE void transpose_square(const T* from, int64_t from_stride, T* to, int64_t to_stride,
                                      int64_t rows, int64_t columns) {
  Vec<T> v[lanes<T>];
  PULLBACK_UNROLL
  for (int i = 0; i < lanes<T>; ++i, from += from_stride) {
    v[i] = Vec<T>{};
    if (i < rows) v[i] = columns >= lanes<T> ? load_once(from) : load(from, columns);
  }
  transpose<T>(v);
  PULLBACK_UNROLL
  for (int i = 0; i < lanes<T>; ++i, to += to_stride) {
    if (i < columns) store(to, v[i], rows);
  }
}

enum class Towards { planar, interleaved };

/// A transpose between a planar array [planes, length], whose rows lie far apart, and an
/// interleaved one [length, planes]. It follows only one vector's worth of planes at a time, over a
/// band of their length, because more streams would evict each other from the cache.
template <class T, Towards Direction>
struct PlanarTranspose {
  static constexpr bool to_planar = Direction == Towards::planar;
  /// A band is revisited for each group of planes, so it is shorter where its pixels are wide.
  static constexpr int64_t max_narrow_pixel = 128, long_band = 512, short_band = 128;
  static constexpr int64_t prefetch_distance = 8 * cache_line_bytes / sizeof(T);

  void run(int64_t planes, int64_t length) const {
    const int64_t band = pixel_stride() <= max_narrow_pixel ? long_band : short_band;
    for (int64_t first = 0; first < length; first += band) {
      const int64_t end = std::min(first + band, length);
      for (int64_t plane = 0; plane < planes; plane += lanes<T>) {
        const int64_t remaining = planes - plane;
        const int64_t full_end = remaining < lanes<T> ? first : end - (end - first) % lanes<T>;
        const int64_t next_plane = plane + lanes<T>;
        const int64_t next_offset = next_plane < planes ? next_plane * plane_stride() + first : end;
        full_squares(plane, {first, full_end}, next_offset, /*is_last_band=*/end == length);
        for (int64_t i = full_end; i < end; i += lanes<T>)
          partial_square(plane, i, remaining, end - i);
      }
    }
  }

  int64_t plane_stride() const { return to_planar ? to_stride : from_stride; }
  int64_t pixel_stride() const { return to_planar ? from_stride : to_stride; }

  PULLBACK_INLINE void square(int64_t plane, int64_t i, int64_t planes, int64_t length) const {
    const int64_t r = to_planar ? i : plane, c = to_planar ? plane : i;
    transpose_square(from + r * from_stride + c, from_stride, to + c * to_stride + r, to_stride,
                     to_planar ? length : planes, to_planar ? planes : length);
  }

  /// The hardware prefetcher is slow to pick up these streams. So this prefetches along the planes,
  /// then from `next_offset`, where the next call starts, and a part of the next interleaved band.
  /// What lies past the last band would only crowd the cache.
  [[gnu::noinline]] void full_squares(int64_t plane, Range band, int64_t next_offset,
                                      bool is_last_band) const {
    const PlanarTranspose self = *this;  // A local copy need not be reloaded after each store.
    const int64_t ahead = std::min(band.size(), prefetch_distance);
    const bool prefetches_band =
        !is_last_band && pixel_stride() <= max_narrow_pixel && 2 * band.size() > long_band;
    const T* next_band = (to_planar ? from : to) + band.end * pixel_stride() + plane * band.size();
    for (int64_t i = band.begin; i < band.end; i += lanes<T>) {
      if (self.plane_stride() > long_band && i * sizeof(T) % cache_line_bytes == 0) {
        const int64_t start =
            i + ahead < band.end ? plane * self.plane_stride() : next_offset - band.end;
        const T* line = (to_planar ? self.to : self.from) + i + ahead + start;
        PULLBACK_UNROLL
        for (int p = 0; p < lanes<T>; ++p) __builtin_prefetch(line + p * self.plane_stride());
      }
      if (prefetches_band)
        prefetch<l2_cache>(next_band + (i - band.begin) * lanes<T>, lanes<T> * lanes<T>);
      self.square(plane, i, lanes<T>, lanes<T>);
    }
  }

  [[gnu::noinline]] void partial_square(int64_t plane, int64_t i, int64_t planes,
                                        int64_t length) const {
    square(plane, i, planes, length);
  }

  const T* from;
  int64_t from_stride;
  T* to;
  int64_t to_stride;
};

// Tells g++ that the iterations of a loop are independent, so that it may vectorise them.
#ifdef __clang__
#define PULLBACK_INDEPENDENT
#else
#define PULLBACK_INDEPENDENT _Pragma("GCC ivdep")
#endif

template <class T>
void transpose_words(const T* __restrict from, int64_t from_stride, T* __restrict to,
                     int64_t to_stride, int64_t rows, int64_t columns) {
  // With so few channels, as in an RGB image, a square would be mostly empty.
  constexpr int few = 4;
  if (columns <= few && from_stride == columns) {
    return with_count<few>(columns, [&](auto width) {
      PULLBACK_INDEPENDENT for (int64_t r = 0; r < rows; ++r) {
        for (int c = 0; c < width; ++c) to[c * to_stride + r] = from[r * width + c];
      }
    });
  }
  if (rows <= few && to_stride == rows) {
    return with_count<few>(rows, [&](auto height) {
      PULLBACK_INDEPENDENT for (int64_t c = 0; c < columns; ++c) {
        for (int r = 0; r < height; ++r) to[c * height + r] = from[r * from_stride + c];
      }
    });
  }
  if (to_stride >= from_stride)
    return PlanarTranspose<T, Towards::planar>{from, from_stride, to, to_stride}.run(columns, rows);
  PlanarTranspose<T, Towards::interleaved>{from, from_stride, to, to_stride}.run(rows, columns);
}

}  // namespace

void transpose_bytes(int64_t item_size, const void* from, int64_t from_stride, void* to,
                     int64_t to_stride, int64_t rows, int64_t columns) {
  with_float(item_size == 4 ? DType::float32 : DType::float64, [&]<class T>(T) {
    transpose_words(as<T>(from), from_stride, as<T>(to), to_stride, rows, columns);
  });
}

}  // namespace pullback::cpu
