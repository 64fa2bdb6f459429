// What the host side of a kernel needs: the GPU in use, scratch memory and cuBLAS.
#pragma once

#include "backends/cuda/common/gpu.h"
#include "core/backend.h"
#include "core/elements.h"
#include "pullback/array.h"

namespace pullback::cuda {

using namespace kernel;

inline void fill_with_zeros(void* data, int64_t bytes) {
  check(cudaMemsetAsync(data, 0, bytes, current_stream()), "cudaMemsetAsync");
}

/// Uninitialised device memory, from the buffer cache or a `Lender`. It may be destroyed while
/// queued kernels still use it, because whoever gets it next queues their work behind those.
template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t count) {
    const Device device = current_device();
    if constexpr (Element<T>) {
      array_ = Array::empty({count}, dtype_of<T>, device);
    } else {
      const int64_t words_per_element = ceil_div(sizeof(T), sizeof(int64_t));
      array_ = Array::empty({count, words_per_element}, DType::int64, device);
    }
  }
  T* data() { return static_cast<T*>(array_.mutable_data()); }

 private:
  Array array_;
};

struct GemmSize {
  int64_t batch, m, n, k;
};
/// Row-major matrices whose rows lie `pitch` elements apart. With a `batch_stride` of 0, the whole
/// batch uses one matrix.
struct GemmInput {
  const void* data;
  int64_t pitch, batch_stride = 0;
  bool transposed = false;
};
struct GemmOutput {
  void* data;
  int64_t pitch, batch_stride;
  bool accumulate = false;  // whether the product is added to what is there
};
/// out[i] = a[i] b[i] through cuBLAS. After any transposing, a[i] is [m, k] and b[i] is [k, n].
void gemm(DType dtype, GemmSize size, GemmInput a, GemmInput b, GemmOutput out);

/// From [batch, rows, columns] to [batch, columns, rows].
void transpose(int64_t item_size, int64_t batch, int64_t rows, int64_t columns, const void* in,
               void* out);

}  // namespace pullback::cuda
