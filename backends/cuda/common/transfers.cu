#include "backends/cuda/common/transfers.h"

#include <array>
#include <cstring>
#include <mutex>

#include "backends/cuda/common/launch.cuh"

namespace pullback::cuda {
namespace {

/// A ring of pinned host buffers for uploads. A copy straight from the caller's memory would wait
/// for the GPU if that is pageable, and would still be reading after it returns if that is pinned.
class StagingBuffers {
 public:
  void upload(std::byte* to, const std::byte* from, int64_t bytes) {
    const std::lock_guard lock(mutex_);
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
      check(cudaMemcpyAsync(to + done, buffer, count, cudaMemcpyHostToDevice, current_stream()),
            "cudaMemcpyAsync");
      check(cudaEventRecord(copy_done, current_stream()), "cudaEventRecord");
    }
  }

 private:
  // The host waits only when every slot is in use, so it can run this far ahead of the GPU.
  static constexpr int64_t slots = 64, slot_bytes = 1 << 20;
  std::mutex mutex_;
  std::array<cudaEvent_t, slots> copy_done_{};
  void* pinned_ = nullptr;
  int64_t next_slot_ = 0;
};

/// As many bytes as fit among a kernel's arguments, which are limited to 4096.
struct Parcel {
  static constexpr int64_t capacity = 4000;
  std::byte bytes[capacity];
};

__global__ void unpack(std::byte* to, int64_t count, const __grid_constant__ Parcel parcel) {
  for (const int64_t i : grid_stride(count)) to[i] = parcel.bytes[i];
}

/// A graph would replay a copy from a staging buffer that has long been reused. It keeps its
/// kernels' arguments, though, so the bytes travel as those.
void upload_into_graph(std::byte* to, const std::byte* from, int64_t bytes) {
  // This holds the tables of `interpolate` and `pad`. More would fill the graph with launches.
  constexpr int64_t max_bytes = 1 << 20;
  if (bytes > max_bytes) refuse_capture("copy more than 1 MB from the host");
  for (int64_t done = 0; done < bytes; done += Parcel::capacity) {
    const int64_t count = smaller(Parcel::capacity, bytes - done);
    Parcel parcel{};
    std::memcpy(parcel.bytes, from + done, count);
    launch_kernel(unpack, grid_for(count), to + done, count, parcel);
  }
}

}  // namespace

void copy_to_gpu(void* to, const void* from_host, int64_t bytes) {
  if (is_capturing(current_stream())) {
    return upload_into_graph(as<std::byte>(to), as<std::byte>(from_host), bytes);
  }
  static auto* const staging =
      new StagingBuffers[all_gpus().size()];  // leaked: CUDA may exit first
  staging[current_gpu().index].upload(as<std::byte>(to), as<std::byte>(from_host), bytes);
}

void copy_to_host(void* to_host, const void* from, int64_t bytes) {
  refuse_capture("wait for the GPU, to check or read values on the host");
  check(cudaMemcpyAsync(to_host, from, bytes, cudaMemcpyDeviceToHost, current_stream()),
        "cudaMemcpyAsync");
  check(cudaStreamSynchronize(current_stream()), "cudaStreamSynchronize");
}

}  // namespace pullback::cuda
