// Gather and its transpose, the range check of indices, and `nonzero`.
#include "core/kernels/indexing.h"

#include "backends/cuda/common/reduce.cuh"
#include "backends/cuda/common/scatter.cuh"
#include "backends/cuda/common/transfers.h"
#include "backends/cuda/pooling.h"

namespace pullback::cuda {
namespace {

/// Maps a flat index of the gathered array, [outer, count, inner], to the flat index that it reads
/// in the source, [outer, length, inner].
struct GatherMap {
  GatherMap(AxisView axis, Positions positions)
      : axis(axis), positions(positions), gathered(axis.outer, positions.count, axis.inner) {}

  __device__ int64_t operator()(int64_t item) const {
    const auto [o, j, i] = gathered.unravel(item).at;
    return (o * axis.length + position(o, j, i)) * axis.inner + i;
  }

  __device__ int64_t position(int64_t o, int64_t j, int64_t i) const {
    const Positions& p = positions;
    const int64_t offset = o * p.outer_stride + j * p.stride + i * p.inner_stride;
    const int64_t index =
        p.dtype == DType::int32 ? as<int32_t>(p.data)[offset] : as<int64_t>(p.data)[offset];
    return index < 0 ? index + axis.length : index;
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
__global__ void scatter_add(GatherMap map, const T* in, Scatter<T> out) {
  for (const int64_t i : grid_stride(map.gathered.size)) out.add(map(i), in[i]);
}

/// For an inner axis of length 1. A block owns a row of the result, and sums it in shared memory.
template <class T>
__global__ void scatter_rows(GatherMap map, int term_bits, const T* __restrict__ in,
                             T* __restrict__ out) {
  const int64_t length = map.axis.length, count = map.positions.count;
  const auto sums =
      FixedPointSums<T, Memory::shared>::at(shared_memory<Word64>(), length, term_bits);
  for (const int64_t row : tiles_of_block(map.axis.outer)) {
    const auto add_terms = [&](Pass pass) {
      for (int j = threadIdx.x; j < count; j += block_size) {
        sums.add(pass, map.position(row, j, 0), in[row * count + j]);
      }
    };
    for (int i = threadIdx.x; i < length; i += block_size) sums.clear(i);
    __syncthreads();
    add_terms(Pass::find_largest);
    __syncthreads();
    add_terms(Pass::accumulate);
    __syncthreads();
    for (int i = threadIdx.x; i < length; i += block_size) out[row * length + i] = sums.value(i);
  }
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
  // With more windows than this on a pixel, looking through them all costs more than atomics do.
  constexpr int64_t max_windows = 256;
  if (k.windows != nullptr && k.max_terms <= max_windows) return gather_from_windows(k);
  const GatherMap map(k.axis, k.positions);
  const Grid grid = grid_for(map.gathered.size);
  const int64_t size = k.axis.outer * k.axis.length * k.axis.inner;
  with_float(k.dtype, [&]<class T>(T) {
    if (k.positions.count == 1) {
      fill_with_zeros(k.out, size * item_size(k.dtype));
      return launch_kernel(scatter_unique<T>, grid, map, as<T>(k.in), as<T>(k.out));
    }
    // A row has enough terms to occupy a block, and too few to keep the rest of the GPU waiting.
    constexpr int64_t min_row_terms = warp_size, max_row_terms = 1 << 14;
    using RowSums = FixedPointSums<T, Memory::shared>;
    const size_t row_bytes = k.axis.length * RowSums::bytes_per_sum;
    const int64_t count = k.positions.count;
    if (k.axis.inner == 1 && row_bytes <= max_shared_bytes && count >= min_row_terms &&
        count <= max_row_terms) {
      return launch_kernel(scatter_rows<T>, {k.axis.outer, block_size, row_bytes}, map,
                           RowSums::term_bits_for(count), as<T>(k.in), as<T>(k.out));
    }
    scatter_into(as<T>(k.out), size, count, [&](const Scatter<T>& out) {
      launch_kernel(scatter_add<T>, grid, map, as<T>(k.in), out);
    });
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
