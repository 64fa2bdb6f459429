// Kernels that move or convert elements.
#include "core/kernels/movement.h"
#include "backends/cpu/common/strided_loop.h"
#include "backends/cpu/common/vector.h"

namespace pullback::cpu {
namespace {

/// Whether the copy is a batch of matrix transposes, in which case it is done.
template <class T>
bool copy_by_transposing(const Copy& k) {
  const int last = k.loop.rank - 1;
  const auto &in = k.loop.strides[0], &out = k.loop.strides[1];
  const auto across = static_cast<int>(std::find(in, in + last, 1) - in);
  if (across == last || out[last] != 1 || in[last] <= 1) return false;

  Loop<2> batch = k.loop;
  const int64_t rows = std::exchange(batch.shape[last], 1);
  const int64_t columns = std::exchange(batch.shape[across], 1);
  parallel_batch(k.loop.size / (rows * columns), 20 + 0.3 * static_cast<double>(rows * columns),
                 [&](int64_t item, int) {
                   int64_t at[2] = {};
                   add_offsets(batch, item, at);
                   parallel_transpose(as<T>(k.in) + at[0], in[last], as<T>(k.out) + at[1],
                                      out[across], rows, columns);
                 });
  return true;
}

template <class From, class To>
void cast(const From* __restrict in, To* __restrict out, int64_t count) {
  int64_t i = 0;
#ifdef __F16C__
  if constexpr (std::is_same_v<From, Float16> && std::is_same_v<To, float>) {
    for (; i + 8 <= count; i += 8) {
      _mm256_storeu_ps(out + i,
                       _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(in + i))));
    }
  } else if constexpr (std::is_same_v<From, float> && std::is_same_v<To, Float16>) {
    for (; i + 8 <= count; i += 8) {
      _mm_storeu_si128(reinterpret_cast<__m128i*>(out + i),
                       _mm256_cvtps_ph(_mm256_loadu_ps(in + i), _MM_FROUND_TO_NEAREST_INT));
    }
  }
#endif
  for (; i < count; ++i) out[i] = convert<To>(in[i]);
}

}  // namespace

void run(const Fill& k) {
  with_word(k.item_size, [&]<class T>(T) {
    parallel_for(k.size, 0.05 * sizeof(T), [&](int64_t begin, int64_t end) {
      std::fill(as<T>(k.out) + begin, as<T>(k.out) + end, static_cast<T>(k.bits));
    });
  });
}

void run(const Cast& k) {
  parallel_for(k.size, 0.3, [&](int64_t begin, int64_t end) {
    with_dtype(k.from, [&]<class From>(From) {
      with_dtype(k.to, [&]<class To>(To) {
        if constexpr (!std::is_same_v<From, To>) {
          cast(as<From>(k.in) + begin, as<To>(k.out) + begin, end - begin);
        }
      });
    });
  });
}

void run(const Copy& k) {
  with_word(k.item_size, [&]<class T>(T) {
    if constexpr (sizeof(T) >= 4) {
      if (copy_by_transposing<T>(k)) return;
    }
    const int64_t from = k.loop.strides[0][k.loop.rank - 1],
                  to = k.loop.strides[1][k.loop.rank - 1];
    each_row(k.loop, 0.3, [&](int64_t, const int64_t* at, int64_t count) {
      const T* in = as<T>(k.in) + at[0];
      T* out = as<T>(k.out) + at[1];
      if (to == 1 && from == 1) {
        std::copy_n(in, count, out);
      } else if (to == 1 && from == 0) {
        std::fill_n(out, count, *in);
      } else {
        for (int64_t i = 0; i < count; ++i) out[i * to] = in[i * from];
      }
    });
  });
}

void run(const Select& k) {
  with_word(k.item_size, [&]<class T>(T) {
    const auto step = [&](int operand) { return k.loop.strides[operand][k.loop.rank - 1]; };
    each_row(k.loop, 0.4, [&](int64_t flat, const int64_t* at, int64_t count) {
      const auto* condition = as<std::uint8_t>(k.condition) + at[0];
      const T *a = as<T>(k.a) + at[1], *b = as<T>(k.b) + at[2];
      T* __restrict out = as<T>(k.out) + flat;
      const auto loop = [&](auto step_c, auto step_a, auto step_b) {
        for (int64_t i = 0; i < count; ++i) {
          const T if_true = a[i * step_a], if_false = b[i * step_b];
          out[i] = condition[i * step_c] != 0 ? if_true : if_false;
        }
      };
      constexpr std::true_type one;
      constexpr std::false_type zero;
      if (step(0) == 1 && step(1) == 1 && step(2) == 1) return loop(one, one, one);
      if (step(0) == 1 && step(1) == 1 && step(2) == 0) return loop(one, one, zero);
      if (step(0) == 1 && step(1) == 0 && step(2) == 1) return loop(one, zero, one);
      loop(step(0), step(1), step(2));
    });
  });
}

}  // namespace pullback::cpu
