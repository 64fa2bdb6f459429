// Sampling, and its gradients by the image (the splat) and by the coordinates. A tap is one pixel
// that a point reads; core/taps.h gives their weights.
#include "backends/cuda/common/splat.cuh"
#include "core/kernels/elementwise.h"
#include "core/taps.h"

namespace pullback::cuda {
namespace {

/// A thread takes at most this many channels of a point. More would spread the cost of the weights
/// further, and fewer would give more threads to a call with few points.
constexpr int64_t max_thread_channels = 16;

/// Whether a point's channels may be cut into chunks, or one group of lanes must sum over them all.
enum class Channels { chunked, whole };

/// How many lanes work on one point. Reads are coalesced if the lanes of a warp take adjacent
/// channels of a channels-last image, or adjacent points of a planar one that has enough points.
int lanes_per_point(const Sampling& s) {
  // Eight floats fill a 32-byte memory transaction. A point gets more lanes than that only if each
  // keeps a few channels, since every lane computes the point's weights for itself.
  constexpr int min_lanes = 8, min_lane_channels = 4;
  if (s.channels < min_lanes || (!s.channels_last && s.points >= warp_size)) return 1;
  const int64_t lanes = floor_power_of_2(s.channels / min_lane_channels);
  return static_cast<int>(std::clamp<int64_t>(lanes, min_lanes, warp_size));
}

/// The strides of a Sampling, and its division among threads. A group of `lanes` lanes takes one
/// point and one chunk of its channels, and each lane takes every `lanes`th channel of that chunk.
template <class T, int Rank>
struct SamplingPlan {
  static constexpr int max_taps = tap_count(Filter::cubic);

  SamplingPlan(const Sampling& s, const void* warp, Channels split)
      : warp(as<T>(warp)),
        batch(s.batch),
        channels(s.channels),
        points(s.points),
        lanes(lanes_per_point(s)),
        chunk_channels(split == Channels::chunked ? max_thread_channels * lanes : channels),
        threads(batch, ceil_div(channels, chunk_channels), points, lanes) {
    int64_t stride = s.channels_last ? channels : 1;
    for (int axis = 0; axis < Rank; ++axis) {
      rules[axis] = AxisRule<T>(s, axis);
      strides[axis] = stride;
      // A tap past the end of a short axis has no weight, and reads the last pixel.
      for (int t = 0; t < max_taps; ++t) offsets[axis][t] = smaller(t, s.size[axis] - 1) * stride;
      stride *= s.size[axis];
    }
    image_size = s.channels_last ? stride : stride * channels;
    channel_stride = s.channels_last ? 1 : stride;
    value_channel_stride = s.channels_last ? 1 : points;
    value_point_stride = s.channels_last ? channels : 1;
  }

  const T* warp;  // the coordinates, which have nothing to do with a warp of threads
  int64_t batch, channels, points;
  int lanes;
  int64_t chunk_channels;
  IndexSpace<4> threads;  // [batch, chunks of channels, points, lanes]
  AxisRule<T> rules[Rank];
  int64_t strides[Rank], offsets[Rank][max_taps];  // `offsets` is from the first tap to each
  int64_t image_size, channel_stride, value_channel_stride, value_point_stride;
};

/// One thread's point, with its taps and channels.
template <class T, int Rank, int Taps>
struct Point {
  __device__ __forceinline__ Point(const SamplingPlan<T, Rank>& plan, int64_t item) : plan(plan) {
    const auto [n, chunk, point, lane] = plan.threads.unravel(item).at;
    index = n * plan.points + point;
    const int64_t end = smaller((chunk + 1) * plan.chunk_channels, plan.channels);
    channels = {chunk * plan.chunk_channels + lane, plan.lanes, end};
    first_value = n * plan.points * plan.channels + point * plan.value_point_stride;
    first_pixel = n * plan.image_size;
#pragma unroll
    for (int axis = 0; axis < Rank; ++axis) {
      axes[axis] = plan.rules[axis].template taps<Taps>(plan.warp[index * Rank + axis]);
      first_pixel += static_cast<int32_t>(axes[axis].start) * plan.strides[axis];
    }
  }

