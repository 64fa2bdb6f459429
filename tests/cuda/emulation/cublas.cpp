// Emulates cuBLAS's batched matrix product with plain loops, and checks its rules for arguments.
#include <cublas_v2.h>

#include <algorithm>
#include <deque>

#include "tests/cuda/emulation/machine.h"

struct cublasContext {
  int device;
};

namespace emulation {
namespace {

/// A batch of column-major matrices that are [rows, columns] once `op` is applied.
template <class T>
struct Operand {
  Operand(T* data, cublasOperation_t op, int64_t rows, int64_t columns, int64_t ld, int64_t stride,
          int64_t batch, ScopedAccess& access)
      : data(data),
        row_step(op == CUBLAS_OP_N ? 1 : ld),
        col_step(op == CUBLAS_OP_N ? ld : 1),
        stride(stride),
        extent((rows - 1) * row_step + (columns - 1) * col_step + 1),
        end(data + (batch - 1) * stride + extent) {
    require(ld >= (op == CUBLAS_OP_N ? rows : columns),
            "a leading dimension is less than its matrix's rows");
    require(stride >= 0, "a batch stride is negative");
    access.open(data, (end - data) * sizeof(T));
  }

  T* data;
  int64_t row_step, col_step, stride, extent;
  T* end;
};

cublasStatus_t status_of(const std::function<void()>& body) {
  return api_call(body) == cudaSuccess ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_INVALID_VALUE;
}

}  // namespace

template <class T>
cublasStatus_t gemm(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b,
                    int64_t m, int64_t n, int64_t k, const T* alpha, const T* a, int64_t lda,
                    long long stride_a, const T* b, int64_t ldb, long long stride_b, const T* beta,
                    T* c, int64_t ldc, long long stride_c, int64_t batch) {
  return status_of([&] {
    require(handle->device == current_device(), "a handle belongs to another device");
    require(m > 0 && n > 0 && k > 0 && batch > 0, "a size is not positive");
    ScopedAccess access;
    const Operand left(a, op_a, m, k, lda, stride_a, batch, access);
    const Operand right(b, op_b, k, n, ldb, stride_b, batch, access);
    const Operand out(c, CUBLAS_OP_N, m, n, ldc, stride_c, batch, access);
    require(batch == 1 || stride_c >= out.extent, "the results of a batch overlap");
    require((out.end <= a || left.end <= c) && (out.end <= b || right.end <= c),
            "the result overlaps an operand");

    for (int64_t item = 0; item < batch; ++item) {
      for (int64_t j = 0; j < n; ++j) {
        const T* column = b + item * stride_b + j * right.col_step;
        for (int64_t i = 0; i < m; ++i) {
          const T* row = a + item * stride_a + i * left.row_step;
          double sum = 0;
          for (int64_t t = 0; t < k; ++t)
            sum += row[t * left.col_step] * column[t * right.row_step];
          T& result = c[item * stride_c + j * ldc + i];
          result = static_cast<T>(*alpha * sum + (*beta == 0 ? 0 : *beta * result));
        }
      }
    }
  });
}

template std::remove_pointer_t<decltype(cublasSgemmStridedBatched_64)> gemm<float>;
template std::remove_pointer_t<decltype(cublasDgemmStridedBatched_64)> gemm<double>;

}  // namespace emulation

const char* cublasGetStatusString(cublasStatus_t) {
  return cudaGetErrorString(cudaErrorInvalidValue);
}

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  // Like the real one, a handle takes a workspace.
  void* workspace = nullptr;
  if (cudaMalloc(&workspace, 32 << 20) != cudaSuccess) return CUBLAS_STATUS_ALLOC_FAILED;
  static auto& handles = *new std::deque<cublasContext>;
  return emulation::status_of(
      [&] { *handle = &handles.emplace_back(cublasContext{emulation::current_device()}); });
}

cublasStatus_t cublasSetMathMode(cublasHandle_t, cublasMath_t) { return CUBLAS_STATUS_SUCCESS; }
