// Runs the passes of a fixed-point scatter.
#include "backends/cuda/common/scatter.cuh"

namespace pullback::cuda {
namespace {

template <class T>
__global__ void write_sums(FixedPointScatter scatter, int64_t size) {
  for (const int64_t i : grid_stride(size)) scatter.write_sum<T>(i);
}

}  // namespace

void FixedPointScatter::sum_into(void* out, DType dtype, int64_t size, int64_t max_terms,
                                 const std::function<void(const FixedPointScatter&)>& add_terms) {
  const int64_t words = size * (dtype == DType::float64 ? 2 : 1);
  Scratch<Word64> sums(words);
  fill_with_zeros(out, size * item_size(dtype));
  fill_with_zeros(sums.data(), words * int64_t{sizeof(Word64)});

  constexpr int sum_bits = 63;  // an int64 without its sign
  FixedPointScatter scatter;
  scatter.out_ = out;
  scatter.sums_ = sums.data();
  scatter.size_ = size;
  scatter.term_bits_ = sum_bits - static_cast<int>(std::bit_width(static_cast<Word64>(max_terms)));
  scatter.low_word_scale_ = std::ldexp(1.0, scatter.term_bits_);
  for (const Pass pass : {Pass::find_largest, Pass::accumulate}) {
    scatter.pass_ = pass;
    add_terms(scatter);
  }
  with_float(dtype,
             [&]<class T>(T) { launch_kernel(write_sums<T>, grid_for(size), scatter, size); });
}

}  // namespace pullback::cuda
