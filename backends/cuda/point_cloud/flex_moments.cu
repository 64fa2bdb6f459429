// The moments of flex convolution, and their gradients. Indices are named as in FlexMoments: b is
// a cloud, n a point, j one of its neighbours, p an axis of space and d a channel.
#include "backends/cuda/common/scatter.cuh"
#include "backends/cuda/point_cloud/neighbors.cuh"

namespace pullback::cuda {
namespace {

/// A thread computes this many moments from each feature that it reads. A 3-D cloud has 4 in all.
constexpr int thread_moments = 4;
/// More lanes would coalesce the reads of the channels better, but leave more idle in the atomics.
constexpr int max_lanes_per_sum = 8;

/// A FlexMoments whose arrays can be read by their indices.
template <class T>
struct FlexArrays : FlexMoments {
  __device__ int64_t feature_index(int64_t b, int64_t j, int64_t d) const {
    return (b * neighbors.points + j) * channels + d;
  }
  __device__ int64_t position_index(int64_t b, int64_t p, int64_t j) const {
    return (b * dims + p) * neighbors.points + j;
  }
  __device__ int64_t moment_index(int64_t b, int64_t n, int64_t p, int64_t d) const {
    return ((b * neighbors.points + n) * (dims + 1) + p) * channels + d;
  }
  __device__ T feature(int64_t b, int64_t j, int64_t d) const {
    return as<T>(arrays.first)[feature_index(b, j, d)];
  }
  __device__ T cotangent(int64_t b, int64_t n, int64_t p, int64_t d) const {
    return as<T>(arrays.output)[moment_index(b, n, p, d)];
  }
  __device__ T offset(int64_t b, int64_t p, int64_t j, int64_t centre) const {
    if (p >= dims) return static_cast<T>(constant);
    const T* position = as<T>(arrays.second);
    return position[position_index(b, p, j)] - position[position_index(b, p, centre)];
  }
};

template <class T>
__global__ void moments(FlexArrays<T> k, IndexSpace<4> threads) {
  for (const int64_t item : grid_stride(threads.size)) {
    const auto [b, n, moment_group, d] = threads.unravel(item).at;
    const int64_t first = moment_group * thread_moments, centre = neighbor(k.neighbors, b, 0, n);
    T sums[thread_moments] = {};
    for (int64_t slot = 0; slot < k.neighbors.count; ++slot) {
      const int64_t j = neighbor(k.neighbors, b, slot, n);
      const T feature = k.feature(b, j, d);
#pragma unroll
      for (int p = 0; p < thread_moments; ++p) {
        sums[p] = std::fma(feature, k.offset(b, first + p, j, centre), sums[p]);
      }
    }
#pragma unroll
    for (int p = 0; p < thread_moments; ++p) {
      if (first + p <= k.dims) as<T>(k.arrays.result)[k.moment_index(b, n, first + p, d)] = sums[p];
    }
  }
}

template <class T>
__global__ void feature_gradient(FlexArrays<T> k, IndexSpace<4> threads, FixedPointScatter out) {
  for (const int64_t item : grid_stride(threads.size)) {
    const auto [b, n, slot, d] = threads.unravel(item).at;
    const int64_t j = neighbor(k.neighbors, b, slot, n), centre = neighbor(k.neighbors, b, 0, n);
    T sum = 0;
    for (int64_t p = 0; p <= k.dims; ++p) {
      sum = std::fma(k.offset(b, p, j, centre), k.cotangent(b, n, p, d), sum);
    }
    out.add(k.feature_index(b, j, d), sum);
  }
}

/// A group of `lanes` lanes sums over the channels, for one neighbour and one axis of space.
template <class T>
__global__ void position_gradient(FlexArrays<T> k, IndexSpace<5> threads, int lanes,
                                  FixedPointScatter out) {
  for (const int64_t item : grid_stride_whole_warps(threads.size)) {
    const auto [b, n, slot, p, lane] = threads.unravel(smaller(item, threads.size - 1)).at;
    const int64_t j = neighbor(k.neighbors, b, slot, n), centre = neighbor(k.neighbors, b, 0, n);
    T sum = 0;
    for (int64_t d = lane; d < k.channels; d += lanes) {
      sum = std::fma(k.feature(b, j, d), k.cotangent(b, n, p, d), sum);
    }
    sum = warp_reduce(sum, lanes, op::add{});
    if (item >= threads.size || lane != 0 || j == centre) continue;
    out.add(k.position_index(b, p, j), sum);
    out.add(k.position_index(b, p, centre), -sum);
  }
}

template <class T>
void run_as(const FlexArrays<T>& k) {
  const int64_t batch = k.neighbors.batch, count = k.neighbors.count, points = k.neighbors.points;
  const auto scatter = [&](int64_t values_per_point, const auto& add_terms) {
    FixedPointScatter::sum_into(k.arrays.result, k.arrays.dtype, batch * points * values_per_point,
                                count * points, add_terms);
  };
  if (k.arrays.missing == Missing::output) {
    const IndexSpace<4> threads(batch, points, ceil_div(k.dims + 1, thread_moments), k.channels);
    launch_kernel(moments<T>, grid_for(threads.size), k, threads);
  } else if (k.arrays.missing == Missing::first) {
    const IndexSpace<4> threads(batch, points, count, k.channels);
    scatter(k.channels, [&](const FixedPointScatter& out) {
      launch_kernel(feature_gradient<T>, grid_for(threads.size), k, threads, out);
    });
  } else {
    const int lanes = static_cast<int>(smaller(floor_power_of_2(k.channels), max_lanes_per_sum));
    const IndexSpace<5> threads(batch, points, count, k.dims, lanes);
    scatter(k.dims, [&](const FixedPointScatter& out) {
      launch_kernel(position_gradient<T>, grid_for(threads.size), k, threads, lanes, out);
    });
  }
}

}  // namespace

void run(const FlexMoments& k) {
  with_float(k.arrays.dtype, [&]<class T>(T) { run_as(FlexArrays<T>{k}); });
}

}  // namespace pullback::cuda
