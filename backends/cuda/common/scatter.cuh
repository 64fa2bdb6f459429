// A scatter-add into global memory that gives the same bits on every run. See fixed_point.cuh.
#pragma once

#include "backends/cuda/common/fixed_point.cuh"

namespace pullback::cuda {

/// What a kernel adds its terms to, in one of the two passes.
template <class T>
struct Scatter {
  __device__ __forceinline__ void add(int64_t destination, T term) const {
    sums.add(pass, destination, term);
  }

  FixedPointSums<T, Memory::global> sums;
  Pass pass;
};

/// The result takes the place of the largest terms.
template <class T>
__global__ void write_sums(FixedPointSums<T, Memory::global> sums) {
  for (const int64_t i : grid_stride(sums.size)) {
    sums.largest[i] = bits_as<typename decltype(sums)::Bits>(sums.value(i));
  }
}

/// Fills `out` with `size` sums of at most `max_terms` terms each. `add_terms(Scatter<T>)` launches
/// a kernel that adds every term. It is called twice, and must give the same terms both times.
template <class T, class AddTerms>
void scatter_into(T* out, int64_t size, int64_t max_terms, const AddTerms& add_terms) {
  using Sums = FixedPointSums<T, Memory::global>;
  Scratch<Word64> words(size * Sums::words_per_sum);
  fill_with_zeros(out, size * sizeof(T));
  fill_with_zeros(words.data(), size * Sums::words_per_sum * sizeof(Word64));
  const Sums sums{reinterpret_cast<typename Sums::Bits*>(out), words.data(), size,
                  Sums::term_bits_for(max_terms)};
  for (const Pass pass : {Pass::find_largest, Pass::accumulate}) add_terms(Scatter<T>{sums, pass});
  launch_kernel(write_sums<T>, grid_for(size), sums);
}

}  // namespace pullback::cuda
