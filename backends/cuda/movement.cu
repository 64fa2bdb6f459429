// Fills, casts, strided copies and `where`. All but the cast move plain words of any dtype.
#include "backends/cuda/common/map.cuh"
#include "core/kernels/elementwise.h"
#include "core/kernels/movement.h"
#include "core/loop.h"

namespace pullback::cuda {
namespace {

struct Identity {
  template <class Word>
  __device__ Word operator()(Word x) const {
    return x;
  }
};

template <class To>
struct Convert {
  template <class From>
  __device__ To operator()(From x) const {
    return convert<To>(x);
  }
};

struct Choose {
  template <class Word>
  __device__ Word operator()(bool condition, Word a, Word b) const {
    return condition ? a : b;
  }
};

/// A tile is a square, of which threads read and write rows in packs. In shared memory each row is
/// padded by one element, so that the elements of a column fall in different banks.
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
  constexpr int size = pack_size<Word>, row_packs = tile_side / size;
  Word* shared = shared_memory<Word>();
  for (const int64_t tile : tiles_of_block(plan.tiles.size)) {
    const auto [matrix, tile_y, tile_x] = plan.tiles.unravel(tile).at;
    const auto [from, to] = plan.matrices.offsets(matrix).at;
    const int64_t top = tile_y * tile_side, left = tile_x * tile_side;
    for (int item = threadIdx.x; item < tile_side * row_packs; item += block_size) {
      const int y = item / row_packs, x = item % row_packs * size;
      const auto pack = Pack<Word>::load(in + from + (top + y) * plan.in_pitch + left + x,
                                         top + y < plan.rows ? plan.columns - left - x : 0);
#pragma unroll
      for (int i = 0; i < size; ++i) shared[y * tile_pitch + x + i] = pack.at[i];
    }
    __syncthreads();
    for (int item = threadIdx.x; item < tile_side * row_packs; item += block_size) {
      const int x = item / row_packs, y = item % row_packs * size;
      Pack<Word> pack;
#pragma unroll
      for (int i = 0; i < size; ++i) pack.at[i] = shared[(y + i) * tile_pitch + x];
      pack.store(out + to + (left + x) * plan.out_pitch + top + y,
                 left + x < plan.columns ? plan.rows - top - y : 0);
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

}  // namespace

void run(const Fill& k) {
  with_unsigned_of_size(k.item_size, [&]<class Word>(Word) {
    const auto word = static_cast<Word>(k.bits);
    map(Identity{}, dense_loop<2>(k.size), as<Word>(k.out), Input<Word>(&word, /*on_host=*/true));
  });
}

void run(const Cast& k) {
  with_dtype(k.from, [&]<class From>(From) {
    with_dtype(k.to, [&]<class To>(To) {
      if constexpr (!std::is_same_v<From, To>) {
        map(Convert<To>{}, dense_loop<2>(k.size), as<To>(k.out), Input<From>(k.in));
      }
    });
  });
}

void run(const Copy& k) {
  with_unsigned_of_size(k.item_size, [&]<class Word>(Word) {
    const int axis = axis_to_transpose(k.loop);
    if (axis < 0) return map(Identity{}, k.loop, as<Word>(k.out), Input<Word>(k.in, k.in_on_host));
    const TransposePlan plan = plan_transpose(k.loop, axis);
    const Grid grid{plan.tiles.size, block_size, sizeof(Word) * tile_side * tile_pitch};
    launch_kernel(copy_transposed<Word>, grid, plan, as<Word>(k.in), as<Word>(k.out));
  });
}

void run(const AddInto& k) {
  // The operands are `out`, `in`, and `out` again.
  Loop<3> loop = with_dense_operand(with_dense_operand(k.loop));
  std::ranges::copy(loop.strides[0], loop.strides[2]);
  with_float(k.dtype, [&]<class T>(T) {
    map(op::add{}, loop, as<T>(k.out), Input<T>(k.out), Input<T>(k.in));
  });
}

void transpose(int64_t item_size, int64_t batch, int64_t rows, int64_t columns, const void* in,
               void* out) {
  const Shape shape{batch, columns, rows}, strides{rows * columns, 1, columns};
  run(Copy{item_size, plan_loop<2>(shape, {strides, dense_strides(shape)}), in, out});
}

void run(const Select& k) {
  with_unsigned_of_size(k.item_size, [&]<class Word>(Word) {
    map(Choose{}, with_dense_operand(k.loop), as<Word>(k.out), Input<bool>(k.condition),
        Input<Word>(k.a, k.a_on_host), Input<Word>(k.b, k.b_on_host));
  });
}

}  // namespace pullback::cuda
