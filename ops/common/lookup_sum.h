// The derivatives, of any order, of the number S that core/kernels/lookup.h defines.
//
// S is linear in every array but the points. So the pullback of its derivative by such an array is
// its other derivatives, with the cotangent in that array's place. The derivative by a coordinate
// is S again, with taps that are differentiated once more.
#pragma once

#include <array>

#include "core/kernels/lookup.h"
#include "ops/common/support.h"

namespace pullback {

class LookupSum {
 public:
  /// The arrays of `kernel::LookupArrays`. Deformable convolution has a filter too, and its output
  /// stands in for the vectors, which are that output times the filter.
  enum Role { points, weights, image, vectors, filter };
  template <class T>
  using PerRole = std::array<T, 5>;
  using Order = std::array<int, 2>;
  /// Fills each of `results` that exists. No array that it gets is empty.
  using Launch = std::function<void(Order, const PerRole<Tensor>& given, PerRole<Array>& results)>;

  /// A point's coordinates lie along `coordinate_axis`, and one of them broadcasts to the weights.
  /// Without a filter, its shape has no axes.
  LookupSum(const char* name, const PerRole<Shape>& shapes, int coordinate_axis, Launch launch)
      : name_(name),
        shapes_(shapes),
        coordinate_axis_(coordinate_axis),
        launch_(std::move(launch)) {}

  /// Computes and records the derivative by one array, from all the others.
  Tensor derivative(Role by, const PerRole<Tensor>& given) const;

 private:
  PerRole<Tensor> derivatives(std::string_view name, const PerRole<bool>& wanted,
                              const PerRole<Tensor>& given) const;
  Gradients pull_linear(Role by, PerRole<Tensor> given, const Tensor& g, Needed needed) const;
  Gradients pull_slopes(const PerRole<Tensor>& given, const Tensor& g, Needed needed) const;

  const char* name_;
  PerRole<Shape> shapes_;
  int coordinate_axis_;
  Launch launch_;
  Order order_{};
};

/// Points a kernel at whole arrays, and sets its order.
void set_arrays(kernel::Lookup& k, LookupSum::Order order, const LookupSum::PerRole<Tensor>& given,
                LookupSum::PerRole<Array>& results);

}  // namespace pullback
