// Emulates cuBLAS's matrix products with plain loops, and checks its rules for arguments.
#include <cublas_v2.h>

#include <deque>

#include "tests/cuda/emulation/machine.h"

struct cublasContext {
  int device;
  cudaStream_t stream;
};

namespace emulation {
namespace {

/// A batch of column-major matrices that are [rows, columns] once `op` is applied.
template <class T>
struct Operand {
  Operand(T* data, cublasOperation_t op, int64_t rows, int64_t columns, int64_t ld, int64_t stride,
          int64_t batch)
      : data(data),
        row_step(op == CUBLAS_OP_N ? 1 : ld),
        col_step(op == CUBLAS_OP_N ? ld : 1),
        stride(stride),
        extent((rows - 1) * row_step + (columns - 1) * col_step + 1),
        end(data + (batch - 1) * stride + extent) {
    require(ld >= (op == CUBLAS_OP_N ? rows : columns),
            "a leading dimension is less than its matrix's rows");
    require(stride >= 0, "a batch stride is negative");
  }
  void open(ScopedAccess& access) const { access.open(data, (end - data) * sizeof(T)); }

  T* data;
  int64_t row_step, col_step, stride, extent;
  T* end;
};

cublasStatus_t status_of(const std::function<void()>& body) {
  return api_call(body) == cudaSuccess ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_INVALID_VALUE;
}

template <class T>
cublasStatus_t gemm(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b,
                    int64_t m, int64_t n, int64_t k, T alpha, const T* a, int64_t lda,
                    int64_t stride_a, const T* b, int64_t ldb, int64_t stride_b, T beta, T* c,
                    int64_t ldc, int64_t stride_c, int64_t batch) {
  return status_of([&] {
    require(handle->device == current_device(), "a handle belongs to another device");
    require(m > 0 && n > 0 && k > 0 && batch > 0, "a size is not positive");
    const Operand left(a, op_a, m, k, lda, stride_a, batch);
    const Operand right(b, op_b, k, n, ldb, stride_b, batch);
    const Operand out(c, CUBLAS_OP_N, m, n, ldc, stride_c, batch);
    require(batch == 1 || stride_c >= out.extent, "the results of a batch overlap");
    require((out.end <= a || left.end <= c) && (out.end <= b || right.end <= c),
            "the result overlaps an operand");

    ++counts.launches;
    enqueue(handle->stream, [=, device = handle->device] {
      ScopedAccess access(device);
      left.open(access);
      right.open(access);
      out.open(access);
      for (int64_t item = 0; item < batch; ++item) {
        for (int64_t j = 0; j < n; ++j) {
          const T* column = b + item * stride_b + j * right.col_step;
          for (int64_t i = 0; i < m; ++i) {
            const T* row = a + item * stride_a + i * left.row_step;
            double sum = 0;
            for (int64_t t = 0; t < k; ++t)
              sum += row[t * left.col_step] * column[t * right.row_step];
            T& result = c[item * stride_c + j * ldc + i];
            result = static_cast<T>(alpha * sum + (beta == 0 ? 0 : beta * result));
          }
        }
      }
    });
  });
}

}  // namespace
}  // namespace emulation

using namespace emulation;

EMULATED_GEMM(cublasSgemm_v2_64, float) {
  return gemm(handle, op_a, op_b, m, n, k, *alpha, a, lda, 0, b, ldb, 0, *beta, c, ldc, 0, 1);
}

EMULATED_GEMM(cublasDgemm_v2_64, double) {
  return gemm(handle, op_a, op_b, m, n, k, *alpha, a, lda, 0, b, ldb, 0, *beta, c, ldc, 0, 1);
}

EMULATED_BATCHED_GEMM(cublasSgemmStridedBatched_64, float) {
  ++counts.batched_products;
  return gemm(handle, op_a, op_b, m, n, k, *alpha, a, lda, stride_a, b, ldb, stride_b, *beta, c,
              ldc, stride_c, batch);
}

EMULATED_BATCHED_GEMM(cublasDgemmStridedBatched_64, double) {
  ++counts.batched_products;
  return gemm(handle, op_a, op_b, m, n, k, *alpha, a, lda, stride_a, b, ldb, stride_b, *beta, c,
              ldc, stride_c, batch);
}

const char* cublasGetStatusString(cublasStatus_t) {
  return cudaGetErrorString(cudaErrorInvalidValue);
}

cublasStatus_t cublasCreate_v2(cublasHandle_t* handle) {
  // Like the real one, a handle takes memory of its own.
  void* memory = nullptr;
  if (cudaMalloc(&memory, 32 << 20) != cudaSuccess) return CUBLAS_STATUS_ALLOC_FAILED;
  static auto& handles = *new std::deque<cublasContext>;
  return status_of([&] {
    *handle = &handles.emplace_back(cublasContext{current_device(), cudaStreamLegacy});
  });
}

cublasStatus_t cublasSetStream_v2(cublasHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace_v2(cublasHandle_t, void* workspace, size_t) {
  constexpr std::uintptr_t alignment = 256;
  return status_of([&] {
    require(reinterpret_cast<std::uintptr_t>(workspace) % alignment == 0,
            "a workspace is not aligned");
  });
}
