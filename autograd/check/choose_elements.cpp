// Chooses the elements to check. In a small input that is all of them. In a large one, it compares
// derivatives along random directions and bisects a direction that fails. That only gives a
// suspect: the check of that element alone decides.
#include "autograd/check/input_check.h"

namespace pullback::check {
namespace {

/// Checking every element costs two evaluations or more for each. An input is small enough for that
/// up to `max_elements`, unless the Jacobian is too large and it has more than `always_small`.
constexpr int64_t max_elements = 2048, max_jacobian_entries = 1 << 23, always_small = 64;
/// A large input is promised under 200 evaluations. The rest are for `failures_may_be_ties`.
constexpr int64_t search_budget = 160, culprit_budget = 20;
constexpr int typical_cost = FiniteDifferences::typical_cost;

/// Bisects for the element that contributes most to `total`, where `measure(part)` is what a part
/// of the direction contributes. An output often depends on few elements, so the first cut is
/// between the zeros and the rest of its row of the Jacobian.
template <class Measure>
int64_t find_main_contributor(const Direction& direction, const Values& jacobian_row, double total,
                              const Measure& measure) {
  const auto affects_output = [&](Component c) { return jacobian_row[c.element] != 0; };
  return bisect(direction, affects_output, [&](const Direction& front, const Direction&) {
    const double front_total = measure(front);
    const bool in_front = !(std::abs(front_total) < std::abs(total - front_total));
    total = in_front ? front_total : total - front_total;
    return in_front;
  });
}

}  // namespace

InputCheck::InputCheck(const FunctionUnderTest& function, int input, Rng& rng, AtKink at_kink)
    : function(function),
      input(input),
      x(function.base.inputs[input]),
      gradients{function.gradient(function.cotangents[0], input),
                function.gradient(function.cotangents[1], input)},
      precision(Precision::of(DType::float64)),
      rng_(rng),
      max_gradient_(max_finite_abs(gradients[0])) {
  const int64_t count = std::ssize(x.values), outputs = std::ssize(function.base.y);
  if (count == 0 || outputs == 0) return;
  precision = Precision::of(function.narrowest_dtype(
      input, x.values, random_direction(Scaling::relative, Signs::positive)));
  unchecked = count - count_finite(x.values);

  if (count <= max_elements && (count <= always_small || count * outputs <= max_jacobian_entries)) {
    for (int64_t i = 0; i < count; ++i) check_element(i);
    // The quick test can miss an output that is tiny beside the others, or that its step did not
    // move. One direction with the full method covers those.
    if (failures.empty()) {
      check_direction(random_direction(Scaling::relative, Signs::random), AtKink::go_on);
    }
    if (failures.empty() && unchecked > 0) check_average();
  } else {
    search_large_input(at_kink);
  }
  if (first_failure) culprit = find_culprit(*first_failure);
}

void InputCheck::search_large_input(AtKink at_kink) {
  const int64_t count = std::ssize(x.values);
  evaluation_limit_ = function.evaluations + search_budget;
  // Directions leave out the elements whose gradient is not finite. The budget covers only a few.
  constexpr int64_t max_not_finite = 2;
  int64_t not_finite = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (!std::isfinite(x.values[i]) || std::isfinite(gradients[0][i])) continue;
    if (++not_finite <= max_not_finite) check_element(i);
  }
  unchecked += std::max<int64_t>(not_finite - max_not_finite, 0);

  const auto goes_on = [&] { return at_kink == AtKink::go_on || kinks.empty(); };
  covered_all = check_direction(random_direction(Scaling::relative, Signs::positive), at_kink);
  if (failures.empty() && goes_on()) {
    covered_all &= check_direction(random_direction(Scaling::uniform, Signs::random), at_kink);
  }
  // Both ends, where a wrong loop bound shows, and two elements at random are checked alone.
  for (const int64_t i :
       {int64_t{0}, count - 1, rng_.index_below(count), rng_.index_below(count)}) {
    if (goes_on() && can_afford(typical_cost)) check_element(i);
  }
  if (failures.empty() && goes_on() && !(covered_all && has_conclusive_direction_)) {
    unchecked = count;
    check_average();
  }
  covered_all &= not_finite <= max_not_finite && goes_on();
  evaluation_limit_ += culprit_budget;
}

