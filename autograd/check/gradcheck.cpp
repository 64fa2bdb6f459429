// The gradient checker. It compares a function's pullback with finite differences of its values.
//
// For each order of derivative and each input, in float64 if the function allows it:
//  1. Draw random cotangents u, which project the outputs y to one number, sum(u * y). The pullback
//     gives its analytic gradient (function_under_test.cpp).
//  2. Choose the elements to check: all of a small input, and in a large one those that bisecting
//     a wrong directional derivative leads to (choose_elements.cpp).
//  3. Compare each with one central difference (check_element.cpp). If they disagree, extrapolate
//     from several step sizes, with an error estimate that sets the tolerance and tells a kink
//     from a smooth point (finite_differences.cpp).
//  4. After a kink, check again at a point nearby (this file).
//  5. After a failure, find the op at fault (find_culprit.cpp) and the kind of mistake
//     (diagnosis.cpp).
// InputCheck (input_check.h) holds the state of steps 2 and 3. Order n + 1 is checked by treating
// the pullback of order n as the function. testing.cpp stands apart, with other projects' checks.
// Each check_* function in this file gives an error message, or "" if all is well.
#include "pullback/gradcheck.h"

#include "autograd/check/diagnosis.h"

namespace pullback {
namespace {

using namespace check;

/// The cost grows exponentially with the order, since each differentiates the whole one before.
constexpr int max_order = 8;

/// A function at a point, with names for messages.
struct Problem {
  FunctionOf<Outputs> f;
  std::vector<Tensor> inputs;
  std::vector<int> wrt;
  std::vector<std::string> input_names, output_names;
};

std::vector<int> checked_positions(Tensors inputs, const GradcheckOptions& options) {
  const Call call("gradcheck");
  if (options.order < 1 || options.order > max_order) {
    throw ValueError("order must be from 1 to ", max_order, ", but is ", options.order, ".");
  }
  std::vector<int> wrt = options.wrt.value_or(std::vector<int>());
  for (int i = 0; i < std::ssize(inputs) && !options.wrt; ++i) {
    if (inputs[i] && is_float(inputs[i].dtype())) wrt.push_back(i);
  }
  if (wrt.empty()) throw ValueError("there is nothing to check. Give at least one float input.");
  std::set<int> seen;
  for (const int i : wrt) {
    if (i < 0 || i >= std::ssize(inputs) || !seen.insert(i).second) {
      throw ValueError("wrt must list distinct positions among the ", inputs.size(),
                       " inputs, but holds ", i, ".");
    }
    if (!inputs[i] || !is_float(inputs[i].dtype())) {
      throw TypeError("wrt lists input ", i, ", but that is ", inputs[i],
                      " and only floats have derivatives.");
    }
  }
  return wrt;
}

/// Casts each float in `xs` to the dtype at the same position in `like`, or by default to float64.
std::vector<Tensor> cast_floats(std::vector<Tensor> xs, Tensors like = {}) {
  for (size_t i = 0; i < xs.size(); ++i) {
    if (!xs[i] || !is_float(xs[i].dtype())) continue;
    xs[i] = Tensor(xs[i].array().astype(like.empty() ? DType::float64 : like[i].dtype()));
  }
  return xs;
}

/// Turns the pullback into a function of the inputs and the cotangents, to check the next order.
Problem next_order(const Problem& problem, const FunctionUnderTest& function) {
  Problem next{problem.f, function.inputs, problem.wrt, problem.input_names, {}};
  const double* cotangent = function.cotangents[0].data();
  const std::vector<int>& float_outputs = function.base.float_outputs;
  for (const int k : float_outputs) {
    const Tensor& y = function.base.outputs[k];
    next.wrt.push_back(std::ssize(next.inputs));
    next.inputs.push_back(from_host(cotangent, y));
    next.input_names.push_back("the cotangent of " + problem.output_names[k]);
    cotangent += y.size();
  }
  for (const int i : problem.wrt) {
    next.output_names.push_back("the gradient of " + problem.input_names[i]);
  }
  const size_t count = problem.inputs.size();
  next.f = [f = problem.f, wrt = problem.wrt, count, float_outputs](Tensors all) {
    const Outputs results = f(Tensors(all.data(), count));
    std::vector<Tensor> ys, xs;
    for (const int k : float_outputs) ys.push_back(results.at(k));
    for (const int i : wrt) xs.push_back(all[i]);
    const Tensors cotangents(all.data() + count, float_outputs.size());
    return gradients(ys, xs, cotangents, /*create_graph=*/true);
  };
  return next;
}

/// The first offset at which two results differ by more than a relative tolerance.
std::optional<size_t> first_difference(const Values& a, const Values& b, double tolerance) {
  for (size_t i = 0; i < a.size(); ++i) {
    const bool same = i < b.size() && (a[i] == b[i] || (std::isnan(a[i]) && std::isnan(b[i])) ||
                                       std::abs(a[i] - b[i]) <= tolerance * std::abs(a[i]));
    if (!same) return i;
  }
  return {};
}

std::string output_text(const Problem& problem, const FunctionUnderTest& function, size_t offset) {
  const Finding element = function.locate_output(offset);
  return text(problem.output_names[element.output], " at ", index_text(element.output_index));
}

/// Checks that a second evaluation gives the same outputs, and the same gradients for `inputs`.
std::string check_repeatable(const Problem& problem, const FunctionUnderTest& function,
                             const std::vector<int>& inputs = {}) {
  // Threads may add in another order each time. That allows a few float64 epsilons in the outputs,
  // and more in the gradients, which a scatter often sums in float32.
  constexpr double output_tolerance = 0x1p-50, gradient_tolerance = 4e-6;
  const std::string advice = "\n  Fix its random seed, and keep no state between calls.";
  const FunctionUnderTest::Evaluation again = function.evaluate(function.inputs);
  if (const auto at = first_difference(function.base.y, again.y, output_tolerance)) {
    return text("the function is not repeatable: the same inputs gave two values for ",
                output_text(problem, function, *at), ".", advice);
  }
  const Values& u = function.cotangents[0];
  for (const int input : inputs) {
    if (first_difference(function.gradient(u, input), function.gradient(again, u, input),
                         gradient_tolerance)) {
      return text("the pullback is not repeatable: the same cotangent gave two gradients of ",
                  problem.input_names[input], ".", advice);
    }
  }
  return "";
}

/// Checks that finite inputs give no NaN.
std::string check_defined(const Problem& problem, const FunctionUnderTest& function) {
  const auto found = std::ranges::find_if(function.base.y, [](double y) { return std::isnan(y); });
  const auto is_finite = [](const Tensor& x) { return !x || count_finite(to_host(x)) == x.size(); };
  if (found == function.base.y.end() || !std::ranges::all_of(problem.inputs, is_finite)) return "";
  return text(output_text(problem, function, found - function.base.y.begin()),
              " is NaN, so there is no derivative to check.\n  Choose inputs inside the function's "
              "domain. detect_nan finds the op that makes the NaN.");
}

/// The elements where the gradient in the narrow dtypes of `xs` is far from the one in float64. It
/// gives none if their total error is within the relative tolerance, which NaN and inf never are.
std::vector<Finding> narrow_dtype_errors(const FunctionUnderTest& function,
                                         const std::vector<Tensor>& xs, int input,
                                         double tolerance) {
  const Values& u = function.cotangents[0];
  const auto narrow = function.try_evaluate(xs), wide = function.try_evaluate(cast_floats(xs));
  if (!narrow || !wide) return {};
  const Values actual = function.gradient(*narrow, u, input);
  const Values expected = to_host(from_host(function.gradient(*wide, u, input).data(), xs[input]));
  // Where terms cancel, the gradient keeps their rounding error.
  constexpr double cancellation_error = 1e-5;  // about a hundred float32 epsilons
  const double rounding =
      cancellation_error * function.largest_term / InputValues(xs[input]).median;
  std::vector<Finding> errors;
  double total_excess = 0;
  for (size_t i = 0; i < actual.size(); ++i) {
    if (!std::isfinite(expected[i])) continue;
    const double excess =
        std::abs(actual[i] - expected[i]) - tolerance * std::abs(expected[i]) - rounding;
    total_excess += excess;
    if (excess <= 0) continue;
    const Shape index = unravel(i, xs[input].shape());
    errors.push_back(
        {.input = input, .index = index, .analytic = actual[i], .numeric = expected[i]});
  }
  return total_excess <= 0 ? std::vector<Finding>() : errors;
}

/// Runs the checks for every order and input, and gathers the report.
class Checker {
 public:
  Checker(Problem problem, std::uint64_t seed) : problem_(std::move(problem)), rng_(seed) {}

