// The backward sweep: the chain rule, applied to the tape in three passes.
#include "autograd/sweep.h"

#include <queue>

#include "autograd/diagnostics.h"
#include "autograd/observers.h"

namespace pullback {

/// Pass 1 lists the nodes that the outputs depend on, each after its inputs: a topological sort.
/// A node is newer than its inputs, so it is enough to visit the newest first and then reverse.
std::vector<std::shared_ptr<Node>> steps_behind(Tensors ys, int64_t oldest) {
  std::priority_queue<std::pair<int64_t, const std::shared_ptr<Node>*>> newest_first;
  const auto visit = [&](const std::shared_ptr<Node>& node) {
    if (node && node->sequence >= oldest) newest_first.emplace(node->sequence, &node);
  };
  for (const Tensor& y : ys) visit(y.node());
  std::vector<std::shared_ptr<Node>> nodes;
  for (const Node* previous = nullptr; !newest_first.empty();) {
    const std::shared_ptr<Node>& node = *newest_first.top().second;
    newest_first.pop();
    if (node.get() == previous) continue;  // a value that was used twice is queued twice
    previous = node.get();
    nodes.push_back(node);
    for (const auto& input : node->inputs) visit(input);
  }
  std::reverse(nodes.begin(), nodes.end());
  return nodes;
}

/// Pass 2 goes forward and marks the steps that depend on a target. No others need a gradient.
static void mark_needed_steps(Tape& tape, const SweepRequest& request) {
  for (Step& step : tape.steps) {
    step.is_target = request.is_target(*step.node);
    for (const bool needed : tape.needed_inputs(step)) step.has_needed_input |= needed;
    if (step.has_needed_input) check_not_freed(*step.node);
  }
}

/// Pass 3 goes backward. All uses of a value come after it, so its gradient is complete when its
/// turn comes. Its pullback turns that into a term of each input's gradient.
static std::vector<TargetGradient> propagate_gradients(Tape& tape, const SweepRequest& request) {
  std::vector<TargetGradient> results;
  for (size_t position = tape.steps.size(); position-- > 0;) {
    Step& step = tape.steps[position];
    const Tensor g = step.gradient.take(*step.node);
    if (step.is_target) results.push_back({step.node, g ? g : zero_gradient(*step.node)});
    if (g && step.is_needed()) notify_arrived(*step.node, g);
    if (!g || !step.has_needed_input) continue;

    const SavedPullback pullback = saved_pullback(*step.node, request.free_saved);
    if (postpone_small_selection(tape, step, pullback, g)) continue;  // a shortcut for slices
    const Gradients terms = run_checked(step.node, pullback, g, tape.needed_inputs(step));
    for (size_t i = 0; i < terms.size(); ++i) {
      if (terms[i]) tape.input(step, i)->gradient.add(terms[i]);
    }
  }
  std::reverse(results.begin(), results.end());
  return results;
}

std::vector<TargetGradient> sweep(const SweepRequest& request) {
  Tape tape(steps_behind(request.outputs, request.oldest));
  mark_needed_steps(tape, request);
  for (size_t i = 0; i < request.outputs.size(); ++i) {
    const Tensor seed = checked_seed(request.call, request.outputs[i], request.seeds[i]);
    if (Step* output = tape.find(request.outputs[i].node().get())) output->gradient.add(seed);
  }
  return propagate_gradients(tape, request);
}

}  // namespace pullback
