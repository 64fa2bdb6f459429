// What the host side of a kernel needs: checked calls, the GPU in use, scratch memory and cuBLAS.
#pragma once

#include <cuda_runtime.h>

#include "core/backend.h"
#include "core/elements.h"
#include "pullback/array.h"

namespace pullback::cuda {

using namespace kernel;

/// Throws a MemoryError or a RuntimeError unless `status` is success. `what` names the call.
void check(cudaError_t status, const char* what);

struct Gpu {
  int index;
  int64_t processors, bytes;
};

/// The GPU that the running kernel was launched for.
const Gpu& current_gpu();
inline Device current_device() { return Device::cuda(current_gpu().index); }

/// Waits for the work queued so far, and copies.
void read_back(void* to_host, const void* from, int64_t bytes);
void clear(void* data, int64_t bytes);

/// Unwritten device memory from the buffer cache. It may be dropped while kernels still use it,
/// because its next user queues behind them.
template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t count) {
    const Device device = current_device();
    if constexpr (Element<T>) {
      array_ = Array::empty({count}, dtype_of<T>, device);
    } else {
      array_ = Array::empty({count, int64_t{(sizeof(T) + 7) / 8}}, DType::int64, device);
    }
  }
  T* data() { return static_cast<T*>(array_.mutable_data()); }

 private:
  Array array_;
};

/// Row-major matrices whose rows lie `pitch` elements apart, and which lie `stride` apart.
struct Matrices {
  const void* data;
  int64_t pitch, stride = 0;
  bool transposed = false;
};

/// out[i] = a[i] b[i] through cuBLAS, for [m, k] and [k, n] after any transposing.
struct Product {
  DType dtype;
  int64_t batch, m, n, k;
  Matrices a, b;
  void* out;
  int64_t out_pitch, out_stride = 0;
  bool adds_to_out = false;
};
void multiply(const Product& product);

/// From [batch, rows, columns] to [batch, columns, rows].
void transpose(int64_t item_size, int64_t batch, int64_t rows, int64_t columns, const void* in,
               void* out);

}  // namespace pullback::cuda
