// Products: ops that are linear in each of two inputs, such as convolution and correlation.
//
// One kernel computes the op and both of its gradients (see `kernel::ProductArrays`). Each of those
// is again a product, whose gradients are the other two. So that kernel serves every order.
#pragma once

#include "ops/common/support.h"

namespace pullback {

using kernel::Missing;

/// One value for each array of a product.
template <class T>
struct PerArray {
  T& operator[](Missing which) {
    if (which == Missing::first) return first;
    return which == Missing::second ? second : output;
  }

  T first, second, output;
};

/// One call's product: its kernel and shapes, from which any of the three arrays can be computed.
template <class Kernel>
struct Product {
  const char* name;  // of the recorded op; the gradients add "_grad"
  Kernel kernel;     // with every field set but `arrays`
  PerArray<Shape> shapes;

  /// Computes and records the missing array. `a` and `b` are the other two, in the order first,
  /// second, output.
  Tensor compute(Missing missing, const Tensor& a, const Tensor& b) const {
    return record(missing == Missing::output ? name : text(name, "_grad"), result(missing, a, b),
                  {a, b}, rule(missing, a, b));
  }

  /// The missing array, not recorded.
  Array result(Missing missing, const Tensor& a, const Tensor& b) const {
    const auto make_kernel = [&](void* out) {
      PerArray<const void*> data{};
      data[role_of_a(missing)] = a.array().data();
      data[role_of_b(missing)] = b.array().data();
      Kernel k = kernel;
      k.arrays = {a.dtype(), missing, data.first, data.second, data.output, out};
      return k;
    };
    return pullback::compute(PerArray<Shape>(shapes)[missing], a.dtype(), {&a.array(), &b.array()},
                             make_kernel);
  }

  /// The pullback from the missing array to a and b.
  auto rule(Missing missing, const Tensor& a, const Tensor& b) const {
    return [*this, missing, a = saved_for(b, a), b = saved_for(a, b)](const Tensor& g,
                                                                      Needed needed) -> Gradients {
      // The cotangent takes the place of the array that was missing.
      const auto gradient = [&](Missing wanted, const Tensor& other, Missing role_other) {
        return missing < role_other ? compute(wanted, g, other) : compute(wanted, other, g);
      };
      const Missing role_a = role_of_a(missing), role_b = role_of_b(missing);
      return {needed[0] ? gradient(role_a, b, role_b) : none,
              needed[1] ? gradient(role_b, a, role_a) : none};
    };
  }

  static Missing role_of_a(Missing missing) {
    return missing == Missing::first ? Missing::second : Missing::first;
  }
  static Missing role_of_b(Missing missing) {
    return missing == Missing::output ? Missing::second : Missing::output;
  }
};

}  // namespace pullback
