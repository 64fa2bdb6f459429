// The CUDA back end's entry point: the table through which the core allocates, orders and launches.
#include "backends/cuda/common/runtime.h"
#include "backends/cuda/common/transfers.h"
#include "core/kernels.h"

namespace pullback::cuda {

PULLBACK_KERNELS(PULLBACK_DECLARE_RUN)

namespace {

thread_local int active_device = 0;

void synchronize(int device) {
  const OnGpu on_gpu(device);
  refuse_capture("wait for the GPU");
  check(cudaDeviceSynchronize(), "cudaDeviceSynchronize");
}

void* allocate(int device, int64_t bytes) {
  const OnGpu on_gpu(device);
  void* buffer = nullptr;
  const cudaError_t status = cudaMalloc(&buffer, bytes);
  if (status == cudaErrorMemoryAllocation) return nullptr;
  check(status, "cudaMalloc");
  return buffer;
}

void release(int device, void* buffer) noexcept {
  const ContextGuard context(device);
  check_later(cudaDeviceSynchronize());  // cudaFree does not promise to wait
  check_later(cudaFree(buffer));
}

/// This keeps the buffers of a large training step, and leaves some memory to other libraries.
int64_t default_cache_limit(int device) { return all_gpus()[device].bytes / 4 * 3; }

void upload(int device, void* to, const void* from_host, int64_t bytes) {
  const OnGpu on_gpu(device);
  copy_to_gpu(to, from_host, bytes);
}

void download(int device, void* to_host, const void* from, int64_t bytes) {
  const OnGpu on_gpu(device);
  copy_to_host(to_host, from, bytes);
}

/// An event that completes with the work that has been queued on the stream.
std::shared_ptr<CUevent_st> record_event(cudaStream_t stream) {
  cudaEvent_t created = nullptr;
  check(cudaEventCreateWithFlags(&created, cudaEventDisableTiming), "cudaEventCreate");
  std::shared_ptr<CUevent_st> event(created, cudaEventDestroy);
  check(cudaEventRecord(created, stream), "cudaEventRecord");
  return event;
}

void order_streams(int device, Stream first, Stream second) {
  const ContextGuard context(device);
  // A graph cannot depend on work outside it. Whoever starts a capture waits for earlier work.
  if (is_capturing(to_handle(first)) || is_capturing(to_handle(second))) return;
  check(cudaStreamWaitEvent(to_handle(second), record_event(to_handle(first)).get(), 0),
        "cudaStreamWaitEvent");
}

std::function<bool()> watch_stream(int device, Stream stream) noexcept {
  const auto never = [] { return false; };
  const ContextGuard context(device);
  try {
    if (is_capturing(to_handle(stream))) return never;  // A graph can always be replayed.
    return [device, event = record_event(to_handle(stream))] {
      const ContextGuard context(device);
      return cudaEventQuery(event.get()) != cudaErrorNotReady;
    };
  } catch (const std::exception&) {
    return never;  // The GPU has failed, and the next call that uses it says so.
  }
}

template <class Kernel>
void run_on_active_device(const Kernel& k) {
  const OnGpu on_gpu(active_device);
  run(k);
}

}  // namespace
}  // namespace pullback::cuda

const pullback::Backend* pullback_backend() {
  using namespace pullback::cuda;
#define PULLBACK_LIST_ON_DEVICE(Kernel) .run_##Kernel = run_on_active_device<Kernel>,
  static const pullback::KernelTable kernels{PULLBACK_KERNELS(PULLBACK_LIST_ON_DEVICE)};
  static const pullback::Backend table{
      .device_count = [] { return static_cast<int>(all_gpus().size()); },
      .device_name = [](int device) { return all_gpus()[device].name; },
      .activate = [](int device) { active_device = device; },
      .synchronize = synchronize,
      .allocate = allocate,
      .release = release,
      .cache_limit = default_cache_limit,
      .upload = upload,
      .download = download,
      .order_streams = order_streams,
      .watch_stream = watch_stream,
      .kernels = &kernels};
#undef PULLBACK_LIST_ON_DEVICE
  return &table;
}
