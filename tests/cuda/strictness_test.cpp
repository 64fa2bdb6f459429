// Kernels and calls that are broken on purpose: the emulation must notice each of them.
#include <cublas_v2.h>
#include <gtest/gtest.h>

#include <cmath>

#include "tests/cuda/emulation/machine.h"

extern __shared__ float block_memory[];

namespace {

constexpr int count = 64;

class Strictness : public ::testing::Test {
 protected:
  static float* allocate(int elements = count) {
    void* data = nullptr;
    EXPECT_EQ(cudaMalloc(&data, elements * sizeof(float)), cudaSuccess);
    return static_cast<float*>(data);
  }

  static float read(const float* at) {
    float value = 0;
    cudaMemcpyAsync(&value, at, sizeof value, cudaMemcpyDeviceToHost, cudaStreamLegacy);
    EXPECT_EQ(cudaDeviceSynchronize(), cudaSuccess);
    return value;
  }

  /// Runs what a call has queued, and gives "ok" or the emulation's error message.
  static std::string outcome(bool ok) {
    return ok && cudaDeviceSynchronize() == cudaSuccess ? "ok"
                                                        : cudaGetErrorString(cudaErrorInvalidValue);
  }

  static std::string run(void (*kernel)(float*), float* data, unsigned blocks = 1,
                         unsigned threads = count, size_t shared = count * sizeof(float)) {
    const cudaLaunchConfig_t config{dim3(blocks), dim3(threads), shared, cudaStreamLegacy};
    return outcome(cudaLaunchKernelEx(&config, kernel, data) == cudaSuccess);
  }

