// What the reductions and the norms share.
#pragma once

#include "ops/common/support.h"
#include "pullback/reduce.h"

namespace pullback {

/// The shapes of a reduction of x over some axes.
struct ReductionShapes {
  ReductionShapes(const Tensor& x, const Axes& axis, bool keepdims) : is_reduced(axis.of(x)) {
    for (int i = 0; i < x.rank(); ++i) {
      keepdims_shape.push_back(is_reduced[i] ? 1 : x.shape()[i]);
      if (keepdims || !is_reduced[i]) out_shape.push_back(keepdims_shape[i]);
      if (is_reduced[i]) count *= x.shape()[i];
    }
  }

  /// Throws if a result would come from no elements, which leaves a mean or a maximum undefined.
  void check_not_empty(const Tensor& x) const {
    if (count > 0 || out_shape.elements() == 0) return;
    throw ValueError("there is no value for an empty axis, which ", x, " has.");
  }

  /// The options as a formula shows them after the input, such as ", axis=1".
  std::string options_text() const;

  std::array<bool, max_rank> is_reduced;  // for each axis of x
  Shape keepdims_shape;                   // x's shape, with 1 for each reduced axis
  Shape out_shape;                        // the result's
  int64_t count = 1;                      // how many elements of x make one of the result
};

enum class SumKind { plain, root_of_squares };

/// sum(x) / divisor, or sqrt(sum(x^2)) / divisor. It records nothing.
Array sum_axes(Array x, const ReductionShapes& shapes, double divisor, SumKind kind);

/// sum(x) / divisor, recorded as one op called `name`. x is not a half.
Tensor divided_sum(const char* name, const Tensor& x, const ReductionShapes& shapes,
                   double divisor);

}  // namespace pullback
