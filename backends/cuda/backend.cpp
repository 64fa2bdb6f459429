// The CUDA back end's entry point: finds GPUs, allocates and copies memory, and reports errors.
#include "backends/cuda/common/runtime.h"

#include <array>
#include <atomic>
#include <cstring>
#include <mutex>
#include <vector>

#include "core/kernels.h"

namespace pullback::cuda {

PULLBACK_KERNELS(PULLBACK_DECLARE_RUN)

namespace {

/// A ring of pinned host buffers for uploads. A copy straight from the caller's memory would wait
/// for the GPU if that is pageable, and would still be reading after it returns if that is pinned.
class StagingBuffers {
 public:
  void upload(std::byte* to, const std::byte* from, int64_t bytes) {
    // Pinning can wait for the GPU, so the first upload pins every slot.
    if (pinned_ == nullptr) check(cudaMallocHost(&pinned_, slots * slot_bytes), "cudaMallocHost");
    for (int64_t done = 0; done < bytes; done += slot_bytes) {
      const int64_t slot = next_slot_++ % slots, count = std::min(slot_bytes, bytes - done);
      cudaEvent_t& copy_done = copy_done_[slot];
      if (copy_done == nullptr) {
        check(cudaEventCreateWithFlags(&copy_done, cudaEventDisableTiming), "cudaEventCreate");
      }
      check(cudaEventSynchronize(copy_done), "cudaEventSynchronize");

      void* buffer = static_cast<std::byte*>(pinned_) + slot * slot_bytes;
      std::memcpy(buffer, from + done, count);
      check(cudaMemcpyAsync(to + done, buffer, count, cudaMemcpyHostToDevice, cudaStreamLegacy),
            "cudaMemcpyAsync");
      check(cudaEventRecord(copy_done, cudaStreamLegacy), "cudaEventRecord");
    }
  }

 private:
  // The host waits only when every slot is in use, so it can run this far ahead of the GPU.
  static constexpr int64_t slots = 64, slot_bytes = 1 << 20;
  std::array<cudaEvent_t, slots> copy_done_{};
  void* pinned_ = nullptr;
  int64_t next_slot_ = 0;
};

struct GpuState {
  Gpu gpu;
  std::string name;
  std::mutex mutex;  // guards what follows
  StagingBuffers staging;
  cudaEvent_t work_done = nullptr;
};

/// Throws an error that says what is missing if there is no GPU.
int count_devices() {
  int count = 0, driver = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess && count > 0) return count;
  check(cudaDriverGetVersion(&driver), "cudaDriverGetVersion");
  if (driver == 0) {
    throw RuntimeError(
        "cuda is not available: no NVIDIA driver (libcuda.so.1) was found. Install it, or in a "
        "container pass the GPU in, or use the device 'cpu'.");
  }
  if (status == cudaErrorInsufficientDriver) {
    // CUDA numbers its versions as 1000 * major + 10 * minor.
    throw RuntimeError("cuda is not available: the NVIDIA driver supports CUDA ", driver / 1000,
                       ", but pullback was built with CUDA ", CUDART_VERSION / 1000,
                       ". Update the driver, or build with an older toolkit.");
  }
  throw RuntimeError("cuda is not available: the NVIDIA driver gives no GPU (",
                     cudaGetErrorString(status), "). Check nvidia-smi and CUDA_VISIBLE_DEVICES.");
}

/// These are never destroyed, because a static tensor may be freed later than a static vector.
std::vector<GpuState>& gpu_states() {
  static auto* all = [] {
    std::vector<GpuState> found(count_devices());
    for (int index = 0; index < std::ssize(found); ++index) {
      cudaDeviceProp properties{};
      check(cudaGetDeviceProperties(&properties, index), "cudaGetDeviceProperties");
      found[index].gpu = {index, properties.multiProcessorCount,
                          static_cast<int64_t>(properties.totalGlobalMem)};
      found[index].name = properties.name;
    }
    return new std::vector<GpuState>(std::move(found));
  }();
  return *all;
}

thread_local int active_device = 0;

/// An error from a function that cannot throw. The next DeviceGuard throws it.
std::atomic<cudaError_t> deferred_error = cudaSuccess;

void defer_error(cudaError_t status) {
  if (status != cudaSuccess) deferred_error = status;
}

/// Makes a GPU current for one scope, and then restores the previous one, because every CUDA
/// library on this thread shares that setting.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device) {
    check(deferred_error.exchange(cudaSuccess), "freeing memory or changing device");
    check(cudaGetDevice(&previous_), "cudaGetDevice");
    check(cudaSetDevice(device), "cudaSetDevice");
  }
  ~DeviceGuard() {
    if (previous_ != device_) defer_error(cudaSetDevice(previous_));
  }
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  int device_, previous_ = 0;
};

