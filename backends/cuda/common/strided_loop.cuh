// A kernel::Loop in the form that the device walks.
#pragma once

#include "backends/cuda/common/launch.cuh"

namespace pullback::cuda {

template <int Operands>
class Strided {
 public:
  explicit Strided(const Loop<Operands>& loop) : size(loop.size), rank_(loop.rank) {
    for (int axis = 0; axis < rank_; ++axis) {
      lengths_[axis] = Divisor(loop.shape[axis]);
      for (int i = 0; i < Operands; ++i) strides_[axis][i] = loop.strides[i][axis];
    }
  }

  struct Offsets {
    int64_t at[Operands];
  };
  /// Where each operand keeps element number `item`.
  __device__ Offsets offsets(int64_t item) const {
    Offsets sums{};
#pragma unroll 1
    for (int axis = rank_ - 1; axis > 0; --axis) {
      const int64_t index = lengths_[axis].peel(item);
      for (int i = 0; i < Operands; ++i) sums.at[i] += index * strides_[axis][i];
    }
    for (int i = 0; i < Operands; ++i) sums.at[i] += item * strides_[0][i];
    return sums;
  }

  int64_t size;

 private:
  int rank_;
  Divisor lengths_[max_rank];
  int64_t strides_[max_rank][Operands] = {};
};

}  // namespace pullback::cuda
