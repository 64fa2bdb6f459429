#include "pullback/activations.h"

#include "ops/common/support.h"
#include "pullback/elementwise.h"

namespace pullback {

Tensor leaky_relu(const Tensor& input, double negative_slope) {
  const Call call("leaky_relu");
  check_finite("negative_slope", negative_slope);
  const Precision precision = Precision::real(input);
  const Tensor x = precision.in(input);
  return precision.out(where(x > 0, x, x * negative_slope));
}

}  // namespace pullback
