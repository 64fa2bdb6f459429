// A kernel::Loop for the device: from the flat index of an element to its offset in each operand.
#pragma once

#include "backends/cuda/common/launch.cuh"

namespace pullback::cuda {

template <int Operands>
class StridedLoop {
 public:
  explicit StridedLoop(const Loop<Operands>& loop) : size(loop.size), rank_(loop.rank) {
    for (int axis = 0; axis < rank_; ++axis) {
      lengths_[axis] = FastDivisor(loop.shape[axis]);
      for (int i = 0; i < Operands; ++i) strides_[axis][i] = loop.strides[i][axis];
    }
  }

  struct Offsets {
    int64_t at[Operands];
    int64_t last_index;  // along the last axis
  };
  __device__ __forceinline__ Offsets offsets(int64_t flat) const {
    return size <= max_small_size ? offsets_as(static_cast<unsigned>(flat)) : offsets_as(flat);
  }

  int64_t size;

 private:
  template <class Index>
  __device__ __forceinline__ Offsets offsets_as(Index flat) const {
    Offsets result{.at = {}, .last_index = flat};
#pragma unroll 1
    for (int axis = rank_ - 1; axis > 0; --axis) {
      const int64_t index = lengths_[axis].divide_in_place(flat);
      if (axis == rank_ - 1) result.last_index = index;
      for (int i = 0; i < Operands; ++i) result.at[i] += index * strides_[axis][i];
    }
    for (int i = 0; i < Operands; ++i) result.at[i] += flat * strides_[0][i];
    return result;
  }

  int rank_;
  FastDivisor lengths_[max_rank];
  int64_t strides_[max_rank][Operands] = {};
};

}  // namespace pullback::cuda
