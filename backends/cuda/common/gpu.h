// The GPUs, which of them a thread is working on, and CUDA's errors.
#pragma once

#include <cuda_runtime.h>

#include <string>
#include <vector>

#include "pullback/device.h"
#include "pullback/dtype.h"

struct CUctx_st;  // a context: the driver's state for one process on one GPU

namespace pullback::cuda {

/// Throws a MemoryError or a RuntimeError unless `status` is success. `what` names the call.
void check(cudaError_t status, const char* what);
/// For a function that cannot throw. The next `OnGpu` throws the error instead.
void check_later(cudaError_t status) noexcept;

struct Gpu {
  int index, major_version;  // the latter of its compute capability
  int64_t multiprocessors, bytes;
  std::string name;
};
/// Throws an error that says what is missing if there are none.
const std::vector<Gpu>& all_gpus();

/// Makes a GPU current for one scope. Every CUDA library on the thread shares that setting, so the
/// thread's old context is then put back, even if that is none. Setting the old device instead
/// would create a context, of some 500 MB, on a GPU that the program may never use.
class ContextGuard {
 public:
  explicit ContextGuard(int device) noexcept;
  ~ContextGuard();
  ContextGuard(const ContextGuard&) = delete;
  ContextGuard& operator=(const ContextGuard&) = delete;

 private:
  CUctx_st* previous_ = nullptr;
};

/// For one scope, sends this thread's work to a GPU, on the stream that `get_stream` gives.
class OnGpu {
 public:
  explicit OnGpu(int device);
  ~OnGpu();
  OnGpu(const OnGpu&) = delete;
  OnGpu& operator=(const OnGpu&) = delete;

  const Gpu& gpu;
  CUstream_st* const stream;

 private:
  ContextGuard context_;
  const OnGpu* outer_;
};

// Those of the innermost `OnGpu`.
const Gpu& current_gpu();
cudaStream_t current_stream();
inline Device current_device() { return Device::cuda(current_gpu().index); }

inline cudaStream_t to_handle(Stream stream) {
  return reinterpret_cast<cudaStream_t>(stream);  // NOLINT(performance-no-int-to-ptr)
}

/// Whether the stream's work is being recorded into a CUDA graph, and not run.
bool is_capturing(cudaStream_t stream);
/// Throws if the current stream is capturing. `need` completes the sentence "it must ...".
void refuse_capture(const char* need);

}  // namespace pullback::cuda