  __device__ int64_t value_offset(int64_t channel) const {
    return first_value + channel * plan.value_channel_stride;
  }

  /// A tap's weight or, if an axis is given in `by`, its derivative by that coordinate.
  __device__ __forceinline__ T weight(int x, int y, int z, int by = -1) const {
    const T along_x = by == 0 ? axes[0].slope[x] : axes[0].weight[x];
    const T in_plane = along_x * (by == 1 ? axes[1].slope[y] : axes[1].weight[y]);
    if constexpr (Rank == 3) {
      return in_plane * (by == 2 ? element(axes[2].slope, z) : element(axes[2].weight, z));
    }
    return in_plane;
  }

  /// Calls `body(offset in the image, x, y, z)` for each tap.
  template <class Body>
  __device__ __forceinline__ void for_each_tap(int64_t channel, const Body& body) const {
    constexpr int taps_z = 1 + (Rank - 2) * (Taps - 1);  // Taps in 3-D, and 1 in 2-D
    // The 64 taps of a cubic filter in 3-D would make too much code to unroll in full.
#pragma unroll(taps_z < 4 ? taps_z : 1)
    for (int z = 0; z < taps_z; ++z) {
      const int64_t plane = first_pixel + channel * plan.channel_stride + plan.offsets[Rank - 1][z];
#pragma unroll
      for (int y = 0; y < Taps; ++y) {
        const int64_t row = plane + plan.offsets[1][y];
#pragma unroll
        for (int x = 0; x < Taps; ++x) body(row + plan.offsets[0][x], x, y, z);
      }
    }
  }

  const SamplingPlan<T, Rank>& plan;
  int64_t index, first_value, first_pixel;
  StridedRange channels;
  AxisTaps<T, Taps> axes[Rank];
};

/// A tap of weight 0 adds nothing, even if it holds inf.
template <class T>
__device__ T add_tap(T sum, T weight, T pixel) {
  return weight != 0 ? std::fma(weight, pixel, sum) : sum;
}

template <class T, int Rank, int Taps>
__global__ void sample(const __grid_constant__ SamplingPlan<T, Rank> plan,
                       const T* __restrict__ image, T* __restrict__ values) {
  for (const int64_t item : grid_stride(plan.threads.size)) {
    const Point<T, Rank, Taps> point(plan, item);
#pragma unroll 1
    for (const int64_t c : point.channels) {
      T sum = 0;
      point.for_each_tap(c, [&](int64_t offset, int x, int y, int z) {
        sum = add_tap(sum, point.weight(x, y, z), image[offset]);
      });
      values[point.value_offset(c)] = sum;
    }
  }
}

/// Cuts the lattice of points into tiles for common/splat.cuh. A tile is as near a square or a cube
/// as the lattice allows, since the taps of such a tile cover the fewest pixels.
template <class T, int Rank, int Taps>
struct PointTiles {
  explicit PointTiles(const SampleAdjoint& k)
      : plan(k.sampling, k.warp, Channels::chunked), values(as<T>(k.values)) {
    std::ranges::copy(k.sampling.lattice, lattice);
    const auto tiles_along = [&](int axis) { return ceil_div(lattice[axis], 1 << bits[axis]); };
    for (int members = 1; members < block_size; members *= 2) {
      int shortest = 0;  // of the sides that have not yet covered their axis
      for (int axis = 1; axis < 3; ++axis) {
        if (tiles_along(axis) == 1) continue;
        if (tiles_along(shortest) == 1 || bits[axis] < bits[shortest]) shortest = axis;
      }
      ++bits[shortest];
    }
    places = IndexSpace<4>(plan.batch, tiles_along(2), tiles_along(1), tiles_along(0));
    tiles = places.size;
  }

  __device__ int64_t first_pixel(int64_t tile) const {
    return places.unravel(tile).at[0] * plan.image_size;
  }

