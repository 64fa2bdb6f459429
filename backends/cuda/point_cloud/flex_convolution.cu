// Flex convolution and its gradients. The moments, or their cotangent, are held in scratch memory,
// between a kernel that walks the edges and a product by cuBLAS. Indices are named as in FlexConv:
// b is a cloud, n a point, j one of its neighbours, p an axis of space and d a channel.
#include "backends/cuda/common/pack.cuh"
#include "backends/cuda/common/scatter.cuh"
#include "backends/cuda/point_cloud/neighbors.cuh"
#include "core/kernels/reduce.h"

namespace pullback::cuda {
namespace {

/// A thread takes this many moments of this many channels, so that each offset and each feature
/// that it reads serves several products. A 3-D cloud has 4 moments in all.
constexpr int thread_moments = 4, thread_channels = 4;
/// More lanes would coalesce the reads of the channels better, but leave more idle in the atomics.
constexpr int max_lanes_per_sum = 8;

template <class T>
using Offsets = Pack<T, thread_moments>;

/// A FlexConv with the scratch arrays that its kernels use, which can be read by their indices.
template <class T>
struct Flex : FlexConv {
  const T* features;  // [batch, points, channels], so that the channels of an edge are adjacent
  T* moments;         // [batch, points, dims + 1, channels], or their cotangent
  /// [batch, points, groups of moments, neighbours]. Those past the constant one are 0.
  Offsets<T>* offsets;
  int64_t moment_groups;

