// Stands in for CUDA's header, so that a host compiler builds the back end's own sources. It has
// only what they use: anything else, such as a floating-point atomic, does not compile.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <span>
#include <tuple>
#include <type_traits>
#include <vector>

#define CUDART_VERSION 13000
#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(threads, blocks)
// These turn the declaration of dynamic shared memory into that of a pointer to it.
#define __shared__
#define __align__(bytes)
#define block_memory (*emulated_block_memory)

// ---- The runtime ----

enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidValue,
  cudaErrorMemoryAllocation,
  cudaErrorInsufficientDriver,
  cudaErrorNoKernelImageForDevice,
  cudaErrorNotReady,
};
enum cudaStreamCaptureStatus {
  cudaStreamCaptureStatusNone,
  cudaStreamCaptureStatusActive,
  cudaStreamCaptureStatusInvalidated,
};
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };
using cudaStream_t = struct CUstream_st*;
using cudaEvent_t = struct CUevent_st*;
#define cudaStreamLegacy reinterpret_cast<cudaStream_t>(1)
inline constexpr unsigned cudaEventDisableTiming = 2;

struct dim3 {
  dim3(unsigned x = 1) : x(x) {}
  unsigned x;
};

struct cudaDeviceProp {
  char name[256];
  size_t totalGlobalMem;
  int multiProcessorCount, major;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

const char* cudaGetErrorString(cudaError_t status);
cudaError_t cudaDriverGetVersion(int* version);
cudaError_t cudaGetDeviceCount(int* count);
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device);
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaMalloc(void** buffer, size_t bytes);
cudaError_t cudaFree(void* buffer);
cudaError_t cudaMallocHost(void** buffer, size_t bytes);
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream);
cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream);
cudaError_t cudaDeviceSynchronize();
cudaError_t cudaStreamSynchronize(cudaStream_t stream);
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status);
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags);
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags);
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream);
cudaError_t cudaEventDestroy(cudaEvent_t event);
cudaError_t cudaEventQuery(cudaEvent_t event);
cudaError_t cudaEventSynchronize(cudaEvent_t event);

namespace emulation {

using Parameters = std::vector<std::span<std::byte>>;
/// Queues `thread` for every thread. `parameters` are the bytes of the arguments that it holds.
cudaError_t launch(const cudaLaunchConfig_t& config, const Parameters& parameters,
                   const std::function<void()>& thread);

/// Counts an atomic, unless it is on shared memory.
void count_atomic(const void* at);

/// Waits for the whole warp, and returns the 32 values that its lanes gave.
const unsigned* warp_exchange(unsigned mask, unsigned value);

}  // namespace emulation

template <class... Parameters>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               std::type_identity_t<Parameters>... arguments) {
  static_assert((std::is_trivially_copyable_v<Parameters> && ...), "they travel as plain bytes");
  const auto held = std::make_shared<std::tuple<Parameters...>>(arguments...);
  const auto bytes_of = [](auto&... each) {
    return emulation::Parameters{std::as_writable_bytes(std::span(&each, 1))...};
  };
  return emulation::launch(*config, std::apply(bytes_of, *held),
                           [kernel, held] { std::apply(kernel, *held); });
}

// ---- Within a kernel ----

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

void __syncthreads(int line = __builtin_LINE());

inline void __syncwarp() { emulation::warp_exchange(~0U, 0); }

inline unsigned __shfl_xor_sync(unsigned mask, unsigned value, int distance) {
  const unsigned* values = emulation::warp_exchange(mask, value);
  return values[(threadIdx.x ^ distance) % 32];
}

inline unsigned __ballot_sync(unsigned mask, bool vote) {
  const unsigned* votes = emulation::warp_exchange(mask, vote ? 1 : 0);
  unsigned all = 0;
  for (int lane = 0; lane < 32; ++lane) all |= votes[lane] << lane;
  return all;
}

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
inline void __stwb(uint4* at, uint4 value) { *at = value; }

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline unsigned __umulhi(unsigned a, unsigned b) { return std::uint64_t{a} * b >> 32; }
inline std::uint64_t __umul64hi(std::uint64_t a, std::uint64_t b) {
  return static_cast<__uint128_t>(a) * b >> 64;
}

template <class T>
T rsqrt(T x) {
  return 1 / std::sqrt(x);
}

// Threads run one at a time, so these need no lock.
#define EMULATED_ATOMIC(name, result)            \
  template <std::integral T>                     \
  T name(T* at, std::type_identity_t<T> value) { \
    emulation::count_atomic(at);                 \
    const T old = *at;                           \
    *at = (result);                              \
    return old;                                  \
  }
EMULATED_ATOMIC(atomicAdd, old + value)
EMULATED_ATOMIC(atomicOr, old | value)
EMULATED_ATOMIC(atomicMin, value < old ? value : old)
EMULATED_ATOMIC(atomicMax, value > old ? value : old)
#undef EMULATED_ATOMIC
