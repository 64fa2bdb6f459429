#include "backends/cuda/common/gpu.h"

#include <atomic>

#include "backends/cuda/common/library.h"
#include "core/streams.h"

namespace pullback::cuda {
namespace {

thread_local const OnGpu* innermost = nullptr;
std::atomic<cudaError_t> deferred_error = cudaSuccess;

/// The two calls of the driver that the runtime has no counterpart for. They fail only while the
/// process is ending.
struct Driver {
  Library library{PULLBACK_DRIVER_FILE, "Install the NVIDIA driver."};
  int (*get_context)(CUctx_st**) = library.find<int(CUctx_st**)>("cuCtxGetCurrent");
  int (*set_context)(CUctx_st*) = library.find<int(CUctx_st*)>("cuCtxSetCurrent");
};
const Driver& driver() {
  static const Driver loaded;
  return loaded;
}

int count_devices() {
  int count = 0, version = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess && count > 0) return count;
  check(cudaDriverGetVersion(&version), "cudaDriverGetVersion");
  if (version == 0) {
    throw RuntimeError(
        "cuda is not available: no NVIDIA driver (libcuda.so.1) was found. Install it, or in a "
        "container pass the GPU in, or use the device 'cpu'.");
  }
  if (status == cudaErrorInsufficientDriver) {
    // CUDA numbers its versions as 1000 * major + 10 * minor.
    throw RuntimeError("cuda is not available: the NVIDIA driver supports CUDA ", version / 1000,
                       ", but pullback was built with CUDA ", CUDART_VERSION / 1000,
                       ". Update the driver, or build with an older toolkit.");
  }
  throw RuntimeError("cuda is not available: the NVIDIA driver gives no GPU (",
                     cudaGetErrorString(status), "). Check nvidia-smi and CUDA_VISIBLE_DEVICES.");
}

}  // namespace

void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  if (status == cudaErrorMemoryAllocation) {
    throw MemoryError("there is no room on the GPU for ", what,
                      ". Drop tensors that are not needed.");
  }
  const bool wrong_architecture = status == cudaErrorNoKernelImageForDevice;
  throw RuntimeError("CUDA failed in ", what, ": ", cudaGetErrorString(status), ".",
                     wrong_architecture ? " Build with this GPU in CMAKE_CUDA_ARCHITECTURES." : "");
}

void check_later(cudaError_t status) noexcept {
  if (status != cudaSuccess) deferred_error = status;
}

const std::vector<Gpu>& all_gpus() {
  // Never destroyed, because a static tensor may be freed later than a static vector.
  static const auto* all = [] {
    std::vector<Gpu> found;
    for (int index = 0, count = count_devices(); index < count; ++index) {
      cudaDeviceProp properties{};
      check(cudaGetDeviceProperties(&properties, index), "cudaGetDeviceProperties");
      found.push_back({index, properties.major, properties.multiProcessorCount,
                       static_cast<int64_t>(properties.totalGlobalMem), properties.name});
    }
    driver();  // loads here, where it may throw
    return new std::vector<Gpu>(std::move(found));
  }();
  return *all;
}

ContextGuard::ContextGuard(int device) noexcept {
  driver().get_context(&previous_);
  check_later(cudaSetDevice(device));
}

ContextGuard::~ContextGuard() { driver().set_context(previous_); }

OnGpu::OnGpu(int device)
    : gpu(all_gpus()[device]),
      stream(to_handle(get_stream(Device::cuda(device)))),
      context_(device),
      outer_(innermost) {
  check(deferred_error.exchange(cudaSuccess), "freeing memory or changing device");
  // The cache would hand a graph's buffers to other work, which each replay would then overwrite.
  if (Borrowing::current() == nullptr && is_capturing(stream)) {
    throw RuntimeError(
        "a CUDA graph cannot hold pullback's own memory. Call it through pullback.torch, or "
        "outside the capture.");
  }
  innermost = this;
}

OnGpu::~OnGpu() { innermost = outer_; }

const Gpu& current_gpu() { return innermost->gpu; }
cudaStream_t current_stream() { return innermost->stream; }

bool is_capturing(cudaStream_t stream) {
  if (stream == to_handle(default_stream)) return false;  // which cannot be captured
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(stream, &status), "cudaStreamIsCapturing");
  return status != cudaStreamCaptureStatusNone;
}

void refuse_capture(const char* need) {
  if (!is_capturing(current_stream())) return;
  throw RuntimeError("a CUDA graph cannot capture this call, because it must ", need,
                     ". Make the call before the capture.");
}

}  // namespace pullback::cuda
