// Devices, memory and transfers, and the table that the core loads.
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

/// Pinned buffers, used in turn. A copy straight from the caller's memory would either wait for the
/// GPU (pageable memory) or still be reading after it returns (pinned memory).
class Staging {
 public:
  void upload(std::byte* to, const std::byte* from, int64_t bytes) {
    // Pinning can wait for the GPU, so the first upload pins every slot.
    if (pinned_ == nullptr) check(cudaMallocHost(&pinned_, slots * slot_bytes), "cudaMallocHost");
    for (int64_t done = 0; done < bytes; done += slot_bytes) {
      const int64_t slot = next_++ % slots, count = std::min(slot_bytes, bytes - done);
      cudaEvent_t& copied = copied_[slot];
      if (copied == nullptr) {
        check(cudaEventCreateWithFlags(&copied, cudaEventDisableTiming), "cudaEventCreate");
      }
      check(cudaEventSynchronize(copied), "cudaEventSynchronize");

      void* buffer = static_cast<std::byte*>(pinned_) + slot * slot_bytes;
      std::memcpy(buffer, from + done, count);
      check(cudaMemcpyAsync(to + done, buffer, count, cudaMemcpyHostToDevice, cudaStreamLegacy),
            "cudaMemcpyAsync");
      check(cudaEventRecord(copied, cudaStreamLegacy), "cudaEventRecord");
    }
  }

 private:
  static constexpr int64_t slots = 64, slot_bytes = 1 << 20;
  std::array<cudaEvent_t, slots> copied_{};
  void* pinned_ = nullptr;
  int64_t next_ = 0;
};

struct GpuState {
  Gpu gpu;
  std::string name;
  std::mutex mutex;  // guards what follows
  Staging staging;
  cudaEvent_t handed_over = nullptr;
};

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
    throw RuntimeError("cuda is not available: the NVIDIA driver supports CUDA ", driver / 1000,
                       ", but pullback was built with CUDA ", CUDART_VERSION / 1000,
                       ". Update the driver, or build with an older toolkit.");
  }
  throw RuntimeError("cuda is not available: the NVIDIA driver gives no GPU (",
                     cudaGetErrorString(status), "). Check nvidia-smi and CUDA_VISIBLE_DEVICES.");
}

/// Never destroyed, because tensors in static storage may be freed after it would be.
std::vector<GpuState>& states() {
  static auto* all = [] {
    std::vector<GpuState> found(count_devices());
    for (int index = 0; index < std::ssize(found); ++index) {
      cudaDeviceProp about{};
      check(cudaGetDeviceProperties(&about, index), "cudaGetDeviceProperties");
      found[index].gpu = {index, about.multiProcessorCount,
                          static_cast<int64_t>(about.totalGlobalMem)};
      found[index].name = about.name;
    }
    return new std::vector<GpuState>(std::move(found));
  }();
  return *all;
}

thread_local int active_device = 0;

/// A failure where nothing can be thrown. The next call that can throw reports it.
std::atomic<cudaError_t> unreported = cudaSuccess;

void report_later(cudaError_t status) {
  if (status != cudaSuccess) unreported = status;
}

/// Makes a GPU current for one call. The choice is shared with every other CUDA library on this
/// thread, so it is put back afterwards.
class OnDevice {
 public:
  explicit OnDevice(int device) : device_(device) {
    check(unreported.exchange(cudaSuccess), "freeing memory or changing device");
    check(cudaGetDevice(&before_), "cudaGetDevice");
    check(cudaSetDevice(device), "cudaSetDevice");
  }
  ~OnDevice() {
    if (before_ != device_) report_later(cudaSetDevice(before_));
  }
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;

 private:
  int device_, before_ = 0;
};

void synchronize(int device) {
  const OnDevice on(device);
  check(cudaStreamSynchronize(cudaStreamLegacy), "cudaStreamSynchronize");
}

