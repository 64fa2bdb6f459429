// Ops that reduce each slice along an axis, and then write every element from its slice's result.
//
// Beside what common/reduce.cuh asks for, the reducer has:
//
//   results                  where `store` writes, one for each slice
//   element(a, b, result)    an element of the output, from those of the two inputs
#pragma once

#include "backends/cuda/common/pack.cuh"
#include "backends/cuda/common/reduce.cuh"

namespace pullback::cuda {

template <class Reducer, class T>
__global__ void write_elements(Reducer reducer, AxisView axis, IndexSpace<3> elements, const T* a,
                               const T* b, T* out) {
  for (const int64_t first : pack_stride<T>(elements.size)) {
    const int64_t count = elements.size - first;
    Pack<T> pack = Pack<T>::load(a + first, count);
    const Pack<T> other = b != nullptr ? Pack<T>::load(b + first, count) : Pack<T>{};
    auto [o, j, i] = elements.unravel(first).at;
#pragma unroll
    for (int e = 0; e < pack_size<T>; ++e) {
      if (e >= count) continue;
      pack.at[e] = reducer.element(pack.at[e], other.at[e], reducer.results[o * axis.inner + i]);
      if (++i < axis.inner) continue;
      i = 0;
      if (++j < axis.length) continue;
      j = 0;
      ++o;
    }
    pack.store(out + first, count);
  }
}

/// `b` may be null.
template <class Reducer, class T>
void reduce_and_write(Reducer reducer, AxisView axis, const T* a, const T* b, T* out) {
  Scratch<std::remove_pointer_t<decltype(reducer.results)>> results(axis.outer * axis.inner);
  reducer.results = results.data();
  reduce(reducer, axis);
  const IndexSpace<3> elements(axis.outer, axis.length, axis.inner);
  launch_kernel(write_elements<Reducer, T>, grid_for_packs<T>(elements.size), reducer, axis,
                elements, a, b, out);
}

}  // namespace pullback::cuda
