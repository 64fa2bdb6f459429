// Access to the parts of a node that change after it is recorded: its pullback, which `backward`
// frees, and a parameter's `grad`. Several threads may sweep one graph, so these functions hold
// `Node::mutex`.
#pragma once

#include "autograd/gradient_sum.h"

namespace pullback {

/// What a node has kept for the backward pass.
struct SavedPullback {
  Pullback pullback;
  Tensor output;  // the pullback's `y`, which has no values unless the pullback asked for them
};

/// Throws if an earlier `backward` has freed the node's pullback.
void check_not_freed(const Node& node);

/// The node's pullback, which stays valid whatever other threads do. With `free`, the node gives
/// it up, so that the values it has captured are freed as soon as it has run.
SavedPullback saved_pullback(const std::shared_ptr<Node>& node, bool free);

/// Adds each gradient to its parameter's `grad`. If memory runs out, it changes none of them.
void add_to_grads(const std::vector<TargetGradient>& gradients);

}  // namespace pullback