void* allocate(int device, int64_t bytes) {
  const OnDevice on(device);
  void* buffer = nullptr;
  const cudaError_t status = cudaMalloc(&buffer, bytes);
  if (status == cudaErrorMemoryAllocation) return nullptr;
  check(status, "cudaMalloc");
  return buffer;
}

void release(int device, void* buffer) noexcept {
  int before = device;
  report_later(cudaGetDevice(&before));
  report_later(cudaSetDevice(device));
  report_later(cudaStreamSynchronize(cudaStreamLegacy));  // cudaFree does not promise to wait
  report_later(cudaFree(buffer));
  if (before != device) report_later(cudaSetDevice(before));
}

void upload(int device, void* to, const void* from_host, int64_t bytes) {
  const OnDevice on(device);
  GpuState& state = states()[device];
  const std::lock_guard lock(state.mutex);
  state.staging.upload(static_cast<std::byte*>(to), static_cast<const std::byte*>(from_host),
                       bytes);
}

void download(int device, void* to_host, const void* from, int64_t bytes) {
  const OnDevice on(device);
  read_back(to_host, from, bytes);
}

void hand_over(int device, std::intptr_t stream) {
  if (stream <= 1) return;  // -1 asks for no ordering, and 1 is the stream that we use
  const OnDevice on(device);
  GpuState& state = states()[device];
  const std::lock_guard lock(state.mutex);
  if (state.handed_over == nullptr) {
    check(cudaEventCreateWithFlags(&state.handed_over, cudaEventDisableTiming), "cudaEventCreate");
  }
  check(cudaEventRecord(state.handed_over, cudaStreamLegacy), "cudaEventRecord");
  // NOLINTNEXTLINE(performance-no-int-to-ptr): DLPack passes the handle as a number.
  check(cudaStreamWaitEvent(reinterpret_cast<cudaStream_t>(stream), state.handed_over, 0),
        "cudaStreamWaitEvent");
}

template <class Kernel>
void run_on_active_device(const Kernel& k) {
  const OnDevice on(active_device);
  run(k);
}

}  // namespace

void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  if (status == cudaErrorMemoryAllocation) {
    throw MemoryError("there is no room on the GPU for ", what,
                      ". Drop tensors that are not needed.");
  }
  throw RuntimeError("CUDA failed in ", what, ": ", cudaGetErrorString(status), ".",
                     status == cudaErrorNoKernelImageForDevice
                         ? " Build with this GPU in CMAKE_CUDA_ARCHITECTURES."
                         : "");
}

const Gpu& current_gpu() { return states()[active_device].gpu; }

void read_back(void* to_host, const void* from, int64_t bytes) {
  check(cudaMemcpy(to_host, from, bytes, cudaMemcpyDeviceToHost), "cudaMemcpy");
}

void clear(void* data, int64_t bytes) {
  check(cudaMemsetAsync(data, 0, bytes, cudaStreamLegacy), "cudaMemsetAsync");
}

}  // namespace pullback::cuda

const pullback::Backend* pullback_backend() {
  using namespace pullback::cuda;
#define PULLBACK_LIST_ON_DEVICE(Kernel) .run_##Kernel = run_on_active_device<Kernel>,
  static const pullback::KernelTable kernels{PULLBACK_KERNELS(PULLBACK_LIST_ON_DEVICE)};
  static const pullback::Backend table{
      .device_count = [] { return static_cast<int>(states().size()); },
      .device_name = [](int device) { return states()[device].name; },
      .activate = [](int device) { active_device = device; },
      .synchronize = synchronize,
      .allocate = allocate,
      .release = release,
      .cache_limit = [](int device) { return states()[device].gpu.bytes / 4 * 3; },
      .upload = upload,
      .download = download,
      .hand_over = hand_over,
      .kernels = &kernels};
#undef PULLBACK_LIST_ON_DEVICE
  return &table;
}
