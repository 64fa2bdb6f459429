#include "ops/common/lookup_sum.h"

#include "pullback/elementwise.h"
#include "pullback/movement.h"

namespace pullback {

Tensor LookupSum::derivative(Role by, const PerRole<Tensor>& given) const {
  PerRole<bool> wanted{};
  wanted[by] = true;
  return derivatives(name_, wanted, given)[by];
}

LookupSum::PerRole<Tensor> LookupSum::derivatives(std::string_view name,
                                                  const PerRole<bool>& wanted,
                                                  const PerRole<Tensor>& given) const {
  const DType dtype = given[points].dtype();
  const Device device = given[points].device();
  const bool has_terms =
      std::ranges::all_of(shapes_, [](const Shape& shape) { return shape.elements() > 0; });
  PerRole<Array> arrays;
  for (size_t role = 0; role < arrays.size(); ++role) {
    if (!wanted[role]) continue;
    arrays[role] = has_terms ? Array::empty(shapes_[role], dtype, device)
                             : Array::full(shapes_[role], 0, dtype, device);
  }
  if (has_terms && wanted != PerRole<bool>{}) launch_(order_, given, arrays);

  PerRole<Tensor> results;
  for (const Role by : {points, weights, image, vectors, filter}) {
    if (!wanted[by]) continue;
    PerRole<Tensor> inputs = given;
    if (by != points) inputs[by] = none;
    results[by] = record(
        name, std::move(arrays[by]), inputs, [*this, by, inputs](const Tensor& g, Needed needed) {
          return by == points ? pull_slopes(inputs, g, needed) : pull_linear(by, inputs, g, needed);
        });
  }
  return results;
}

Gradients LookupSum::pull_linear(Role by, PerRole<Tensor> given, const Tensor& g,
                                 Needed needed) const {
  given[by] = g;
  PerRole<bool> wanted;
  std::ranges::copy(needed, wanted.begin());
  const PerRole<Tensor> gradients = derivatives(text(name_, "_grad"), wanted, given);
  return {gradients.begin(), gradients.end()};
}

/// Along each axis, g times the slopes is an S of the next order whose weights are multiplied by g.
Gradients LookupSum::pull_slopes(const PerRole<Tensor>& given, const Tensor& g,
                                 Needed needed) const {
  Gradients sums(given.size());
  for (int axis = 0; axis < g.shape()[coordinate_axis_]; ++axis) {
    LookupSum slope = *this;
    ++slope.order_[axis];
    const Tensor factor = slice(g, coordinate_axis_, axis, axis + 1);
    Gradients terms = slope.pull_linear(weights, given, given[weights] * factor, needed);
    if (terms[weights]) terms[weights] = terms[weights] * factor;
    for (size_t i = 0; i < sums.size(); ++i) sums[i] = sums[i] ? sums[i] + terms[i] : terms[i];
  }
  return sums;
}

void set_arrays(kernel::Lookup& k, LookupSum::Order order, const LookupSum::PerRole<Tensor>& given,
                LookupSum::PerRole<Array>& results) {
  using enum LookupSum::Role;
  const auto data = [](Array& array) { return array ? array.mutable_data() : nullptr; };
  std::ranges::copy(order, k.order);
  k.given = {data_or_null(given[points]), data_or_null(given[weights]), data_or_null(given[image]),
             data_or_null(given[vectors])};
  k.results = {data(results[points]), data(results[weights]), data(results[image]),
               data(results[vectors])};
}

}  // namespace pullback
