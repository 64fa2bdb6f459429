// Reductions along the middle axis of [outer, length, inner], in an order that the shape fixes.
//
// A job has a `State`; `identity()` and `operator()(a, b)` to combine states in any grouping;
// `load(outer, j, inner)` for one element's state; and `store(result number, state)`.
#pragma once

#include "backends/cuda/common/launch.cuh"

namespace pullback::cuda {

/// Each result's lane is cut into parts, and `width` threads of a warp share a part.
struct Parts {
  AxisView lanes;
  int64_t count, length;
  int width;
  Box<4> threads;  // outer, part, inner, lane
};

inline Parts plan_parts(AxisView lanes) {
  // As wide as keeps a warp's reads side by side, with enough threads to fill a large GPU.
  const int64_t width = std::min(power_above(lanes.length),
                                 power_below(std::max<int64_t>(warp_size / lanes.inner, 1)));
  const int64_t each = std::max<int64_t>(lanes.outer * lanes.length * lanes.inner >> 18, 32);
  const int64_t count = ceil_div(lanes.length, each * width);
  return {lanes, count, each * width, static_cast<int>(width),
          Box<4>(lanes.outer, count, lanes.inner, width)};
}

/// With `partial`, each part's state goes there as [outer, parts, inner]. With `earlier`, such
/// states stand in for the job's elements.
template <class Job, class State = typename Job::State>
__global__ void reduce_parts(Job job, Parts parts, const State* earlier, State* partial) {
  const AxisView& lanes = parts.lanes;
  for (const int64_t item : warp_items(parts.threads.size)) {
    const auto [o, part, i, lane] = parts.threads.split(item).at;
    const int64_t end = o < lanes.outer ? smaller((part + 1) * parts.length, lanes.length) : 0;
    State state = job.identity();
#pragma unroll 4
    for (int64_t j = part * parts.length + lane; j < end; j += parts.width) {
      state = job(state, earlier != nullptr ? earlier[(o * lanes.length + j) * lanes.inner + i]
                                            : job.load(o, j, i));
    }
    state = across_lanes(state, parts.width, job);
    if (o >= lanes.outer || lane != 0) continue;
    if (partial != nullptr) {
      partial[(o * parts.count + part) * lanes.inner + i] = state;
    } else {
      job.store(o * lanes.inner + i, state);
    }
  }
}

template <class Job, class State = typename Job::State>
void reduce(const Job& job, AxisView lanes, const State* earlier = nullptr) {
  const Parts parts = plan_parts(lanes);
  const Grid grid = threads_for(parts.threads.size);
  if (parts.count == 1) return start(reduce_parts<Job>, grid, job, parts, earlier, nullptr);
  Scratch<State> partial(lanes.outer * parts.count * lanes.inner);
  start(reduce_parts<Job>, grid, job, parts, earlier, partial.data());
  reduce(job, {lanes.outer, parts.count, lanes.inner}, partial.data());
}

}  // namespace pullback::cuda
