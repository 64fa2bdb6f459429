// SIMD vectors as wide as this build's registers, in the vector extensions of GCC and Clang.
// A lane is one element of a vector, and a block is 16 bytes of it.
#pragma once

#include <atomic>
#include <utility>

#include "backends/cpu/common/support.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

// Register tiles are arrays of vectors, which stay in registers only if their loops are unrolled.
#define PULLBACK_UNROLL _Pragma("GCC unroll 16")

namespace pullback::cpu {

#if defined(__AVX512F__)
inline constexpr int vector_bytes = 64, vector_registers = 32;
#elif defined(__AVX2__)
inline constexpr int vector_bytes = 32, vector_registers = 16;
#else
inline constexpr int vector_bytes = 16, vector_registers = 16;
#endif

/// The vector width: how many elements of type T a register holds.
template <class T>
inline constexpr int lanes = vector_bytes / sizeof(T);

template <class T, int Count>
struct VectorOf {
  using type [[gnu::vector_size(Count * sizeof(T))]] = T;
};
template <class T, int Count = lanes<T>>
using Vec = typename VectorOf<T, Count>::type;

template <class V>
using ElementOf = std::remove_cvref_t<decltype(V{}[0])>;
/// The signed integer as wide as T.
template <class T>
using SameSizeInt = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;

template <class T>
PULLBACK_INLINE Vec<T> broadcast(T value) {
  return value - Vec<T>{};  // Subtracting 0, unlike adding it, keeps -0, so it is optimised away.
}

template <class T>
PULLBACK_INLINE Vec<T> load(const T* from) {
  Vec<T> v;
  memcpy(&v, from, sizeof v);
  return v;
}

template <class T>
PULLBACK_INLINE void store(T* to, Vec<T> v) {
  memcpy(to, &v, sizeof v);
}

/// Loads at most `count` elements. Any further lanes are 0, and their memory is not read.
template <class T>
PULLBACK_INLINE Vec<T> load(const T* from, int64_t count) {
  if (count >= lanes<T>) return load(from);
  const auto words = static_cast<int>(count * sizeof(T) / 4);
#if defined(__AVX512F__)
  return bits_as<Vec<T>>(_mm512_maskz_loadu_epi32((1U << words) - 1, from));
#elif defined(__AVX2__)
  const auto mask = bits_as<__m256i>(Vec<int32_t>{0, 1, 2, 3, 4, 5, 6, 7} < words);
  return bits_as<Vec<T>>(_mm256_maskload_epi32(reinterpret_cast<const int*>(from), mask));
#else
  Vec<T> v{};
  for (int i = 0; i < lanes<T> - 1; ++i) v[i] = i * int{sizeof(T)} < 4 * words ? from[i] : T{};
  return v;
#endif
}

/// Stores at most `count` lanes.
template <class T>
PULLBACK_INLINE void store(T* to, Vec<T> v, int64_t count) {
  if (count >= lanes<T>) return store(to, v);
#ifdef __AVX512F__
  _mm512_mask_storeu_epi32(to, (1U << count * sizeof(T) / 4) - 1, bits_as<__m512i>(v));
#else
  // AVX2's masked store is slower than this on AMD's processors.
  PULLBACK_UNROLL
  for (int i = 0; i < lanes<T> - 1; ++i) {
    if (i < count) to[i] = v[i];
  }
#endif
}

/// Pins a loaded vector in a register. g++ would otherwise load it again for each use.
template <class V>
PULLBACK_INLINE V pinned(V v) {
#ifdef __AVX2__
  asm("" : "+v"(v));
#endif
  return v;
}
template <class T>
PULLBACK_INLINE Vec<T> load_once(const T* from) {
  return pinned(load(from));
}

/// Converts each lane, which holds a whole number, to int32 and stores them all.
template <class V>
PULLBACK_INLINE void store_as_int32(int32_t* to, V v) {
  const auto narrow = __builtin_convertvector(v, Vec<int32_t, lanes<ElementOf<V>>>);
  memcpy(to, &narrow, sizeof narrow);
}

/// Calls `body(i, count)` for each vector of [0, size). The count is a constant but for the last.
template <class T, class Body>
PULLBACK_INLINE void each_vector(int64_t size, const Body& body) {
  int64_t i = 0;
  for (; i + lanes<T> <= size; i += lanes<T>) body(i, std::integral_constant<int64_t, lanes<T>>{});
  if (i < size) body(i, size - i);
}

/// Lane i of the result is lane `source(i)` of a and b laid end to end. `source` captures nothing.
template <class V, class Source>
PULLBACK_INLINE V shuffle(V a, V b, Source) {
  return [&]<int... I>(std::integer_sequence<int, I...>) {
    return __builtin_shufflevector(a, b, Source{}(I)...);
  }
  (std::make_integer_sequence<int, lanes<ElementOf<V>>>());
}

/// A shuffle chosen at run time: 4-byte word i of the result is word `words[i]` of v.
template <class V>
PULLBACK_INLINE V permute(V v, Vec<int32_t> words) {
#if defined(__AVX512F__)
  return bits_as<V>(
      _mm512_maskz_permutexvar_epi32(0xffff, bits_as<__m512i>(words), bits_as<__m512i>(v)));
#elif defined(__AVX2__)
  return bits_as<V>(_mm256_permutevar8x32_ps(bits_as<__m256>(v), bits_as<__m256i>(words)));
#else
  const auto from = bits_as<Vec<int32_t>>(v);
  return bits_as<V>(Vec<int32_t>{from[words[0]], from[words[1]], from[words[2]], from[words[3]]});
#endif
}

/// The vector whose block i is `block(i)`.
template <class T, int Blocks = vector_bytes / 16, class GetBlock>
PULLBACK_INLINE auto join(const GetBlock& block, int first = 0) {
  if constexpr (Blocks == 1) {
    return block(first);
  } else {
    const auto low = join<T, Blocks / 2>(block, first),
               high = join<T, Blocks / 2>(block, first + Blocks / 2);
    return [&]<int... I>(std::integer_sequence<int, I...>) {
      return __builtin_shufflevector(low, high, I...);
    }
    (std::make_integer_sequence<int, 16 / sizeof(T) * Blocks>());
  }
}

/// The even lanes of a, then of b.
template <class V>
PULLBACK_INLINE V even_lanes(V a, V b) {
  return shuffle(a, b, [](int i) { return 2 * i; });
}

/// Within each block, interleaves half number `Half` of a with that of b, like SSE's unpack
/// instructions. Shuffles that do not cross blocks are the fast ones.
template <int Half, class V>
PULLBACK_INLINE V zip(V a, V b) {
  return shuffle(a, b, [](int i) {
    constexpr int block = 16 / sizeof(ElementOf<V>);
    return i % 2 * lanes<ElementOf<V>> + i - i % block + (Half * block + i % block) / 2;
  });
}

/// The inverse of `zip`: within each block, every second lane of a from lane `First` on, then of b.
template <int First, class V>
PULLBACK_INLINE V unzip(V a, V b) {
  return shuffle(a, b, [](int i) {
    constexpr int block = 16 / sizeof(ElementOf<V>);
    return 2 * (i % block) / block * lanes<ElementOf<V>> + i - i % block + 2 * i % block + First;
  });
}

/// Stores a[0], b[0], a[1], b[1] and so on.
template <class T>
PULLBACK_INLINE void store_pairs(T* to, Vec<T> a, Vec<T> b) {
  constexpr int n = lanes<T>;
  store(to, shuffle(a, b, [](int i) { return i % 2 * n + i / 2; }));
  store(to + n, shuffle(a, b, [](int i) { return i % 2 * n + (n + i) / 2; }));
}

/// One step of a transpose. Cuts a and b into groups of `Width` lanes, and interleaves their even
/// groups (`First` is 0) or their odd groups (`First` is 1).
template <int Width, int First, class V>
PULLBACK_INLINE V interleave_groups(V a, V b) {
  return shuffle(a, b, [](int i) {
    return ((i & Width) != 0 ? lanes<ElementOf<V>> + i - Width : i) + First * Width;
  });
}

/// Transposes a square of `lanes<T>` vectors in place, in one step per power of two.
template <class T, int Width = 1>
PULLBACK_INLINE void transpose(Vec<T>* square) {
  if constexpr (Width * sizeof(T) == 4) {
    // In this form, the first two steps take one instruction per shuffle.
    PULLBACK_UNROLL
    for (Vec<T>* v = square; v < square + lanes<T>; v += 4) {
      const Vec<T> a = zip<0>(v[0], v[2]), b = zip<0>(v[1], v[3]), c = zip<1>(v[0], v[2]),
                   d = zip<1>(v[1], v[3]);
      v[0] = zip<0>(a, b);
      v[1] = zip<1>(a, b);
      v[2] = zip<0>(c, d);
      v[3] = zip<1>(c, d);
    }
    transpose<T, 4>(square);
  } else if constexpr (Width < lanes<T>) {
    PULLBACK_UNROLL
    for (int i = 0; i < lanes<T>; ++i) {
      if ((i & Width) != 0) continue;
      const Vec<T> a = square[i], b = square[i + Width];
      square[i] = interleave_groups<Width, 0>(a, b);
      square[i + Width] = interleave_groups<Width, 1>(a, b);
    }
    transpose<T, 2 * Width>(square);
  }
}

/// Lane i is the sum of the lanes of `vectors[i]`.
template <class T, int Count = lanes<T>>
PULLBACK_INLINE Vec<T> horizontal_sums(const Vec<T>* vectors) {
  if constexpr (Count == 1) {
    return *vectors;
  } else {
    const Vec<T> a = horizontal_sums<T, Count / 2>(vectors),
                 b = horizontal_sums<T, Count / 2>(vectors + Count / 2);
    return interleave_groups<Count / 2, 0>(a, b) + interleave_groups<Count / 2, 1>(a, b);
  }
}

template <class V, class F>
PULLBACK_INLINE V each_lane(V v, const F& f) {
  for (int i = 0; i < lanes<ElementOf<V>>; ++i) v[i] = f(v[i]);
  return v;
}

/// sums[i] += terms[i] for i below `Count`, a power of two, in one vector operation.
template <int Count, class T>
PULLBACK_INLINE void add_to(T* sums, const T* terms) {
  using Unaligned [[gnu::aligned(sizeof(T))]] = Vec<T, Count>;
  *reinterpret_cast<Unaligned*>(sums) += *reinterpret_cast<const Unaligned*>(terms);
}

/// Lane by lane `a > b ? a : b`, which g++ makes one instruction only if it may ignore NaN.
template <class V>
PULLBACK_INLINE V vector_max(V a, V b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  if constexpr (sizeof(ElementOf<V>) == 4) return _mm256_max_ps(a, b);
#endif
  return a > b ? a : b;
}

/// Copies a few elements inline, where a call to memcpy would cost more than the copy.
template <class T>
PULLBACK_INLINE void copy_short(const T* from, int64_t size, T* to) {
  each_vector<T>(size, [=](int64_t i, auto count) { store(to + i, load(from + i, count), count); });
}

template <class T>
bool all_finite(const T* values, int64_t size) {
  std::atomic<bool> finite = true;
  parallel_for(size, ns_per_copied_element, [&](int64_t begin, int64_t end) {
    Vec<SameSizeInt<T>> found{};
    each_vector<T>(end - begin, [&](int64_t i, auto count) {
      found |= load(values + begin + i, count) * 0 != 0;
    });
    for (int lane = 0; lane < lanes<T>; ++lane) {
      if (found[lane] != 0) finite = false;
    }
  });
  return finite;
}

/// The values of __builtin_prefetch's last argument that fetch into each level of cache.
enum CacheLevel { l2_cache = 2, l1_cache = 3 };

/// Prefetches `count` elements, which need not exist.
template <CacheLevel Level = l1_cache, class T>
PULLBACK_INLINE void prefetch(const T* first, int64_t count) {
  for (int64_t i = 0; i < count; i += cache_line_bytes / sizeof(T))
    __builtin_prefetch(first + i, 0, Level);
}

/// The counterpart for vectors of `ScalarRounding` in core/taps.h.
struct VectorRounding {
  template <class V>
  PULLBACK_INLINE static bool all_between(V x, V low, V high) {
    const auto mask = x > low && x < high;
#if defined(__AVX512F__)
    return _mm512_movepi32_mask(bits_as<__m512i>(mask)) == 0xffff;
#elif defined(__AVX2__)
    return _mm256_movemask_epi8(bits_as<__m256i>(mask)) == -1;
#else
    const auto halves = bits_as<Vec<int64_t>>(mask);
    return (halves[0] & halves[1]) == -1;
#endif
  }
  template <class V>
  PULLBACK_INLINE static V nearest(V x) {
    return round<to_nearest>(x);
  }
  template <class V>
  PULLBACK_INLINE static V down(V x) {
    return round<downward>(x);
  }

 private:
  enum Mode { to_nearest = 0, downward = 1 };  // These are the values that x86 instructions take.

  template <Mode M, class V>
  PULLBACK_INLINE static V round(V x) {
    constexpr bool is_float32 = sizeof(ElementOf<V>) == 4;
#if defined(__AVX512F__)
    if constexpr (is_float32) return _mm512_maskz_roundscale_ps(0xffff, x, M);
    if constexpr (!is_float32) return _mm512_maskz_roundscale_pd(0xff, x, M);
#elif defined(__AVX2__)
    if constexpr (is_float32) return _mm256_round_ps(x, M);
    if constexpr (!is_float32) return _mm256_round_pd(x, M);
#else
    // A float as large as `big` has no fraction bits, so adding `big` rounds to a whole number.
    const V big = V{} + ElementOf<V>(is_float32 ? 0x1p23 : 0x1p52), shift = x < 0 ? -big : big;
    const V whole = x < big && x > -big ? x + shift - shift : x;
    return M == downward && whole > x ? whole - 1 : whole;
#endif
  }
};

}  // namespace pullback::cpu
