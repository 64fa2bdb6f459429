// Sampling, its transpose, and its slope by the coordinates.
#include "backends/cuda/common/scatter.cuh"
#include "core/kernels/elementwise.h"
#include "core/taps.h"

namespace pullback::cuda {
namespace {

/// A Sampling as strides, and its split among threads. `width` lanes share a point and take every
/// `width`th channel of a run of `span`. Channels that lie side by side get many lanes, and planar
/// ones get one, so that either way a warp touches neighbouring addresses.
template <class T, int Rank>
struct Plan {
  Plan(const Sampling& s, const void* warp, bool split_channels)
      : warp(as<T>(warp)),
        batch(s.batch),
        channels(s.channels),
        points(s.points),
        width(s.channels >= 8 && (s.channels_last || s.points < warp_size)
                  ? static_cast<int>(std::clamp<int64_t>(power_below(s.channels / 4), 8, warp_size))
                  : 1),
        span(split_channels ? int64_t{16} * width : channels),
        threads(batch, ceil_div(channels, span), points, width) {
    int64_t stride = s.channels_last ? channels : 1;
    for (int axis = 0; axis < Rank; ++axis) {
      rules[axis] = AxisRule<T>(s, axis);
      strides[axis] = stride;
      // A tap past the end of a short axis has no weight, and reads the last pixel.
      for (int t = 0; t < 4; ++t) taps[axis][t] = smaller(t, s.size[axis] - 1) * stride;
      stride *= s.size[axis];
    }
    image_size = s.channels_last ? stride : stride * channels;
    image_channel = s.channels_last ? 1 : stride;
    value_channel = s.channels_last ? 1 : points;
    value_point = s.channels_last ? channels : 1;
  }

  const T* warp;
  int64_t batch, channels, points;
  int width;
  int64_t span;
  Box<4> threads;  // image, run of channels, point, lane
  AxisRule<T> rules[Rank];
  int64_t strides[Rank], taps[Rank][4];
  int64_t image_size, image_channel, value_channel, value_point;
};

/// One thread's point, with its taps and channels.
template <class T, int Rank, int Taps>
struct Point {
  __device__ __forceinline__ Point(const Plan<T, Rank>& plan, int64_t item) : plan(plan) {
    const auto [n, run, point, lane] = plan.threads.split(item).at;
    number = n * plan.points + point;
    channels = {run * plan.span + lane, plan.width, smaller((run + 1) * plan.span, plan.channels)};
    first_value = n * plan.points * plan.channels + point * plan.value_point;
    first_pixel = n * plan.image_size;
#pragma unroll
    for (int axis = 0; axis < Rank; ++axis) {
      axes[axis] = plan.rules[axis].template taps<Taps>(plan.warp[number * Rank + axis]);
      first_pixel += static_cast<int32_t>(axes[axis].start) * plan.strides[axis];
    }
  }

  __device__ int64_t value(int64_t channel) const {
    return first_value + channel * plan.value_channel;
  }

  /// A tap's weight, with the order of axis `raised` one higher, if there is such an axis.
  __device__ __forceinline__ T weight(int x, int y, int z, int raised = -1) const {
    const T in_plane = (raised == 0 ? axes[0].slope[x] : axes[0].weight[x]) *
                       (raised == 1 ? axes[1].slope[y] : axes[1].weight[y]);
    if constexpr (Rank == 3) return in_plane * (raised == 2 ? axes[2].slope[z] : axes[2].weight[z]);
    return in_plane;
  }

  /// Calls `body(offset in the image, x, y, z)` for each tap.
  template <class Body>
  __device__ __forceinline__ void for_each_tap(int64_t channel, const Body& body) const {
    constexpr int planes = 1 + (Rank - 2) * (Taps - 1);  // Taps in a volume, else 1
#pragma unroll(planes < 4 ? planes : 1)
    for (int z = 0; z < planes; ++z) {
      const int64_t plane = first_pixel + channel * plan.image_channel + plan.taps[Rank - 1][z];
#pragma unroll
      for (int y = 0; y < Taps; ++y) {
#pragma unroll
        for (int x = 0; x < Taps; ++x) body(plane + plan.taps[1][y] + plan.taps[0][x], x, y, z);
      }
    }
  }