  Report run(int orders) {
    std::string error;
    for (order_ = 1; order_ <= orders && error.empty(); ++order_) {
      const FunctionUnderTest function = prepare_function();
      const size_t outputs = function.base.outputs.size();
      for (size_t k = 0; k < outputs && order_ == 1; ++k) {
        problem_.output_names.push_back(outputs == 1 ? "the output" : text("output ", k));
      }
      error = check_order(function);
      if (error.empty() && order_ == 1) error = check_given_dtypes(function);
      if (error.empty() && order_ < orders) problem_ = next_order(problem_, function);
    }
    report_.ok = error.empty();
    report_.message = "gradcheck: " + (report_.ok ? summary(orders) : error);
    return report_;
  }

 private:
  /// Tries float64 first. If the function throws, it is checked in the dtypes that were given.
  FunctionUnderTest prepare_function() {
    try {
      return {problem_.f, cast_floats(problem_.inputs), problem_.wrt, rng_, report_.evaluations};
    } catch (const std::exception&) {
      // If float64 was not the cause, the same error comes again.
      return {problem_.f, problem_.inputs, problem_.wrt, rng_, report_.evaluations};
    }
  }

  std::string check_order(const FunctionUnderTest& function) {
    std::string error = check_repeatable(problem_, function);
    report_.repeatable = error.empty();
    if (error.empty() && order_ == 1) error = check_defined(problem_, function);
    if (!error.empty()) return error;

    for (const int input : problem_.wrt) {
      const std::string found = check_input(function, input);
      error += error.empty() || found.empty() ? found : "\nAlso, " + found;
    }
    // Randomness would explain any failure, so it is reported instead.
    std::string unrepeatable =
        error.empty() ? "" : check_repeatable(problem_, function, problem_.wrt);
    report_.repeatable = unrepeatable.empty();
    if (!unrepeatable.empty()) return unrepeatable;
    if (error.empty() && report_.unchecked > 0 && !measured_any_) {
      return "nothing was checked: every slope is lost in rounding, or is that of a result that is "
             "not finite.\n  Try a wider dtype, or a point where the inputs matter more.";
    }
    if (error.empty() || order_ == 1) return error;
    return text("derivatives are right only to order ", order_ - 1, ". At order ", order_, ", ",
                error);
  }

