// Sums, extremes and searches.
#include "backends/cuda/common/reduce.cuh"
#include "core/kernels/elementwise.h"
#include "core/kernels/indexing.h"
#include "core/kernels/reduce.h"

namespace pullback::cuda {
namespace {

template <class T>
using Wide = std::conditional_t<is_real<T>, double, int64_t>;

template <class T>
struct SumJob {
  using State = Wide<T>;
  using Result = std::conditional_t<is_real<T>, T, int64_t>;
  Sum k;

  __device__ State identity() const { return 0; }
  __device__ State operator()(State a, State b) const { return op::add{}(a, b); }
  __device__ State load(int64_t o, int64_t j, int64_t i) const {
    const State element = as<T>(k.in)[(o * k.axis.length + j) * k.axis.inner + i];
    return k.root_of_squares ? element * element : element;
  }
  __device__ void store(int64_t result, State sum) const {
    if constexpr (is_real<T>) {
      if (k.root_of_squares) sum = std::sqrt(sum);
      if (k.divisor != 1) sum /= k.divisor;
    }
    as<Result>(k.out)[result] = static_cast<Result>(sum);
  }
};

template <class T>
struct ExtremeJob {
  struct State {
    Wide<T> value;
    int64_t position;
  };
  static constexpr int64_t nowhere = INT64_MAX;
  ArgExtreme k;

  __device__ State identity() const { return {0, nowhere}; }
  __device__ State operator()(State a, State b) const {
    const bool in_order = a.position < b.position;
    const State first = in_order ? a : b, second = in_order ? b : a;
    const bool wins = k.largest ? beats<true>(second.value, first.value)
                                : beats<false>(second.value, first.value);
    return wins && second.position != nowhere ? second : first;
  }
  __device__ State load(int64_t o, int64_t j, int64_t i) const {
    return {as<T>(k.in)[(o * k.axis.length + j) * k.axis.inner + i], j};
  }
  __device__ void store(int64_t result, State best) const { k.out[result] = best.position; }
};

/// Finds the first offset outside the bounds, or `size`.
template <class T>
struct OutsideJob {
  using State = int64_t;
  int64_t size, low, high;
  const T* in;
  int64_t* out;

  __device__ State identity() const { return size; }
  __device__ State operator()(State a, State b) const { return smaller(a, b); }
  __device__ State load(int64_t, int64_t j, int64_t) const {
    return in[j] < low || in[j] > high ? j : size;
  }
  __device__ void store(int64_t, State offset) const { *out = offset; }
};

/// A warp takes each stretch of `length` elements. It first counts their true ones into `counts`;
/// once `counted`, it lists them after those of the stretches before it.
__global__ void list_nonzero(Nonzero k, int64_t stretches, int64_t length, int64_t* counts,
                             bool counted) {
  for (const int64_t item : thread_items(stretches * warp_size)) {
    const int64_t stretch = item / warp_size, end = smaller((stretch + 1) * length, k.size);
    const int lane = item % warp_size;
    int64_t listed = 0;
    for (int64_t i = lane; counted && i < stretch; i += warp_size) listed += counts[i];
    listed = across_lanes(listed, warp_size, op::add{});

    for (int64_t first = stretch * length; first < end; first += warp_size) {
      const bool set = first + lane < end && k.in[first + lane];
      const unsigned votes = __ballot_sync(whole_warp, set);
      if (counted && set) k.out[listed + __popc(votes & ((1U << lane) - 1))] = first + lane;
      listed += __popc(votes);
    }
    if (!counted && lane == 0) counts[stretch] = listed;
  }
}

}  // namespace

void run(const Sum& k) {
  with_arithmetic(k.dtype, [&]<class T>(T) { reduce(SumJob<T>{k}, k.axis); });
}

void run(const ArgExtreme& k) {
  with_arithmetic(k.dtype, [&]<class T>(T) { reduce(ExtremeJob<T>{k}, k.axis); });
}

void run(const FindOutside& k) {
  Scratch<int64_t> found(1);
  with_index(k.dtype, [&]<class T>(T) {
    reduce(OutsideJob<T>{k.size, k.low, k.high, as<T>(k.in), found.data()}, {1, k.size, 1});
  });
  read_back(k.host_offset, found.data(), sizeof(int64_t));
  if (*k.host_offset == k.size) *k.host_offset = -1;
}

void run(const Nonzero& k) {
  // Few enough stretches for each warp to add up the counts before its own.
  const int64_t length = std::max<int64_t>(ceil_div(k.size, 4096), 1024);
  const int64_t stretches = ceil_div(k.size, length);
  Scratch<int64_t> counts(stretches);
  for (const bool counted : {false, true}) {
    start(list_nonzero, threads_for(stretches * warp_size), k, stretches, length, counts.data(),
          counted);
  }
}

}  // namespace pullback::cuda