void synchronize(int device) {
  const DeviceGuard guard(device);
  check(cudaStreamSynchronize(cudaStreamLegacy), "cudaStreamSynchronize");
}

void* allocate(int device, int64_t bytes) {
  const DeviceGuard guard(device);
  void* buffer = nullptr;
  const cudaError_t status = cudaMalloc(&buffer, bytes);
  if (status == cudaErrorMemoryAllocation) return nullptr;
  check(status, "cudaMalloc");
  return buffer;
}

void release(int device, void* buffer) noexcept {
  int previous = device;
  defer_error(cudaGetDevice(&previous));
  defer_error(cudaSetDevice(device));
  defer_error(cudaStreamSynchronize(cudaStreamLegacy));  // cudaFree does not promise to wait
  defer_error(cudaFree(buffer));
  if (previous != device) defer_error(cudaSetDevice(previous));
}

/// This keeps the buffers of a large training step, and leaves some memory to other libraries.
int64_t default_cache_limit(int device) { return gpu_states()[device].gpu.bytes / 4 * 3; }

void upload(int device, void* to, const void* from_host, int64_t bytes) {
  const DeviceGuard guard(device);
  GpuState& state = gpu_states()[device];
  const std::lock_guard lock(state.mutex);
  state.staging.upload(static_cast<std::byte*>(to), static_cast<const std::byte*>(from_host),
                       bytes);
}

void download(int device, void* to_host, const void* from, int64_t bytes) {
  const DeviceGuard guard(device);
  copy_to_host(to_host, from, bytes);
}

void make_stream_wait(int device, std::intptr_t stream) {
  // In DLPack, -1 asks for no ordering, and 1 is the legacy default stream, which is ours.
  if (stream <= 1) return;
  const DeviceGuard guard(device);
  GpuState& state = gpu_states()[device];
  const std::lock_guard lock(state.mutex);
  if (state.work_done == nullptr) {
    check(cudaEventCreateWithFlags(&state.work_done, cudaEventDisableTiming), "cudaEventCreate");
  }
  check(cudaEventRecord(state.work_done, cudaStreamLegacy), "cudaEventRecord");
  // NOLINTNEXTLINE(performance-no-int-to-ptr): DLPack passes the handle as a number.
  check(cudaStreamWaitEvent(reinterpret_cast<cudaStream_t>(stream), state.work_done, 0),
        "cudaStreamWaitEvent");
}

template <class Kernel>
void run_on_active_device(const Kernel& k) {
  const DeviceGuard guard(active_device);
  run(k);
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

const Gpu& current_gpu() { return gpu_states()[active_device].gpu; }

void copy_to_host(void* to_host, const void* from, int64_t bytes) {
  check(cudaMemcpy(to_host, from, bytes, cudaMemcpyDeviceToHost), "cudaMemcpy");
}

void fill_with_zeros(void* data, int64_t bytes) {
  check(cudaMemsetAsync(data, 0, bytes, cudaStreamLegacy), "cudaMemsetAsync");
}

}  // namespace pullback::cuda

const pullback::Backend* pullback_backend() {
  using namespace pullback::cuda;
#define PULLBACK_LIST_ON_DEVICE(Kernel) .run_##Kernel = run_on_active_device<Kernel>,
  static const pullback::KernelTable kernels{PULLBACK_KERNELS(PULLBACK_LIST_ON_DEVICE)};
  static const pullback::Backend table{
      .device_count = [] { return static_cast<int>(gpu_states().size()); },
      .device_name = [](int device) { return gpu_states()[device].name; },
      .activate = [](int device) { active_device = device; },
      .synchronize = synchronize,
      .allocate = allocate,
      .release = release,
      .cache_limit = default_cache_limit,
      .upload = upload,
      .download = download,
      .make_stream_wait = make_stream_wait,
      .kernels = &kernels};
#undef PULLBACK_LIST_ON_DEVICE
  return &table;
}
