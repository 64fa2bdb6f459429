// Flex convolution and its gradients. The moments, or their cotangent, are held in scratch memory,
// between a kernel that walks the edges and a product by cuBLAS. Indices are named as in FlexConv:
// b is a cloud, n a point, j one of its neighbours, p an axis of space and d a channel.
#include "backends/cuda/common/scatter.cuh"
#include "backends/cuda/point_cloud/neighbors.cuh"
#include "core/kernels/reduce.h"

namespace pullback::cuda {
namespace {

/// A thread computes this many moments from each feature that it reads. A 3-D cloud has 4 in all.
constexpr int thread_moments = 4;
/// More lanes would coalesce the reads of the channels better, but leave more idle in the atomics.
constexpr int max_lanes_per_sum = 8;

/// A FlexConv with the scratch arrays that its kernels use, which can be read by their indices.
template <class T>
struct Flex : FlexConv {
  const T* features;  // [batch, points, channels], so that the channels of an edge are adjacent
  T* moments;         // [batch, points, dims + 1, channels], or their cotangent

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
    return features[feature_index(b, j, d)];
  }
  __device__ T cotangent(int64_t b, int64_t n, int64_t p, int64_t d) const {
    return moments[moment_index(b, n, p, d)];
  }
  __device__ T offset(int64_t b, int64_t p, int64_t j, int64_t centre) const {
    if (p >= dims) return static_cast<T>(constant);
    const T* position = as<T>(given.position);
    return position[position_index(b, p, j)] - position[position_index(b, p, centre)];
  }
};

template <class T>
__global__ void gather_moments(Flex<T> k, IndexSpace<4> threads) {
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
      if (first + p <= k.dims) k.moments[k.moment_index(b, n, first + p, d)] = sums[p];
    }
  }
}

template <class T>
__global__ void feature_gradient(Flex<T> k, IndexSpace<4> threads, FixedPointScatter out) {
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
__global__ void position_gradient(Flex<T> k, IndexSpace<5> threads, int lanes,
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

/// The sum over the clouds of output times moments. Clouds go side by side into partial sums, of
/// which there are so few that they take no more memory than the moments.
template <class T>
void weights_gradient(const Flex<T>& k) {
  const int64_t batch = k.neighbors.batch, points = k.neighbors.points;
  const int64_t depth = (k.dims + 1) * k.channels, size = k.outputs * depth;
  const int64_t count = std::clamp<int64_t>(batch * points / k.outputs, 1, batch);
  Scratch<T> partials(count * size);
  for (int64_t first = 0; first < batch; first += count) {
    gemm(k.dtype, {smaller(count, batch - first), k.outputs, depth, points},
         {as<T>(k.given.output) + first * k.outputs * points, points, k.outputs * points},
         {k.moments + first * points * depth, depth, points * depth},
         {partials.data(), depth, size, /*accumulate=*/first > 0});
  }
  launch(current_device(), Sum{k.dtype, {1, count, size}, partials.data(), k.results.weights});
}

template <class T>
void run_as(const FlexConv& kernel) {
  const FlexArrays<const void*>& given = kernel.given;
  const FlexArrays<void*>& results = kernel.results;
  const int64_t batch = kernel.neighbors.batch, count = kernel.neighbors.count;
  const int64_t points = kernel.neighbors.points, channels = kernel.channels;
  const int64_t outputs = kernel.outputs, depth = (kernel.dims + 1) * channels;
  Scratch<T> by_point(batch * points * channels), moments(batch * points * depth);
  const Flex<T> k{kernel, by_point.data(), moments.data()};
  if (results.output || results.weights || results.position) {
    transpose(sizeof(T), batch, channels, points, given.features, by_point.data());
  }

  if (results.output || results.weights) {
    const IndexSpace<4> threads(batch, points, ceil_div(k.dims + 1, thread_moments), channels);
    launch_kernel(gather_moments<T>, grid_for(threads.size), k, threads);
  }
  if (results.output) {
    gemm(k.dtype, {batch, outputs, points, depth}, {given.weights, depth},
         {k.moments, depth, points * depth, /*transposed=*/true},
         {results.output, points, outputs * points});
  }
  if (results.weights) weights_gradient(k);

  if (results.features || results.position) {
    gemm(k.dtype, {batch, points, depth, outputs},
         {given.output, points, outputs * points, /*transposed=*/true}, {given.weights, depth},
         {k.moments, depth, points * depth});
  }
  const auto scatter = [&](void* out, int64_t values_per_point, const auto& add_terms) {
    FixedPointScatter::sum_into(out, k.dtype, batch * points * values_per_point, count * points,
                                add_terms);
  };
  if (results.position) {
    const int lanes = static_cast<int>(smaller(floor_power_of_2(channels), max_lanes_per_sum));
    const IndexSpace<5> threads(batch, points, count, k.dims, lanes);
    scatter(results.position, k.dims, [&](const FixedPointScatter& out) {
      launch_kernel(position_gradient<T>, grid_for(threads.size), k, threads, lanes, out);
    });
  }
  if (results.features) {  // This comes last, since it overwrites the copy of the features.
    const IndexSpace<4> threads(batch, points, count, channels);
    scatter(by_point.data(), channels, [&](const FixedPointScatter& out) {
      launch_kernel(feature_gradient<T>, grid_for(threads.size), k, threads, out);
    });
    transpose(sizeof(T), batch, points, channels, by_point.data(), results.features);
  }
}

}  // namespace

void run(const FlexConv& k) {
  with_float(k.dtype, [&]<class T>(T) { run_as<T>(k); });
}

}  // namespace pullback::cuda
