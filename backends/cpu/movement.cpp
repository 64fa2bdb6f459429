// Fills, casts and strided copies. A copy that changes which axis is contiguous is done as a batch
// of matrix transposes, and any other row by row.
#include "core/kernels/movement.h"
#include "backends/cpu/common/strided_loop.h"
#include "backends/cpu/common/vector.h"

namespace pullback::cpu {
namespace {

/// Does the copy and returns true if it is a batch of matrix transposes.
template <class T>
bool try_transposing(const Copy& k) {
  const int last = k.loop.rank - 1;
  const int64_t *in_strides = k.loop.strides[0], *out_strides = k.loop.strides[1];
  const auto contiguous_axis = std::find(in_strides, in_strides + last, 1) - in_strides;
  if (contiguous_axis == last || out_strides[last] != 1 || in_strides[last] <= 1) return false;

  Loop<2> batch = k.loop;
  const int64_t rows = std::exchange(batch.shape[last], 1);
  const int64_t columns = std::exchange(batch.shape[contiguous_axis], 1);
  constexpr double ns_per_call = 20;
  const double ns_per_matrix =
      ns_per_call + ns_per_copied_element * static_cast<double>(rows * columns);
  parallel_batch(k.loop.size / (rows * columns), ns_per_matrix, [&](int64_t item, int /*threads*/) {
    int64_t offsets[2] = {};
    add_offsets(batch, item, offsets);
    parallel_transpose(as<T>(k.in) + offsets[0], in_strides[last], as<T>(k.out) + offsets[1],
                       out_strides[contiguous_axis], rows, columns);
  });
  return true;
}

template <class From, class To>
void cast(const From* __restrict in, To* __restrict out, int64_t count) {
  int64_t i = 0;
#ifdef __F16C__  // These instructions convert 8 elements at a time.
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
  with_unsigned_of_size(k.item_size, [&]<class T>(T) {
    parallel_for(k.size, ns_per_filled_byte * sizeof(T), [&](int64_t begin, int64_t end) {
      std::fill(as<T>(k.out) + begin, as<T>(k.out) + end, static_cast<T>(k.bits));
    });
  });
}

void run(const Cast& k) {
  parallel_for(k.size, ns_per_copied_element, [&](int64_t begin, int64_t end) {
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
  with_unsigned_of_size(k.item_size, [&]<class T>(T) {
    if constexpr (sizeof(T) >= 4) {
      if (try_transposing<T>(k)) return;
    }
    const int last = k.loop.rank - 1;
    const int64_t in_stride = k.loop.strides[0][last], out_stride = k.loop.strides[1][last];
    const auto copy_row = [&](int64_t /*flat*/, const int64_t* offsets, int64_t count) {
      const T* in = as<T>(k.in) + offsets[0];
      T* out = as<T>(k.out) + offsets[1];
      if (out_stride == 1 && in_stride == 1) {
        std::copy_n(in, count, out);
      } else if (out_stride == 1 && in_stride == 0) {
        std::fill_n(out, count, *in);
      } else {
        for (int64_t i = 0; i < count; ++i) out[i * out_stride] = in[i * in_stride];
      }
    };
    parallel_rows(k.loop, ns_per_copied_element, copy_row);
  });
}

void run(const AddInto& k) {
  with_float(k.dtype, [&]<class T>(T) {
    const int64_t stride = k.loop.strides[0][k.loop.rank - 1];
    const auto add_row = [&](int64_t flat, const int64_t* offset, int64_t count) {
      const T* __restrict in = as<T>(k.in) + flat;
      T* __restrict out = as<T>(k.out) + *offset;
      if (stride == 1) {
        for (int64_t i = 0; i < count; ++i) out[i] += in[i];
      } else {
        for (int64_t i = 0; i < count; ++i) out[i * stride] += in[i];
      }
    };
    parallel_rows(k.loop, ns_per_copied_element, add_row);
  });
}

}  // namespace pullback::cpu
