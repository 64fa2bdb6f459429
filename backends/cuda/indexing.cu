// Gather and its transpose, the range check of indices, and `nonzero`.
#include "core/kernels/indexing.h"

#include "backends/cuda/common/reduce.cuh"
#include "backends/cuda/common/scatter.cuh"

namespace pullback::cuda {
namespace {

/// Maps a flat index of the gathered array, [outer, count, inner], to the flat index that it reads
/// in the source, [outer, length, inner].
struct GatherMap {
  GatherMap(AxisView axis, Positions positions)
      : axis(axis), positions(positions), gathered(axis.outer, positions.count, axis.inner) {}

  __device__ int64_t operator()(int64_t item) const {
    const auto [o, j, i] = gathered.unravel(item).at;
    const Positions& p = positions;
    const int64_t offset = o * p.outer_stride + j * p.stride + i * p.inner_stride;
    const int64_t position =
        p.dtype == DType::int32 ? as<int32_t>(p.data)[offset] : as<int64_t>(p.data)[offset];
    return (o * axis.length + position + (position < 0 ? axis.length : 0)) * axis.inner + i;
  }

  AxisView axis;
  Positions positions;
  IndexSpace<3> gathered;
};

template <class Word>
__global__ void gather(GatherMap map, const Word* in, Word* out) {
  for (const int64_t i : grid_stride(map.gathered.size)) out[i] = in[map(i)];
}

/// For terms whose destinations all differ. Adding 0 turns -0 into 0, as a sum from zeros does.
template <class T>
__global__ void scatter_unique(GatherMap map, const T* in, T* out) {
  for (const int64_t i : grid_stride(map.gathered.size)) out[map(i)] = 0 + in[i];
}

template <class T>
__global__ void scatter_add(GatherMap map, const T* in, FixedPointScatter out) {
  for (const int64_t i : grid_stride(map.gathered.size)) out.add(map(i), in[i]);
}

/// Finds the offset of the first element that is not in [low, high], or `size` if there is none.
template <class T>
struct OutsideReducer {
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

enum class NonzeroPass { count, write };

/// A warp takes each chunk of the mask. The first pass counts its true elements into `counts`. The
/// second writes their offsets, after those of the chunks before it.
__global__ void nonzero(Nonzero k, int64_t chunks, int64_t chunk_length, int64_t* counts,
                        NonzeroPass pass) {
  const bool writing = pass == NonzeroPass::write;
  for (const int64_t item : grid_stride(chunks * warp_size)) {
    const int64_t chunk = item / warp_size, end = smaller((chunk + 1) * chunk_length, k.size);
    const int lane = item % warp_size;
    int64_t found = 0;
    for (int64_t i = lane; writing && i < chunk; i += warp_size) found += counts[i];
    found = warp_reduce(found, warp_size, op::add{});

    const unsigned earlier_lanes = (1U << lane) - 1;
    for (int64_t first = chunk * chunk_length; first < end; first += warp_size) {
      const bool is_true = first + lane < end && k.in[first + lane];
      const unsigned true_lanes = __ballot_sync(full_warp_mask, is_true);
      if (writing && is_true) k.out[found + __popc(true_lanes & earlier_lanes)] = first + lane;
      found += __popc(true_lanes);
    }
    if (!writing && lane == 0) counts[chunk] = found;
  }
}

}  // namespace

void run(const Gather& k) {
  const GatherMap map(k.axis, k.positions);
  with_unsigned_of_size(k.item_size, [&]<class Word>(Word) {
    launch_kernel(gather<Word>, grid_for(map.gathered.size), map, as<Word>(k.in), as<Word>(k.out));
  });
}

void run(const ScatterAdd& k) {
  const GatherMap map(k.axis, k.positions);
  const Grid grid = grid_for(map.gathered.size);
  const int64_t size = k.axis.outer * k.axis.length * k.axis.inner;
  with_float(k.dtype, [&]<class T>(T) {
    if (k.positions.count == 1) {
      fill_with_zeros(k.out, size * item_size(k.dtype));
      return launch_kernel(scatter_unique<T>, grid, map, as<T>(k.in), as<T>(k.out));
    }
    const auto add_terms = [&](const FixedPointScatter& out) {
      launch_kernel(scatter_add<T>, grid, map, as<T>(k.in), out);
    };
    FixedPointScatter::sum_into(k.out, k.dtype, size, k.positions.count, add_terms);
  });
}

void run(const FindOutOfRange& k) {
  Scratch<int64_t> found(1);
  with_index(k.dtype, [&]<class T>(T) {
    reduce(OutsideReducer<T>{k.size, k.low, k.high, as<T>(k.in), found.data()}, {1, k.size, 1});
  });
  copy_to_host(k.host_offset, found.data(), sizeof(int64_t));
  if (*k.host_offset == k.size) *k.host_offset = -1;
}

void run(const Nonzero& k) {
  // Each warp adds up the counts of all the chunks before its own, so chunks must be few and long.
  constexpr int64_t max_chunks = 4096, min_chunk_length = 1024;
  const int64_t chunk_length = std::max(ceil_div(k.size, max_chunks), min_chunk_length);
  const int64_t chunks = ceil_div(k.size, chunk_length);
  const Grid grid = grid_for(chunks * warp_size);
  Scratch<int64_t> counts(chunks);
  for (const NonzeroPass pass : {NonzeroPass::count, NonzeroPass::write}) {
    launch_kernel(nonzero, grid, k, chunks, chunk_length, counts.data(), pass);
  }
}

}  // namespace pullback::cuda
