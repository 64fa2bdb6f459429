// Checks the derivatives of all outputs with respect to one input element. A pullback gives only a
// weighted sum of them, so they are compared under several choices of weights (cotangents).
#include <numeric>

#include "autograd/check/input_check.h"

namespace pullback::check {
namespace {

using Level = FiniteDifferences::Level;

/// An element counts as checked if a gradient 1.1 times too large or too small would fail. The
/// smaller of those two relative errors is 1 - 1 / 1.1.
constexpr double max_undetected_error = 1 / 11.0;
/// The relative error within which a trial is trusted, though it has not reached the tolerance.
constexpr double rough_accuracy = 1e-2;

/// Scaling by a power of two adds no rounding error.
double power_of_two_below(double size) { return std::ldexp(1.0, std::ilogb(size)); }

double max_norm(const Direction& direction) {
  const auto size = [](Component c) { return std::abs(c.amount); };
  return size(std::ranges::max(direction, {}, size));
}

double l1_norm(const Direction& direction) {
  return std::accumulate(direction.begin(), direction.end(), 0.0,
                         [](double sum, Component c) { return sum + std::abs(c.amount); });
}

}  // namespace

void InputCheck::check_element(int64_t element, Effort effort) {
  if (!std::isfinite(x.values[element]) || thoroughly_checked_.contains(element)) return;
  const Direction axis{{element, power_of_two_below(x.scale(element))}};
  FiniteDifferences differences = differences_along(axis);
  const Level& single = differences.level(precision.single_level);
  could_step |= count_finite(single.up) + count_finite(single.down) > 0;
  if (effort == Effort::quick_first && matches_one_step(single, axis)) {
    measured_any = true;
    // In half precision, rounding error can make a gradient that is a tenth off match one step.
    if (!is_half(precision.dtype)) return;
    const Trial trial = run_trial(axis, std::move(differences));
    if (trial.comparison.fails() || !is_conclusive(trial)) ++unchecked;
    return;
  }

  thoroughly_checked_.insert(element);
  if (is_zero_within_rounding(differences.level(precision.first_level), axis)) {
    measured_any = true;
    return;
  }
  Trial trial = run_trial(axis, std::move(differences));

  // Steps relative to a tiny element may be far too short for the function, so try absolute ones.
  constexpr double tiny_element = 0x1p-20, good_accuracy = rough_accuracy / 10;
  if (axis[0].amount < tiny_element && !trial.comparison.is_accurate_to(good_accuracy)) {
    Trial absolute = run_trial({{element, 1}});
    if (absolute.comparison.is_accurate_to(good_accuracy)) trial = std::move(absolute);
  }
  // Rounding errors can agree across levels by chance, so a narrow failure is tried again with all
  // steps rescaled. No first step has the factor 23, so none repeats, and it adds only five bits.
  constexpr double retry_step_scale = 23 / 32.0;
  const Comparison& first = trial.comparison;
  const bool is_narrow =
      first.gap < std::max(first.allowed_gap / rough_accuracy, first.size * rough_accuracy);
  if (first.fails() && is_narrow && can_afford(FiniteDifferences::typical_cost)) {
    trial = run_trial({{element, trial.direction[0].amount * retry_step_scale}});
  }

  if (!is_conclusive(trial) && !trial.comparison.fails()) ++unchecked;
  if (trial.comparison.fails()) return add_failure(trial);
  const auto kink_size = [](const Derivative& d) {
    return d.is_nonsmooth() && !d.is_undefined() ? d.high - d.low : -1;
  };
  const auto sharpest = std::ranges::max_element(trial.derivatives, {}, kink_size);
  if (kink_size(*sharpest) < 0) return;
  kinks.push_back(jacobian_entry(trial, sharpest - trial.derivatives.begin()));
}

FiniteDifferences InputCheck::differences_along(const Direction& direction,
                                                FiniteDifferences::Curve curve,
                                                const Values* origin) const {
  // A small element may need steps of an ordinary size, up to about a million times its own. Narrow
  // types need longer steps than float64 to rise above their rounding error.
  constexpr double max_growth = 0x1p20;
  const bool is_float64 = precision.dtype == DType::float64;
  const double ordinary_step = std::max(1.0, x.median) / max_norm(direction);
  const auto outputs = [this, &direction](double t) {
    const auto evaluation = function.try_evaluate(input, x.values, direction, t);
    return evaluation ? evaluation->y : Values();
  };
  return {curve ? std::move(curve) : outputs,
          origin != nullptr ? *origin : function.base.y,
          {.precision = precision,
           .largest_term = function.largest_term,
           .max_step = std::clamp(ordinary_step, 1.0, max_growth) * (is_float64 ? 0.5 : 2),
           .exact_steps = is_float64 && direction.size() == 1}};
}

/// The quick test, which most elements pass: whether one central difference agrees with the
/// gradient under both cotangents. A wrong gradient is very unlikely to agree so closely.
bool InputCheck::matches_one_step(const Level& level, const Direction& direction) const {
  // The ratio of the second difference to the first shrinks with the step, except at a kink.
  constexpr double max_curvature = 256, max_ratio = 0.25;
  const double smooth_ratio = std::min(max_ratio, max_curvature * level.step);
  bool matches_sum = false;  // relative to the sum itself, which is stricter where terms cancel
  for (size_t which = 0; which < gradients.size(); ++which) {
    const Values& cotangent = function.cotangents[which];
    double change = 0, size = 0, second_difference = 0;
    for (size_t j = 0; j < cotangent.size(); ++j) {
      const double term = cotangent[j] * (level.up[j] - level.down[j]) / 2;
      change += term;
      size += std::abs(term);
      second_difference += std::abs(cotangent[j] * (level.up[j] + level.down[j]));
    }
    const double gap = std::abs(dot(direction, gradients[which]) * level.step - change);
    const bool is_smooth = second_difference <= smooth_ratio * size;
    if (!is_smooth || !std::isfinite(size) || !(gap <= precision.tolerance * size)) return false;
    if (size == 0 && !can_confirm_zero(level.step, direction)) break;
    matches_sum |= gap <= precision.tolerance * std::abs(change);
  }
  return matches_sum;
}

/// Whether the gradient and the differences are both only the rounding error of terms that cancel.
/// They need not agree then.
bool InputCheck::is_zero_within_rounding(const Level& level, const Direction& axis) const {
  constexpr double epsilons = 32;  // room for the errors of several ops
  const double noise =
      epsilons * precision.epsilon * std::min(function.largest_term, axis[0].amount);
  const auto is_noise = [&](double change) { return std::abs(change) < noise; };
  return std::ranges::all_of(level.up, is_noise) && std::ranges::all_of(level.down, is_noise) &&
         is_noise(dot(axis, gradients[0])) && !is_half(precision.dtype) &&
         can_confirm_zero(level.step, axis);
}

/// Refines the numerical derivatives until they confirm the gradient, or can get no better.
Trial InputCheck::run_trial(const Direction& direction,
                            std::optional<FiniteDifferences> begun) const {
  FiniteDifferences differences = begun ? std::move(*begun) : differences_along(direction);
  std::optional<Trial> rough_pass;
  while (true) {
    Trial trial = try_cotangents(differences.derivatives(), direction, precision.tolerance);
    const Comparison& result = trial.comparison;
    // If `f` rounds to float16 inside, a tiny step changes nothing and the derivative reads 0. So a
    // smooth estimate that agreed with the gradient is kept if a later one is far from it.
    if (rough_pass) {
      constexpr double far = 8;  // times the earlier estimate's error
      const Comparison& earlier = rough_pass->comparison;
      const Comparison drift(trial.derivatives, rough_pass->cotangent, earlier.numeric,
                             precision.tolerance);
      if (drift.gap > drift.allowed_gap + far * earlier.error) return *rough_pass;
    }
    if (!result.fails() && !trial.has_kink()) {
      if (result.is_accurate_to(precision.tolerance)) return trial;
      if (result.is_accurate_to(rough_accuracy)) rough_pass = trial;
    }
    // If the gradient is far above the estimate, or the estimate is all error, the steps may have
    // been too short to move some output.
    const bool try_coarser =
        result.fails() ? std::abs(result.analytic) > 2 * result.size : !result.is_accurate_to(1);
    if (!can_afford(FiniteDifferences::refine_cost)) return trial;
    if (!differences.refine(try_coarser)) return trial;
  }
}

/// Gives the first cotangent under which the comparison fails, or else the balanced one.
Trial InputCheck::try_cotangents(const Derivatives& derivatives, const Direction& direction,
                                 double tolerance) const {
  const Values balanced = balanced_cotangent(derivatives);
  const double analytic = dot(direction, function.gradient(balanced, input));
  Trial trial{direction, derivatives, balanced, {derivatives, balanced, analytic, tolerance}};
  const auto consider = [&](const Values& cotangent, const Comparison& comparison) {
    if (!comparison.fails() || trial.comparison.fails()) return;
    trial.cotangent = cotangent;
    trial.comparison = comparison;
  };
  // A weight of 0 times an infinite derivative is NaN, even in a right pullback.
  const bool any_infinite = std::ranges::any_of(derivatives, &Derivative::is_infinite);
  if (any_infinite && !std::isfinite(trial.comparison.analytic)) trial.comparison.gap = 0;

  for (size_t which = 0; which < gradients.size(); ++which) {
    const Values& random = function.cotangents[which];
    consider(random, {derivatives, random, dot(direction, gradients[which]), tolerance});
  }
  if (direction.size() > 1 || any_infinite) return trial;
  // With the derivatives' own signs no terms cancel, so a wrong factor shows in full.
  Values aligned = balanced;
  for (size_t j = 0; j < derivatives.size(); ++j) {
    aligned[j] = std::copysign(balanced[j], derivatives[j].low);
  }
  if (trial.comparison.is_accurate_to(tolerance)) {
    consider(aligned, compare(trial, aligned, tolerance));
  }
  // In a sum, the range that one kink allows could hide a wrong value at another. So kinks are also
  // compared alone, but only a few, since each costs a backward pass.
  int kinks_left = 8;
  for (size_t j = 0; j < derivatives.size() && kinks_left > 0 && !trial.comparison.fails(); ++j) {
    if (derivatives[j].kind != Derivative::kink) continue;
    --kinks_left;
    consider(function.one_hot(j), compare(trial, function.one_hot(j), tolerance));
  }
  return trial;
}

/// A random cotangent, scaled so that every output adds about the same uncertainty. Then an output
/// that is large, noisy or at a kink cannot hide an error in a small one.
Values InputCheck::balanced_cotangent(const Derivatives& derivatives) const {
  const auto uncertainty = [&](const Derivative& d) {
    return d.error + (d.high - d.low) + precision.target_error * d.size();
  };
  double least = infinity;
  for (const Derivative& d : derivatives) {
    if (d.kind != Derivative::flat && uncertainty(d) > 0) least = std::min(least, uncertainty(d));
  }
  Values cotangent = function.cotangents[0];
  for (size_t j = 0; j < derivatives.size(); ++j) {
    const Derivative& d = derivatives[j];
    if (d.kind == Derivative::unknown) {
      cotangent[j] = 0;
    } else if (uncertainty(d) > least) {
      cotangent[j] *= power_of_two_below(std::max(least / uncertainty(d), precision.min_weight));
    }
  }
  return cotangent;
}

/// Compares the trial's derivatives with the pullback of another cotangent.
Comparison InputCheck::compare(const Trial& trial, const Values& cotangent,
                               double tolerance) const {
  const double analytic = dot(trial.direction, function.gradient(cotangent, input));
  return {trial.derivatives, cotangent, analytic, tolerance};
}

/// Whether the trial would have shown an error in an element that makes up `element_fraction` of
/// the directional derivative. It also updates `measured_any`.
bool InputCheck::is_conclusive(const Trial& trial, double element_fraction) {
  const Comparison plain(trial.derivatives, function.cotangents[0], 0,
                         precision.tolerance * element_fraction);
  if (plain.size == 0 && !function.is_finite()) return false;
  const double amount = max_norm(trial.direction);
  measured_any |= plain.size > 0 || plain.error <= std::min(function.largest_term, amount);
  if (std::ranges::any_of(trial.derivatives, &Derivative::is_undefined)) return false;
  const double error_to_detect = max_undetected_error * element_fraction * trial.comparison.size;
  return is_negligible(plain.allowed_gap, amount) || trial.comparison.allowed_gap < error_to_detect;
}

/// A derivative of 0 has no relative error. It counts as checked if the `gap` that could go unseen
/// is tiny beside the input's largest gradient, or within the tolerance for a derivative of 1.
/// `amount` is the length of the direction.
bool InputCheck::is_negligible(double gap, double amount) const {
  constexpr double tiny_fraction = 1e-3, float32_tolerance = 1e-4;
  const double tolerance = std::min(precision.tolerance, float32_tolerance);
  return gap <= std::max(tiny_fraction * max_gradient_ * amount,
                         tolerance * std::min(function.largest_term, amount));
}

/// Whether the step is so long that an output which it does not move has a negligible derivative.
bool InputCheck::can_confirm_zero(double step, const Direction& direction) const {
  const double rounding = precision.rounding_error(function.largest_term, step);
  return function.is_finite() && is_negligible(rounding, direction[0].amount);
}

/// Bisects the outputs for one whose derivative is wrong. This takes backward passes, but no
/// evaluations of the function. It needs a linear pullback, and otherwise gives the steepest.
int64_t InputCheck::worst_output(const Trial& trial, double tolerance) const {
  const Derivatives& all = trial.derivatives;
  double analytic = trial.comparison.analytic;
  const int64_t steepest = std::ranges::max_element(all, {}, &Derivative::size) - all.begin();
  if (!std::isfinite(analytic) || !is_linear()) return steepest;
  Direction outputs;  // the cotangent, as a sparse vector
  for (const double weight : trial.cotangent) outputs.push_back({std::ssize(outputs), weight});
  const auto to_dense = [&](const Direction& part) {
    Values cotangent(all.size());
    for (const auto& [output, weight] : part) cotangent[output] = weight;
    return cotangent;
  };
  const auto changes = [&](Component c) { return all[c.element].kind != Derivative::flat; };
  return bisect(outputs, changes, [&](const Direction& first, const Direction& rest) {
    const Comparison front = compare(trial, to_dense(first), tolerance);
    const Comparison back(all, to_dense(rest), analytic - front.analytic, tolerance);
    const bool front_is_worse = front.gap * back.allowed_gap >= back.gap * front.allowed_gap;
    const bool in_front = front.fails() || (!back.fails() && front_is_worse);
    analytic = (in_front ? front : back).analytic;
    return in_front;
  });
}

/// One entry of the Jacobian or, for a direction of several elements, a weighted mean of entries.
Finding InputCheck::jacobian_entry(const Trial& trial, int64_t output) const {
  const Derivative& numeric = trial.derivatives[output];
  const double length = l1_norm(trial.direction);
  Finding entry = function.locate_output(output);
  entry.input = input;
  entry.index = unravel(trial.direction[0].element, x.shape);
  entry.analytic = compare(trial, function.one_hot(output), 0).analytic / length;
  entry.numeric = numeric.kind == Derivative::unknown ? not_a_number : numeric.midpoint() / length;
  entry.error = numeric.error / length;
  entry.left = numeric.left / length;
  entry.right = numeric.right / length;
  return entry;
}

void InputCheck::add_failure(const Trial& trial) {
  const double tolerance = precision.tolerance, length = l1_norm(trial.direction);
  const int64_t output = worst_output(trial, tolerance);
  Finding entry = jacobian_entry(trial, output);
  // A nonlinear pullback can be right for a one-hot cotangent. The report then shows the comparison
  // that did fail, divided by this output's weight.
  const Comparison alone(trial.derivatives, function.one_hot(output), entry.analytic * length,
                         tolerance);
  if (!alone.fails() && trial.cotangent[output] != 0) {
    entry.analytic = trial.comparison.analytic / trial.cotangent[output] / length;
    entry.numeric = trial.comparison.numeric / trial.cotangent[output] / length;
  }
  const int64_t element = trial.direction[0].element;
  const Comparison plain(trial.derivatives, function.cotangents[0], 0, tolerance);
  failures.push_back({entry, element, plain.numeric / length, plain.allowed_gap / length});
  if (!first_failure) first_failure = trial;
}

bool InputCheck::is_linear(Signs signs) const {
  Values cotangent = function.cotangents[0];
  for (double& weight : cotangent) weight = signs == Signs::positive ? std::abs(weight) : weight;
  const Values unscaled = function.gradient(cotangent, input);
  const double factor = signs == Signs::positive ? 2 : -2;
  for (double& weight : cotangent) weight *= factor;
  Values residual = function.gradient(cotangent, input);
  for (size_t i = 0; i < residual.size(); ++i) residual[i] -= factor * unscaled[i];
  return max_finite_abs(residual) <= precision.tolerance * max_finite_abs(unscaled);
}

// Samples the gradient at points very close by. At a tie, it jumps between them. Also, either every
// op passes on its own, or some samples fail as the point did, which at a lone kink they would not.
bool InputCheck::failures_may_be_ties() const {
  const auto is_finite = [](const Failure& f) { return std::isfinite(f.finding.analytic); };
  if (!std::ranges::all_of(failures, is_finite)) return false;
  const auto& [direction, derivatives, cotangent, comparison] = *first_failure;
  const int samples = is_large() ? 8 : 32;  // each costs an evaluation
  double low = infinity, high = -infinity;
  bool some_fail = false;
  for (int sample = 0; sample < samples; ++sample) {
    // In every other sample the failed element moves less, which puts it between its tied partners.
    const auto nearby = function.try_evaluate(function.shifted_inputs([&](int i, int64_t element) {
      const bool moves_less = sample % 2 == 0 && i == input && element == failures[0].element;
      const double sign = rng_.sign();
      return precision.tie_shift * sign * rng_.magnitude() * (moves_less ? 0.25 : 1);
    }));
    if (!nearby) continue;
    const double analytic = dot(direction, function.gradient(*nearby, cotangent, input));
    some_fail |= Comparison(derivatives, cotangent, analytic, precision.tolerance).fails();
    low = std::min(low, analytic);
    high = std::max(high, analytic);
  }
  const bool jumps = high - low > comparison.allowed_gap;
  const double outside = std::max(low - comparison.analytic, comparison.analytic - high);
  const bool is_near_samples = outside <= high - low + comparison.allowed_gap;
  return jumps && (culprit.all_ops_pass || (some_fail && is_near_samples));
}

}  // namespace pullback::check
