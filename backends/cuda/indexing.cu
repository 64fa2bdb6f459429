// The passes of a scatter, and gather with its transpose.
#include "backends/cuda/common/scatter.cuh"
#include "core/kernels/indexing.h"

namespace pullback::cuda {
namespace {

template <class T>
__global__ void finish_sums(Scatter scatter, int64_t size) {
  for (const int64_t i : thread_items(size)) scatter.finish<T>(i);
}

/// Maps each element of [outer, count, inner] to the one of [outer, length, inner] that it picks.
struct Picker {
  Picker(AxisView lanes, Positions positions)
      : lanes(lanes), positions(positions), picks(lanes.outer, positions.count, lanes.inner) {}

  __device__ int64_t operator()(int64_t item) const {
    const auto [o, j, i] = picks.split(item).at;
    const Positions& p = positions;
    const int64_t at = o * p.outer_stride + j * p.stride + i * p.inner_stride;
    const int64_t position =
        p.dtype == DType::int32 ? as<int32_t>(p.data)[at] : as<int64_t>(p.data)[at];
    return (o * lanes.length + position + (position < 0 ? lanes.length : 0)) * lanes.inner + i;
  }

  AxisView lanes;
  Positions positions;
  Box<3> picks;
};

template <class Word>
__global__ void gather(Picker picker, const Word* in, Word* out) {
  for (const int64_t i : thread_items(picker.picks.size)) out[i] = in[picker(i)];
}

template <class T>
__global__ void scatter_alone(Picker picker, const T* in, T* out) {
  for (const int64_t i : thread_items(picker.picks.size)) out[picker(i)] = 0 + in[i];
}

template <class T>
__global__ void scatter_add(Picker picker, const T* in, Scatter out) {
  for (const int64_t i : thread_items(picker.picks.size)) out.add(picker(i), in[i]);
}

}  // namespace

void Scatter::into(void* out, DType dtype, int64_t size, int64_t most_terms,
                   const std::function<void(const Scatter&)>& pass) {
  const int64_t words = size * (dtype == DType::float64 ? 2 : 1);
  Scratch<Word64> sums(words);
  clear(out, size * item_size(dtype));
  clear(sums.data(), words * int64_t{sizeof(Word64)});

  Scatter scatter;
  scatter.out_ = out;
  scatter.sums_ = sums.data();
  scatter.size_ = size;
  scatter.bits_ = 63 - static_cast<int>(std::bit_width(static_cast<Word64>(most_terms)));
  scatter.unit_ = std::ldexp(1.0, scatter.bits_);
  for (const bool measuring : {true, false}) {
    scatter.measuring_ = measuring;
    pass(scatter);
  }
  with_float(dtype, [&]<class T>(T) { start(finish_sums<T>, threads_for(size), scatter, size); });
}

void run(const Gather& k) {
  const Picker picker(k.axis, k.positions);
  with_word(k.item_size, [&]<class Word>(Word) {
    start(gather<Word>, threads_for(picker.picks.size), picker, as<Word>(k.in), as<Word>(k.out));
  });
}

void run(const ScatterAdd& k) {
  const Picker picker(k.axis, k.positions);
  const Grid grid = threads_for(picker.picks.size);
  const int64_t size = k.axis.outer * k.axis.length * k.axis.inner;
  with_float(k.dtype, [&]<class T>(T) {
    if (k.positions.count == 1) {  // no two terms meet
      clear(k.out, size * item_size(k.dtype));
      return start(scatter_alone<T>, grid, picker, as<T>(k.in), as<T>(k.out));
    }
    Scatter::into(k.out, k.dtype, size, k.positions.count, [&](const Scatter& out) {
      start(scatter_add<T>, grid, picker, as<T>(k.in), out);
    });
  });
}

}  // namespace pullback::cuda
