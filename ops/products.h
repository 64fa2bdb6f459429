// Ops that are one sum, linear in each array. Their pullbacks are the same sum with another array
// left out, so every order of derivative needs no further kernel.
#pragma once

#include <array>

#include "ops/support.h"

namespace pullback {

/// op(a) op(b) for float32 or float64 matrices, where op transposes if asked. Leading axes
/// broadcast.
Tensor product(const Tensor& a, bool transpose_a, const Tensor& b, bool transpose_b);

/// A kernel with a `kernel::Trilinear`, and the shapes of its three arrays.
template <class Kernel>
struct Form {
  const char* name;
  Kernel kernel;
  std::array<Shape, 3> shapes;
  Array table = {};  // whatever else the kernel points to

  /// The derivative of the sum by array number `missing`, given the other two in order.
  Tensor without(int missing, const Tensor& first, const Tensor& second) const {
    const int first_slot = missing == 0 ? 1 : 0, second_slot = missing == 2 ? 1 : 2;
    Array out = compute(shapes[missing], first.dtype(), {&first.array(), &second.array(), &table},
                        [&](void* data) {
                          Kernel k = kernel;
                          k.arrays = {first.dtype(), missing, {}, data};
                          k.arrays.in[first_slot] = first.array().data();
                          k.arrays.in[second_slot] = second.array().data();
                          return k;
                        });

    Form next = *this;
    // Flex moments are affine in the positions: a change of position does not move the constant.
    if constexpr (requires { kernel.constant; }) {
      if (missing == 1) next.kernel.constant = 0;
    }
    const auto rule = [next, missing, first_slot, second_slot, first = kept_for(second, first),
                       second = kept_for(first, second)](const Tensor& g, Needed needed) {
      const auto by = [&](int slot, const Tensor& other, int other_slot) {
        return missing < other_slot ? next.without(slot, g, other) : next.without(slot, other, g);
      };
      return Gradients{needed[0] ? by(first_slot, second, second_slot) : none,
                       needed[1] ? by(second_slot, first, first_slot) : none};
    };
    return record(missing == 2 ? name : text(name, "_grad"), std::move(out), {first, second}, rule);
  }
};

}  // namespace pullback