  const Plan<T, Rank>& plan;
  int64_t number, first_value, first_pixel;
  Steps channels;
  AxisTaps<T, Taps> axes[Rank];
};

/// A tap of weight 0 adds nothing, even if it holds inf.
template <class T>
__device__ T add_tap(T sum, T weight, T pixel) {
  return weight != 0 ? std::fma(weight, pixel, sum) : sum;
}

template <class T, int Rank, int Taps>
__global__ void sample(const __grid_constant__ Plan<T, Rank> plan, const T* __restrict__ image,
                       T* __restrict__ values) {
  for (const int64_t item : thread_items(plan.threads.size)) {
    const Point<T, Rank, Taps> point(plan, item);
    for (const int64_t c : point.channels) {
      T sum = 0;
      point.for_each_tap(c, [&](int64_t at, int x, int y, int z) {
        sum = add_tap(sum, point.weight(x, y, z), image[at]);
      });
      values[point.value(c)] = sum;
    }
  }
}

template <class T, int Rank, int Taps>
__global__ void splat(const __grid_constant__ Plan<T, Rank> plan, const T* __restrict__ values,
                      Scatter image) {
  for (const int64_t item : thread_items(plan.threads.size)) {
    const Point<T, Rank, Taps> point(plan, item);
#pragma unroll 1
    for (const int64_t c : point.channels) {
      const T value = values[point.value(c)];
      point.for_each_tap(c, [&](int64_t at, int x, int y, int z) {
        const T weight = point.weight(x, y, z);
        if (std::fabs(weight) > 0) image.add(at, weight * value);
      });
    }
  }
}

template <class T, int Rank, int Taps>
__global__ void slope(const __grid_constant__ Plan<T, Rank> plan, const T* __restrict__ image,
                      const T* __restrict__ values, T* __restrict__ warp_grad) {
  for (const int64_t item : warp_items(plan.threads.size)) {
    // Spare lanes repeat the last thread's work, which keeps them in step for the shuffles.
    const Point<T, Rank, Taps> point(plan, smaller(item, plan.threads.size - 1));
    T totals[Rank] = {};
    for (const int64_t c : point.channels) {
      T sums[Rank] = {};
      point.for_each_tap(c, [&](int64_t at, int x, int y, int z) {
        const T pixel = image[at];
#pragma unroll
        for (int axis = 0; axis < Rank; ++axis) {
          sums[axis] = add_tap(sums[axis], point.weight(x, y, z, axis), pixel);
        }
      });
      const T value = values[point.value(c)];
#pragma unroll
      for (int axis = 0; axis < Rank; ++axis)
        totals[axis] = add_tap(totals[axis], sums[axis], value);
    }
    const bool leads = item < plan.threads.size && (item & (plan.width - 1)) == 0;
#pragma unroll
    for (int axis = 0; axis < Rank; ++axis) {
      const T total = across_lanes(totals[axis], plan.width, op::add{});
      if (leads) warp_grad[point.number * Rank + axis] = total;
    }
  }
}

template <class T, int Rank, int Taps>
void run_as(const Sample& k) {
  const Plan<T, Rank> plan(k.sampling, k.warp, true);
  start(sample<T, Rank, Taps>, threads_for(plan.threads.size), plan, as<T>(k.image),
        as<T>(k.values));
}

template <class T, int Rank, int Taps>
void run_as(const SampleAdjoint& k) {
  if (k.warp_grad != nullptr) {
    const Plan<T, Rank> plan(k.sampling, k.warp, false);
    start(slope<T, Rank, Taps>, threads_for(plan.threads.size), plan, as<T>(k.image),
          as<T>(k.values), as<T>(k.warp_grad));
  }
  if (k.image_grad == nullptr) return;
  const Plan<T, Rank> plan(k.sampling, k.warp, true);
  Scatter::into(k.image_grad, k.sampling.dtype, plan.batch * plan.image_size, plan.points,
                [&](const Scatter& image) {
                  start(splat<T, Rank, Taps>, threads_for(plan.threads.size), plan, as<T>(k.values),
                        image);
                });
}

template <class Kernel>
void run_sampling(const Kernel& k) {
  with_float(k.sampling.dtype, [&]<class T>(T) {
    with_tap_count(k.sampling.filter, [&]<int Taps>(std::integral_constant<int, Taps>) {
      k.sampling.rank == 2 ? run_as<T, 2, Taps>(k) : run_as<T, 3, Taps>(k);
    });
  });
}

}  // namespace

void run(const Sample& k) { run_sampling(k); }
void run(const SampleAdjoint& k) { run_sampling(k); }

}  // namespace pullback::cuda
