// CUDA's runtime calls for devices, memory and launches. streams.cpp runs the work that they queue.
#include <algorithm>
#include <cstdio>
#include <deque>
#include <mutex>
#include <utility>

#include "tests/cuda/emulation/machine.h"

struct CUctx_st {
  int device;
  bool exists = false;
};

namespace emulation {

EmulatedCounts counts{};

namespace {

CUctx_st contexts[device_count] = {{0}, {1}};
thread_local CUctx_st* context = nullptr;
thread_local char last_fault[256];
bool checks_races = true;

// Never destroyed, since a static tensor may be freed later.
std::mutex& mutex = *new std::mutex;
auto& pinned_buffers = *new std::deque<std::vector<unsigned char>>;

bool is_pinned(const unsigned char* first, size_t bytes) {
  return std::ranges::any_of(pinned_buffers, [&](const auto& pinned) {
    return first >= pinned.data() && first + bytes <= pinned.data() + pinned.size();
  });
}

/// Runs a kernel forwards and, from the same memory, backwards. A race makes the results differ.
void run_in_both_orders(const cudaLaunchConfig_t& config, const ScopedAccess& access,
                        const std::function<void()>& thread) {
  const std::vector<std::span<unsigned char>> buffers = access.buffers();
  std::vector<std::vector<unsigned char>> snapshots;
  snapshots.reserve(buffers.size());
  for (const auto& buffer : buffers) snapshots.emplace_back(buffer.begin(), buffer.end());
  const int64_t atomics = counts.atomics;
  run_grid(config, thread, Order::forward);
  counts.atomics = atomics;  // The second run counts them.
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

int current_device() {
  // As in CUDA, a thread that has chosen no device gets the first, and that creates its context.
  if (context == nullptr) context = &contexts[0];
  context->exists = true;
  return context->device;
}

cudaError_t api_call(const std::function<void()>& body) {
  const std::lock_guard lock(mutex);
  try {
    body();
  } catch (const Fault& fault) {
    std::snprintf(last_fault, sizeof last_fault, "%s", fault.what());
    return cudaErrorInvalidValue;
  }
  return cudaSuccess;
}

cudaError_t launch(const cudaLaunchConfig_t& config, const Parameters& parameters,
                   const std::function<void()>& thread) {
  return api_call([&] {
    require(config.gridDim.x >= 1 && config.gridDim.x <= INT32_MAX,
            "a grid must have 1 to 2^31 - 1 blocks");
    require(config.blockDim.x >= 1 && config.blockDim.x <= max_threads,
            "a block must have 1 to 1024 threads");
    require(config.dynamicSmemBytes <= max_shared_bytes, "shared memory is limited to 48 kB");
    size_t bytes = 0;
    for (const std::span<std::byte> parameter : parameters) bytes += parameter.size();
    require(bytes <= 4096, "parameters are limited to 4 kB");

    ++counts.launches;
    enqueue(config.stream, [config, parameters, thread, device = current_device()] {
      ScopedAccess access(device);
      for (const std::span<std::byte> parameter : parameters) access.open_pointers(parameter);
      checks_races ? run_in_both_orders(config, access, thread)
                   : run_grid(config, thread, Order::forward);
    });
  });
}

}  // namespace emulation

using namespace emulation;

extern "C" int cuCtxGetCurrent(CUctx_st** current) {
  *current = context;
  return 0;
}

extern "C" int cuCtxSetCurrent(CUctx_st* wanted) {
  context = wanted;
  return 0;
}

const char* cudaGetErrorString(cudaError_t) { return last_fault; }

cudaError_t cudaDriverGetVersion(int* version) {
  return api_call([&] { *version = CUDART_VERSION; });
}

cudaError_t cudaGetDeviceCount(int* count) {
  return api_call([&] { *count = device_count; });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  // With one multiprocessor, grids are small, so modest sizes test the grid-stride loops.
  return api_call([&] { *properties = {"an emulation on the CPU", capacity(), 1, /*major=*/8}; });
}

cudaError_t cudaGetDevice(int* current) {
  *current = context != nullptr ? context->device : 0;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int wanted) {
  return api_call([&] {
    require(wanted >= 0 && wanted < device_count, "there is no such device");
    context = &contexts[wanted];
    context->exists = true;  // as since CUDA 12
  });
}

cudaError_t cudaMalloc(void** buffer, size_t bytes) {
  const cudaError_t status = api_call([&] {
    refuse_in_any_capture();
    ++counts.mallocs;
    require(bytes > 0, "cudaMalloc of no bytes");
    *buffer = allocate(bytes);
  });
  return status == cudaSuccess && *buffer == nullptr ? cudaErrorMemoryAllocation : status;
}

cudaError_t cudaFree(void* buffer) {
  return api_call([&] { release(buffer); });
}

cudaError_t cudaMallocHost(void** buffer, size_t bytes) {
  return api_call([&] {
    wait_for_device();
    *buffer = pinned_buffers.emplace_back(bytes, poison).data();
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return api_call([&] {
    const bool is_upload = kind == cudaMemcpyHostToDevice;
    require(!is_upload || is_pinned(static_cast<const unsigned char*>(from), bytes),
            "only a copy from pinned memory is sure not to wait");
    enqueue(stream, [=, device = current_device()] {
      ScopedAccess access(device);
      access.open(is_upload ? to : from, bytes);
      std::memcpy(to, from, bytes);
    });
  });
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  return api_call([&] {
    ++counts.launches;
    enqueue(stream, [=, device = current_device()] {
      ScopedAccess access(device);
      access.open(to, bytes);
      std::memset(to, value, bytes);
    });
  });
}

void emulated_counts(EmulatedCounts* out) {
  api_call([&] { *out = counts; });
}

bool emulated_has_context(int device) { return contexts[device].exists; }

void emulated_skip_race_checks() { checks_races = false; }
