// The lookup in windows, one level at a time. As on the CPU, its two halves meet in an array
// `windows` [batch, queries, rows, columns], which holds a number for each cell of each window.
//
// The derivative by the image needs no atomics. A warp takes one cell, and finds the queries that
// read it by searching the boxes around runs of queries, so it adds them in a fixed order.
#include "backends/cuda/common/pack.cuh"
#include "core/kernels/elementwise.h"
#include "core/lookup_taps.h"

namespace pullback::cuda {
namespace {

/// A rectangle of cells, which may reach outside the image.
struct Box {
  __device__ bool holds(int64_t x, int64_t y) const {
    return x >= left && x < right && y >= top && y < bottom;
  }
  int64_t left, top, right, bottom;
};

template <class T>
struct LevelPlan {
  LevelPlan(const WindowLookup& k, int number, T* windows)
      : given(k.given),
        results(k.results),
        level(k, number),
        number(number),
        order_x(k.order[0]),
        order_y(k.order[1]),
        levels(std::ssize(k.levels)),
        queries(k.queries),
        channels(k.channels),
        cells(k.cells),
        query_width(k.levels[0].width),
        windows(windows) {}

  __device__ WindowTaps<T> taps(int64_t n, int64_t query) const {
    const T* x = as<T>(given.points) + n * level.axes() * queries + query;
    return {level, *x, level.axes() == 2 ? x[queries] : 0};
  }
  __device__ Box box(int64_t n, int64_t query) const {
    // It holds any cell that T can name, and most GPUs convert a float to an int64 slowly.
    using Whole = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
    const WindowTaps<T> window = taps(n, query);
    const auto left = int64_t{static_cast<Whole>(window.x.first)};
    int64_t top = query;
    if (level.axes() == 2) {
      top = static_cast<Whole>(window.y.first);
    } else {
      query_width.divide_in_place(top);
    }
    return {left, top, left + level.columns, top + level.rows};
  }
  __device__ T* window(int64_t n, int64_t query) const {
    return windows + (n * queries + query) * level.window_cells();
  }
  // Offsets in the arrays.
  __device__ int64_t vector(int64_t n, int64_t query) const {
    return (n * queries + query) * channels;
  }
  __device__ int64_t cell(int64_t n, int64_t x, int64_t y) const {
    return (n * cells + level.first_cell + y * level.width + x) * channels;
  }
  __device__ int64_t weight(int64_t n, int64_t point, int64_t query) const {
    return ((n * levels + number) * level.window_points() + point) * queries + query;
  }

