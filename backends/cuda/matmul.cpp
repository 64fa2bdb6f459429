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

/// Makes a cuBLAS call, and if it lacked memory, empties the buffer cache and makes it again. On a
/// full GPU, cuBLAS may also report that it could not initialise.
template <class Attempt>
void check_or_retry(const char* what, const Attempt& attempt) {
  cublasStatus_t status = attempt();
  if (status == CUBLAS_STATUS_ALLOC_FAILED || status == CUBLAS_STATUS_NOT_INITIALIZED) {
    empty_cache();
    status = attempt();
  }
  check(status, what);
}

/// A handle has one workspace, so the launches of two threads must not interleave.
std::mutex handle_mutex;

/// The handle of the current GPU. By default it uses the legacy default stream, as our kernels do.
cublasHandle_t current_handle() {
  static auto* handles = new std::map<int, cublasHandle_t>;  // leaked: CUDA may exit first
  const int device = current_gpu().index;
  if (const auto found = handles->find(device); found != handles->end()) return found->second;
  cublasHandle_t created = nullptr;
  check_or_retry("cublasCreate", [&] { return cublasCreate(&created); });
  check(cublasSetMathMode(created, CUBLAS_DEFAULT_MATH), "cublasSetMathMode");  // no TF32
  return (*handles)[device] = created;
}

template <class T, class CublasGemm>
void gemm_as(CublasGemm cublas_gemm, GemmSize size, GemmInput a, GemmInput b, GemmOutput out) {
  const std::lock_guard lock(handle_mutex);
  cublasHandle_t handle = current_handle();
  const T alpha = 1, beta = out.accumulate ? 1 : 0;
  const auto op = [](const GemmInput& x) { return x.transposed ? CUBLAS_OP_T : CUBLAS_OP_N; };
  // cuBLAS is column-major, so it sees each matrix transposed. It is asked for (a b)' = b' a'.
  check_or_retry("gemmStridedBatched", [&] {
    return cublas_gemm(handle, op(b), op(a), size.n, size.m, size.k, &alpha,
                       static_cast<const T*>(b.data), b.pitch, b.batch_stride,
                       static_cast<const T*>(a.data), a.pitch, a.batch_stride, &beta,
                       static_cast<T*>(out.data), out.pitch, out.batch_stride, size.batch);
  });
}

}  // namespace

void gemm(DType dtype, GemmSize size, GemmInput a, GemmInput b, GemmOutput out) {
  if (dtype == DType::float32) {
    gemm_as<float>(cublasSgemmStridedBatched_64, size, a, b, out);
  } else {
    gemm_as<double>(cublasDgemmStridedBatched_64, size, a, b, out);
  }
}

void run(const Matmul& k) {
  const GemmInput a{k.a, k.transpose_a ? k.m : k.k, k.a_stride, k.transpose_a};
  const GemmInput b{k.b, k.transpose_b ? k.k : k.n, k.b_stride, k.transpose_b};
  gemm(k.dtype, {k.batch, k.m, k.n, k.k}, a, b, {k.out, k.n, k.m * k.n});
}

}  // namespace pullback::cuda
