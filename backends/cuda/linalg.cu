// Linear systems, each solved whole by one thread.
#include "backends/cuda/common/launch.cuh"
#include "core/elimination.h"

namespace pullback::cuda {
namespace {

/// The systems' working memory is interleaved, so that the accesses of a warp are coalesced.
template <class T>
__global__ void solve_systems(Solve k, T* lu, T* x) {
  for (const int64_t item : grid_stride(k.batch)) {
    solve_system<T>(k, item, {lu + item, k.n, k.batch}, {x + item, k.columns, k.batch});
  }
}

}  // namespace

void run(const Solve& k) {
  with_float(k.dtype, [&]<class T>(T) {
    Scratch<T> lu(k.batch * k.n * k.n), x(k.batch * k.n * k.columns);
    launch_kernel(solve_systems<T>, grid_for(k.batch), k, lu.data(), x.data());
  });
}

}  // namespace pullback::cuda
