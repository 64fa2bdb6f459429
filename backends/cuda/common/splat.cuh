// Scatters values to the taps of their points: the image's gradient under any kind of sampling.
//
// A block takes a tile of points. If the warp is smooth, their taps lie in a small box of pixels,
// the patch. The block then adds its terms in shared memory, and touches each pixel of the image
// once. Otherwise it adds each term to the image. The sums are integers, so the two ways give the
// same bits, and each tile can choose for itself. A `Source` describes the points:
//
//   tiles                  how many tiles of `block_size` points there are
//   point(tile, member)    one of a tile's points, as a SplatPoint
//   first_pixel(tile)      the offset of the image that the tile's points read
#pragma once

#include "backends/cuda/common/scatter.cuh"
#include "core/lookup_taps.h"

namespace pullback::cuda {

template <class T, int Rank, int Taps>
struct SplatPoint {
  /// The last tile may have points that do not exist. Their `values` are null.
  const T* values;
  T factor;  // of all its values
  AxisTaps<T, Taps> axes[Rank];

  /// Whether any tap has a weight that is neither 0 nor NaN.
  __device__ __forceinline__ bool has_terms() const {
    bool all = values != nullptr;
#pragma unroll
    for (int axis = 0; axis < Rank; ++axis) {
      bool any = false;
#pragma unroll
      for (int t = 0; t < Taps; ++t) any |= std::fabs(axes[axis].weight[t]) > 0;
      all &= any;
    }
    return all;
  }

  __device__ int start(int axis) const { return static_cast<int>(axes[axis].start); }

  /// Calls `add(offset, term)` for each such tap, given the first tap's offset.
  template <class Index, class Add>
  __device__ __forceinline__ void for_each_term(T value, Index first, const Index (&strides)[3],
                                                const Add& add) const {
    constexpr int taps_z = 1 + (Rank - 2) * (Taps - 1);  // Taps in 3-D, and 1 in 2-D
    // The 64 taps of a cubic filter in 3-D would make too much code to unroll in full.
#pragma unroll(taps_z < 4 ? taps_z : 1)
    for (int z = 0; z < taps_z; ++z) {
      const T along_z = Rank == 3 ? element(axes[Rank - 1].weight, z) : 1;
#pragma unroll
      for (int y = 0; y < Taps; ++y) {
#pragma unroll
        for (int x = 0; x < Taps; ++x) {
          const T weight = axes[0].weight[x] * axes[1].weight[y] * along_z;
          if (!(std::fabs(weight) > 0)) continue;
          add(first + z * strides[2] + y * strides[1] + x * strides[0],
              weighted(weight * factor, value));
        }
      }
    }
  }
};

/// The layout of the image and the values, with x first, and how the channels are divided.
struct SplatPlan {
  SplatPlan(const Sampling& s, int64_t tiles)
      : size{static_cast<int>(s.size[0]), static_cast<int>(s.size[1]), static_cast<int>(s.size[2])},
        channels(s.channels),
        channel_stride(s.channels_last ? 1 : s.size[0] * s.size[1] * s.size[2]),
        value_stride(s.channels_last ? 1 : s.points),
        lane_bits(s.channels_last && channels >= 1 << sector_bits ? sector_bits : 0),
        block_channels(s.channels_last ? 32 : 16),
        blocks(tiles, ceil_div(channels, block_channels)) {
    strides[0] = s.channels_last ? channels : 1;
    strides[1] = strides[0] * size[0];
    strides[2] = strides[1] * size[1];
  }

  /// 2^3 floats fill a sector, the 32 bytes that memory moves at a time.
  static constexpr int sector_bits = 3;

