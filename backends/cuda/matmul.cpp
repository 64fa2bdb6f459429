// Matrix products, through cuBLAS.
#include <cublas_v2.h>

#include <map>
#include <mutex>

#include "backends/cuda/common/runtime.h"
#include "core/kernels/matmul.h"

namespace pullback::cuda {
namespace {

void check(cublasStatus_t status, const char* what) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  if (status == CUBLAS_STATUS_ALLOC_FAILED) {
    throw MemoryError("there is no room on the GPU for cuBLAS. Drop tensors that are not needed.");
  }
  throw RuntimeError("cuBLAS failed in ", what, ": ", cublasGetStatusString(status), ".");
}

/// cuBLAS allocates for itself, so the room that it lacks may be in the buffer cache. A full GPU
/// can also keep it from starting at all.
template <class Attempt>
void check_with_room(const char* what, const Attempt& attempt) {
  cublasStatus_t status = attempt();
  if (status == CUBLAS_STATUS_ALLOC_FAILED || status == CUBLAS_STATUS_NOT_INITIALIZED) {
    empty_cache();
    status = attempt();
  }
  check(status, what);
}

/// A handle has one workspace, so the launches of two threads must not interleave.
std::mutex mutex;

/// A new handle works on the legacy default stream, and takes alpha and beta from the host.
cublasHandle_t handle() {
  static auto* handles = new std::map<int, cublasHandle_t>;  // CUDA may be gone by exit
  const int device = current_gpu().index;
  if (const auto found = handles->find(device); found != handles->end()) return found->second;
  cublasHandle_t created = nullptr;
  check_with_room("cublasCreate", [&] { return cublasCreate(&created); });
  check(cublasSetMathMode(created, CUBLAS_DEFAULT_MATH), "cublasSetMathMode");  // no TF32
  return (*handles)[device] = created;
}

template <class T, class Gemm>
void multiply_with(Gemm gemm, const Product& p) {
  const std::lock_guard lock(mutex);
  cublasHandle_t blas = handle();
  const T alpha = 1, beta = p.adds_to_out ? 1 : 0;
  const auto op = [](const Matrices& x) { return x.transposed ? CUBLAS_OP_T : CUBLAS_OP_N; };
  // cuBLAS reads by columns, so it sees each matrix transposed, and (a b)' is b' a'.
  check_with_room("gemmStridedBatched", [&] {
    return gemm(blas, op(p.b), op(p.a), p.n, p.m, p.k, &alpha, static_cast<const T*>(p.b.data),
                p.b.pitch, p.b.stride, static_cast<const T*>(p.a.data), p.a.pitch, p.a.stride,
                &beta, static_cast<T*>(p.out), p.out_pitch, p.out_stride, p.batch);
  });
}

}  // namespace

void multiply(const Product& product) {
  if (product.dtype == DType::float32) {
    multiply_with<float>(cublasSgemmStridedBatched_64, product);
  } else {
    multiply_with<double>(cublasDgemmStridedBatched_64, product);
  }
}

void run(const Matmul& k) {
  multiply({.dtype = k.dtype,
            .batch = k.batch,
            .m = k.m,
            .n = k.n,
            .k = k.k,
            .a = {k.a, k.transpose_a ? k.m : k.k, k.a_stride, k.transpose_a},
            .b = {k.b, k.transpose_b ? k.k : k.n, k.b_stride, k.transpose_b},
            .out = k.out,
            .out_pitch = k.n,
            .out_stride = k.m * k.n});
}

}  // namespace pullback::cuda
