// Finds the op whose pullback is wrong.
//
// As the input moves along a direction, every value on the tape changes at a rate that finite
// differences can measure. By the chain rule, an op with a right pullback satisfies
//   cotangent . d(output)/dt - sum over its inputs of gradient . d(input)/dt = 0
// whatever the other ops do. So no op has to run alone: the one with the largest residual is named.
#include <unordered_map>
#include <utility>

#include "autograd/check/input_check.h"

namespace pullback::check {
namespace {

/// With more elements that change, their differences would take too much memory. No op is named.
constexpr size_t max_terms = 1 << 20;

struct TracedOp {
  std::string name;
  std::string context;          // such as ", part of softmax"
  std::vector<Tensor> values;   // the output, then the inputs
  std::vector<Tensor> weights;  // the cotangent, then the gradients
};
using Trace = std::vector<TracedOp>;

/// Collects the recorded ops of one evaluation, and then what a backward pass gives them.
struct Tracer : Observer {
  void computed(std::string_view name, Tensors inputs, const Tensor& output) override {
    const Node* node = output.node().get();
    if (node == nullptr || in_backward_pass) return;
    const Node* outer = step_being_pulled();
    std::string context = outer == nullptr ? "" : text(", in the pullback of ", outer->name);
    if (context.empty() && node->call != nullptr && node->call != name) {
      context = text(", part of ", node->call);
    }
    positions[node] = ops.size();
    ops.push_back({std::string(name), context, {output}, {}});
    ops.back().values.insert(ops.back().values.end(), inputs.begin(), inputs.end());
  }
  void pulled(const Node& node, const Tensor& cotangent, Tensors gradients) override {
    if (!in_backward_pass || !positions.contains(&node)) return;
    std::vector<Tensor>& weights = ops[positions[&node]].weights;
    weights = {cotangent};
    weights.insert(weights.end(), gradients.begin(), gradients.end());
  }