  int size[3];
  int64_t strides[3], channels, channel_stride, value_stride;
  int lane_bits;         // Without a patch, 2^lane_bits lanes take a point's adjacent channels.
  int block_channels;    // enough to pay for finding the taps, and few enough to make many blocks
  IndexSpace<2> blocks;  // [tiles, chunks of channels]
};

/// The pixels from `low` up to `high`, which is not among them. It heads a block's shared memory.
struct alignas(16) PatchBox {
  int low[3], high[3];
};

/// Eight channels of the usual patch of 17 x 17 pixels, with room to spare for a turn. Six blocks
/// of this size fit on an H100's multiprocessor.
inline constexpr int patch_bytes = 36 << 10;
template <class T>
using PatchSums = FixedPointSums<T, Memory::shared>;
template <class T>
inline constexpr int patch_capacity = patch_bytes / PatchSums<T>::bytes_per_sum;

/// Divides numbers up to a patch's capacity by a divisor that only the kernel knows.
struct SmallDivisor {
  __device__ explicit SmallDivisor(int divisor)
      : divisor(divisor), inverse(1 / static_cast<float>(divisor)) {}
  __device__ int divide_in_place(int& n) const {
    const int dividend = n;
    n = static_cast<int>((static_cast<float>(dividend) + 0.5F) * inverse);
    return dividend - n * divisor;
  }

