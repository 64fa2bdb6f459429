// Judges the derivatives by one element.
#include <numeric>

#include "autograd/check/input_check.h"

namespace pullback::check {
namespace {

/// An element counts as checked if a gradient that is off by a tenth, either way, would fail.
constexpr double coarsest_check = 1 / 11.0;
/// A slope that is known to this share of itself is good enough to choose between two ladders.
constexpr double well_known = 1e-2;

double power_of_two_below(double size) { return std::ldexp(1.0, std::ilogb(size)); }

double longest(const Direction& direction) {
  const auto size = [](Move move) { return std::abs(move.amount); };
  return size(std::ranges::max(direction, {}, size));
}

double length_of(const Direction& direction) {
  return std::accumulate(direction.begin(), direction.end(), 0.0,
                         [](double sum, Move move) { return sum + std::abs(move.amount); });
}

}  // namespace

Ladder Examiner::ladder(const Direction& direction, Ladder::Curve curve,
                        const Values* origin) const {
  const bool is_float64 = resolution.dtype == DType::float64;
  // An element that happens to be small may still need steps of an ordinary size.
  constexpr double furthest = 0x1p20;
  const double reach = std::max(1.0, x.typical) / longest(direction);
  const auto outputs = [this, &direction](double t) {
    const auto run = subject.run_at(input, x.values, direction, t);
    return run ? run->y : Values();
  };
  return {curve ? std::move(curve) : outputs,
          origin != nullptr ? *origin : subject.base.y,
          {resolution, subject.magnitude, std::clamp(reach, 1.0, furthest) * (is_float64 ? 0.5 : 2),
           is_float64 && direction.size() == 1}};
}

Verdict Examiner::judge(const Trial& trial, const Values& cotangent, double tolerance) const {
  return {trial.slopes, cotangent, along(trial.direction, subject.pull(cotangent, input)),
          tolerance};
}

/// A random cotangent under which every output is about equally uncertain, so that a large, noisy
/// or kinked output hides nothing about a small one.
Values Examiner::balanced(const Slopes& slopes) const {
  const auto doubt = [&](const Slope& slope) {
    return slope.error + (slope.high - slope.low) + resolution.goal * slope.size();
  };
  double least = infinity;
  for (const Slope& slope : slopes) {
    if (slope.kind != Slope::flat && doubt(slope) > 0) least = std::min(least, doubt(slope));
  }
  Values cotangent = subject.cotangents[0];
  for (size_t j = 0; j < slopes.size(); ++j) {
    if (slopes[j].kind == Slope::unknown) {
      cotangent[j] = 0;
    } else if (doubt(slopes[j]) > least) {
      cotangent[j] *= power_of_two_below(std::max(least / doubt(slopes[j]), resolution.lightest));
    }
  }
  return cotangent;
}

/// A slope of 0 has no tenth. It counts as checked if the error that could hide is tiny beside the
/// input's steepest slope, or no more than the rounding of a slope of 1.
bool Examiner::is_negligible(double allowance, double amount) const {
  constexpr double tiny_share = 1e-3, most_rounding = 1e-4;
  return allowance <=
         std::max(tiny_share * steepest_ * amount, std::min(resolution.tolerance, most_rounding) *
                                                       std::min(subject.magnitude, amount));
}

/// Whether outputs that stand still over a step do prove that their slopes are negligible.
bool Examiner::would_show(double step, const Direction& direction) const {
  const double hidden = resolution.hidden(subject.magnitude, step);
  return subject.is_finite() && is_negligible(hidden, direction[0].amount);
}

/// Most elements need just one central difference: close agreement with it is no accident.
bool Examiner::agrees_at_once(const Ladder::Rung& rung, const Direction& direction) const {
  constexpr double sharpest_curve = 256, widest_bend = 0.25;  // beyond these it may be a kink
  bool is_close = false;  // to the sum itself, in which terms may cancel
  for (const int which : {0, 1}) {
    const Values& cotangent = subject.cotangents[which];
    double rise = 0, size = 0, bend = 0;
    for (size_t j = 0; j < cotangent.size(); ++j) {
      const double term = cotangent[j] * (rung.up[j] - rung.down[j]) / 2;
      rise += term;
      size += std::abs(term);
      bend += std::abs(cotangent[j] * (rung.up[j] + rung.down[j]));
    }
    const double miss = std::abs(along(direction, gradients[which]) * rung.step - rise);
    const bool may_be_kink = !(bend <= std::min(widest_bend, sharpest_curve * rung.step) * size);
    if (may_be_kink || !std::isfinite(size) || !(miss <= resolution.tolerance * size)) return false;
    if (size == 0 && !would_show(rung.step, direction)) break;
    is_close |= miss <= resolution.tolerance * std::abs(rise);
  }
  return is_close;
}

Trial Examiner::worst_trial(const Slopes& slopes, const Direction& direction,
                            double tolerance) const {
  const Values first = balanced(slopes);
  const double analytic = along(direction, subject.pull(first, input));
  Trial worst{direction, slopes, first, {slopes, first, analytic, tolerance}};
  const auto consider = [&](const Values& cotangent, const Verdict& verdict) {
    if (!verdict.wrong() || worst.verdict.wrong()) return;
    worst.cotangent = cotangent;
    worst.verdict = verdict;
  };
  // A weight of 0 makes NaN of an infinite slope, which says nothing about the pullback.
  const bool steep = std::ranges::any_of(slopes, &Slope::is_steep);
  if (steep && !std::isfinite(worst.verdict.analytic)) worst.verdict.miss = 0;

  for (const int which : {0, 1}) {
    const Values& cotangent = subject.cotangents[which];
    consider(cotangent, {slopes, cotangent, along(direction, gradients[which]), tolerance});
  }
  if (direction.size() > 1 || steep) return worst;
  // No terms cancel under this one, so an error in proportion to the gradient shows in full.
  Values aligned = first;
  for (size_t j = 0; j < slopes.size(); ++j) aligned[j] = std::copysign(first[j], slopes[j].low);
  if (worst.verdict.within(tolerance)) consider(aligned, judge(worst, aligned, tolerance));
  // In a sum, the room between one kink's sides could hide a wrong value at another.
  int kinks_left = 8;
  for (size_t j = 0; j < slopes.size() && kinks_left > 0 && !worst.verdict.wrong(); ++j) {
    if (slopes[j].kind != Slope::kink) continue;
    --kinks_left;
    consider(subject.one_hot(j), judge(worst, subject.one_hot(j), tolerance));
  }
  return worst;
}

/// Refines the slopes until they confirm the gradient, or can get no better.
Trial Examiner::settle(const Direction& direction, std::optional<Ladder> begun) const {
  Ladder steps = begun ? std::move(*begun) : ladder(direction);
  std::optional<Trial> plausible;
  while (true) {
    Trial trial = worst_trial(steps.slopes(), direction, resolution.tolerance);
    const Verdict& verdict = trial.verdict;
    // If `f` rounds to float16 inside, a tiny step changes nothing and the slope reads 0. So slopes
    // that were smooth and agreed with the gradient stand against finer ones that are far off.
    if (plausible) {
      constexpr double far_off = 8;
      const Verdict& then = plausible->verdict;
      const Verdict now(trial.slopes, plausible->cotangent, then.numeric, resolution.tolerance);
      if (now.miss > now.allowance + far_off * then.error) return *plausible;
    }
    if (!verdict.wrong() && !trial.has_kink()) {
      if (verdict.within(resolution.tolerance)) return trial;
      if (verdict.within(well_known)) plausible = trial;
    }
    // Only a slope that has not shown itself yet could clear a gradient that is plainly too large.
    const bool may_hide =
        verdict.wrong() ? std::abs(verdict.analytic) > 2 * verdict.size : !verdict.within(1);
    if (!can_afford(Ladder::evaluations_to_refine) || !steps.refine(may_hide)) return trial;
  }
}

/// Whether an error in one element would have shown, where that element makes up `share` of the
/// direction. It also notes what the trial did reach.
bool Examiner::is_sharp(const Trial& trial, double share) {
  const Verdict usual(trial.slopes, subject.cotangents[0], 0, resolution.tolerance * share);
  if (usual.size == 0 && !subject.is_finite()) return false;
  const double amount = longest(trial.direction);
  measured |= usual.size > 0 || usual.error <= std::min(subject.magnitude, amount);
  return std::ranges::none_of(trial.slopes, &Slope::is_undefined) &&
         (is_negligible(usual.allowance, amount) ||
          trial.verdict.allowance < coarsest_check * share * trial.verdict.size);
}

void Examiner::check_element(int64_t element, bool thorough) {
  if (!std::isfinite(x.values[element]) || judged_.contains(element)) return;
  const Direction own{{element, power_of_two_below(x.scale(element))}};
  Ladder steps = ladder(own);
  const Ladder::Rung& quick = steps.rung(resolution.quick_rung);
  stepped |= count_finite(quick.up) + count_finite(quick.down) > 0;
  if (!thorough && agrees_at_once(quick, own)) {
    measured = true;
    if (!is_half(resolution.dtype)) return;  // whose rounding can match a gradient a tenth off
    const Trial trial = settle(own, std::move(steps));
    unchecked += trial.verdict.wrong() || !is_sharp(trial, 1) ? 1 : 0;
    return;
  }
  judged_.insert(element);
  // Where terms cancel, the gradient and the rises are both rounding, and need not agree.
  constexpr double roundings = 32;
  const double noise = roundings * resolution.epsilon * std::min(subject.magnitude, own[0].amount);
  const auto& [step, up, down] = steps.rung(resolution.first_rung);
  const auto is_noise = [&](double change) { return std::abs(change) < noise; };
  if (std::ranges::all_of(up, is_noise) && std::ranges::all_of(down, is_noise) &&
      is_noise(along(own, gradients[0])) && !is_half(resolution.dtype) && would_show(step, own)) {
    measured = true;
    return;
  }
  Trial trial = settle(own, std::move(steps));

  constexpr double tiny = 0x1p-20;  // an element this small need not be at the function's scale
  if (own[0].amount < tiny && !trial.verdict.within(well_known / 10)) {
    Trial wide = settle({{element, 1}});
    if (wide.verdict.within(well_known / 10)) trial = std::move(wide);
  }
  // Rounding errors can line up by chance and pass for a slope, but not on two ladders. So a near
  // miss is tried again, with steps that share no rung with the first.
  constexpr double other_steps = 23 / 32.0;
  const Verdict& verdict = trial.verdict;
  const bool is_near =
      verdict.miss < std::max(verdict.allowance / well_known, verdict.size * well_known);
  if (verdict.wrong() && is_near && can_afford(Ladder::usual_evaluations)) {
    trial = settle({{element, trial.direction[0].amount * other_steps}});
  }
  if (!is_sharp(trial, 1) && !trial.verdict.wrong()) ++unchecked;
  if (trial.verdict.wrong()) return add_fault(trial);
  const auto gap = [](const Slope& s) {
    return s.has_sides() && !s.is_undefined() ? s.high - s.low : -1;
  };
  const auto widest = std::ranges::max_element(trial.slopes, {}, gap);
  if (gap(*widest) >= 0) kinks.push_back(finding(trial, widest - trial.slopes.begin()));
}

/// Halves the outputs until one is left. This takes pullbacks, but no evaluation of the function.
int64_t Examiner::worst_output(const Trial& trial, double tolerance) const {
  const Slopes& slopes = trial.slopes;
  double analytic = trial.verdict.analytic;
  const int64_t steepest = std::ranges::max_element(slopes, {}, &Slope::size) - slopes.begin();
  if (!std::isfinite(analytic) || !is_linear()) return steepest;
  Direction outputs;
  for (const double weight : trial.cotangent) outputs.push_back({std::ssize(outputs), weight});
  const auto cotangent_of = [&](const Direction& some) {
    Values cotangent(slopes.size());
    for (const auto& [output, weight] : some) cotangent[output] = weight;
    return cotangent;
  };
  const auto moves = [&](Move output) { return slopes[output.element].kind != Slope::flat; };
  return bisect(outputs, moves, [&](const Direction& first, const Direction& rest) {
    const Verdict front = judge(trial, cotangent_of(first), tolerance);
    const Verdict back(slopes, cotangent_of(rest), analytic - front.analytic, tolerance);
    const bool is_nearer = front.miss * back.allowance >= back.miss * front.allowance;
    const bool in_front = front.wrong() || (!back.wrong() && is_nearer);
    analytic = (in_front ? front : back).analytic;
    return in_front;
  });
}

/// One entry of the Jacobian or, along several elements, their mean.
Finding Examiner::finding(const Trial& trial, int64_t output) const {
  const Slope& slope = trial.slopes[output];
  const double length = length_of(trial.direction);
  Finding found = subject.locate(output);
  found.input = input;
  found.index = unravel(trial.direction[0].element, x.shape);
  found.analytic = judge(trial, subject.one_hot(output), 0).analytic / length;
  found.numeric = slope.kind == Slope::unknown ? not_a_number : slope.middle() / length;
  found.error = slope.error / length;
  found.left = slope.left / length;
  found.right = slope.right / length;
  return found;
}

void Examiner::add_fault(const Trial& trial) {
  const double tolerance = resolution.tolerance, length = length_of(trial.direction);
  const int64_t output = worst_output(trial, tolerance);
  Finding found = finding(trial, output);
  // An entry of the Jacobian means most to a reader. Where that is right on its own, the whole
  // cotangent's result is shown, in proportion.
  const Verdict entry(trial.slopes, subject.one_hot(output), found.analytic * length, tolerance);
  if (!entry.wrong() && trial.cotangent[output] != 0) {
    found.analytic = trial.verdict.analytic / trial.cotangent[output] / length;
    found.numeric = trial.verdict.numeric / trial.cotangent[output] / length;
  }
  const int64_t element = trial.direction[0].element;
  const Verdict usual(trial.slopes, subject.cotangents[0], 0, tolerance);
  faults.push_back({found, element, usual.numeric / length, usual.allowance / length});
  if (!first_fault) first_fault = trial;
}

bool Examiner::is_linear(bool if_positive) const {
  Values cotangent = subject.cotangents[0];
  for (double& u : cotangent) u = if_positive ? std::abs(u) : u;
  const Values once = subject.pull(cotangent, input);
  const double factor = if_positive ? 2 : -2;
  for (double& u : cotangent) u *= factor;
  Values gap = subject.pull(cotangent, input);
  for (size_t i = 0; i < gap.size(); ++i) gap[i] -= factor * once[i];
  return largest(gap) <= resolution.tolerance * largest(once);
}

// The pullback must jump a hair away from the point. Then it is cleared if every recorded step is
// right, or if the gradients there fail the same test, which at a lone kink they would not.
bool Examiner::faults_may_be_ties() const {
  const auto is_finite = [](const Fault& fault) { return std::isfinite(fault.finding.analytic); };
  if (!std::ranges::all_of(faults, is_finite)) return false;
  const auto& [direction, slopes, cotangent, verdict] = *first_fault;
  constexpr int most_draws = 32, fewest_draws = 8;
  double low = infinity, high = -infinity;
  bool some_fail = false;
  for (int draw = 0; draw < (is_large() ? fewest_draws : most_draws); ++draw) {
    // Every other time the element moves less than the rest, which puts it amid a tie.
    const auto run = subject.try_run(subject.nudged([&](int i, int64_t element) {
      const bool lags = draw % 2 == 0 && i == input && element == faults[0].element;
      return resolution.hair * dice_.sign() * dice_.size() * (lags ? 0.25 : 1);
    }));
    if (!run) continue;
    const double nearby = along(direction, subject.pull(*run, cotangent, input));
    some_fail |= Verdict(slopes, cotangent, nearby, resolution.tolerance).wrong();
    low = std::min(low, nearby);
    high = std::max(high, nearby);
  }
  const double beyond = std::max(low - verdict.analytic, verdict.analytic - high);
  const bool jumps = high - low > verdict.allowance;
  return jumps && (blame.all_are_right || (some_fail && beyond <= high - low + verdict.allowance));
}

}  // namespace pullback::check