  Trace ops;
  std::unordered_map<const Node*, size_t> positions;
  bool in_backward_pass = false;
};

/// One term of a residual, which comes from trace[op].values[slot][element].
struct Term {
  size_t op, slot, element;
};

bool have_same_ops(const Trace& a, const Trace& b) {
  return std::ranges::equal(a, b, [](const TracedOp& x, const TracedOp& y) {
    const auto size = [](const Tensor& value) { return value ? value.size() : 0; };
    return x.name == y.name && std::ranges::equal(x.values, y.values, {}, size, size);
  });
}

/// The finite elements that change when the input moves up or down.
std::vector<Term> changing_terms(const Trace& trace, const Trace& up, const Trace& down) {
  std::vector<Term> terms;
  for (size_t op = 0; op < trace.size(); ++op) {
    for (size_t slot = 0; slot < trace[op].weights.size(); ++slot) {
      const Tensor& value = trace[op].values[slot];
      if (!value || !is_float(value.dtype())) continue;
      const Values here = to_host(value), above = to_host(up[op].values[slot]);
      const Values below = to_host(down[op].values[slot]);
      for (size_t i = 0; i < here.size(); ++i) {
        const bool changes = here[i] != above[i] || here[i] != below[i];
        if (changes && std::isfinite(here[i])) terms.push_back({op, slot, i});
      }
      if (terms.size() > max_terms) return {};
    }
  }
  return terms;
}

/// The terms' values or their weights, as `member` selects. A missing gradient counts as 0.
Values gather(const std::vector<Term>& terms, const Trace& trace,
              std::vector<Tensor> TracedOp::*member) {
  Values all, host;
  const Tensor* last = nullptr;
  for (const Term& term : terms) {
    const Tensor& tensor = (trace[term.op].*member)[term.slot];
    if (std::exchange(last, &tensor) != &tensor && tensor) host = to_host(tensor);
    all.push_back(tensor ? host[term.element] : 0);
  }
  return all;
}

/// One op's residual, sum(weights * rates).
struct Residual {
  Derivatives rates;
  Values weights;
  bool finite_cotangent = true, finite_gradients = true;
  std::set<size_t> changing_inputs;
};

std::string culprit_message(const Trace& trace, size_t position, const Residual& residual) {
  const TracedOp& op = trace[position];
  const auto is_op = [](const TracedOp& other) { return other.name != "input"; };
  const std::string which =
      text(op.name, " (step ", std::count_if(trace.begin(), trace.begin() + position + 1, is_op),
           " of ", std::ranges::count_if(trace, is_op), op.context, ")");
  if (!residual.finite_gradients) {
    return text("The pullback of ", which, " turns a finite cotangent into NaN or inf.");
  }
  std::string argument;
  for (const size_t i : residual.changing_inputs) {
    argument = text(", in the gradient of its argument ", i);
    if (op.values[i + 1].requires_grad()) continue;
    return text("Argument ", i, " of ", which, " depends on this input, but is a constant on the ",
                "tape. Look for a detach, a no_grad or a trip through plain numbers before it.");
  }
  const bool is_one_of_several = residual.changing_inputs.size() == 1 && op.values.size() > 2;
  return text("The pullback of ", which, " is at fault", is_one_of_several ? argument : "", ".");
}

}  // namespace

Culprit InputCheck::find_culprit(const Trial& trial) const {
  // Gives nothing if the function fails at t, or takes another branch than in `expected`.
  const auto trace_at = [&](double t, const Trace* expected) {
    Tracer tracer;
    const auto evaluation = function.try_evaluate(input, x.values, trial.direction, t);
    tracer.in_backward_pass = true;
    if (evaluation && t == 0) function.gradient(*evaluation, trial.cotangent, input);
    const bool fits = evaluation && (expected == nullptr || have_same_ops(*expected, tracer.ops));
    return fits ? std::optional(std::move(tracer.ops)) : std::nullopt;
  };
  const Trace trace = trace_at(0, nullptr).value_or(Trace());
  const double step = precision.kink_shift / 4;  // small, but far above rounding error
  const std::vector<Term> terms = changing_terms(trace, trace_at(step, &trace).value_or(trace),
                                                 trace_at(-step, &trace).value_or(trace));
  if (terms.empty()) return {};

  const Values origin = gather(terms, trace, &TracedOp::values);
  const auto values_at = [&](double t) {
    const std::optional<Trace> moved = trace_at(t, &trace);
    return moved ? gather(terms, *moved, &TracedOp::values) : Values();
  };
  FiniteDifferences differences = differences_along(trial.direction, values_at, &origin);
  while (can_afford(FiniteDifferences::typical_cost / 2) && differences.refine()) {
  }
  const Values weights = gather(terms, trace, &TracedOp::weights);
  std::map<size_t, Residual> residuals;
  for (size_t k = 0; k < terms.size(); ++k) {
    Residual& residual = residuals[terms[k].op];
    const bool is_output = terms[k].slot == 0;
    residual.rates.push_back(differences.derivatives()[k]);
    residual.weights.push_back(is_output ? weights[k] : -weights[k]);
    (is_output ? residual.finite_cotangent : residual.finite_gradients) &=
        std::isfinite(weights[k]);
    if (!is_output) residual.changing_inputs.insert(terms[k].slot - 1);
  }

  Culprit found{.all_ops_pass = true};
  double worst_gap = 0;
  for (const auto& [position, residual] : residuals) {
    if (!residual.finite_cotangent) continue;  // the fault lies nearer to the output
    // The tolerance is tighter, so that an error which only just failed the check still shows.
    const Comparison with_zero(residual.rates, residual.weights, 0, precision.tolerance / 4);
    double gap = with_zero.fails() ? with_zero.gap : 0;
    if (!residual.finite_gradients) gap = infinity;
    if (!(gap > worst_gap)) continue;
    worst_gap = gap;
    found = {trace[position].name, culprit_message(trace, position, residual)};
  }
  return found;
}

}  // namespace pullback::check
