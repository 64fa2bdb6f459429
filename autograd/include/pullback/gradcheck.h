// Checks a function's derivatives against its values, and explains what is wrong.
#pragma once

#include <optional>

#include "pullback/transforms.h"

namespace pullback {

/// The derivative of one output element by one input element.
struct Finding {
  /// The input's position. Above order 1, cotangents follow the function's own inputs.
  int input = 0;
  Shape index;
  /// Above order 1, the outputs are the gradients of the order below.
  int output = 0;
  Shape output_index;
  int order = 1;
  /// What the pullbacks give, and what the function's values give, to within `error`.
  double analytic = 0, numeric = 0, error = 0;
  /// The one-sided slopes: infinite at a jump, and NaN where the function is not defined.
  double left = 0, right = 0;
};

struct Report {
  explicit operator bool() const { return ok; }

  bool ok = true;
  /// One entry for each input element. In a large input, only those that the search came to.
  std::vector<Finding> failures, kinks;
  bool repeatable = true;
  /// The name of the recorded step at fault, if one was found.
  std::string culprit;
  int64_t evaluations = 0;
  /// The verdict, in a few lines.
  std::string message;
  /// The input elements that could not be judged, over all orders: no step could be taken, or
  /// rounding would hide an error of a tenth. If nothing could be judged, the check fails.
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

/// Compares the pullback of `f` at `inputs` with finite differences, in float64 if `f` allows it.
/// Steps and tolerances come from the function itself. At a kink, any value between the one-sided
/// slopes is right, and a point off the kink is checked too. Integer inputs and outputs pass
/// through, and no parameter's `grad` changes.
Report gradcheck(const FunctionOf<Outputs>& f, Tensors inputs,
                 const GradcheckOptions& options = {});

}  // namespace pullback
