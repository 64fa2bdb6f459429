// Chooses the elements to judge: all of a small input, and in a large one those that random
// directions lead to. A direction only points at a suspect; its own ladder decides.
#include "autograd/check/input_check.h"

namespace pullback::check {
namespace {

/// An input is small up to this many elements, and this many entries of its Jacobian.
constexpr int64_t most_elements = 2048, most_entries = 1 << 23;
/// Of a large input's 200 evaluations. The rest are for `faults_may_be_ties`.
constexpr int64_t search_evaluations = 160, blame_evaluations = 20;

/// The element with most of `total`, which `measure` finds in a part of the direction. An output
/// most often depends on few elements, which its `row` of the Jacobian names.
template <class Measure>
int64_t find_share(const Direction& direction, const Values& row, double total,
                   const Measure& measure) {
  const auto is_named = [&](Move move) { return row[move.element] != 0; };
  return bisect(direction, is_named, [&](const Direction& front, const Direction&) {
    const double share = measure(front);
    const bool in_front = !(std::abs(share) < std::abs(total - share));
    total = in_front ? share : total - share;
    return in_front;
  });
}

}  // namespace

Examiner::Examiner(const Subject& subject, int input, Dice& dice, bool stop_at_kink)
    : subject(subject),
      input(input),
      x(subject.base.xs[input]),
      gradients{subject.pull(subject.cotangents[0], input),
                subject.pull(subject.cotangents[1], input)},
      resolution(Resolution::of(DType::float64)),
      dice_(dice),
      steepest_(largest(gradients[0])) {
  const int64_t count = std::ssize(x.values), outputs = std::ssize(subject.base.y);
  if (count == 0 || outputs == 0) return;
  resolution = Resolution::of(subject.narrowest(input, x.values, random_direction(true, false)));
  unchecked = count - count_finite(x.values);

  constexpr int64_t always_small = 64;
  if (count <= most_elements && (count <= always_small || count * outputs <= most_entries)) {
    for (int64_t i = 0; i < count; ++i) check_element(i);
    // One difference says little about an output that is far smaller than its neighbours, or one
    // that swallowed the step.
    if (faults.empty()) follow(random_direction(true, true));
    if (faults.empty() && unchecked > 0) check_as_a_whole();
  } else {
    search_large(stop_at_kink);
  }
  if (first_fault) blame = find_blame(*first_fault);
}

void Examiner::search_large(bool stop_at_kink) {
  const int64_t count = std::ssize(x.values);
  limit_ = subject.evaluations + search_evaluations;
  int64_t not_finite = 0;  // gradients, of which the first two are judged
  for (int64_t i = 0; i < count; ++i) {
    if (!std::isfinite(x.values[i]) || std::isfinite(gradients[0][i])) continue;
    not_finite++ < 2 ? check_element(i) : void(++unchecked);
  }
  const auto goes_on = [&] { return !stop_at_kink || kinks.empty(); };
  complete = follow(random_direction(true, false), stop_at_kink);
  if (faults.empty() && goes_on()) complete &= follow(random_direction(false, true), stop_at_kink);
  for (const int64_t i : {int64_t{0}, count - 1, dice_.below(count), dice_.below(count)}) {
    if (goes_on() && can_afford(Ladder::usual_evaluations)) check_element(i);
  }
  if (faults.empty() && goes_on() && !(complete && has_sharp_direction_)) {
    unchecked = count;
    check_as_a_whole();
  }
  complete &= not_finite <= 2 && goes_on();
  limit_ += blame_evaluations;
}

/// A relative direction moves each element in proportion to its size, and so never across zero. The
/// other kind moves all alike, and so gives small elements their say.
Direction Examiner::random_direction(bool relative, bool with_signs) {
  Direction direction;
  for (int64_t i = 0; i < std::ssize(x.values); ++i) {
    if (!std::isfinite(x.values[i]) || !std::isfinite(gradients[0][i])) continue;
    const double sign = with_signs ? dice_.sign() : 1;
    direction.push_back({i, sign * (relative ? x.scale(i) : x.typical) * dice_.size()});
  }
  return direction;
}

/// The element whose analytic derivative departs most from the slope of one output.
int64_t Examiner::narrow(const Ladder& whole, const Trial& trial, int64_t output) const {
  const Slope& slope = trial.slopes[output];
  const auto difference = [&](const Ladder::Rung& rung) {
    const double right = rung.up[output] / rung.step, left = -rung.down[output] / rung.step;
    if (std::isfinite(slope.left) == std::isfinite(slope.right)) return (left + right) / 2;
    return std::isfinite(slope.left) ? left : right;
  };
  // The step that is best for the whole direction will do for its parts.
  const int best = std::ranges::min_element(whole.rungs(), {}, [&](const auto& rung) {
                     return std::fmin(std::abs(difference(rung.second) - slope.middle()), infinity);
                   })->first;
  const Values row = subject.pull(subject.one_hot(output), input);
  const double total = along(trial.direction, row) - slope.middle();
  return find_share(trial.direction, row, total, [&](const Direction& part) {
    if (!can_afford(Ladder::usual_evaluations / 2)) return 0.0;
    return along(part, row) - difference(ladder(part).rung(best));
  });
}

int64_t Examiner::find_kink(const Direction& direction, int64_t output) const {
  const auto bend = [&](const Direction& part) {
    const Ladder::Rung rung = ladder(part).rung(resolution.quick_rung);
    return rung.up[output] + rung.down[output];
  };
  return find_share(direction, subject.pull(subject.one_hot(output), input), bend(direction), bend);
}

/// Judges the direction's suspects in turn, and tells whether the rest of it then agrees.
bool Examiner::follow(Direction direction, bool wants_kink) {
  // A single element's error is a small part of the whole, so little is put down to rounding here.
  const double tolerance = 4 * resolution.epsilon;
  constexpr size_t most_rungs = 11;
  while (true) {
    std::erase_if(direction, [&](Move move) { return judged_.contains(move.element); });
    if (direction.empty()) return true;
    if (!can_afford(Ladder::usual_evaluations)) return false;
    Ladder steps = ladder(direction);
    while (steps.rungs().size() < most_rungs && can_afford(Ladder::usual_evaluations) &&
           steps.refine()) {
    }
    const Trial trial = worst_trial(steps.slopes(), direction, tolerance);
    if (!trial.verdict.wrong()) {
      has_sharp_direction_ |= is_sharp(trial, 1 / std::sqrt(direction.size()));
      const auto kink = std::ranges::find(trial.slopes, Slope::kink, &Slope::kind);
      if (wants_kink && kink != trial.slopes.end() && can_afford(search_evaluations / 2)) {
        check_element(find_kink(direction, kink - trial.slopes.begin()), true);
      }
      return true;
    }
    const size_t known = faults.size();
    check_element(narrow(steps, trial, worst_output(trial, tolerance)), true);
    if (faults.size() == known) return false;
  }
}

/// In a long, noisy sum each element's slope is lost in rounding, but all together are not.
void Examiner::check_as_a_whole() {
  Direction direction = random_direction(false, true);
  if (direction.size() < 2 || !can_afford(Ladder::usual_evaluations / 2)) return;
  // Uphill for every element, so that an error which they share adds up.
  for (auto& [element, amount] : direction) amount = std::copysign(amount, gradients[0][element]);
  const Trial trial = settle(direction);
  constexpr double clear_miss = 4;  // allowances, since no second ladder confirms this one
  const Verdict& verdict = trial.verdict;
  if (is_sharp(trial, 1) && !trial.has_kink() && verdict.miss > clear_miss * verdict.allowance) {
    add_fault(trial);
    complete = false;
  }
}

}  // namespace pullback::check
