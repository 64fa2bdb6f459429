// Flex pooling: the maximum of each channel over a point's neighbours.
#include "backends/cuda/point_cloud/neighbors.cuh"

namespace pullback::cuda {
namespace {

/// A thread takes this many channels of one point, so that it reads each id once for all of them.
constexpr int thread_channels = 4;

template <class T>
__global__ void neighbor_max(NeighborMax k, IndexSpace<3> threads) {
  const int64_t points = k.neighbors.points;
  for (const int64_t item : grid_stride(threads.size)) {
    const auto [b, channel_group, n] = threads.unravel(item).at;
    const int64_t first = (b * k.channels + channel_group * thread_channels) * points;
    const int64_t channels_left = k.channels - channel_group * thread_channels;
    T best[thread_channels] = {};
    int32_t argmax[thread_channels] = {};
    for (int64_t slot = 0; slot < k.neighbors.count; ++slot) {
      const int32_t id = neighbor(k.neighbors, b, slot, n);
#pragma unroll
      for (int c = 0; c < thread_channels; ++c) {
        const T value = c < channels_left ? as<T>(k.features)[first + c * points + id] : 0;
        if (slot > 0 && !beats(value, best[c])) continue;
        best[c] = value;
        argmax[c] = id;
      }
    }
#pragma unroll
    for (int c = 0; c < thread_channels; ++c) {
      if (c >= channels_left) continue;
      as<T>(k.out)[first + c * points + n] = best[c];
      k.winner[first + c * points + n] = argmax[c];
    }
  }
}

}  // namespace

void run(const NeighborMax& k) {
  const IndexSpace<3> threads(k.neighbors.batch, ceil_div(k.channels, thread_channels),
                              k.neighbors.points);
  const Grid grid = grid_for(threads.size);
  with_float(k.dtype, [&]<class T>(T) { launch_kernel(neighbor_max<T>, grid, k, threads); });
}

}  // namespace pullback::cuda