  LookupArrays<const void*> given;
  LookupArrays<void*> results;
  WindowLevel<T> level;
  int number, order_x, order_y;
  int64_t levels, queries, channels, cells;
  FastDivisor query_width;
  T* windows;
};

/// Fills the windows with dot products. A group of `lanes` lanes takes each cell.
template <class T>
__global__ void dots(const __grid_constant__ LevelPlan<T> plan, IndexSpace<5> threads, int lanes) {
  for (const int64_t item : grid_stride_whole_warps(threads.size)) {
    // Spare lanes repeat the last thread's work, which keeps them in step for the shuffles.
    const auto [n, query, row, column, lane] = threads.unravel(smaller(item, threads.size - 1)).at;
    const Box box = plan.box(n, query);
    const int64_t x = box.left + column, y = box.top + row;
    T sum = 0;
    if (in_bounds(x, plan.level.width) && in_bounds(y, plan.level.height)) {
      const T* vector = as<T>(plan.given.vectors) + plan.vector(n, query);
      const T* cell = as<T>(plan.given.image) + plan.cell(n, x, y);
#pragma unroll 1
      for (int64_t c = lane * pack_size<T>; c < plan.channels; c += int64_t{lanes} * pack_size<T>) {
        const int64_t count = plan.channels - c;
        sum = add_products(sum, Pack<T>::load(vector + c, count), Pack<T>::load(cell + c, count));
      }
    }
    sum = warp_reduce(sum, lanes, op::add{});
    if (item < threads.size && lane == 0) {
      plan.window(n, query)[row * plan.level.columns + column] = sum;
    }
  }
}

template <class T>
__global__ void blend(const __grid_constant__ LevelPlan<T> plan, IndexSpace<3> threads) {
  for (const int64_t item : grid_stride(threads.size)) {
    const auto at = threads.unravel(item);
    const int64_t n = at.at[0], query = at.at[2];
    const T* window = plan.window(n, query);
    plan.taps(n, query).blend(
        plan.order_x, plan.order_y, static_cast<int>(at.at[1]),
        [&](int64_t cell) { return window[cell]; },
        [&](int64_t point, T value) {
          as<T>(plan.results.weights)[plan.weight(n, point, query)] = value;
        });
  }
}

template <class T>
__global__ void slopes(const __grid_constant__ LevelPlan<T> plan, IndexSpace<3> points) {
  for (const int64_t item : grid_stride(points.size)) {
    const auto at = points.unravel(item);
    const int64_t n = at.at[0], query = at.at[2];
    const T* window = plan.window(n, query);
    const T slope = plan.taps(n, query).slope(
        plan.order_x, plan.order_y, static_cast<int>(at.at[1]),
        [&](int64_t cell) { return window[cell]; },
        [&](int64_t point) { return as<T>(plan.given.weights)[plan.weight(n, point, query)]; });
    T& out = as<T>(plan.results.points)[item];
    out = plan.number == 0 ? slope : out + slope;
  }
}

/// Fills the windows with the weight that each cell gets from the points that read it.
template <class T>
__global__ void spread(const __grid_constant__ LevelPlan<T> plan, IndexSpace<3> threads) {
  for (const int64_t item : grid_stride(threads.size)) {
    const auto at = threads.unravel(item);
    const int64_t n = at.at[0], query = at.at[2];
    T* window = plan.window(n, query);
    plan.taps(n, query).spread(
        plan.order_x, plan.order_y, static_cast<int>(at.at[1]),
        [&](int64_t point) { return as<T>(plan.given.weights)[plan.weight(n, point, query)]; },
        [&](int64_t cell, T value) { window[cell] = value; });
  }
}

template <class T>
__global__ void gather(const __grid_constant__ LevelPlan<T> plan, IndexSpace<3> packs) {
  for (const int64_t item : grid_stride(packs.size)) {
    const auto [n, query, pack] = packs.unravel(item).at;
    const int64_t c = pack * pack_size<T>, count = plan.channels - c;
    const Box box = plan.box(n, query);
    T* out = as<T>(plan.results.vectors) + plan.vector(n, query) + c;
    Pack<T> sums = Pack<T>::load(out, plan.number == 0 ? 0 : count);
    const T zero_or_nan = plan.taps(n, query).zero_or_nan();
#pragma unroll
    for (T& sum : sums.at) sum += zero_or_nan;
    for (int64_t y = larger(box.top, 0); y < smaller(box.bottom, plan.level.height); ++y) {
      const T* row = plan.window(n, query) + (y - box.top) * plan.level.columns;
      for (int64_t x = larger(box.left, 0); x < smaller(box.right, plan.level.width); ++x) {
        const T weight = row[x - box.left];
        const auto cell = Pack<T>::load(as<T>(plan.given.image) + plan.cell(n, x, y) + c, count);
#pragma unroll
        for (int i = 0; i < pack_size<T>; ++i) sums.at[i] += weighted(weight, cell.at[i]);
      }
    }
    sums.store(out, count);
  }
}

/// The box around the windows of each run of `warp_size` queries.
template <class T>
__global__ void find_boxes(const __grid_constant__ LevelPlan<T> plan, IndexSpace<2> runs,
                           Box* boxes) {
  for (const int64_t item : grid_stride(runs.size)) {
    const auto [n, run] = runs.unravel(item).at;
    Box all = plan.box(n, run * warp_size);
    for (int64_t q = run * warp_size + 1; q < smaller((run + 1) * warp_size, plan.queries); ++q) {
      const Box box = plan.box(n, q);
      all = {smaller(all.left, box.left), smaller(all.top, box.top), larger(all.right, box.right),
             larger(all.bottom, box.bottom)};
    }
    boxes[item] = all;
  }
}

/// Calls `body(lane)`, on the whole warp, for each lane that votes for it.
template <class Body>
__device__ __forceinline__ void for_each_vote(bool vote, const Body& body) {
  for (unsigned votes = __ballot_sync(full_warp_mask, vote); votes != 0; votes &= votes - 1) {
    body(__popc(~votes & (votes - 1)));
  }
}

/// A lane of `scatter` keeps the sums of this many channels, which share the cost of the search.
constexpr int lane_channels = 4;

template <class T>
__global__ void scatter(const __grid_constant__ LevelPlan<T> plan, IndexSpace<5> threads,
                        const Box* boxes, int64_t runs) {
  for (const int64_t item : grid_stride(threads.size)) {
    const auto at = threads.unravel(item);
    const int64_t n = at.at[0], y = at.at[1], x = at.at[2], lane = at.at[4];
    const int64_t first_channel = at.at[3] * lane_channels * warp_size + lane;
    T sums[lane_channels] = {};
    const auto add_query = [&](int64_t query) {
      const Box box = plan.box(n, query);
      const T weight = plan.window(n, query)[(y - box.top) * plan.level.columns + x - box.left];
      const T* vector = as<T>(plan.given.vectors) + plan.vector(n, query);
#pragma unroll
      for (int i = 0; i < lane_channels; ++i) {
        const int64_t c = first_channel + int64_t{i} * warp_size;
        if (c < plan.channels) sums[i] += weighted(weight, vector[c]);
      }
    };
    for (int64_t first = 0; first < runs; first += warp_size) {
      for_each_vote(
          first + lane < runs && boxes[n * runs + first + lane].holds(x, y), [&](int run) {
            const int64_t first_query = (first + run) * warp_size, query = first_query + lane;
            for_each_vote(query < plan.queries && plan.box(n, query).holds(x, y),
                          [&](int reader) { add_query(first_query + reader); });
          });
    }
#pragma unroll
    for (int i = 0; i < lane_channels; ++i) {
      const int64_t c = first_channel + int64_t{i} * warp_size;
      if (c < plan.channels) as<T>(plan.results.image)[plan.cell(n, x, y) + c] = sums[i];
    }
  }
}

template <class T>
void run_level(const WindowLookup& k, const LevelPlan<T>& plan) {
  const WindowLevel<T>& level = plan.level;
  const int64_t channel_packs = ceil_div(k.channels, pack_size<T>);
  const auto run_on = [&](auto kernel, const auto& threads, const auto&... rest) {
    launch_kernel(kernel, grid_for(threads.size), plan, threads, rest...);
  };
  if (k.results.weights != nullptr || k.results.points != nullptr) {
    const int lanes = lanes_for_dot(channel_packs);
    run_on(dots<T>, IndexSpace<5>(k.batch, k.queries, level.rows, level.columns, lanes), lanes);
  }
  if (k.results.weights != nullptr) {
    run_on(blend<T>, IndexSpace<3>(k.batch, level.columns - 1, k.queries));
  }
  if (k.results.points != nullptr) {
    run_on(slopes<T>, IndexSpace<3>(k.batch, level.axes(), k.queries));
  }
  if (k.results.vectors != nullptr || k.results.image != nullptr) {
    run_on(spread<T>, IndexSpace<3>(k.batch, level.columns, k.queries));
  }
  if (k.results.vectors != nullptr) {
    run_on(gather<T>, IndexSpace<3>(k.batch, k.queries, channel_packs));
  }
  if (k.results.image != nullptr) {
    const int64_t runs = ceil_div(k.queries, warp_size);
    const int64_t chunks = ceil_div(k.channels, int64_t{lane_channels} * warp_size);
    Scratch<Box> boxes(k.batch * runs);
    run_on(find_boxes<T>, IndexSpace<2>(k.batch, runs), boxes.data());
    run_on(scatter<T>, IndexSpace<5>(k.batch, level.height, level.width, chunks, warp_size),
           boxes.data(), runs);
  }
}

}  // namespace

void run(const WindowLookup& k) {
  with_float(k.dtype, [&]<class T>(T) {
    Scratch<T> windows(k.batch * k.queries * WindowLevel<T>(k, 0).window_cells());
    for (int number = 0; number < std::ssize(k.levels); ++number) {
      run_level(k, LevelPlan<T>(k, number, windows.data()));
    }
  });
}

}  // namespace pullback::cuda
