// Resizing, one axis at a time. A thread computes one result, so none needs atomics.
#include "core/kernels/resize.h"

#include "backends/cuda/common/launch.cuh"

namespace pullback::cuda {
namespace {

/// From [outer, map.in, inner] to [outer, map.out, inner].
template <class T>
__global__ void resize_axis(AxisMap map, IndexSpace<3> outputs, int64_t inner, const T* in,
                            T* out) {
  for (const int64_t item : grid_stride(outputs.size)) {
    const auto [o, j, i] = outputs.unravel(item).at;
    const T* line = in + o * map.in * inner + i;
    T sum = 0;
    for (int64_t e = map.starts[j]; e < map.starts[j + 1]; ++e) {
      sum = std::fma(as<T>(map.weights)[e], line[map.sources[e] * inner], sum);
    }
    out[item] = sum;
  }
}

}  // namespace

void run(const Resize& k) {
  with_float(k.dtype, [&]<class T>(T) {
    const auto pass = [](const AxisMap& map, int64_t outer, int64_t inner, const T* in, T* out) {
      const IndexSpace<3> outputs(outer, map.out, inner);
      launch_kernel(resize_axis<T>, grid_for(outputs.size), map, outputs, inner, in, out);
    };
    const T* in = as<T>(k.in);
    T* out = as<T>(k.out);
    if (k.x.is_identity()) return pass(k.y, k.planes, k.x.in, in, out);
    if (k.y.is_identity()) return pass(k.x, k.planes * k.y.in, 1, in, out);
    // The reads of the pass along x are not coalesced, so it runs where the image has fewer rows.
    Scratch<T> between(k.planes * (k.y.out < k.y.in ? k.y.out * k.x.in : k.y.in * k.x.out));
    if (k.y.out < k.y.in) {
      pass(k.y, k.planes, k.x.in, in, between.data());
      pass(k.x, k.planes * k.y.out, 1, between.data(), out);
    } else {
      pass(k.x, k.planes * k.y.in, 1, in, between.data());
      pass(k.y, k.planes, k.x.out, between.data(), out);
    }
  });
}

}  // namespace pullback::cuda
