// out = f(inputs...) over a strided loop: the one kernel behind every elementwise op and copy.
#pragma once

#include "backends/cuda/common/pack.cuh"
#include "backends/cuda/common/strided_loop.cuh"

namespace pullback::cuda {

/// An array on the GPU or, if `data` is null, a plain number, which travels with the launch.
template <class T>
struct Input {
  explicit Input(const void* from, bool on_host = false)
      : data(on_host ? nullptr : as<T>(from)), number(on_host ? *as<T>(from) : T{}) {}

  template <int Size>
  __device__ __forceinline__ Pack<T, Size> load(int64_t offset, int64_t step, int64_t count) const {
    if (data != nullptr && step == 1) return Pack<T, Size>::load(data + offset, count);
    Pack<T, Size> pack;
    pack.at[0] = data != nullptr ? data[offset] : number;
#pragma unroll
    for (int i = 1; i < Size; ++i) {
      pack.at[i] = data != nullptr && step != 0 && i < count ? data[offset + i * step] : pack.at[0];
    }
    return pack;
  }

  const T* data;
  T number;
};

/// A loop whose last axis is cut into packs. The result is its last operand.
template <int Operands>
struct PackedLoop {
  PackedLoop(const Loop<Operands>& loop, int size)
      : packs(in_packs(loop, size)), length(loop.shape[loop.rank - 1]) {
    for (int i = 0; i < Operands; ++i) steps[i] = loop.strides[i][loop.rank - 1];
  }

  static Loop<Operands> in_packs(Loop<Operands> loop, int size) {
    int64_t& length = loop.shape[loop.rank - 1];
    loop.size = loop.size / length * ceil_div(length, size);
    length = ceil_div(length, size);
    for (auto& strides : loop.strides) strides[loop.rank - 1] *= size;
    return loop;
  }

  StridedLoop<Operands> packs;
  int64_t length, steps[Operands];  // along the last axis, in elements
};

template <int Size, class Out, class F, class... Packs>
__device__ __forceinline__ Pack<Out, Size> apply_to_each(const F& f, const Packs&... packs) {
  Pack<Out, Size> result;
#pragma unroll
  for (int i = 0; i < Size; ++i) result.at[i] = f(packs.at[i]...);
  return result;
}

template <int Size, class F, class Out, int Operands, int... Number, class... In>
__device__ __forceinline__ void map_pack(const F& f, const PackedLoop<Operands>& loop, int64_t item,
                                         Out* out, std::integer_sequence<int, Number...>,
                                         const Input<In>&... inputs) {
  const auto offsets = loop.packs.offsets(item);
  const int64_t count = loop.length - offsets.last_index * Size, step = loop.steps[Operands - 1];
  const auto result = apply_to_each<Size, Out>(
      f, inputs.template load<Size>(offsets.at[Number], loop.steps[Number], count)...);
  Out* first = out + offsets.at[Operands - 1];
  if (step == 1) return result.store(first, count);
#pragma unroll
  for (int i = 0; i < Size; ++i) {
    if (i < count) first[i * step] = result.at[i];
  }
}

template <int Size, class F, class Out, class... In>
__global__ void map_packs(F f, PackedLoop<sizeof...(In) + 1> loop, Out* out, Input<In>... inputs) {
  for (const int64_t item : grid_stride(loop.packs.size)) {
    map_pack<Size>(f, loop, item, out, std::make_integer_sequence<int, sizeof...(In)>(), inputs...);
  }
}

/// `loop` holds the strides of the inputs, and then those of `out`.
template <class F, class Out, class... In>
void map(F f, const Loop<sizeof...(In) + 1>& loop, Out* out, Input<In>... inputs) {
  // A pack of the widest type fills one access. More than 8 bools would only make for more code.
  constexpr int size = std::min({pack_size<Out>, pack_size<In>..., 8});
  const PackedLoop packed(loop, size);
  launch_kernel(map_packs<size, F, Out, In...>, grid_for(packed.packs.size), f, packed, out,
                inputs...);
}

/// The loop over `size` adjacent elements of every operand.
template <int Operands>
Loop<Operands> dense_loop(int64_t size) {
  Loop<Operands> loop{.rank = 1, .size = size, .shape = {size}, .strides = {}};
  for (auto& strides : loop.strides) strides[0] = 1;
  return loop;
}

/// The same loop with one more operand, which is dense.
template <int Operands>
Loop<Operands + 1> with_dense_operand(const Loop<Operands>& loop) {
  Loop<Operands + 1> wider{.rank = loop.rank, .size = loop.size, .shape = {}, .strides = {}};
  int64_t stride = 1;
  for (int axis = loop.rank - 1; axis >= 0; --axis) {
    for (int i = 0; i < Operands; ++i) wider.strides[i][axis] = loop.strides[i][axis];
    wider.strides[Operands][axis] = stride;
    stride *= wider.shape[axis] = loop.shape[axis];
  }
  return wider;
}

}  // namespace pullback::cuda
