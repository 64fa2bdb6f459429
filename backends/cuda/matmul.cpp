// Matrix products, through cuBLAS. It is large, and most ops do not need it, so it is loaded by the
// first product.
#include <cublas_v2.h>

#include <map>
#include <mutex>

#include "backends/cuda/common/library.h"
#include "backends/cuda/common/runtime.h"
#include "core/kernels/matmul.h"

namespace pullback::cuda {
namespace {

constexpr const char* cublas_advice =
    CUDART_VERSION < 13000
        ? "Matrix products need cuBLAS: pip install nvidia-cublas-cu12, or put the CUDA toolkit's "
          "libraries on LD_LIBRARY_PATH."
        : "Matrix products need cuBLAS: pip install nvidia-cublas, or put the CUDA toolkit's "
          "libraries on LD_LIBRARY_PATH.";

struct Cublas {
  Library library{PULLBACK_CUBLAS_FILE, cublas_advice};
#define PULLBACK_FIND(name) library.find<decltype(name)>(#name)
  decltype(&cublasGetStatusString) describe = PULLBACK_FIND(cublasGetStatusString);
  decltype(&cublasCreate_v2) create = PULLBACK_FIND(cublasCreate_v2);
  decltype(&cublasSetStream_v2) set_stream = PULLBACK_FIND(cublasSetStream_v2);
  decltype(&cublasSetWorkspace_v2) set_workspace = PULLBACK_FIND(cublasSetWorkspace_v2);
  decltype(&cublasSgemm_v2_64) sgemm = PULLBACK_FIND(cublasSgemm_v2_64);
  decltype(&cublasDgemm_v2_64) dgemm = PULLBACK_FIND(cublasDgemm_v2_64);
  decltype(&cublasSgemmStridedBatched_64) batched_sgemm =
      PULLBACK_FIND(cublasSgemmStridedBatched_64);
  decltype(&cublasDgemmStridedBatched_64) batched_dgemm =
      PULLBACK_FIND(cublasDgemmStridedBatched_64);
#undef PULLBACK_FIND
};

const Cublas& cublas() {
  static const Cublas loaded;
  return loaded;
}

void check(cublasStatus_t status, const char* what) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  if (status == CUBLAS_STATUS_ALLOC_FAILED) {
    throw MemoryError("there is no room on the GPU for cuBLAS. Drop tensors that are not needed.");
  }
  throw RuntimeError("cuBLAS failed in ", what, ": ", cublas().describe(status), ".");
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

/// A handle holds one stream and one workspace, so the calls of two threads must not interleave.
std::mutex handle_mutex;

/// The handle of the current GPU. It keeps the default math mode, which does not use TF32.
cublasHandle_t current_handle() {
  static auto* handles = new std::map<int, cublasHandle_t>;  // leaked: CUDA may exit first
  const int device = current_gpu().index;
  if (const auto found = handles->find(device); found != handles->end()) return found->second;
  refuse_capture("start cuBLAS, which only the first matrix product on a GPU does");
  cublasHandle_t created = nullptr;
  check_or_retry("cublasCreate", [&] { return cublas().create(&created); });
  return (*handles)[device] = created;
}

/// The sizes that NVIDIA recommends for Hopper and later GPUs, and for earlier ones.
int64_t workspace_bytes() { return int64_t{current_gpu().major_version >= 9 ? 32 : 4} << 20; }

template <class T, class Single, class Batched>
void gemm_as(Single single, Batched batched, GemmSize size, GemmInput a, GemmInput b,
             GemmOutput out) {
  // As scratch, the workspace belongs to this stream, and under a graph to that graph.
  Scratch<bool> workspace(workspace_bytes());
  const std::lock_guard lock(handle_mutex);
  cublasHandle_t handle = current_handle();
  check(cublas().set_stream(handle, current_stream()), "cublasSetStream");
  check(cublas().set_workspace(handle, workspace.data(), workspace_bytes()), "cublasSetWorkspace");

  const T alpha = 1, beta = out.accumulate ? 1 : 0;
  const T *left = static_cast<const T*>(b.data), *right = static_cast<const T*>(a.data);
  T* result = static_cast<T*>(out.data);
  const auto op = [](const GemmInput& x) { return x.transposed ? CUBLAS_OP_T : CUBLAS_OP_N; };
  // cuBLAS is column-major, so it sees each matrix transposed. It is asked for (a b)' = b' a'.
  check_or_retry("gemm", [&] {
    if (size.batch == 1) {
      return single(handle, op(b), op(a), size.n, size.m, size.k, &alpha, left, b.pitch, right,
                    a.pitch, &beta, result, out.pitch);
    }
    return batched(handle, op(b), op(a), size.n, size.m, size.k, &alpha, left, b.pitch,
                   b.batch_stride, right, a.pitch, a.batch_stride, &beta, result, out.pitch,
                   out.batch_stride, size.batch);
  });
}

}  // namespace

void gemm(DType dtype, GemmSize size, GemmInput a, GemmInput b, GemmOutput out) {
  if (dtype == DType::float32) {
    gemm_as<float>(cublas().sgemm, cublas().batched_sgemm, size, a, b, out);
  } else {
    gemm_as<double>(cublas().dgemm, cublas().batched_dgemm, size, a, b, out);
  }
}

void run(const Matmul& k) {
  const GemmInput a{k.a, k.transpose_a ? k.m : k.k, k.a_stride, k.transpose_a};
  const GemmInput b{k.b, k.transpose_b ? k.k : k.n, k.b_stride, k.transpose_b};
  gemm(k.dtype, {k.batch, k.m, k.n, k.k}, a, b, {k.out, k.n, k.m * k.n});
}

}  // namespace pullback::cuda