  /// At a kink, a wrong gradient may lie between the one-sided derivatives, and at a tie a right
  /// one may not. In both cases the result is that of a check at a nearby point, on each side.
  std::string check_input(const FunctionUnderTest& function, int input) {
    const InputCheck here(function, input, rng_, InputCheck::AtKink::stop);
    if (here.precision.epsilon > narrowest_.epsilon) narrowest_ = here.precision;
    append(here.kinks, report_.kinks);
    measured_any_ |= here.measured_any;

    const bool needs_nearby =
        here.failures.empty() ? !here.kinks.empty() : here.failures_may_be_ties();
    int64_t unchecked = needs_nearby ? std::ssize(here.x.values) : here.unchecked;
    bool passed_nearby = false;
    for (const double side : {1, -1}) {
      if (!needs_nearby || (passed_nearby && here.is_large())) break;
      const auto xs = function.shifted_inputs(
          [&](int, int64_t) { return side * here.precision.kink_shift * rng_.magnitude(); });
      const auto probe = function.try_evaluate(xs);
      if (!probe || count_finite(probe->y) < count_finite(function.base.y)) continue;
      const FunctionUnderTest nearby(problem_.f, xs, problem_.wrt, rng_, report_.evaluations);
      const InputCheck there(nearby, input, rng_, InputCheck::AtKink::go_on);
      if (!there.failures.empty() && !here.failures.empty()) return report_failures(here);
      if (!there.failures.empty()) return "just off a kink, " + report_failures(there);
      unchecked = std::min(unchecked, there.unchecked);
      measured_any_ |= there.measured_any;
      passed_nearby = true;
    }
    report_.unchecked += unchecked;
    if (!passed_nearby && !here.failures.empty()) return report_failures(here);
    // Any failures here were ties, and are reported as kinks.
    for (const Failure& tie : here.failures) append({tie.finding}, report_.kinks);
    const bool is_unchecked = unchecked > 0 && unchecked == std::ssize(here.x.values);
    if (!is_unchecked || here.could_step || passed_nearby || order_ > 1) return "";
    return text("nothing was checked for input ", input,
                ": it is not finite, or the function raised an ",
                "error or gave NaN at every step from it.\n  Let it take the points nearby.");
  }