  __device__ __forceinline__ SplatPoint<T, Rank, Taps> point(int64_t tile, int member) const {
    const auto place = places.unravel(tile);
    int64_t number = 0;
    bool exists = true;
#pragma unroll
    for (int axis = 2, below = __popc(block_size - 1); axis >= 0; --axis) {
      below -= bits[axis];
      const int64_t i =
          (place.at[3 - axis] << bits[axis]) + (member >> below & ((1 << bits[axis]) - 1));
      exists &= i < lattice[axis];
      number = number * lattice[axis] + i;
    }
    if (!exists) return {};
    const int64_t first_point = place.at[0] * plan.points;
    SplatPoint<T, Rank, Taps> point{
        values + first_point * plan.channels + number * plan.value_point_stride, /*factor=*/1, {}};
#pragma unroll
    for (int axis = 0; axis < Rank; ++axis) {
      point.axes[axis] =
          plan.rules[axis].template taps<Taps>(plan.warp[(first_point + number) * Rank + axis]);
    }
    return point;
  }

  SamplingPlan<T, Rank> plan;
  const T* values;
  int64_t lattice[3], tiles;
  int bits[3] = {};                  // a tile has 2^bits points along each axis
  IndexSpace<4> places{1, 1, 1, 1};  // [batch, tiles along z, along y, along x]
};

template <class T, int Rank, int Taps>
__global__ void coordinate_gradient(const __grid_constant__ SamplingPlan<T, Rank> plan,
                                    const T* __restrict__ image, const T* __restrict__ values,
                                    T* __restrict__ warp_grad) {
  for (const int64_t item : grid_stride_whole_warps(plan.threads.size)) {
    // Spare lanes repeat the last thread's work, which keeps them in step for the shuffles.
    const Point<T, Rank, Taps> point(plan, smaller(item, plan.threads.size - 1));
    T totals[Rank] = {};
#pragma unroll 1
    for (const int64_t c : point.channels) {
      T sums[Rank] = {};
      point.for_each_tap(c, [&](int64_t offset, int x, int y, int z) {
        const T pixel = image[offset];
#pragma unroll
        for (int axis = 0; axis < Rank; ++axis) {
          sums[axis] = add_tap(sums[axis], point.weight(x, y, z, axis), pixel);
        }
      });
      const T value = values[point.value_offset(c)];
#pragma unroll
      for (int axis = 0; axis < Rank; ++axis) {
        totals[axis] = add_tap(totals[axis], sums[axis], value);
      }
    }
    const bool is_first_lane = item < plan.threads.size && (item & (plan.lanes - 1)) == 0;
#pragma unroll
    for (int axis = 0; axis < Rank; ++axis) {
      const T total = warp_reduce(totals[axis], plan.lanes, op::add{});
      if (is_first_lane) warp_grad[point.index * Rank + axis] = total;
    }
  }
}

template <class T, int Rank, int Taps>
void run_as(const Sample& k) {
  const SamplingPlan<T, Rank> plan(k.sampling, k.warp, Channels::chunked);
  launch_kernel(sample<T, Rank, Taps>, grid_for(plan.threads.size), plan, as<T>(k.image),
                as<T>(k.values));
}

template <class T, int Rank, int Taps>
void run_as(const SampleAdjoint& k) {
  if (k.warp_grad != nullptr) {
    const SamplingPlan<T, Rank> plan(k.sampling, k.warp, Channels::whole);
    launch_kernel(coordinate_gradient<T, Rank, Taps>, grid_for(plan.threads.size), plan,
                  as<T>(k.image), as<T>(k.values), as<T>(k.warp_grad));
  }
  if (k.image_grad == nullptr) return;
  const PointTiles<T, Rank, Taps> tiles(k);
  scatter_into(as<T>(k.image_grad), tiles.plan.batch * tiles.plan.image_size, tiles.plan.points,
               [&](const Scatter<T>& image) { splat<Taps>(tiles, k.sampling, image); });
}

template <class Kernel>
void dispatch(const Kernel& k) {
  with_float(k.sampling.dtype, [&]<class T>(T) {
    with_tap_count(k.sampling.filter, [&]<int Taps>(std::integral_constant<int, Taps>) {
      k.sampling.rank == 2 ? run_as<T, 2, Taps>(k) : run_as<T, 3, Taps>(k);
    });
  });
}

}  // namespace

void run(const Sample& k) { dispatch(k); }
void run(const SampleAdjoint& k) { dispatch(k); }

}  // namespace pullback::cuda
