// Finds the recorded step at fault.
//
// As the input moves, so does every value on the tape. For a right step, its cotangent times the
// motion of its output equals its gradients times the motions of its inputs. That holds whatever
// the other steps do, and it needs no way to run a step on its own.
#include <unordered_map>
#include <utility>

#include "autograd/check/input_check.h"

namespace pullback::check {
namespace {

/// With more than this many, the ladder would take too much memory, and no step is named.
constexpr size_t most_moving_elements = 1 << 20;

/// The recorded steps of one run.
struct Trace : Observer {
  struct Step {
    std::string name, place;
    std::vector<Tensor> values;   // the output, then the inputs
    std::vector<Tensor> weights;  // the cotangent, then the gradients
  };

  void computed(std::string_view name, Tensors inputs, const Tensor& output) override {
    const Node* node = output.node().get();
    if (node == nullptr || sweeping) return;
    const Node* inside = step_being_pulled();
    std::string place = inside == nullptr ? "" : text(", in the pullback of ", inside->name);
    if (place.empty() && node->call != nullptr && node->call != name) {
      place = text(", part of ", node->call);
    }
    positions[node] = steps.size();
    steps.push_back({std::string(name), place, {output}, {}});
    steps.back().values.insert(steps.back().values.end(), inputs.begin(), inputs.end());
  }
  void pulled(const Node& node, const Tensor& cotangent, Tensors gradients) override {
    if (!sweeping || !positions.contains(&node)) return;
    std::vector<Tensor>& weights = steps[positions[&node]].weights;
    weights = {cotangent};
    weights.insert(weights.end(), gradients.begin(), gradients.end());
  }

  std::vector<Step> steps;
  std::unordered_map<const Node*, size_t> positions;
  bool sweeping = false;
};
using Steps = std::vector<Trace::Step>;

/// One element of a step's values that moves with the input.
struct Term {
  size_t step, slot, element;
};

bool are_alike(const Steps& a, const Steps& b) {
  return std::ranges::equal(a, b, [](const Trace::Step& x, const Trace::Step& y) {
    const auto size = [](const Tensor& value) { return value ? value.size() : 0; };
    return x.name == y.name && std::ranges::equal(x.values, y.values, {}, size, size);
  });
}

std::vector<Term> moving_terms(const Steps& steps, const Steps& up, const Steps& down) {
  std::vector<Term> terms;
  for (size_t step = 0; step < steps.size(); ++step) {
    for (size_t slot = 0; slot < steps[step].weights.size(); ++slot) {
      const Tensor& value = steps[step].values[slot];
      if (!value || !is_float(value.dtype())) continue;
      const Values here = to_host(value), above = to_host(up[step].values[slot]);
      const Values below = to_host(down[step].values[slot]);
      for (size_t i = 0; i < here.size(); ++i) {
        const bool moves = here[i] != above[i] || here[i] != below[i];
        if (moves && std::isfinite(here[i])) terms.push_back({step, slot, i});
      }
      if (terms.size() > most_moving_elements) return {};
    }
  }
  return terms;
}

/// The terms' values, or their weights.
Values gather(const std::vector<Term>& terms, const Steps& steps,
              std::vector<Tensor> Trace::Step::*list) {
  Values all, host;
  const Tensor* last = nullptr;
  for (const Term& term : terms) {
    const Tensor& tensor = (steps[term.step].*list)[term.slot];
    if (std::exchange(last, &tensor) != &tensor && tensor) host = to_host(tensor);
    all.push_back(tensor ? host[term.element] : 0);
  }
  return all;
}

/// One step's two sides of the equation, as the terms of a sum that should be zero.
struct Balance {
  Slopes slopes;
  Values weights;
  bool takes_finite = true, gives_finite = true;
  std::set<size_t> moving_inputs;
};

std::string accusation(const Steps& steps, size_t position, const Balance& balance) {
  const Trace::Step& step = steps[position];
  const auto is_op = [](const Trace::Step& other) { return other.name != "input"; };
  const std::string which =
      text(step.name, " (step ", std::count_if(steps.begin(), steps.begin() + position + 1, is_op),
           " of ", std::ranges::count_if(steps, is_op), step.place, ")");
  if (!balance.gives_finite) {
    return text("The pullback of ", which, " turns a finite cotangent into NaN or inf.");
  }
  std::string argument;
  for (const size_t i : balance.moving_inputs) {
    argument = text(", in the gradient of its argument ", i);
    if (step.values[i + 1].requires_grad()) continue;
    return text("Argument ", i, " of ", which, " depends on this input, but is a constant on the ",
                "tape. Look for a detach, a no_grad or a trip through plain numbers before it.");
  }
  const bool is_clear = balance.moving_inputs.size() == 1 && step.values.size() > 2;
  return text("The pullback of ", which, " is at fault", is_clear ? argument : "", ".");
}

}  // namespace

Blame Examiner::find_blame(const Trial& trial) const {
  // The steps of a run at t, if they are those of `like`.
  const auto trace_at = [&](double t, const Steps* like) {
    Trace trace;
    const auto run = subject.run_at(input, x.values, trial.direction, t);
    trace.sweeping = true;
    if (run && t == 0) subject.pull(*run, trial.cotangent, input);
    const bool fits = run && (like == nullptr || are_alike(*like, trace.steps));
    return fits ? std::optional(std::move(trace.steps)) : std::nullopt;
  };
  const Steps steps = trace_at(0, nullptr).value_or(Steps());
  const double t = resolution.nudge / 4;
  const std::vector<Term> terms = moving_terms(steps, trace_at(t, &steps).value_or(steps),
                                               trace_at(-t, &steps).value_or(steps));
  if (terms.empty()) return {};

  const Values origin = gather(terms, steps, &Trace::Step::values);
  const auto curve = [&](double at) {
    const std::optional<Steps> moved = trace_at(at, &steps);
    return moved ? gather(terms, *moved, &Trace::Step::values) : Values();
  };
  Ladder motions = ladder(trial.direction, curve, &origin);
  while (can_afford(Ladder::usual_evaluations / 2) && motions.refine()) {
  }
  const Values weights = gather(terms, steps, &Trace::Step::weights);
  std::map<size_t, Balance> balances;
  for (size_t k = 0; k < terms.size(); ++k) {
    Balance& balance = balances[terms[k].step];
    const bool is_output = terms[k].slot == 0;
    balance.slopes.push_back(motions.slopes()[k]);
    balance.weights.push_back(is_output ? weights[k] : -weights[k]);
    (is_output ? balance.takes_finite : balance.gives_finite) &= std::isfinite(weights[k]);
    if (!is_output) balance.moving_inputs.insert(terms[k].slot - 1);
  }

  Blame found{.all_are_right = true};
  double worst = 0;
  for (const auto& [position, balance] : balances) {
    const Verdict verdict(balance.slopes, balance.weights, 0, resolution.tolerance / 4);
    const double miss = !balance.gives_finite ? infinity : verdict.wrong() ? verdict.miss : 0;
    if (!balance.takes_finite || !(miss > worst)) continue;
    worst = miss;
    found = {steps[position].name, accusation(steps, position, balance)};
  }
  return found;
}

}  // namespace pullback::check
