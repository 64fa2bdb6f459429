// Checks a function's gradients against finite differences, and explains what is wrong.
#pragma once

#include <optional>

#include "pullback/transforms.h"

namespace pullback {

/// One entry of the Jacobian: the derivative of an output element with respect to an input element.
struct Finding {
  /// The input's position. Above order 1, cotangents follow the function's own inputs.
  int input = 0;
  Shape index;
  /// Above order 1, the outputs are the gradients of the order below.
  int output = 0;
  Shape output_index;
  int order = 1;
  /// The values from the pullbacks and from finite differences. `error` estimates the latter's.
  double analytic = 0, numeric = 0, error = 0;
  /// The one-sided derivatives: infinite at a jump, and NaN where the function is not defined.
  double left = 0, right = 0;
};

struct Report {
  explicit operator bool() const { return ok; }

  bool ok = true;
  /// One entry for each element that is wrong, or at a kink. In a large input there may be more.
  std::vector<Finding> failures, kinks;
  /// Whether two calls with the same inputs gave the same results.
  bool repeatable = true;
  /// The name of the op at fault, if one was found.
  std::string culprit;
  /// The number of calls of the function.
  int64_t evaluations = 0;
  /// The result in words, with a diagnosis if the check failed.
  std::string message;
  /// The number of input elements, over all orders, where no step could be taken or rounding error
  /// would hide a 10% error in the gradient. If no element could be checked, the check fails.
  int64_t unchecked = 0;
};
inline std::string to_text(const Report& report) { return report.message; }

/// A check did not hold.
struct AssertionError : Error {
  using Error::Error;
};
struct GradcheckError : AssertionError {
  explicit GradcheckError(Report report)
      : AssertionError(report.message), report(std::move(report)) {}
  Report report;
};

/// What a checked function gives: a tensor, or a vector of them.
struct Outputs : std::vector<Tensor> {
  using vector::vector;
  Outputs(Tensor y) : vector{std::move(y)} {}
  Outputs(std::vector<Tensor> ys) : vector(std::move(ys)) {}
};

struct GradcheckOptions {
  /// Derivatives are checked up to this order, from 1 to 8.
  int order = 1;
  /// The positions of the inputs to check; by default, every float input.
  std::optional<std::vector<int>> wrt;
  std::uint64_t seed = 0;
  bool raise_exception = true;
};

/// Compares the gradients of `f` at `inputs` with finite differences, in float64 if `f` allows it.
/// It chooses step sizes and tolerances to suit `f`. At a kink, any value between the one-sided
/// derivatives is accepted, and a nearby point is checked too. Integer inputs and outputs are not
/// checked, and no parameter's `grad` changes.
Report gradcheck(const FunctionOf<Outputs>& f, Tensors inputs,
                 const GradcheckOptions& options = {});

}  // namespace pullback
