// What the elementwise ops of one tensor share: launching, recording, and gradients in one pass.
#pragma once

#include "core/kernels/elementwise.h"
#include "ops/common/support.h"

namespace pullback {

using kernel::BinaryOp;
using kernel::OpConstants;
using kernel::UnaryOp;

/// What an op saves for its gradient.
enum class Save { nothing, input, output };

/// What an op does with an input of bools or integers.
enum class Integers { to_float32, keep_dtype };

/// Runs the kernel of `op` on x. It records nothing.
Array launch_unary(UnaryOp op, const Tensor& x, const OpConstants& constants = {});

/// A gradient `g * slope(saved)` that one kernel computes. Its own derivatives are composed of ops.
/// The viewer shows the kernel's arithmetic, which `arithmetic_of` in unary.cpp spells out.
struct FusedGradient {
  Tensor operator()(const Tensor& g, const Tensor& saved) const;

  const char* name;
  BinaryOp op;
  /// The derivative of the slope by `saved`, or null if that is 0.
  Tensor (*curvature)(const Tensor& saved, const OpConstants& constants) = nullptr;
  OpConstants constants{};
};

/// Checks, launches and records a differentiable op. `gradient(g, saved)` gives x's gradient, where
/// `saved` is x, y or `none`, as `save` says.
template <Save save, class Gradient>
Tensor unary_op(const char* name, UnaryOp op, const Tensor& x, Gradient gradient,
                const OpConstants& constants = {}, Integers integers = Integers::to_float32) {
  const Call call(name);
  const Precision precision =
      integers == Integers::keep_dtype ? Precision(x.dtype()) : Precision::real(x);
  if (precision.compute != x.dtype()) {
    return precision.out(unary_op<save>(name, op, precision.in(x), gradient, constants));
  }

  Array out = launch_unary(op, x, constants);

  if constexpr (save == Save::output) {
    return record(name, std::move(out), {x}, [gradient](const Tensor& g, const Tensor& y, Needed) {
      return Gradients{gradient(g, y)};
    });
  } else {
    return record(name, std::move(out), {x},
                  [gradient, saved = save == Save::input ? x : none](const Tensor& g, Needed) {
                    return Gradients{gradient(g, saved)};
                  });
  }
}

}  // namespace pullback
