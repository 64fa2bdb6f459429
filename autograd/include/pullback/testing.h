// Checks from TensorFlow and Paddle, with their exact rules. One that fails throws AssertionError.
#pragma once

#include <map>

#include "pullback/gradcheck.h"

namespace pullback::testing {

/// For each input, a CPU matrix [y.size, x.size] in that input's dtype.
struct Jacobians {
  std::vector<Tensor> theoretical, numerical;
};
/// As in TensorFlow, gives the Jacobians from the pullback and from central differences of step
/// `delta` in x's dtype. It does not compare them.
Jacobians compute_gradient(const Function& f, Tensors xs, double delta = 1.0 / 1024);

struct Tolerances {
  double rtol = 1e-6, atol = 1e-6;
  double float_rtol = 1e-6, float_atol = 1e-6;
  double half_rtol = 1e-3, half_atol = 1e-3;
  double bfloat16_rtol = 1e-2, bfloat16_atol = 1e-2;
};
/// As in TensorFlow, asserts equal shapes and |a - b| <= atol + rtol * |b|, where NaN equals NaN.
/// If either side is float32, float16 or bfloat16, each tolerance is at least that dtype's.
void assert_allclose_by_dtype(const Tensor& a, const Tensor& b, const Tolerances& tolerances = {});

using NamedTensors = std::map<std::string, Tensor>;
struct CheckGradOptions {
  std::vector<std::string> no_grad_set;
  double numeric_grad_delta = 0.005;
  double max_relative_error = 0.005;
};
/// As in Paddle, asserts |n - a| / d <= max_relative_error. Here a is the gradient of the output's
/// mean, n is its central difference, and d is |n|, or 1 if that is under 1e-3.
void check_grad(const std::function<Tensor(const NamedTensors&)>& f, const NamedTensors& inputs,
                const std::vector<std::string>& inputs_to_check,
                const CheckGradOptions& options = {});

}  // namespace pullback::testing
