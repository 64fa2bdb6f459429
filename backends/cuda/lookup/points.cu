// The lookup at free points, one level at a time. Adjacent threads take adjacent packs of channels.
#include "backends/cuda/common/pack.cuh"
#include "backends/cuda/common/splat.cuh"
#include "core/kernels/movement.h"
#include "core/lookup_taps.h"
#include "core/loop.h"

namespace pullback::cuda {
namespace {

template <class T>
struct LevelPlan {
  LevelPlan(const PointLookup& k, int64_t number)
      : given(k.given),
        results(k.results),
        x(level_sampling(k, k.levels[number]), 0),
        y(level_sampling(k, k.levels[number]), 1),
        queries(k.queries),
        heads(k.heads),
        channels(k.channels),
        cells(k.cells),
        points(k.points_per_level),
        points_per_head(std::ssize(k.levels) * points),
        first_point(number * points),
        level(k.levels[number]) {}

  __device__ int64_t vector(int64_t n, int64_t query, int64_t head) const {
    return (n * queries + query) * heads + head;
  }

  LookupArrays<const void*> given;
  LookupArrays<void*> results;
  AxisRule<T> x, y;
  int64_t queries, heads, channels, cells, points, points_per_head, first_point;
  Level level;
};

/// One point, with its four taps. Tap t is in column t % 2 and row t / 2.
template <class T>
struct Point {
  __device__ __forceinline__ Point(const LevelPlan<T>& plan, int64_t n, int64_t query, int64_t head,
                                   int64_t p)
      : index(plan.vector(n, query, head) * plan.points_per_head + plan.first_point + p),
        x(plan.x.template taps<2>(as<T>(plan.given.points)[2 * index])),
        y(plan.y.template taps<2>(as<T>(plan.given.points)[2 * index + 1])) {
    const Level& level = plan.level;
    const int64_t first = (n * plan.heads + head) * plan.cells + level.first_cell +
                          static_cast<int32_t>(y.start) * level.width +
                          static_cast<int32_t>(x.start);
    // A tap past the end of an axis of one cell has no weight, and reads that cell.
    const int64_t right = level.width > 1 ? 1 : 0, down = level.height > 1 ? level.width : 0;
#pragma unroll
    for (int t = 0; t < 4; ++t) offsets[t] = (first + t % 2 * right + t / 2 * down) * plan.channels;
  }
  __device__ T weight(int t) const { return x.weight[t % 2] * y.weight[t / 2]; }

  int64_t index;
  AxisTaps<T, 2> x, y;
  int64_t offsets[4];
};

template <class T>
__global__ void gather(const __grid_constant__ LevelPlan<T> plan, IndexSpace<4> packs) {
  for (const int64_t item : grid_stride(packs.size)) {
    const auto [n, query, head, pack] = packs.unravel(item).at;
    const int64_t c = pack * pack_size<T>, count = plan.channels - c;
    T* out = as<T>(plan.results.vectors) + plan.vector(n, query, head) * plan.channels + c;
    Pack<T> sums = plan.first_point == 0 ? Pack<T>{} : Pack<T>::load(out, count);
    for (int64_t p = 0; p < plan.points; ++p) {
      const Point<T> point(plan, n, query, head, p);
      const T weight = as<T>(plan.given.weights)[point.index];
#pragma unroll
      for (int t = 0; t < 4; ++t) {
        const T factor = weighted(point.weight(t), weight);
        const auto cell = Pack<T>::load(as<T>(plan.given.image) + point.offsets[t] + c, count);
#pragma unroll
        for (int i = 0; i < pack_size<T>; ++i) sums.at[i] += weighted(factor, cell.at[i]);
      }
    }
    sums.store(out, count);
  }
}

/// Cuts one level's points into tiles for common/splat.cuh. A tile has the points of one head for
/// a run of queries, which in a convolution or an encoder are neighbours.
template <class T>
struct PointTiles {
  PointTiles(const PointLookup& k, int64_t level)
      : plan(k, level),
        members(k.queries, k.points_per_level),
        places(k.batch, k.heads, ceil_div(members.size, block_size)),
        tiles(places.size) {}

  __device__ int64_t first_pixel(int64_t tile) const {
    const auto [n, head, run] = places.unravel(tile).at;
    return ((n * plan.heads + head) * plan.cells + plan.level.first_cell) * plan.channels;
  }

