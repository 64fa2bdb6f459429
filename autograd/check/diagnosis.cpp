// Matches the failures against common mistakes, such as a flipped sign or a transpose. A pattern is
// named only if it fits every failure, no other pattern fits, and it is unlikely to fit by chance.
// Each `*_pattern` function gives a sentence for the message, or an empty string.
#include "autograd/check/diagnosis.h"

namespace pullback::check {
namespace {

/// A fit is evidence only if the allowed gap is below this fraction of the error that it explains.
constexpr double max_unexplained = 0.25;
/// A pattern of positions is named only if random positions would fit it this seldom.
constexpr double max_probability = 0.02;
constexpr int min_digits = 2, usual_digits = 6, max_digits = 15;
constexpr size_t failures_shown = 3;

constexpr const char* swapped_axes = "The gradient is transposed: its last two axes are swapped.";
constexpr const char* reversed_order = "The gradient's elements are in reverse order.";
constexpr const char* missing_transpose =
    "The Jacobian is transposed: the pullback applies J, not its transpose. It must send each "
    "gradient back to the element that it came from.";

/// The significant digits, `at_least` or more, that show a relative difference of this size.
int digits_to_show(double relative, int at_least) {
  return relative > 0 ? std::clamp<double>(2 - std::log10(relative), at_least, max_digits)
                      : max_digits;
}
int digits_to_tell_apart(double a, double b) {
  return digits_to_show(std::abs(a / b - 1) / 10, usual_digits);
}
int accurate_digits(const Finding& f) {
  return digits_to_show(10 * f.error / std::abs(f.numeric), min_digits);
}

/// Whether a pattern fits every failure. `residual(failure)` is the error that it leaves.
template <class Residual>
bool explains(const InputCheck& check, const Residual& residual) {
  bool is_evidence = false;
  for (const Failure& failure : check.failures) {
    const double error = std::abs(check.gradients[0][failure.element] - failure.numeric);
    if (!(std::abs(residual(failure)) <= 2 * failure.allowed_gap)) return false;
    is_evidence |= failure.allowed_gap < max_unexplained * error;
  }
  return is_evidence;
}

std::string factor_pattern(const InputCheck& check) {
  const auto accuracy = [](const Failure& failure) { return accurate_digits(failure.finding); };
  const Finding& best = std::ranges::max_element(check.failures, {}, accuracy)->finding;
  const double factor = best.analytic / best.numeric;
  const Values& gradient = check.gradients[0];
  const auto fits = [&](double k) {
    return explains(check, [&](const Failure& f) { return gradient[f.element] / k - f.numeric; });
  };
  if (best.left != best.right || !std::isnormal(factor) || !fits(factor)) return "";
  if (fits(-1)) return "The sign is flipped.";
  const int digits = std::min(digits_to_tell_apart(factor, 1), accurate_digits(best));
  const std::string times = text(number_text(factor, digits), " times the true");
  if (check.failures.size() == 1) return text("It is ", times, " value.");
  return text("They are off by a constant factor: ", times, " values.");
}

/// Whether a cotangent of ones passes. That does not count if it gives a derivative near 0, as it
/// does through a softmax or a normalisation.
bool is_right_for_ones(const InputCheck& check) {
  const Trial& failed = *check.first_failure;
  const Values ones(failed.derivatives.size(), 1);
  const Values gradient = check.function.gradient(ones, check.input);
  const auto compare = [&](const Direction& direction, const Derivatives& derivatives) {
    return Comparison(derivatives, ones, dot(direction, gradient), check.precision.tolerance);
  };
  const Comparison result = compare(failed.direction, failed.derivatives);
  const double signal = std::min(std::abs(result.numeric), failed.comparison.gap);
  if (result.fails() || result.allowed_gap >= max_unexplained * signal) return false;
  if (check.failures.size() == 1 || !check.can_afford(FiniteDifferences::typical_cost / 2))
    return true;

  // One element may be right by chance. Irrational weights keep the others' errors from cancelling.
  Direction all;
  for (const Failure& failure : check.failures) {
    all.push_back(
        {failure.element, check.x.median * std::sin(static_cast<double>(all.size() + 1))});
  }
  return !compare(all, check.differences_along(all).derivatives()).fails();
}

std::string nonlinear_pattern(const InputCheck& check) {
  if (check.gradients[0] == check.gradients[1]) {
    return "The pullback ignores its cotangent. Multiply by the cotangent.";
  }
  return is_right_for_ones(check) && check.is_linear(InputCheck::Signs::positive)
             ? "It is right only for a positive cotangent: the pullback loses the cotangent's sign."
             : "The pullback is not linear in its cotangent.";
}

/// Whether the pullback of u gives J u instead of J^T u. J u is the directional derivative along u.
bool omits_transpose(const InputCheck& check) {
  const Values& cotangent = check.function.cotangents[0];
  const bool is_square = check.x.values.size() == cotangent.size();
  if (!is_square || !check.can_afford(FiniteDifferences::typical_cost / 2)) return false;
  Direction direction;
  for (const double u : cotangent) direction.push_back({std::ssize(direction), u * check.x.median});
  const Derivatives along_u = check.differences_along(direction).derivatives();
  return explains(check, [&](const Failure& f) {
    return check.gradients[0][f.element] - along_u[f.element].midpoint() / check.x.median;
  });
}

/// Every rearrangement of the elements that would give these failures.
std::vector<std::string> layout_patterns(const InputCheck& check) {
  std::vector<std::string> found;
  if (check.failures.size() < 2) return found;
  const Shape& shape = check.x.shape;
  const Values& gradient = check.gradients[0];
  const auto is_permuted = [&](const auto& to) {
    return explains(check, [&](const Failure& f) { return gradient[to(f.element)] - f.numeric; });
  };
  // Whether each matrix in the gradient is transposed, if it is read as rows of shape[axis].
  const auto is_transposed = [&](int axis) {
    const int64_t area = shape[-2] * shape[-1], columns = shape[axis], rows = area / columns;
    return is_permuted([&](int64_t i) {
      const int64_t start = i - i % area, row = i % area / columns, column = i % columns;
      return start + column * rows + row;
    });
  };
  if (shape.rank() >= 2 && (is_transposed(-1) || is_transposed(-2))) {
    found.emplace_back(swapped_axes);
  }
  if (is_permuted([&](int64_t i) { return std::ssize(check.x.values) - 1 - i; })) {
    found.emplace_back(reversed_order);
  }
  if (omits_transpose(check)) found.emplace_back(missing_transpose);
  return found;
}

/// Says how the wrong values relate to the right ones.
std::string value_pattern(const InputCheck& check) {
  const auto all = [&](const auto& test) { return std::ranges::all_of(check.failures, test); };
  if (all([](const Failure& f) { return !std::isfinite(f.finding.analytic); })) {
    return "The gradient is not finite. A zero cotangent does not hide this: 0 * inf is NaN.";
  }
  const Values &first = check.gradients[0], &second = check.gradients[1];
  if (all([&](const Failure& f) { return first[f.element] == 0 && second[f.element] == 0; })) {
    return "The gradient is zero there, so it is missing.";
  }
  if (!check.is_linear()) return nonlinear_pattern(check);
  std::vector<std::string> fitting = layout_patterns(check);
  if (std::string factor = factor_pattern(check); !factor.empty()) fitting.push_back(factor);
  if (!fitting.empty()) return fitting.size() == 1 ? fitting[0] : "";
  if (!is_right_for_ones(check)) return "";
  return "It is right for a cotangent of ones, so the pullback mixes up or averages the "
         "cotangent's elements.";
}

/// Says where the failures are: the smallest of several regions that holds them all.
std::string position_pattern(const InputCheck& check) {
  const Values& x = check.x.values;
  const Shape& shape = check.x.shape;
  const std::vector<Failure>& failures = check.failures;
  std::multimap<double, std::string> fitting;  // by the probability of fitting by chance
  const auto consider = [&](const std::string& where, const auto& contains) {
    if (!check.covered_all || !std::ranges::all_of(failures, contains, &Failure::element)) return;
    double members = 0, chance = 1;
    for (int64_t i = 0; i < std::ssize(x); ++i) members += contains(i) ? 1 : 0;
    for (int k = 0; k < std::ssize(failures); ++k) chance *= (members - k) / (x.size() - k);
    if (chance <= max_probability) fitting.emplace(chance, text("It is wrong only ", where, "."));
  };
  consider("where the input is negative", [&](int64_t i) { return x[i] < 0; });
  consider("where the input is positive", [&](int64_t i) { return x[i] > 0; });
  consider("where the input is 0", [&](int64_t i) { return x[i] == 0; });
  consider("at the border of the input", [&](int64_t i) {
    const Shape index = unravel(i, shape);
    for (int axis = 0; axis < shape.rank(); ++axis) {
      if (shape[axis] > 2 && (index[axis] == 0 || index[axis] == shape[axis] - 1)) return true;
    }
    return false;
  });
  for (int axis = 0; axis < shape.rank() && failures.size() > 1; ++axis) {
    const int64_t at = failures[0].finding.index[axis];
    consider(text("at index ", at, " of axis ", axis),
             [&](int64_t i) { return unravel(i, shape)[axis] == at; });
  }
  const bool has_one_best = !fitting.empty() && fitting.count(fitting.begin()->first) == 1;
  return has_one_best ? fitting.begin()->second : "";
}

/// ": analytic 2, numeric 3.", with no more digits than were measured.
std::string values_text(const Finding& f) {
  const int digits = digits_to_tell_apart(f.analytic, f.numeric);
  const auto measured = [&](double value) {
    return number_text(value, std::min(digits, accurate_digits(f)));
  };
  const std::string analytic = ": analytic " + number_text(f.analytic, digits);
  if (f.left == f.right) return text(analytic, ", numeric ", measured(f.numeric), ".");
  return text(analytic, " is not between the two sides of a kink, left ", measured(f.left),
              " and right ", measured(f.right), ".");
}

}  // namespace

std::string diagnose(const InputCheck& check, const std::string& input_name,
                     const std::vector<std::string>& output_names) {
  const std::vector<Failure>& failures = check.failures;
  std::string lines =
      text("the gradient of ", input_name, ", shape ", check.x.shape, ", is wrong at ",
           check.covered_all ? "" : "no fewer than ", failures.size(), " of ",
           counted(std::ssize(check.x.values), "element"), ".");
  const auto add = [&](const std::string& line) { lines += line.empty() ? "" : "\n  " + line; };
  const bool is_average = check.first_failure->direction.size() > 1;

  for (size_t k = 0; k < std::min(failures.size(), failures_shown); ++k) {
    const Finding& f = failures[k].finding;
    const bool is_scalar = output_names.size() == 1 && f.output_index.rank() == 0;
    const double value = check.x.values[failures[k].element];
    const std::string element = text("At index ", index_text(f.index), ", where it is ", value);
    const std::string output =
        text(", for ", output_names[f.output], " at ", index_text(f.output_index));
    add(text(is_average ? "On average, as one element's slope is lost in rounding" : element,
             is_scalar ? "" : output, values_text(f)));
  }
  const std::string pattern = is_average ? "" : value_pattern(check);
  add(pattern);
  // A rearrangement decides which elements are wrong, so anything else they share is chance.
  const bool is_rearranged =
      pattern == swapped_axes || pattern == reversed_order || pattern == missing_transpose;
  if (!is_rearranged) add(position_pattern(check));
  add(check.culprit.message);
  const int output = failures[0].finding.output;
  const int64_t input_sequence = check.function.base.inputs[check.input].node()->sequence;
  const auto behind = steps_behind({check.function.base.outputs[output]}, input_sequence);
  const bool is_connected = !behind.empty() && behind[0]->sequence == input_sequence;
  if (check.culprit.message.empty() && !is_connected) {
    add(text("No recorded step leads from ", input_name, " to ", output_names[output],
             ". Look for a detach, a no_grad or a trip through plain numbers."));
  }
  return lines;
}

}  // namespace pullback::check
