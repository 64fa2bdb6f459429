// Fills, casts, strided copies and `where`. All but the cast move plain words of any dtype.
#include "backends/cuda/common/strided_loop.cuh"
#include "core/kernels/movement.h"
#include "core/loop.h"

namespace pullback::cuda {
namespace {

template <class Word>
__global__ void fill(int64_t size, Word word, Word* out) {
  for (const int64_t i : grid_stride(size)) out[i] = word;
}

template <class From, class To>
__global__ void cast(int64_t size, const From* in, To* out) {
  for (const int64_t i : grid_stride(size)) out[i] = convert<To>(in[i]);
}

template <class Word>
__global__ void copy(StridedLoop<2> loop, const Word* in, Word* out) {
  for (const int64_t i : grid_stride(loop.size)) {
    const auto [from, to] = loop.offsets(i).at;
    out[to] = in[from];
  }
}

template <class T>
__global__ void add_into(StridedLoop<1> loop, const T* in, T* out) {
  for (const int64_t i : grid_stride(loop.size)) out[loop.offsets(i).at[0]] += in[i];
}

/// A warp reads or writes one row of a square tile. In shared memory each row is padded by one
/// element, so that the elements of a column fall in different banks.
constexpr int tile_side = warp_size, tile_pitch = tile_side + 1;

/// Transposes matrices of [rows, columns]. `matrices` loops over the copy's other axes.
struct TransposePlan {
  StridedLoop<2> matrices;
  IndexSpace<3> tiles;  // [matrices, tiles down, tiles across]
  int64_t rows, columns, in_pitch, out_pitch;
};

/// Each tile passes through shared memory, so that both the reads and the writes are coalesced.
template <class Word>
__global__ void copy_transposed(TransposePlan plan, const Word* in, Word* out) {
  Word* shared = shared_memory<Word>();
  const int lane = threadIdx.x % warp_size, warp = threadIdx.x / warp_size;
  for (const int64_t tile : tiles_of_block(plan.tiles.size)) {
    const auto [matrix, tile_y, tile_x] = plan.tiles.unravel(tile).at;
    const auto [from, to] = plan.matrices.offsets(matrix).at;
    const int64_t top = tile_y * tile_side, left = tile_x * tile_side;
    for (int i = warp; i < tile_side; i += block_size / warp_size) {
      if (top + i >= plan.rows || left + lane >= plan.columns) continue;
      shared[i * tile_pitch + lane] = in[from + (top + i) * plan.in_pitch + left + lane];
    }
    __syncthreads();
    for (int i = warp; i < tile_side; i += block_size / warp_size) {
      if (top + lane >= plan.rows || left + i >= plan.columns) continue;
      out[to + (left + i) * plan.out_pitch + top + lane] = shared[lane * tile_pitch + i];
    }
    __syncthreads();
  }
}

/// If the copy is a transpose, with `out` contiguous along the last axis and `in` along another,
/// this is that other axis. Otherwise it is -1.
int axis_to_transpose(const Loop<2>& loop) {
  constexpr int min_length = tile_side / 4;  // a shorter axis would leave most of a tile empty
  const auto& [in_strides, out_strides] = loop.strides;
  const int last = loop.rank - 1;
  if (out_strides[last] != 1 || loop.shape[last] < min_length) return -1;
  if (std::abs(in_strides[last]) <= 1) return -1;
  for (int axis = 0; axis < last; ++axis) {
    if (in_strides[axis] == 1 && loop.shape[axis] >= min_length) return axis;
  }
  return -1;
}

TransposePlan plan_transpose(const Loop<2>& loop, int axis) {
  const auto& [in_strides, out_strides] = loop.strides;
  const int last = loop.rank - 1;
  const int64_t rows = loop.shape[last], columns = loop.shape[axis];
  Loop<2> matrices = loop;
  matrices.size /= rows * columns;
  matrices.shape[axis] = matrices.shape[last] = 1;
  const IndexSpace<3> tiles(matrices.size, ceil_div(rows, tile_side), ceil_div(columns, tile_side));
  return {StridedLoop(matrices), tiles, rows, columns, in_strides[last], out_strides[axis]};
}

template <class Word>
__global__ void select(StridedLoop<3> loop, const bool* condition, const Word* a, const Word* b,
                       Word* out) {
  for (const int64_t i : grid_stride(loop.size)) {
    const auto [in_condition, in_a, in_b] = loop.offsets(i).at;
    out[i] = condition[in_condition] ? a[in_a] : b[in_b];
  }
}

}  // namespace

void run(const Fill& k) {
  with_unsigned_of_size(k.item_size, [&]<class Word>(Word) {
    launch_kernel(fill<Word>, grid_for(k.size), k.size, static_cast<Word>(k.bits), as<Word>(k.out));
  });
}

void run(const Cast& k) {
  with_dtype(k.from, [&]<class From>(From) {
    with_dtype(k.to, [&]<class To>(To) {
      if constexpr (!std::is_same_v<From, To>) {
        launch_kernel(cast<From, To>, grid_for(k.size), k.size, as<From>(k.in), as<To>(k.out));
      }
    });
  });
}

void run(const Copy& k) {
  with_unsigned_of_size(k.item_size, [&]<class Word>(Word) {
    const int axis = axis_to_transpose(k.loop);
    if (axis < 0) {
      return launch_kernel(copy<Word>, grid_for(k.loop.size), StridedLoop(k.loop), as<Word>(k.in),
                           as<Word>(k.out));
    }
    const TransposePlan plan = plan_transpose(k.loop, axis);
    const Grid grid{plan.tiles.size, block_size, sizeof(Word) * tile_side * tile_pitch};
    launch_kernel(copy_transposed<Word>, grid, plan, as<Word>(k.in), as<Word>(k.out));
  });
}

void run(const AddInto& k) {
  with_float(k.dtype, [&]<class T>(T) {
    launch_kernel(add_into<T>, grid_for(k.loop.size), StridedLoop(k.loop), as<T>(k.in),
                  as<T>(k.out));
  });
}

void transpose(int64_t item_size, int64_t batch, int64_t rows, int64_t columns, const void* in,
               void* out) {
  const Shape shape{batch, columns, rows}, strides{rows * columns, 1, columns};
  run(Copy{item_size, plan_loop<2>(shape, {strides, dense_strides(shape)}), in, out});
}

void run(const Select& k) {
  with_unsigned_of_size(k.item_size, [&]<class Word>(Word) {
    launch_kernel(select<Word>, grid_for(k.loop.size), StridedLoop(k.loop), k.condition,
                  as<Word>(k.a), as<Word>(k.b), as<Word>(k.out));
  });
}

}  // namespace pullback::cuda
