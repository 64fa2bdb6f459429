// The two ways to start a sweep. `backward` adds to the `grad` of every parameter, and `gradients`
// returns the gradients of chosen tensors.
#include <map>

#include "autograd/sweep.h"

namespace pullback {

void Tensor::backward(const Tensor& cotangent, bool retain_graph) const {
  if (!requires_grad()) {
    throw RuntimeError("backward: ", *this,
                       " depends on no parameter, or was computed under "
                       "no_grad. Make the inputs parameters (requires_grad).");
  }
  const NoGrad no_grad;
  // Parameters change only after the sweep, so that an error in it leaves them as they were.
  add_to_grads(sweep({.call = "backward",
                      .outputs = {*this},
                      .seeds = {cotangent},
                      .is_target = [](const Node& node) { return node.is_leaf; },
                      .free_saved = !retain_graph}));
}

Gradients gradients(Tensors ys, Tensors xs, Tensors cotangents, bool create_graph) {
  if (ys.size() != cotangents.size()) {
    throw ValueError("gradients: ", ys.size(), " results came with ", cotangents.size(),
                     " cotangents. Give one for each.");
  }
  // The gradient of each x, by its node's sequence number.
  std::map<int64_t, Tensor> targets;
  for (size_t i = 0; i < xs.size(); ++i) {
    if (!xs[i].requires_grad()) {
      throw RuntimeError("gradients: xs[", i, "], ", xs[i],
                         ", is not tracked. Make it a "
                         "parameter (requires_grad) before computing the result, or use grad.");
    }
    targets[xs[i].node()->sequence] = none;
  }

  // Pullbacks are written with ops, so a sweep that is recorded can itself be differentiated.
  const Recording mode(create_graph);
  const SweepRequest request{
      .call = "gradients",
      .outputs = ys,
      .seeds = cotangents,
      .is_target = [&](const Node& node) { return targets.contains(node.sequence); },
      .oldest = targets.empty() ? INT64_MAX : targets.begin()->first};
  for (const auto& [node, gradient] : sweep(request)) targets[node->sequence] = gradient;

  Gradients results;
  for (const Tensor& x : xs) {
    const Tensor& found = targets[x.node()->sequence];
    const Tensor gradient = found ? found : zero_gradient(*x.node());
    results.push_back(create_graph ? gradient : gradient.detach());
  }
  return results;
}

}  // namespace pullback
