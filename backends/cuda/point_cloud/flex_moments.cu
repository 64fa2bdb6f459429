// Maxima and moments over each point's neighbours.
#include "backends/cuda/common/scatter.cuh"
#include "core/kernels/elementwise.h"
#include "core/kernels/point_cloud.h"

namespace pullback::cuda {
namespace {

/// How many channels share one read of an id, and how many moments share one read of a feature.
constexpr int bundle = 4;

__device__ int32_t neighbor(const Neighbors& neighbors, int64_t b, int64_t slot, int64_t n) {
  return neighbors.ids[(b * neighbors.count + slot) * neighbors.points + n];
}

template <class T>
__global__ void neighbor_max(NeighborMax k, Box<3> threads) {
  const int64_t points = k.neighbors.points;
  for (const int64_t item : thread_items(threads.size)) {
    const auto [b, number, n] = threads.split(item).at;
    const int64_t first = (b * k.channels + number * bundle) * points;
    const int64_t channels = k.channels - number * bundle;
    T best[bundle] = {};
    int32_t winners[bundle] = {};
    for (int64_t slot = 0; slot < k.neighbors.count; ++slot) {
      const int32_t id = neighbor(k.neighbors, b, slot, n);
#pragma unroll
      for (int c = 0; c < bundle; ++c) {
        const T value = c < channels ? as<T>(k.features)[first + c * points + id] : 0;
        if (slot > 0 && !beats(value, best[c])) continue;
        best[c] = value;
        winners[c] = id;
      }
    }
#pragma unroll
    for (int c = 0; c < bundle; ++c) {
      if (c >= channels) continue;
      as<T>(k.out)[first + c * points + n] = best[c];
      k.winner[first + c * points + n] = winners[c];
    }
  }
}

/// The arrays of a FlexMoments, by their indices.
template <class T>
struct Flex : FlexMoments {
  __device__ int64_t feature_at(int64_t b, int64_t j, int64_t d) const {
    return (b * neighbors.points + j) * channels + d;
  }
  __device__ int64_t position_at(int64_t b, int64_t p, int64_t j) const {
    return (b * dims + p) * neighbors.points + j;
  }
  __device__ int64_t moment_at(int64_t b, int64_t n, int64_t p, int64_t d) const {
    return ((b * neighbors.points + n) * (dims + 1) + p) * channels + d;
  }
  __device__ T read(int array, int64_t at) const { return as<T>(arrays.in[array])[at]; }
  __device__ T offset(int64_t b, int64_t p, int64_t j, int64_t centre) const {
    if (p >= dims) return static_cast<T>(constant);
    return read(1, position_at(b, p, j)) - read(1, position_at(b, p, centre));
  }
};

template <class T>
__global__ void moments(Flex<T> k, Box<4> threads) {
  for (const int64_t item : thread_items(threads.size)) {
    const auto [b, n, number, d] = threads.split(item).at;
    const int64_t first = number * bundle, centre = neighbor(k.neighbors, b, 0, n);
    T sums[bundle] = {};
    for (int64_t slot = 0; slot < k.neighbors.count; ++slot) {
      const int64_t j = neighbor(k.neighbors, b, slot, n);
      const T feature = k.read(0, k.feature_at(b, j, d));
#pragma unroll
      for (int p = 0; p < bundle; ++p) {
        sums[p] = std::fma(feature, k.offset(b, first + p, j, centre), sums[p]);
      }
    }
#pragma unroll
    for (int p = 0; p < bundle; ++p) {
      if (first + p <= k.dims) as<T>(k.arrays.out)[k.moment_at(b, n, first + p, d)] = sums[p];
    }
  }
}

template <class T>
__global__ void by_features(Flex<T> k, Box<4> threads, Scatter out) {
  for (const int64_t item : thread_items(threads.size)) {
    const auto [b, n, slot, d] = threads.split(item).at;
    const int64_t j = neighbor(k.neighbors, b, slot, n), centre = neighbor(k.neighbors, b, 0, n);
    T sum = 0;
    for (int64_t p = 0; p <= k.dims; ++p) {
      sum = std::fma(k.offset(b, p, j, centre), k.read(2, k.moment_at(b, n, p, d)), sum);
    }
    out.add(k.feature_at(b, j, d), sum);
  }
}

/// `width` lanes share the sum over the channels for one neighbour and axis.
template <class T>
__global__ void by_position(Flex<T> k, Box<5> threads, int width, Scatter out) {
  for (const int64_t item : warp_items(threads.size)) {
    const auto [b, n, slot, p, lane] = threads.split(smaller(item, threads.size - 1)).at;
    const int64_t j = neighbor(k.neighbors, b, slot, n), centre = neighbor(k.neighbors, b, 0, n);
    T sum = 0;
    for (int64_t d = lane; d < k.channels; d += width) {
      sum = std::fma(k.read(0, k.feature_at(b, j, d)), k.read(2, k.moment_at(b, n, p, d)), sum);
    }
    sum = across_lanes(sum, width, op::add{});
    if (item >= threads.size || lane != 0 || j == centre) continue;
    out.add(k.position_at(b, p, j), sum);
    out.add(k.position_at(b, p, centre), -sum);
  }
}

template <class T>
void run_as(const Flex<T>& k) {
  const int64_t batch = k.neighbors.batch, count = k.neighbors.count, points = k.neighbors.points;
  const auto scatter = [&](int64_t per_point, const auto& pass) {
    Scatter::into(k.arrays.out, k.arrays.dtype, batch * points * per_point, count * points, pass);
  };
  if (k.arrays.missing == 2) {
    const Box<4> threads(batch, points, ceil_div(k.dims + 1, bundle), k.channels);
    start(moments<T>, threads_for(threads.size), k, threads);
  } else if (k.arrays.missing == 0) {
    const Box<4> threads(batch, points, count, k.channels);
    scatter(k.channels, [&](const Scatter& out) {
      start(by_features<T>, threads_for(threads.size), k, threads, out);
    });
  } else {
    const int width = static_cast<int>(smaller(power_below(k.channels), 8));
    const Box<5> threads(batch, points, count, k.dims, width);
    scatter(k.dims, [&](const Scatter& out) {
      start(by_position<T>, threads_for(threads.size), k, threads, width, out);
    });
  }
}

}  // namespace

void run(const NeighborMax& k) {
  const Box<3> threads(k.neighbors.batch, ceil_div(k.channels, bundle), k.neighbors.points);
  with_float(k.dtype,
             [&]<class T>(T) { start(neighbor_max<T>, threads_for(threads.size), k, threads); });
}

void run(const FlexMoments& k) {
  with_float(k.arrays.dtype, [&]<class T>(T) { run_as(Flex<T>{k}); });
}

}  // namespace pullback::cuda
