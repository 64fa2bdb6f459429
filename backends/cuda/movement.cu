// Kernels that move elements without looking at them.
#include "backends/cuda/common/strided_loop.cuh"
#include "core/kernels/movement.h"
#include "core/loop.h"

namespace pullback::cuda {
namespace {

template <class Word>
__global__ void fill(int64_t size, Word word, Word* out) {
  for (const int64_t i : thread_items(size)) out[i] = word;
}

template <class Word>
__global__ void copy(Strided<2> loop, const Word* in, Word* out) {
  for (const int64_t i : thread_items(loop.size)) {
    const auto [from, to] = loop.offsets(i).at;
    out[to] = in[from];
  }
}

constexpr int side = 32;

/// A copy that reads rows of `columns` neighbours and writes rows of `rows` neighbours.
struct Transposition {
  Strided<2> planes;
  Box<3> tiles;
  int64_t rows, columns, in_pitch, out_pitch;
};

/// Square tiles turn in shared memory, so that both the reads and the writes are coalesced.
template <class Word>
__global__ void copy_transposed(Transposition t, const Word* in, Word* out) {
  Word* tile = shared<Word>();  // [side, side + 1]: a column then crosses every bank
  const int lane = threadIdx.x % side, first = threadIdx.x / side;
  for (const int64_t number : block_tiles(t.tiles.size)) {
    const auto [plane, down, across] = t.tiles.split(number).at;
    const auto [from, to] = t.planes.offsets(plane).at;
    const int64_t top = down * side, left = across * side;
    for (int i = first; i < side; i += block_size / side) {
      if (top + i >= t.rows || left + lane >= t.columns) continue;
      tile[i * (side + 1) + lane] = in[from + (top + i) * t.in_pitch + left + lane];
    }
    __syncthreads();
    for (int i = first; i < side; i += block_size / side) {
      if (top + lane >= t.rows || left + i >= t.columns) continue;
      out[to + (left + i) * t.out_pitch + top + lane] = tile[lane * (side + 1) + i];
    }
    __syncthreads();
  }
}

/// The axis along which `in` is dense, if turning tiles between it and the last axis pays, or -1.
int axis_to_transpose(const Loop<2>& loop) {
  const int last = loop.rank - 1, shortest = side / 4;
  if (loop.strides[1][last] != 1 || loop.shape[last] < shortest) return -1;
  for (int axis = 0; axis < last; ++axis) {
    if (loop.strides[0][axis] == 1 && loop.shape[axis] >= shortest) {
      return std::abs(loop.strides[0][last]) > 1 ? axis : -1;
    }
  }
  return -1;
}

template <class Word>
__global__ void select(Strided<3> loop, const bool* condition, const Word* a, const Word* b,
                       Word* out) {
  for (const int64_t i : thread_items(loop.size)) {
    const auto [in_condition, in_a, in_b] = loop.offsets(i).at;
    out[i] = condition[in_condition] ? a[in_a] : b[in_b];
  }
}

}  // namespace

void run(const Fill& k) {
  with_word(k.item_size, [&]<class Word>(Word) {
    start(fill<Word>, threads_for(k.size), k.size, static_cast<Word>(k.bits), as<Word>(k.out));
  });
}

void run(const Copy& k) {
  with_word(k.item_size, [&]<class Word>(Word) {
    const int axis = axis_to_transpose(k.loop), last = k.loop.rank - 1;
    if (axis < 0) {
      return start(copy<Word>, threads_for(k.loop.size), Strided(k.loop), as<Word>(k.in),
                   as<Word>(k.out));
    }
    const int64_t rows = k.loop.shape[last], columns = k.loop.shape[axis];
    Loop<2> planes = k.loop;
    planes.size /= rows * columns;
    planes.shape[axis] = planes.shape[last] = 1;
    const Box<3> tiles(planes.size, ceil_div(rows, side), ceil_div(columns, side));
    start(copy_transposed<Word>, {tiles.size, block_size, sizeof(Word) * side * (side + 1)},
          {Strided(planes), tiles, rows, columns, k.loop.strides[0][last], k.loop.strides[1][axis]},
          as<Word>(k.in), as<Word>(k.out));
  });
}

void transpose(int64_t item_size, int64_t batch, int64_t rows, int64_t columns, const void* in,
               void* out) {
  const Shape shape{batch, columns, rows}, strides{rows * columns, 1, columns};
  run(Copy{item_size, plan_loop<2>(shape, {strides, dense_strides(shape)}), in, out});
}

void run(const Select& k) {
  with_word(k.item_size, [&]<class Word>(Word) {
    start(select<Word>, threads_for(k.loop.size), Strided(k.loop), k.condition, as<Word>(k.a),
          as<Word>(k.b), as<Word>(k.out));
  });
}

}  // namespace pullback::cuda
