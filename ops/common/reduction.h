// What the reductions and the norms share.
#pragma once

#include "ops/common/support.h"
#include "pullback/reduce.h"

namespace pullback {

/// The shapes of a reduction of x over some axes.
struct ReductionShapes {
  ReductionShapes(const Tensor& x, const Axes& axis, bool keepdims) : listed(axis.of(x)) {
    for (int i = 0; i < x.rank(); ++i) {
      kept.push_back(listed[i] ? 1 : x.shape()[i]);
      if (keepdims || !listed[i]) shape.push_back(kept[i]);
      if (listed[i]) count *= x.shape()[i];
    }
  }

  void check_has_value(const Tensor& x) const {
    if (count > 0 || shape.elements() == 0) return;
    throw ValueError("there is no value for an empty axis, which ", x, " has.");
  }

  std::array<bool, max_rank> listed;
  Shape kept, shape;  // the result's shape with its axes of length 1, and as asked for
  int64_t count = 1;  // elements per result
};

/// The sum of x, or the root of the sum of its squares, over `divisor`. It records nothing.
Array sum_axes(Array x, const ReductionShapes& plan, double divisor = 1,
               bool root_of_squares = false);

/// The sum of x over `divisor`, as one step called `name`. x is not a half.
Tensor divided_sum(const char* name, const Tensor& x, const ReductionShapes& plan, double divisor);

}  // namespace pullback