  __device__ __forceinline__ SplatPoint<T, 2, 2> point(int64_t tile, int member) const {
    const auto [n, head, run] = places.unravel(tile).at;
    if (run * block_size + member >= members.size) return {};
    const auto [query, p] = members.unravel(run * block_size + member).at;
    const Point<T> point(plan, n, query, head, p);
    return {as<T>(plan.given.vectors) + plan.vector(n, query, head) * plan.channels,
            as<T>(plan.given.weights)[point.index],
            {point.x, point.y}};
  }

  LevelPlan<T> plan;
  IndexSpace<2> members;  // [queries, points]
  IndexSpace<3> places;   // [batch, heads, runs]
  int64_t tiles;
};

/// The derivatives by the weights and the points. A group of `lanes` lanes takes each point.
template <class T>
__global__ void dots(const __grid_constant__ LevelPlan<T> plan, IndexSpace<5> threads, int lanes) {
  for (const int64_t item : grid_stride_whole_warps(threads.size)) {
    // Spare lanes repeat the last thread's work, which keeps them in step for the shuffles.
    const auto [n, query, head, p, lane] = threads.unravel(smaller(item, threads.size - 1)).at;
    const Point<T> point(plan, n, query, head, p);
    const T* vector = as<T>(plan.given.vectors) + plan.vector(n, query, head) * plan.channels;
    T sums[4] = {};
#pragma unroll 1
    for (int64_t c = lane * pack_size<T>; c < plan.channels; c += int64_t{lanes} * pack_size<T>) {
      const auto values = Pack<T>::load(vector + c, plan.channels - c);
#pragma unroll
      for (int t = 0; t < 4; ++t) {
        const T* cell = as<T>(plan.given.image) + point.offsets[t];
        sums[t] = add_products(sums[t], values, Pack<T>::load(cell + c, plan.channels - c));
      }
    }
    T by_weight = 0, slopes[2] = {};
#pragma unroll
    for (int t = 0; t < 4; ++t) {
      const T dot = warp_reduce(sums[t], lanes, op::add{});
      by_weight += weighted(point.weight(t), dot);
      slopes[0] += weighted(point.x.slope[t % 2] * point.y.weight[t / 2], dot);
      slopes[1] += weighted(point.x.weight[t % 2] * point.y.slope[t / 2], dot);
    }
    if (item >= threads.size || lane != 0) continue;
    if (plan.results.weights != nullptr) as<T>(plan.results.weights)[point.index] = by_weight;
    if (plan.results.points == nullptr) continue;
    const T weight = as<T>(plan.given.weights)[point.index], zero_or_nan = point.weight(0) * 0;
    for (int axis = 0; axis < 2; ++axis) {
      as<T>(plan.results.points)[2 * point.index + axis] =
          (slopes[axis] != 0 ? weighted(weight, slopes[axis]) : 0) + zero_or_nan;
    }
  }
}

template <class T>
void run_as(const PointLookup& k) {
  const int64_t channel_packs = ceil_div(k.channels, pack_size<T>);
  const IndexSpace<4> packs(k.batch, k.queries, k.heads, channel_packs);
  const int lanes = lanes_for_dot(channel_packs);
  const IndexSpace<5> threads(k.batch, k.queries, k.heads, k.points_per_level, lanes);
  for (int64_t level = 0; level < std::ssize(k.levels); ++level) {
    const LevelPlan<T> plan(k, level);
    if (k.results.vectors != nullptr) {
      launch_kernel(gather<T>, grid_for(packs.size), plan, packs);
    }
    if (k.results.weights != nullptr || k.results.points != nullptr) {
      launch_kernel(dots<T>, grid_for(threads.size), plan, threads, lanes);
    }
  }
  if (k.results.image == nullptr) return;

  const auto add_terms = [&](const Scatter<T>& image) {
    for (int64_t level = 0; level < std::ssize(k.levels); ++level) {
      splat<2>(PointTiles<T>(k, level), level_sampling(k, k.levels[level]), image);
    }
  };
  const int64_t size = k.batch * k.heads * k.cells * k.channels;
  Scratch<T> terms(k.add_to_image ? size : 0);
  scatter_into(k.add_to_image ? terms.data() : as<T>(k.results.image), size,
               k.queries * k.points_per_level, add_terms);
  if (k.add_to_image) {
    launch(current_device(),
           AddInto{k.dtype, plan_loop<1>({size}, {Shape{1}}), terms.data(), k.results.image});
  }
}

}  // namespace

void run(const PointLookup& k) {
  with_float(k.dtype, [&]<class T>(T) { run_as<T>(k); });
}

}  // namespace pullback::cuda