  __device__ Offsets<T>* offsets_of(int64_t b, int64_t n, int64_t group) const {
    return offsets + ((b * neighbors.points + n) * moment_groups + group) * neighbors.count;
  }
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
};

/// Works out each neighbour's offsets once, for all the channels and passes that use them.
template <class T>
__global__ void find_offsets(Flex<T> k, T constant, IndexSpace<4> threads) {
  const T* position = as<T>(k.given.position);
  for (const int64_t item : grid_stride(threads.size)) {
    const auto [b, n, group, slot] = threads.unravel(item).at;
    const int64_t j = neighbor(k.neighbors, b, slot, n), centre = neighbor(k.neighbors, b, 0, n);
    Offsets<T> offsets;
#pragma unroll
    for (int i = 0; i < thread_moments; ++i) {
      const int64_t p = group * thread_moments + i;
      offsets.at[i] = p == k.dims ? constant : 0;
      if (p >= k.dims) continue;
      offsets.at[i] =
          position[k.position_index(b, p, j)] - position[k.position_index(b, p, centre)];
    }
    k.offsets[item] = offsets;
  }
}

template <class T>
__global__ void gather_moments(Flex<T> k, IndexSpace<4> threads) {
  using Channels = Pack<T, thread_channels>;
  for (const int64_t item : grid_stride(threads.size)) {
    const auto [b, n, group, pack] = threads.unravel(item).at;
    const int64_t d = pack * thread_channels, count = k.channels - d;
    const Offsets<T>* all_offsets = k.offsets_of(b, n, group);
    Channels sums[thread_moments] = {};
    for (int64_t slot = 0; slot < k.neighbors.count; ++slot) {
      const int64_t j = neighbor(k.neighbors, b, slot, n);
      const Channels features = Channels::load(k.features + k.feature_index(b, j, d), count);
      const Offsets<T> offsets = all_offsets[slot];
#pragma unroll
      for (int p = 0; p < thread_moments; ++p) {
#pragma unroll
        for (int c = 0; c < thread_channels; ++c) {
          sums[p].at[c] = std::fma(features.at[c], offsets.at[p], sums[p].at[c]);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < thread_moments; ++i) {
      const int64_t p = group * thread_moments + i;
      if (p <= k.dims) sums[i].store(k.moments + k.moment_index(b, n, p, d), count);
    }
  }
}

/// A thread keeps its cotangents for all the neighbours. Its channels lie `lanes` apart, so that
/// adjacent lanes add to adjacent sums.
template <class T>
__global__ void feature_gradient(Flex<T> k, IndexSpace<4> threads, int64_t lanes, Scatter<T> out) {
  for (const int64_t item : grid_stride(threads.size)) {
    const auto [b, n, group, lane] = threads.unravel(item).at;
    T cotangents[thread_channels][thread_moments];
#pragma unroll
    for (int c = 0; c < thread_channels; ++c) {
#pragma unroll
      for (int i = 0; i < thread_moments; ++i) {
        const int64_t d = lane + c * lanes, p = group * thread_moments + i;
        cotangents[c][i] = d < k.channels && p <= k.dims ? k.cotangent(b, n, p, d) : 0;
      }
    }
    const Offsets<T>* all_offsets = k.offsets_of(b, n, group);
#pragma unroll 1
    for (int64_t slot = 0; slot < k.neighbors.count; ++slot) {
      const int64_t first = k.feature_index(b, neighbor(k.neighbors, b, slot, n), lane);
      const Offsets<T> offsets = all_offsets[slot];
#pragma unroll
      for (int c = 0; c < thread_channels; ++c) {
        T sum = 0;
#pragma unroll
        for (int p = 0; p < thread_moments; ++p)
          sum = std::fma(offsets.at[p], cotangents[c][p], sum);
        if (lane + c * lanes < k.channels) out.add(first + c * lanes, sum);
      }
    }
  }
}

/// A group of `lanes` lanes sums over the channels, for one neighbour and one axis of space.
template <class T>
__global__ void position_gradient(Flex<T> k, IndexSpace<5> threads, int lanes, Scatter<T> out) {
  for (const int64_t item : grid_stride_whole_warps(threads.size)) {
    const auto [b, n, slot, p, lane] = threads.unravel(smaller(item, threads.size - 1)).at;
    const int64_t j = neighbor(k.neighbors, b, slot, n), centre = neighbor(k.neighbors, b, 0, n);
    T sum = 0;
#pragma unroll 1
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
  const int64_t groups = ceil_div(kernel.dims + 1, thread_moments);
  const IndexSpace<4> edges(batch, points, groups, count);
  const int64_t channel_packs = ceil_div(channels, thread_channels);
  const IndexSpace<4> tiles(batch, points, groups, channel_packs);
  const bool needs_offsets = results.output || results.weights || results.features;
  Scratch<Offsets<T>> offsets(needs_offsets ? edges.size : 0);
  const Flex<T> k{kernel, by_point.data(), moments.data(), offsets.data(), groups};
  if (needs_offsets) {
    launch_kernel(find_offsets<T>, grid_for(edges.size), k, static_cast<T>(k.constant), edges);
  }
  if (results.output || results.weights || results.position) {
    transpose(sizeof(T), batch, channels, points, given.features, by_point.data());
  }

  if (results.output || results.weights) {
    launch_kernel(gather_moments<T>, grid_for(tiles.size), k, tiles);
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
  if (results.position) {
    const int lanes = static_cast<int>(smaller(floor_power_of_2(channels), max_lanes_per_sum));
    const IndexSpace<5> threads(batch, points, count, k.dims, lanes);
    const int64_t size = batch * points * k.dims;
    scatter_into(as<T>(results.position), size, count * points, [&](const Scatter<T>& out) {
      launch_kernel(position_gradient<T>, grid_for(threads.size), k, threads, lanes, out);
    });
  }
  if (results.features) {  // This comes last, since it overwrites the copy of the features.
    const int64_t size = batch * points * channels;
    scatter_into(by_point.data(), size, groups * count * points, [&](const Scatter<T>& out) {
      launch_kernel(feature_gradient<T>, grid_for(tiles.size), k, tiles, channel_packs, out);
    });
    transpose(sizeof(T), batch, points, channels, by_point.data(), results.features);
  }
}

}  // namespace

void run(const FlexConv& k) {
  with_float(k.dtype, [&]<class T>(T) { run_as<T>(k); });
}

}  // namespace pullback::cuda