  int divisor;
  float inverse;
};

/// The box around the taps of all the block's points. It is empty if they have no terms.
template <class T, int Rank, int Taps>
__device__ __forceinline__ PatchBox find_box(const SplatPlan& plan,
                                             const SplatPoint<T, Rank, Taps>& point) {
  PatchBox& box = *shared_memory<PatchBox>();
  __syncthreads();  // The tile before may still be in use.
  if (threadIdx.x == 0)
    box = {{INT32_MAX, INT32_MAX, Rank == 3 ? INT32_MAX : 0}, {0, 0, Rank == 3 ? 0 : 1}};
  __syncthreads();
  if (point.has_terms()) {
#pragma unroll
    for (int axis = 0; axis < Rank; ++axis) {
      atomicMin(&box.low[axis], point.start(axis));
      atomicMax(&box.high[axis],
                point.start(axis) + static_cast<int>(smaller(Taps, plan.size[axis])));
    }
  }
  __syncthreads();
  return box;
}

/// Adds the terms of one point for each thread, as many channels at a time as the patch has room
/// for. The patch is [channels, z, y, x], so that adjacent points add to different banks.
template <class T, int Rank, int Taps>
__device__ __forceinline__ void splat_through_patch(const SplatPlan& plan, const PatchBox& box,
                                                    const SplatPoint<T, Rank, Taps>& point,
                                                    int64_t first_pixel, Range channels,
                                                    const Scatter<T>& image) {
  const auto patch = PatchSums<T>::at(reinterpret_cast<Word64*>(shared_memory<PatchBox>() + 1),
                                      patch_capacity<T>, image.sums.term_bits);
  const SmallDivisor width(box.high[0] - box.low[0]), height(box.high[1] - box.low[1]);
  const int strides[3] = {1, width.divisor, width.divisor * height.divisor};
  const SmallDivisor pixels(strides[2] * (box.high[2] - box.low[2]));
  int room = patch_capacity<T>, first_slot = 0;
  pixels.divide_in_place(room);
  if (room > 1 << plan.sector_bits) room = room >> plan.sector_bits << plan.sector_bits;
  const bool has_terms = point.has_terms();
#pragma unroll
  for (int axis = 0; axis < Rank; ++axis) {
    first_pixel += box.low[axis] * plan.strides[axis];
    if (has_terms) first_slot += (point.start(axis) - box.low[axis]) * strides[axis];
  }

#pragma unroll 1
  for (int64_t first = channels.begin; first < channels.end; first += room) {
    const SmallDivisor count(static_cast<int>(smaller(room, channels.end - first)));
    // Calls `body(slot, offset in the image)`. Adjacent threads get adjacent offsets.
    const auto for_each_slot = [&](const auto& body) {
#pragma unroll 1
      for (int item = threadIdx.x; item < count.divisor * pixels.divisor; item += block_size) {
        int pixel = item, c = item;
        plan.channel_stride == 1 ? c = count.divide_in_place(pixel)
                                 : pixel = pixels.divide_in_place(c);
        int z = pixel;
        const int x = width.divide_in_place(z), y = Rank == 3 ? height.divide_in_place(z) : z;
        body(c * pixels.divisor + pixel, first_pixel + (first + c) * plan.channel_stride +
                                             x * plan.strides[0] + y * plan.strides[1] +
                                             (Rank == 3 ? z * plan.strides[2] : 0));
      }
    };
    for_each_slot([&](int slot, int64_t offset) {
      image.pass == Pass::accumulate ? patch.clear(slot, image.sums.largest[offset])
                                     : void(patch.largest[slot] = 0);
    });
    __syncthreads();
#pragma unroll 1
    for (int c = 0; has_terms && c < count.divisor; ++c) {
      point.for_each_term(point.values[(first + c) * plan.value_stride],
                          c * pixels.divisor + first_slot, strides,
                          [&](int slot, T term) { patch.add(image.pass, slot, term); });
    }
    __syncthreads();
    for_each_slot(
        [&](int slot, int64_t offset) { image.sums.merge(image.pass, offset, patch, slot); });
    __syncthreads();
  }
}

template <class T, int Rank, int Taps>
__device__ __forceinline__ void splat_directly(const SplatPlan& plan,
                                               const SplatPoint<T, Rank, Taps>& point,
                                               int64_t first_pixel, StridedRange channels,
                                               const Scatter<T>& image) {
  if (!point.has_terms()) return;
#pragma unroll
  for (int axis = 0; axis < Rank; ++axis) first_pixel += point.start(axis) * plan.strides[axis];
#pragma unroll 1
  for (const int64_t c : channels) {
    point.for_each_term(point.values[c * plan.value_stride], first_pixel + c * plan.channel_stride,
                        plan.strides, [&](int64_t offset, T term) { image.add(offset, term); });
  }
}

template <class T, int Taps, class Source>
__global__ void splat_tiles(const __grid_constant__ Source source,
                            const __grid_constant__ SplatPlan plan, Scatter<T> image) {
  for (const int64_t block : tiles_of_block(plan.blocks.size)) {
    const auto [tile, chunk] = plan.blocks.unravel(block).at;
    const int64_t first = chunk * plan.block_channels, first_pixel = source.first_pixel(tile);
    const int64_t end = smaller(first + plan.block_channels, plan.channels);
    // Points of one tap seldom share a pixel, so a patch would save them nothing.
    if constexpr (Taps > 1) {
      const auto point = source.point(tile, threadIdx.x);
      const PatchBox box = find_box(plan, point);
      if (box.high[0] == 0) continue;
      int64_t pixels = 1;
      for (int axis = 0; axis < 3; ++axis) pixels *= box.high[axis] - box.low[axis];
      if (pixels <= patch_capacity<T>) {
        splat_through_patch(plan, box, point, first_pixel, {first, end}, image);
        continue;
      }
    }
    const int lanes = 1 << plan.lane_bits;
#pragma unroll 1
    for (int item = threadIdx.x; item < block_size * lanes; item += block_size) {
      splat_directly(plan, source.point(tile, item >> plan.lane_bits), first_pixel,
                     {first + (item & (lanes - 1)), lanes, end}, image);
    }
  }
}

/// Launches one pass. `s` gives the sizes and the layout of the image and the values.
template <int Taps, class T, class Source>
void splat(const Source& source, const Sampling& s, const Scatter<T>& image) {
  const SplatPlan plan(s, source.tiles);
  const Grid grid{plan.blocks.size, block_size, Taps > 1 ? sizeof(PatchBox) + patch_bytes : 0};
  launch_kernel(splat_tiles<T, Taps, Source>, grid, source, plan, image);
}

}  // namespace pullback::cuda
