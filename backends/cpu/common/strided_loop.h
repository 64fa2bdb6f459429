// Walks a strided loop one stretch of its last axis at a time.
#pragma once

#include "backends/cpu/common/support.h"

namespace pullback::cpu {

/// Calls `row(flat, offsets, count)` on all threads, where `flat` counts elements.
template <int Operands, class Row>
void each_row(const Loop<Operands>& loop, double nanoseconds, const Row& row) {
  const int last = loop.rank - 1;
  const int64_t length = loop.shape[last];
  const double per_element =
      last == 0 ? nanoseconds : nanoseconds + 4 / static_cast<double>(length);
  parallel_for(loop.size, per_element, [&](int64_t flat, int64_t end) {
    while (flat < end) {
      // Divisions find the place; from there on, rows follow at a fixed stride for a while.
      int64_t offsets[Operands] = {};
      add_offsets(loop, flat, offsets);
      if (last == 0) return row(flat, offsets, end - flat);
      const int64_t column = flat % length, plane = length * loop.shape[last - 1];
      const int64_t stop =
          std::min(end, column != 0 ? flat - column + length : flat - flat % plane + plane);
      for (; flat < stop; flat += length) {
        row(flat, offsets, std::min(length, stop - flat));
        for (int i = 0; i < Operands; ++i) offsets[i] += loop.strides[i][last - 1];
      }
      flat = stop;
    }
  });
}

}  // namespace pullback::cpu
