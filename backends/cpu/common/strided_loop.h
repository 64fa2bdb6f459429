// Runs a strided loop in parallel, one row (a run along its last axis) at a time.
#pragma once

#include "backends/cpu/common/support.h"

namespace pullback::cpu {

/// Calls `body(flat, offsets, count)` for each row or part of a row. It has `count` elements, of
/// which the first is number `flat` of the loop and lies at `offsets[i]` in operand i.
template <int Operands, class Body>
void parallel_rows(const Loop<Operands>& loop, double ns_per_element, const Body& body) {
  constexpr double ns_per_row = 4;
  const int last = loop.rank - 1;
  const int64_t length = loop.shape[last];
  if (last > 0) ns_per_element += ns_per_row / static_cast<double>(length);
  parallel_for(loop.size, ns_per_element, [&](int64_t flat, int64_t end) {
    while (flat < end) {
      // This takes divisions, so it is done once per plane, whose rows are a fixed stride apart.
      int64_t offsets[Operands] = {};
      add_offsets(loop, flat, offsets);
      if (last == 0) return body(flat, offsets, end - flat);
      const int64_t column = flat % length, plane = length * loop.shape[last - 1];
      const int64_t row_end = flat - column + length;
      const int64_t stop = std::min(end, column != 0 ? row_end : flat - flat % plane + plane);
      for (; flat < stop; flat += length) {
        body(flat, offsets, std::min(length, stop - flat));
        for (int i = 0; i < Operands; ++i) offsets[i] += loop.strides[i][last - 1];
      }
      flat = stop;
    }
  });
}

}  // namespace pullback::cpu
