// Stands in for CUDA's header, so that a host compiler builds the back end's own sources. It has
// only what they use: anything else, such as a floating-point atomic, does not compile.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <span>
#include <type_traits>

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
};
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };
using cudaStream_t = struct CUstream_st*;
using cudaEvent_t = struct CUevent_st*;
extern CUstream_st* const cudaStreamLegacy;
inline constexpr unsigned cudaEventDisableTiming = 2;

struct dim3 {
  dim3(unsigned x = 1) : x(x) {}
  unsigned x;
};

struct cudaDeviceProp {
  char name[256];
  size_t totalGlobalMem;
  int multiProcessorCount;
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
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind);
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream);
cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags);
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags);
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream);
cudaError_t cudaEventSynchronize(cudaEvent_t event);

namespace emulation {

/// Runs `thread` for every thread. `parameters` holds the kernel's arguments, as raw bytes.
cudaError_t launch(const cudaLaunchConfig_t& config,
                   std::initializer_list<std::span<std::byte>> parameters,
                   const std::function<void()>& thread);

/// Waits for the whole warp, and returns the 32 values that its lanes gave.
const unsigned* warp_exchange(unsigned mask, unsigned value);

}  // namespace emulation

template <class... Parameters>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               std::type_identity_t<Parameters>... arguments) {
  static_assert((std::is_trivially_copyable_v<Parameters> && ...), "they travel as plain bytes");
  return emulation::launch(*config, {std::as_writable_bytes(std::span(&arguments, 1))...},
                           [&] { kernel(arguments...); });
}

// ---- Within a kernel ----

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

void __syncthreads(int line = __builtin_LINE());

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

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline std::uint64_t __umul64hi(std::uint64_t a, std::uint64_t b) {
  return static_cast<__uint128_t>(a) * b >> 64;
}

// Threads run one at a time, so these need no lock. Unlike CUDA's, they do not return the old
// value, which would depend on the order of the threads.
inline void atomicAdd(unsigned long long* at, unsigned long long value) { *at += value; }
inline void atomicOr(unsigned long long* at, unsigned long long value) { *at |= value; }
inline void atomicMax(unsigned long long* at, unsigned long long value) {
  *at = value > *at ? value : *at;
}
inline void atomicMax(unsigned* at, unsigned value) { *at = value > *at ? value : *at; }
