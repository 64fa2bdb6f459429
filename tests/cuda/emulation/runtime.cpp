// CUDA's runtime calls. Work is done at once, but counts as queued until the host waits for it.
#include <algorithm>
#include <cstdio>
#include <deque>
#include <mutex>

#include "tests/cuda/emulation/machine.h"

struct CUstream_st {};
struct CUevent_st {
  int device;
  int64_t recorded_at = -1;  // how many times the host had waited when it was recorded
};

namespace emulation {
namespace {

CUstream_st legacy_stream;
thread_local int device = 0;
thread_local char last_fault[256];

/// A queued copy from pinned memory, and the bytes that it read, which must not change yet.
struct Upload {
  const unsigned char* from;
  std::vector<unsigned char> bytes;
};

struct Machine {
  std::mutex mutex;
  CallCounts call_counts{};
  std::deque<std::vector<unsigned char>> pinned;
  std::deque<CUevent_st> events;
  std::vector<Upload> uploads;
};
Machine& machine = *new Machine;  // never destroyed, since a static tensor may be freed later

void wait_for_queue() {
  ++machine.call_counts.waits;
  std::vector<Upload> uploads;
  uploads.swap(machine.uploads);
  for (const Upload& upload : uploads) {
    require(std::equal(upload.bytes.begin(), upload.bytes.end(), upload.from),
            "pinned memory changed while a copy from it was queued");
  }
}

void require_legacy(cudaStream_t stream) {
  require(stream == cudaStreamLegacy, "work is not on the legacy default stream");
}

void copy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  ScopedAccess access;
  access.open(kind == cudaMemcpyHostToDevice ? to : from, bytes);
  std::memcpy(to, from, bytes);
}

/// Runs a kernel forwards and, from the same memory, backwards. A race makes the results differ.
void run_in_both_orders(const cudaLaunchConfig_t& config, const ScopedAccess& access,
                        const std::function<void()>& thread) {
  const std::vector<std::span<unsigned char>> buffers = access.buffers();
  std::vector<std::vector<unsigned char>> snapshots;
  snapshots.reserve(buffers.size());
  for (const auto& buffer : buffers) snapshots.emplace_back(buffer.begin(), buffer.end());
  run_grid(config, thread, Order::forward);
  for (size_t i = 0; i < buffers.size(); ++i) {
    std::swap_ranges(buffers[i].begin(), buffers[i].end(), snapshots[i].begin());
  }
  run_grid(config, thread, Order::backward);
  access.check_margins();
  for (size_t i = 0; i < buffers.size(); ++i) {
    require(std::equal(buffers[i].begin(), buffers[i].end(), snapshots[i].begin()),
            "a kernel's result depends on the order of its threads");
  }
}

}  // namespace

CallCounts call_counts() {
  const std::lock_guard lock(machine.mutex);
  return machine.call_counts;
}

int current_device() { return device; }

cudaError_t api_call(const std::function<void()>& body) {
  const std::lock_guard lock(machine.mutex);
  try {
    body();
  } catch (const Fault& fault) {
    std::snprintf(last_fault, sizeof last_fault, "%s", fault.what());
    return cudaErrorInvalidValue;
  }
  return cudaSuccess;
}

cudaError_t launch(const cudaLaunchConfig_t& config,
                   std::initializer_list<std::span<std::byte>> parameters,
                   const std::function<void()>& thread) {
  return api_call([&] {
    ++machine.call_counts.launches;
    require_legacy(config.stream);
    require(config.gridDim.x >= 1 && config.gridDim.x <= INT32_MAX,
            "a grid must have 1 to 2^31 - 1 blocks");
    require(config.blockDim.x >= 1 && config.blockDim.x <= max_threads,
            "a block must have 1 to 1024 threads");
    require(config.dynamicSmemBytes <= max_shared_bytes, "shared memory is limited to 48 kB");
    ScopedAccess access;
    size_t bytes = 0;
    for (const std::span<std::byte> parameter : parameters) {
      bytes += parameter.size();
      access.open_pointers(parameter);
    }
    require(bytes <= 4096, "parameters are limited to 4 kB");
    run_in_both_orders(config, access, thread);
  });
}

}  // namespace emulation

using namespace emulation;

CUstream_st* const cudaStreamLegacy = &legacy_stream;

const char* cudaGetErrorString(cudaError_t) { return last_fault; }

cudaError_t cudaDriverGetVersion(int* version) {
  return api_call([&] { *version = CUDART_VERSION; });
}

cudaError_t cudaGetDeviceCount(int* count) {
  return api_call([&] { *count = device_count; });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  // With one multiprocessor, grids are small, so modest sizes test the grid-stride loops.
  return api_call([&] { *properties = {"an emulation on the CPU", capacity(), 1}; });
}

cudaError_t cudaGetDevice(int* current) {
  *current = device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int wanted) {
  return api_call([&] {
    require(wanted >= 0 && wanted < device_count, "there is no such device");
    device = wanted;
  });
}

cudaError_t cudaMalloc(void** buffer, size_t bytes) {
  const cudaError_t status = api_call([&] {
    ++machine.call_counts.mallocs;
    require(bytes > 0, "cudaMalloc of no bytes");
    *buffer = allocate(bytes);
  });
  return status == cudaSuccess && *buffer == nullptr ? cudaErrorMemoryAllocation : status;
}

cudaError_t cudaFree(void* buffer) {
  return api_call([&] {
    wait_for_queue();
    release(buffer);
  });
}

cudaError_t cudaMallocHost(void** buffer, size_t bytes) {
  return api_call([&] {
    wait_for_queue();
    *buffer = machine.pinned.emplace_back(bytes, poison).data();
  });
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  return api_call([&] {
    wait_for_queue();
    copy(to, from, bytes, kind);
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return api_call([&] {
    require_legacy(stream);
    const auto* first = static_cast<const unsigned char*>(from);
    const auto holds = [&](const auto& pinned) {
      return first >= pinned.data() && first + bytes <= pinned.data() + pinned.size();
    };
    require(std::any_of(machine.pinned.begin(), machine.pinned.end(), holds),
            "only a copy from pinned memory is sure not to wait");
    copy(to, from, bytes, kind);
    machine.uploads.push_back({first, {first, first + bytes}});
  });
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  return api_call([&] {
    require_legacy(stream);
    ScopedAccess access;
    access.open(to, bytes);
    std::memset(to, value, bytes);
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return api_call([&] {
    require_legacy(stream);
    wait_for_queue();
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  return api_call([&] {
    require(event->recorded_at >= 0, "waiting for an event that was never recorded orders nothing");
    machine.call_counts.waiting_stream = stream;
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return api_call([&] { *event = &machine.events.emplace_back(CUevent_st{device}); });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return api_call([&] {
    require_legacy(stream);
    require(event->device == device, "an event belongs to another device");
    event->recorded_at = machine.call_counts.waits;
  });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return api_call([&] {
    if (event->recorded_at == machine.call_counts.waits) wait_for_queue();
  });
}
