// Stands in for the few cuBLAS calls that the back end makes.
#pragma once

#include <cuda_runtime.h>

enum cublasStatus_t {
  CUBLAS_STATUS_SUCCESS,
  CUBLAS_STATUS_NOT_INITIALIZED,
  CUBLAS_STATUS_ALLOC_FAILED,
  CUBLAS_STATUS_INVALID_VALUE,
};
enum cublasOperation_t { CUBLAS_OP_N, CUBLAS_OP_T };
using cublasHandle_t = struct cublasContext*;

#define EMULATED_GEMM(name, T)                                                                  \
  cublasStatus_t name(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b,    \
                      int64_t m, int64_t n, int64_t k, const T* alpha, const T* a, int64_t lda, \
                      const T* b, int64_t ldb, const T* beta, T c[], int64_t ldc)
#define EMULATED_BATCHED_GEMM(name, T)                                                          \
  cublasStatus_t name(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b,    \
                      int64_t m, int64_t n, int64_t k, const T* alpha, const T* a, int64_t lda, \
                      long long stride_a, const T* b, int64_t ldb, long long stride_b,          \
                      const T* beta, T c[], int64_t ldc, long long stride_c, int64_t batch)

extern "C" {
const char* cublasGetStatusString(cublasStatus_t status);
cublasStatus_t cublasCreate_v2(cublasHandle_t* handle);
cublasStatus_t cublasSetStream_v2(cublasHandle_t handle, cudaStream_t stream);
cublasStatus_t cublasSetWorkspace_v2(cublasHandle_t handle, void* workspace, size_t bytes);
EMULATED_GEMM(cublasSgemm_v2_64, float);
EMULATED_GEMM(cublasDgemm_v2_64, double);
EMULATED_BATCHED_GEMM(cublasSgemmStridedBatched_64, float);
EMULATED_BATCHED_GEMM(cublasDgemmStridedBatched_64, double);
}
