// Resizing. A thread computes one pixel of a few planes, so none needs atomics.
#include "core/kernels/resize.h"

#include "backends/cuda/common/launch.cuh"

namespace pullback::cuda {
namespace {

/// This many planes share a thread's reads of the two maps, which outnumber its reads of a plane.
constexpr int thread_planes = 4;
/// Up to this many terms for each result, as when a volume is doubled by `nearest` or an image by
/// `bilinear`, one pass over both axes costs less than writing the image between two passes.
constexpr double max_terms_in_one_pass = 8;

/// An AxisMap that can be read in the same way if it is the identity.
template <class T>
struct AxisTerms : AxisMap {
  __device__ int64_t start(int64_t j) const { return starts != nullptr ? starts[j] : j; }
  __device__ int64_t source(int64_t e) const { return starts != nullptr ? sources[e] : e; }
  __device__ T weight(int64_t e) const { return starts != nullptr ? as<T>(weights)[e] : 1; }
};

template <class T>
__global__ void resize_planes(AxisTerms<T> y, AxisTerms<T> x, int64_t planes, IndexSpace<3> threads,
                              const T* __restrict__ in, T* __restrict__ out) {
  const int64_t in_area = y.in * x.in, out_area = y.out * x.out;
  for (const int64_t item : grid_stride(threads.size)) {
    const auto [group, row, column] = threads.unravel(item).at;
    const int64_t first = group * thread_planes, count = planes - first;
    const int64_t y_end = y.start(row + 1), x_begin = x.start(column), x_end = x.start(column + 1);
    T sums[thread_planes] = {};
    for (int64_t i = y.start(row); i < y_end; ++i) {
      const T* line = in + first * in_area + y.source(i) * x.in;
      for (int64_t j = x_begin; j < x_end; ++j) {
        const T weight = y.weight(i) * x.weight(j), *pixel = line + x.source(j);
#pragma unroll
        for (int p = 0; p < thread_planes; ++p) {
          if (p < count) sums[p] = std::fma(weight, pixel[p * in_area], sums[p]);
        }
      }
    }
#pragma unroll
    for (int p = 0; p < thread_planes; ++p) {
      if (p < count) out[(first + p) * out_area + row * x.out + column] = sums[p];
    }
  }
}

double terms_per_result(const AxisMap& map) {
  return static_cast<double>(map.entries) / static_cast<double>(map.out);
}

}  // namespace

void run(const Resize& k) {
  with_float(k.dtype, [&]<class T>(T) {
    const auto pass = [&](const AxisMap& y, const AxisMap& x, const void* in, void* out) {
      const IndexSpace<3> threads(ceil_div(k.planes, thread_planes), y.out, x.out);
      launch_kernel(resize_planes<T>, grid_for(threads.size), {y}, {x}, k.planes, threads,
                    as<T>(in), as<T>(out));
    };
    if (k.x.is_identity() || k.y.is_identity() ||
        terms_per_result(k.y) * terms_per_result(k.x) <= max_terms_in_one_pass) {
      return pass(k.y, k.x, k.in, k.out);
    }
    // The reads of the pass along x are not coalesced, so it runs where the image has fewer rows.
    Scratch<T> between(k.planes * (k.y.out < k.y.in ? k.y.out * k.x.in : k.y.in * k.x.out));
    if (k.y.out < k.y.in) {
      pass(k.y, {k.x.in, k.x.in}, k.in, between.data());
      pass({k.y.out, k.y.out}, k.x, between.data(), k.out);
    } else {
      pass({k.y.in, k.y.in}, k.x, k.in, between.data());
      pass(k.y, {k.x.out, k.x.out}, between.data(), k.out);
    }
  });
}

}  // namespace pullback::cuda
