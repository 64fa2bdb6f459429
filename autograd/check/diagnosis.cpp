// A diagnosis is given only where the numbers single it out: it must fit them much better than the
// true gradient does, no rival may fit too, and chance must be an unlikely cause.
#include "autograd/check/diagnosis.h"

namespace pullback::check {
namespace {

/// A pattern must leave less than this share of each fault unexplained.
constexpr double unexplained = 0.25;
/// The greatest odds that faults at random places would fit a pattern of places.
constexpr double by_chance = 0.02;
constexpr int usual_digits = 6, most_digits = 15;
constexpr size_t faults_shown = 3;

/// How many digits it takes to show a difference of this share, from `least` on.
int digits_for(double share, int least) {
  return share > 0 ? std::clamp<double>(2 - std::log10(share), least, most_digits) : most_digits;
}
int digits_to_tell(double a, double b) {
  return digits_for(std::abs(a / b - 1) / 10, usual_digits);
}
int digits_known(const Finding& f) { return digits_for(10 * f.error / std::abs(f.numeric), 2); }

/// Whether `residual(fault)`, by which a pattern misses, is small beside every fault.
template <class Residual>
bool explains(const Examiner& e, const Residual& residual) {
  bool is_telling = false;
  for (const Fault& fault : e.faults) {
    const double miss = std::abs(e.gradients[0][fault.element] - fault.numeric);
    if (!(std::abs(residual(fault)) <= 2 * fault.allowance)) return false;
    is_telling |= fault.allowance < unexplained * miss;
  }
  return is_telling;
}

std::string factor_pattern(const Examiner& e) {
  const auto sharpness = [](const Fault& fault) { return digits_known(fault.finding); };
  const Finding& best = std::ranges::max_element(e.faults, {}, sharpness)->finding;
  const double factor = best.analytic / best.numeric;
  const auto fits = [&](double ratio) {
    return explains(e,
                    [&](const Fault& f) { return e.gradients[0][f.element] / ratio - f.numeric; });
  };
  if (best.left != best.right || !std::isnormal(factor) || !fits(factor)) return "";
  if (fits(-1)) return "The sign is flipped.";
  const int digits = std::min(digits_to_tell(factor, 1), digits_known(best));
  const std::string times = text(number_text(factor, digits), " times the true");
  return e.faults.size() == 1 ? text("It is ", times, " value.")
                              : text("They are off by a constant factor: ", times, " values.");
}

/// Ones prove nothing where they give 0, as they do through a softmax or a normalisation.
bool is_right_for_ones(const Examiner& e) {
  const auto& [direction, slopes, cotangent, wrong] = *e.first_fault;
  const Values ones(slopes.size(), 1);
  const Verdict verdict(slopes, ones, along(direction, e.subject.pull(ones, e.input)),
                        e.resolution.tolerance);
  return !verdict.wrong() &&
         verdict.allowance < unexplained * std::min(std::abs(verdict.numeric), wrong.miss);
}

std::string nonlinear_pattern(const Examiner& e) {
  if (e.gradients[0] == e.gradients[1]) {
    return "The pullback ignores its cotangent. Multiply by the cotangent.";
  }
  return is_right_for_ones(e) && e.is_linear(true)
             ? "It is right only for a positive cotangent: the pullback loses the cotangent's sign."
             : "The pullback is not linear in its cotangent.";
}

/// J u in place of J's transpose times u is the slope of the function along the cotangent.
bool applies_the_jacobian(const Examiner& e) {
  const Values& cotangent = e.subject.cotangents[0];
  const bool is_square = e.x.values.size() == cotangent.size();
  if (!is_square || !e.can_afford(Ladder::usual_evaluations / 2)) return false;
  Direction direction;
  for (const double u : cotangent) direction.push_back({std::ssize(direction), u * e.x.typical});
  const Slopes slopes = e.ladder(direction).slopes();
  return explains(e, [&](const Fault& f) {
    return e.gradients[0][f.element] - slopes[f.element].middle() / e.x.typical;
  });
}

/// The ways of mixing up elements that would give these faults.
std::vector<std::string> layout_patterns(const Examiner& e) {
  std::vector<std::string> found;
  if (e.faults.size() < 2) return found;
  const auto true_values_are_at = [&](const auto& place) {
    return explains(e,
                    [&](const Fault& f) { return e.gradients[0][place(f.element)] - f.numeric; });
  };
  const auto is_transposed = [&](int axis) {
    const int64_t area = e.x.shape[-2] * e.x.shape[-1], width = e.x.shape[axis];
    return true_values_are_at(
        [&](int64_t i) { return i - i % area + i % width * (area / width) + i % area / width; });
  };
  if (e.x.shape.rank() >= 2 && (is_transposed(-1) || is_transposed(-2))) {
    found.emplace_back("The gradient is transposed: its last two axes are swapped.");
  }
  if (true_values_are_at([&](int64_t i) { return std::ssize(e.x.values) - 1 - i; })) {
    found.emplace_back("The gradient's elements are in reverse order.");
  }
  if (applies_the_jacobian(e)) {
    found.emplace_back("The Jacobian is transposed: the pullback applies J, not its transpose.");
  }
  return found;
}

std::string value_pattern(const Examiner& e) {
  const auto all = [&](const auto& test) { return std::ranges::all_of(e.faults, test); };
  if (all([](const Fault& f) { return !std::isfinite(f.finding.analytic); })) {
    return "The gradient is not finite. A zero cotangent does not hide this: 0 * inf is NaN.";
  }
  const Values &first = e.gradients[0], &second = e.gradients[1];
  if (all([&](const Fault& f) { return first[f.element] == 0 && second[f.element] == 0; })) {
    return "The gradient is zero there, so it is missing.";
  }
  if (!e.is_linear()) return nonlinear_pattern(e);
  std::vector<std::string> fitting = layout_patterns(e);
  if (std::string factor = factor_pattern(e); !factor.empty()) fitting.push_back(factor);
  if (!fitting.empty()) return fitting.size() == 1 ? fitting[0] : "";
  if (!is_right_for_ones(e)) return "";
  return "It is right for a cotangent of ones, so the pullback mixes up or averages the "
         "cotangent's elements.";
}

/// The smallest of some classes of element that holds all the faults.
std::string place_pattern(const Examiner& e) {
  const Values& x = e.x.values;
  const Shape& shape = e.x.shape;
  std::multimap<double, std::string> fitting;  // by their odds
  const auto consider = [&](const std::string& where, const auto& holds) {
    if (!e.complete || !std::ranges::all_of(e.faults, holds, &Fault::element)) return;
    double members = 0, odds = 1;
    for (int64_t i = 0; i < std::ssize(x); ++i) members += holds(i) ? 1 : 0;
    for (int k = 0; k < std::ssize(e.faults); ++k) odds *= (members - k) / (x.size() - k);
    if (odds <= by_chance) fitting.emplace(odds, text("It is wrong only ", where, "."));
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
  for (int axis = 0; axis < shape.rank() && e.faults.size() > 1; ++axis) {
    const int64_t at = e.faults[0].finding.index[axis];
    consider(text("at index ", at, " of axis ", axis),
             [&](int64_t i) { return unravel(i, shape)[axis] == at; });
  }
  const bool has_winner = !fitting.empty() && fitting.count(fitting.begin()->first) == 1;
  return has_winner ? fitting.begin()->second : "";
}

}  // namespace

std::string explain(const Examiner& e, const std::string& name,
                    const std::vector<std::string>& output_names) {
  std::string lines = text("the gradient of ", name, ", shape ", e.x.shape, ", is wrong at ",
                           e.complete ? "" : "no fewer than ", e.faults.size(), " of ",
                           counted(std::ssize(e.x.values), "element"), ".");
  const auto add = [&](const std::string& line) { lines += line.empty() ? "" : "\n  " + line; };
  const bool is_average = e.first_fault->direction.size() > 1;

  for (const Fault& fault : std::span(e.faults).first(std::min(e.faults.size(), faults_shown))) {
    const Finding& f = fault.finding;
    const int digits = digits_to_tell(f.analytic, f.numeric);
    const auto measured = [&](double value) {
      return number_text(value, std::min(digits, digits_known(f)));
    };
    const bool has_one_output = output_names.size() == 1 && f.output_index.rank() == 0;
    const std::string element =
        text("At index ", index_text(f.index), ", where it is ", e.x.values[fault.element]);
    const std::string output =
        text(", for ", output_names[f.output], " at ", index_text(f.output_index));
    add(text(is_average ? "On average, as one element's slope is lost in rounding" : element,
             has_one_output ? "" : output, ": analytic ", number_text(f.analytic, digits),
             f.left == f.right ? text(", numeric ", measured(f.numeric), ".")
                               : text(" is not between the two sides of a kink, left ",
                                      measured(f.left), " and right ", measured(f.right), ".")));
  }
  if (!is_average) add(value_pattern(e));
  add(place_pattern(e));
  add(e.blame.message);
  const int output = e.faults[0].finding.output;
  const int64_t sequence = e.subject.base.xs[e.input].node()->sequence;
  const auto behind = steps_behind({e.subject.base.ys[output]}, sequence);
  if (e.blame.message.empty() && (behind.empty() || behind[0]->sequence != sequence)) {
    add(text("No recorded step leads from ", name, " to ", output_names[output],
             ". Look for a detach, a no_grad or a trip through plain numbers."));
  }
  return lines;
}

}  // namespace pullback::check