/// A relative direction moves each element in proportion to its size, so short steps do not cross
/// zero. A uniform one moves all about equally, so errors at small elements show too.
Direction InputCheck::random_direction(Scaling scaling, Signs signs) {
  Direction direction;
  for (int64_t i = 0; i < std::ssize(x.values); ++i) {
    if (!std::isfinite(x.values[i]) || !std::isfinite(gradients[0][i])) continue;
    const double sign = signs == Signs::random ? rng_.sign() : 1;
    const double scale = scaling == Scaling::relative ? x.scale(i) : x.median;
    direction.push_back({i, sign * scale * rng_.magnitude()});
  }
  return direction;
}

/// While the directional derivative is wrong, finds the element responsible, checks it alone and
/// drops it from the direction. Tells whether the rest of the direction passed in the end.
bool InputCheck::check_direction(Direction direction, AtKink at_kink) {
  // One element's error is a small part of the sum, and the usual tolerance would hide it.
  const double tolerance = 4 * precision.epsilon;
  constexpr size_t max_levels = 11;  // the first five and three refinements, to spare the budget
  while (true) {
    std::erase_if(direction, [&](Component c) { return thoroughly_checked_.contains(c.element); });
    if (direction.empty()) return true;
    if (!can_afford(typical_cost)) return false;
    FiniteDifferences differences = differences_along(direction);
    while (differences.levels().size() < max_levels && can_afford(typical_cost)) {
      if (!differences.refine()) break;
    }
    const Trial trial = try_cotangents(differences.derivatives(), direction, tolerance);
    if (!trial.comparison.fails()) {
      // Each of n terms with random signs is about 1 / sqrt(n) of their sum.
      has_conclusive_direction_ |= is_conclusive(trial, 1 / std::sqrt(direction.size()));
      const Derivatives& all = trial.derivatives;
      const auto kink = std::ranges::find(all, Derivative::kink, &Derivative::kind);
      if (at_kink == AtKink::stop && kink != all.end() && can_afford(search_budget / 2)) {
        check_element(find_kink(direction, kink - all.begin()), Effort::thorough);
      }
      return true;
    }
    const size_t failures_before = failures.size();
    const int64_t output = worst_output(trial, tolerance);
    check_element(find_wrong_element(differences, trial, output), Effort::thorough);
    if (failures.size() == failures_before) return false;
  }
}

/// The element that contributes most to the error in one output's directional derivative.
int64_t InputCheck::find_wrong_element(const FiniteDifferences& whole, const Trial& trial,
                                       int64_t output) const {
  const Derivative& numeric = trial.derivatives[output];
  const auto quotient = [&](const FiniteDifferences::Level& level) {
    const double right = level.up[output] / level.step, left = -level.down[output] / level.step;
    if (std::isfinite(numeric.left) == std::isfinite(numeric.right)) return (left + right) / 2;
    return std::isfinite(numeric.left) ? left : right;
  };
  // Each part is measured with one step: the one that was most accurate for the whole direction.
  const auto level_error = [&](const auto& entry) {
    return std::fmin(std::abs(quotient(entry.second) - numeric.midpoint()), infinity);  // not NaN
  };
  const int best_level = std::ranges::min_element(whole.levels(), {}, level_error)->first;
  const Values row = function.gradient(function.one_hot(output), input);
  const double total_error = dot(trial.direction, row) - numeric.midpoint();
  return find_main_contributor(trial.direction, row, total_error, [&](const Direction& part) {
    if (!can_afford(typical_cost / 2)) return 0.0;
    return dot(part, row) - quotient(differences_along(part).level(best_level));
  });
}

/// The element that contributes most to one output's second difference, which is large at a kink.
int64_t InputCheck::find_kink(const Direction& direction, int64_t output) const {
  const auto second_difference = [&](const Direction& part) {
    const FiniteDifferences::Level level = differences_along(part).level(precision.single_level);
    return level.up[output] + level.down[output];
  };
  return find_main_contributor(direction, function.gradient(function.one_hot(output), input),
                               second_difference(direction), second_difference);
}

/// Looks for an error that all the elements share. In a long sum, the effect of each element can be
/// lost in rounding error while that of all together is not.
void InputCheck::check_average() {
  Direction direction = random_direction(Scaling::uniform, Signs::random);
  if (direction.size() < 2 || !can_afford(typical_cost / 2)) return;
  // Every element moves uphill, so that their errors add up instead of cancelling.
  for (auto& [element, amount] : direction) amount = std::copysign(amount, gradients[0][element]);
  const Trial trial = run_trial(direction);
  constexpr double margin = 4;  // because no second trial confirms this failure
  const Comparison& result = trial.comparison;
  if (is_conclusive(trial) && !trial.has_kink() && result.gap > margin * result.allowed_gap) {
    add_failure(trial);
    covered_all = false;
  }
}

}  // namespace pullback::check
