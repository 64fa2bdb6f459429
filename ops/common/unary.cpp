#include "ops/common/unary.h"

#include "core/loop.h"
#include "pullback/elementwise.h"

namespace pullback {

Array launch_unary(UnaryOp op, const Tensor& x, const OpConstants& constants) {
  kernel::check_dtype(op, x.dtype());
  const bool is_predicate = op == UnaryOp::isfinite || op == UnaryOp::isnan;
  const DType result = is_predicate ? DType::boolean : x.dtype();
  return compute(x.shape(), result, {&x.array()}, [&](void* out) {
    return kernel::Unary{op, x.dtype(), x.size(), x.array().data(), out, constants};
  });
}

Tensor FusedGradient::operator()(const Tensor& g, const Tensor& saved) const {
  Array out = compute(g.shape(), g.dtype(), {&g.array()}, [&](void* data) {
    const auto loop = flat_loop(g.size(), g.size(), g.size());
    const void* second = saved.array().data();
    return kernel::Binary{op, g.dtype(), loop, g.array().data(), second, data, constants};
  });

  if (!is_recording()) return constant(name, std::move(out), {g, saved});

  const Tensor at = curvature != nullptr ? saved : saved.detach();
  auto rule = [self = *this, g = saved_for(at, g), at](const Tensor& h, Needed needed) {
    return Gradients{needed[0] ? self(h, at) : none,
                     needed[1] ? h * g * self.curvature(at, self.constants) : none};
  };
  return record(name, std::move(out), {g, at}, std::move(rule));
}

}  // namespace pullback
