// Reduces the middle axis of [outer, length, inner], in an order that depends only on the shape.
//
// The axis is cut into chunks, and a group of lanes reduces each. If there are several chunks,
// their partial results are then reduced in the same way. A `Reducer` says what is computed:
//
//   State                 the accumulator's type
//   identity()            the state of no elements
//   operator()(a, b)      combines two states, in any grouping
//   load(o, j, i)         the state of element [o, j, i]
//   store(index, state)   writes the result at a flat index of [outer, inner]
#pragma once

#include "backends/cuda/common/launch.cuh"

namespace pullback::cuda {

struct ReductionPlan {
  AxisView axis;
  int64_t chunks, chunk_length;
  int lanes_per_chunk;
  IndexSpace<4> threads;  // [outer, chunks, inner, lanes_per_chunk]
};

/// `per_load` is how many elements of an array one `load` reads.
inline ReductionPlan plan_reduction(AxisView axis, int per_load) {
  // This many threads fill a large GPU. A small input uses fewer, since each chunk ends in shuffles
  // and a partial result, and needs enough elements to pay for them.
  constexpr int64_t target_threads = 1 << 18, min_per_thread = 32;
  const int64_t elements = axis.outer * axis.length * axis.inner;
  const int64_t per_thread = std::max(elements / target_threads, min_per_thread / per_load);
  // With a short inner axis, a warp's reads are coalesced only if its lanes spread along `length`.
  const int64_t coalesced_lanes = floor_power_of_2(std::max<int64_t>(warp_size / axis.inner, 1));
  const int64_t lanes = std::min(ceil_power_of_2(axis.length), coalesced_lanes);
  const int64_t chunk_length = per_thread * lanes, chunks = ceil_div(axis.length, chunk_length);
  return {axis, chunks, chunk_length, static_cast<int>(lanes),
          IndexSpace<4>(axis.outer, chunks, axis.inner, lanes)};
}

/// Unless it is null, `partials_in` is read in place of `load`. Likewise `partials_out`, of shape
/// [outer, chunks, inner], is written in place of `store`.
template <class Reducer, class State = typename Reducer::State>
__global__ void reduce_chunks(Reducer reducer, ReductionPlan plan, const State* partials_in,
                              State* partials_out) {
  const AxisView& axis = plan.axis;
  const int lane_bits = __popc(plan.lanes_per_chunk - 1);
  for (const int64_t item : grid_stride_whole_warps(plan.threads.size)) {
    const auto [o, chunk, i, lane] = plan.threads.unravel(item).at;
    const bool active = o < axis.outer;
    const int64_t end = active ? smaller((chunk + 1) * plan.chunk_length, axis.length) : 0;
    State state = reducer.identity();
    // The loop counts steps, and not elements, so that unrolling it takes no division.
    const int64_t first = chunk * plan.chunk_length + lane;
    const int64_t steps = (end - first + plan.lanes_per_chunk - 1) >> lane_bits;
#pragma unroll 4
    for (int64_t step = 0; step < steps; ++step) {
      const int64_t j = first + (step << lane_bits),
                    offset = (o * axis.length + j) * axis.inner + i;
      state = reducer(state, partials_in != nullptr ? partials_in[offset] : reducer.load(o, j, i));
    }
    state = warp_reduce(state, plan.lanes_per_chunk, reducer);
    if (!active || lane != 0) continue;
    if (partials_out != nullptr) {
      partials_out[(o * plan.chunks + chunk) * axis.inner + i] = state;
    } else {
      reducer.store(o * axis.inner + i, state);
    }
  }
}

template <class Reducer, class State = typename Reducer::State>
void reduce(const Reducer& reducer, AxisView axis, int per_load = 1,
            const State* partials_in = nullptr) {
  const ReductionPlan plan = plan_reduction(axis, per_load);
  const Grid grid = grid_for(plan.threads.size);
  if (plan.chunks == 1) {
    return launch_kernel(reduce_chunks<Reducer>, grid, reducer, plan, partials_in, nullptr);
  }
  Scratch<State> partials(axis.outer * plan.chunks * axis.inner);
  launch_kernel(reduce_chunks<Reducer>, grid, reducer, plan, partials_in, partials.data());
  reduce(reducer, {axis.outer, plan.chunks, axis.inner}, /*per_load=*/1, partials.data());
}

}  // namespace pullback::cuda
