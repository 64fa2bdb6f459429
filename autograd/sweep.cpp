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
static void mark_needed_steps(SweepTable& table, const SweepRequest& request) {
  for (SweepEntry& entry : table.entries) {
    entry.is_target = request.is_target(*entry.node);
    for (const bool needed : table.needed_inputs(entry)) entry.has_needed_input |= needed;
    if (entry.has_needed_input) check_not_freed(*entry.node);
  }
}

/// Pass 3 goes backward. All uses of a value come after it, so its gradient is complete when its
/// turn comes. Its pullback turns that into a term of each input's gradient.
static std::vector<TargetGradient> propagate_gradients(SweepTable& table,
                                                       const SweepRequest& request) {
  std::vector<TargetGradient> results;
  for (size_t position = table.entries.size(); position-- > 0;) {
    SweepEntry& entry = table.entries[position];
    const Tensor g = entry.gradient.take(*entry.node);
    if (entry.is_target) results.push_back({entry.node, g ? g : zero_gradient(*entry.node)});
    if (g && entry.is_needed()) notify_arrived(*entry.node, g);
    if (!g || !entry.has_needed_input) continue;

    const SavedPullback saved = saved_pullback(entry.node, request.free_saved);
    if (postpone_selection(table, entry, saved, g)) continue;  // a shortcut for slices
    const Needed needed = table.needed_inputs(entry);
    const Gradients terms = run_pullback(*entry.node, saved, g, needed);
    for (size_t i = 0; i < terms.size(); ++i) {
      if (needed[i] && terms[i]) table.input(entry, i)->gradient.add(terms[i]);
    }
  }
  std::reverse(results.begin(), results.end());
  return results;
}

std::vector<TargetGradient> sweep(const SweepRequest& request) {
  SweepTable table(steps_behind(request.outputs, request.oldest));
  mark_needed_steps(table, request);
  for (size_t i = 0; i < request.outputs.size(); ++i) {
    // The derivative of an output with respect to itself is 1, unless the caller gave another seed.
    const Tensor seed = checked_seed(request.call, request.outputs[i], request.seeds[i]);
    if (SweepEntry* output = table.find(request.outputs[i].node().get()))
      output->gradient.add(seed);
  }
  return propagate_gradients(table, request);
}

Gradients run_pullback(const Node& node, const SavedPullback& saved, const Tensor& g,
                       Needed needed) {
  const PullbackMonitor monitor(node);
  Gradients terms = saved.pullback(g, saved.output, needed);
  monitor.check(g, saved.output, needed, terms);
  return terms;
}

}  // namespace pullback