  float* out = allocate();
};
using StrictnessDeathTest = Strictness;

const std::string race = "a kernel's result depends on the order of its threads";

enum Barriers { after_write = 1, after_read = 2, both = after_write | after_read };

/// Each thread reads what the thread `Distance` further on wrote, in two rounds.
template <Barriers Present, int Distance>
__global__ void rotate(float* out) {
  float sum = 0;
  for (int round = 1; round <= 2; ++round) {
    block_memory[threadIdx.x] = static_cast<float>(round * threadIdx.x);
    if (Present & after_write) __syncthreads();
    sum += block_memory[(threadIdx.x + Distance) % count];
    if (Present & after_read) __syncthreads();
  }
  out[threadIdx.x] = sum;
}

__global__ void do_nothing(float*) {}

TEST_F(Strictness, CorrectKernelPasses) {
  EXPECT_EQ(run(rotate<both, 1>, out), "ok");
  EXPECT_EQ(read(out + 6), 21);
}

TEST_F(Strictness, MissingBarriers) {
  EXPECT_EQ(run(rotate<after_read, 32>, out), race);
  EXPECT_EQ(run(rotate<after_write, 32>, out), race);
  EXPECT_EQ(run(rotate<after_read, 1>, out), race) << "a warp does not run in step either";
}

TEST_F(Strictness, ShuffleIsNoBarrierBetweenWarps) {
  const auto kernel = [](float* out) {
    block_memory[threadIdx.x] = 1;
    __shfl_xor_sync(~0U, 0, 1);
    out[threadIdx.x] = block_memory[threadIdx.x ^ 32];
  };
  EXPECT_EQ(run(kernel, out), race);
}

TEST_F(Strictness, RaceBetweenBlocks) {
  const auto kernel = [](float* out) { *out = static_cast<float>(blockIdx.x); };
  EXPECT_EQ(run(kernel, out, 2, 1), race);
}

TEST_F(Strictness, BarrierThatSomeThreadsMiss) {
  const auto leaves_early = [](float*) {
    if (threadIdx.x < 40) __syncthreads();
  };
  const auto two_barriers = [](float*) {
    if (threadIdx.x < 32) return __syncthreads();
    __syncthreads();
  };
  const std::string message = "not every thread of a block reached the same __syncthreads";
  EXPECT_EQ(run(leaves_early, out), message);
  EXPECT_EQ(run(two_barriers, out), message);
}

TEST_F(Strictness, ShuffleThatSomeLanesMiss) {
  const auto kernel = [](float* out) {
    if (threadIdx.x < 40) out[threadIdx.x] = __shfl_xor_sync(~0U, threadIdx.x, 4);
  };
  EXPECT_EQ(run(kernel, out), "not every lane of a warp reached a shuffle or vote");
  EXPECT_EQ(run(kernel, out, 1, 32), "ok");
  EXPECT_EQ(read(out + 1), 5);
}

TEST_F(Strictness, UnwrittenMemoryIsPoison) {
  EXPECT_TRUE(std::isnan(read(out + count - 1)));
  const auto kernel = [](float* out) {
    out[blockIdx.x] = block_memory[0];
    block_memory[0] = 1;
  };
  EXPECT_EQ(run(kernel, out, 2, 1), "ok");
  EXPECT_TRUE(std::isnan(read(out)) && std::isnan(read(out + 1)));
}

TEST_F(Strictness, LaunchLimits) {
  EXPECT_EQ(run(do_nothing, out, 1, 1024, 48 << 10), "ok");
  EXPECT_EQ(run(do_nothing, out, 0), "a grid must have 1 to 2^31 - 1 blocks");
  EXPECT_EQ(run(do_nothing, out, 1U << 31), "a grid must have 1 to 2^31 - 1 blocks");
  EXPECT_EQ(run(do_nothing, out, 1, 1025), "a block must have 1 to 1024 threads");
  EXPECT_EQ(run(do_nothing, out, 1, 1, (48 << 10) + 1), "shared memory is limited to 48 kB");

  struct Large {
    char bytes[4097];
  };
  const cudaLaunchConfig_t config{dim3(1), dim3(1), 0, cudaStreamLegacy};
  void (*kernel)(Large) = [](Large) {};
  EXPECT_EQ(outcome(cudaLaunchKernelEx(&config, kernel, Large{}) == cudaSuccess),
            "parameters are limited to 4 kB");
}

TEST_F(StrictnessDeathTest, PointersToTheWrongMemory) {
  const auto write = [](float* out) { *out = 0; };
  float on_host = 0;
  EXPECT_EQ(run(write, out), "ok");
  EXPECT_DEATH(run(write, &on_host), "");
  EXPECT_DEATH((cudaSetDevice(1), run(write, out)), "");
  EXPECT_DEATH((cudaFree(out), run(write, out)), "");
}

TEST_F(Strictness, WritesBeforeTheStart) {
  EXPECT_EQ(run([](float* out) { out[-1] = 0; }, allocate(3)),
            "a kernel wrote before the start of a buffer");
  EXPECT_EQ(run([](float*) { (block_memory + threadIdx.x)[-1] = 0; }, out),
            "a kernel wrote before the start of shared memory");
}

TEST_F(StrictnessDeathTest, ReadsPastTheEnd) {
  EXPECT_DEATH(run([](float* out) { *out = out[count]; }, out), "");
  EXPECT_DEATH(run([](float* out) { *out = block_memory[count]; }, out), "");
}

TEST_F(StrictnessDeathTest, HostReadsDeviceMemory) {
  EXPECT_DEATH((void)*static_cast<volatile float*>(out), "");
}

TEST_F(StrictnessDeathTest, MisalignedWideLoad) {
  struct alignas(16) Quad {
    float x, y, z, w;
  };
  EXPECT_DEATH(run([](float* out) { *out = reinterpret_cast<Quad*>(out + 1)->x; }, out), "");
}

TEST_F(Strictness, PinnedMemoryReusedTooEarly) {
  void* pinned = nullptr;
  ASSERT_EQ(cudaMallocHost(&pinned, 4), cudaSuccess);
  ASSERT_EQ(cudaMemcpyAsync(out, pinned, 4, cudaMemcpyHostToDevice, cudaStreamLegacy), cudaSuccess);
  *static_cast<float*>(pinned) = 1;
  EXPECT_EQ(read(out), 1) << "the copy must run late, and see the later value";
}

TEST_F(Strictness, StreamsAreNotOrderedUnasked) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  auto* side = reinterpret_cast<cudaStream_t>(emulated_stream(0));
  cudaMemsetAsync(out, 0, sizeof(float), side);
  float value = 0;
  cudaMemcpyAsync(&value, out, sizeof value, cudaMemcpyDeviceToHost, cudaStreamLegacy);
  ASSERT_EQ(cudaStreamSynchronize(cudaStreamLegacy), cudaSuccess);
  EXPECT_TRUE(std::isnan(value));
}

TEST_F(Strictness, CublasArguments) {
  cublasHandle_t handle = nullptr;
  ASSERT_EQ(cublasCreate_v2(&handle), CUBLAS_STATUS_SUCCESS);
  const float one = 1, zero = 0, *in = allocate();
  // Two products of [4, 3] and [3, 2].
  const auto gemm = [&](cublasOperation_t op_a, int64_t lda, int64_t stride_c, const float* b) {
    return outcome(cublasSgemmStridedBatched_64(handle, op_a, CUBLAS_OP_N, 4, 2, 3, &one, in, lda,
                                                12, b, 3, 0, &zero, out, 4, stride_c,
                                                2) == CUBLAS_STATUS_SUCCESS);
  };
  EXPECT_EQ(gemm(CUBLAS_OP_T, 3, 8, in), "ok");
  EXPECT_EQ(gemm(CUBLAS_OP_N, 3, 8, in), "a leading dimension is less than its matrix's rows");
  EXPECT_EQ(gemm(CUBLAS_OP_N, 30, 8, in), "an operand runs past the end of its buffer");
  EXPECT_EQ(gemm(CUBLAS_OP_N, 4, 7, in), "the results of a batch overlap");
  EXPECT_EQ(gemm(CUBLAS_OP_N, 4, 8, out + 2), "the result overlaps an operand");
  EXPECT_EQ(gemm(CUBLAS_OP_N, 4, 8, &one), "a pointer is not to device memory");
}

}  // namespace