  std::string report_failures(const InputCheck& check) {
    for (const Failure& failure : check.failures) append({failure.finding}, report_.failures);
    if (report_.culprit.empty()) report_.culprit = check.culprit.op;
    return diagnose(check, problem_.input_names[check.input], problem_.output_names);
  }

  /// Compares the pullback in the given dtypes with the one in float64, which has passed.
  std::string check_given_dtypes(const FunctionUnderTest& function) {
    for (const int input : problem_.wrt) {
      const DType dtype = problem_.inputs[input].dtype();
      if (dtype == function.inputs[input].dtype()) continue;
      // Rounding can move a value across a kink, so at the point only NaN and inf count. Finite
      // values are compared at a shifted point, and only in float32, which seldom crosses a kink.
      constexpr double any_finite_error = 1e30, float32_tolerance = 1e-2;
      std::vector<Finding> found =
          narrow_dtype_errors(function, problem_.inputs, input, any_finite_error);
      if (found.empty() && dtype == DType::float32) {
        const auto moved = function.shifted_inputs(
            [&](int, int64_t) { return narrowest_.kink_shift * rng_.magnitude(); });
        found = narrow_dtype_errors(function, cast_floats(moved, problem_.inputs), input,
                                    float32_tolerance);
      }
      if (found.empty()) continue;
      append(found, report_.failures);
      return text("the gradient of ", problem_.input_names[input],
                  " is right in float64, but wrong in ", dtype, " at ",
                  counted(std::ssize(found), "element"), ".\n  At index ",
                  index_text(found[0].index), " it is ", number_text(found[0].analytic), ", not ",
                  number_text(found[0].numeric), ". Look for a value that overflows or cancels.");
    }
    return "";
  }

  void append(const std::vector<Finding>& findings, std::vector<Finding>& list) const {
    for (const Finding& finding : findings) list.emplace_back(finding).order = order_;
  }

  std::string summary(int orders) const {
    if (!measured_any_) return "there is no float input or output element, so nothing to check.";
    std::string lines =
        text(report_.unchecked == 0 ? "passed" : "found no error", " to order ", orders, " in ",
             narrowest_.dtype, ", with ", counted(report_.evaluations, "evaluation"), ".");
    if (!report_.kinks.empty()) {
      const Finding& kink = report_.kinks[0];
      lines += text("\n  Found ", counted(std::ssize(report_.kinks), "kink"), ". Input ",
                    kink.input, " at index ", index_text(kink.index),
                    kink.order > 1 ? text(", order ", kink.order) : "", ": left ",
                    number_text(kink.left), ", right ", number_text(kink.right), ", analytic ",
                    number_text(kink.analytic), ".");
    }
    if (report_.unchecked > 0) {
      lines += text("\n  It could not check ", counted(report_.unchecked, "element"),
                    ", where rounding or the edge of the domain would hide an error.");
    }
    return lines;
  }

  Problem problem_;
  Rng rng_;
  Report report_;
  int order_ = 1;
  Precision narrowest_ = Precision::of(DType::float64);  // of the inputs so far
  bool measured_any_ = false;  // whether some derivative was not lost in rounding error
};

}  // namespace

Report gradcheck(const FunctionOf<Outputs>& f, Tensors inputs, const GradcheckOptions& options) {
  Problem problem{f, {}, checked_positions(inputs, options), {}, {}};
  for (const Tensor& x : inputs) {
    problem.input_names.push_back(text("input ", problem.inputs.size()));
    problem.inputs.push_back(x.detach());
  }
  Report report = Checker(std::move(problem), options.seed).run(options.order);
  if (!report.ok && options.raise_exception) throw GradcheckError(std::move(report));
  return report;
}

}  // namespace pullback
