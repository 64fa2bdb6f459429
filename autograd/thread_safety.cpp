#include "autograd/thread_safety.h"

#include <utility>

#include "autograd/diagnostics.h"
#include "core/fork.h"

namespace pullback {

std::mutex Node::mutex;

namespace {

[[maybe_unused]] const int fork_handlers = hold_across_fork<Node::mutex>();

/// Reads the old grads under the lock, adds outside it, and stores the sums under it again. If
/// another thread has stored a grad in between, it changes nothing and gives false.
bool try_adding_to_grads(const std::vector<TargetGradient>& gradients) {
  const size_t count = gradients.size();
  std::vector<Array> old_grads(count), new_grads(count);
  {
    const std::lock_guard lock(Node::mutex);
    for (size_t i = 0; i < count; ++i) old_grads[i] = gradients[i].node->grad;
  }
  for (size_t i = 0; i < count; ++i) {
    GradientSum sum;
    if (old_grads[i]) sum.add(Tensor(old_grads[i]));
    sum.add(gradients[i].gradient);
    new_grads[i] = sum.take(*gradients[i].node).array();
  }

  const auto address = [](const Array& x) { return x ? x.data() : nullptr; };
  const std::lock_guard lock(Node::mutex);
  for (size_t i = 0; i < count; ++i) {
    if (address(gradients[i].node->grad) != address(old_grads[i])) return false;
  }
  // A swap leaves the old arrays to be freed after the lock is released.
  for (size_t i = 0; i < count; ++i) std::swap(gradients[i].node->grad, new_grads[i]);
  return true;
}

}  // namespace

void check_not_freed(const Node& node) {
  const std::lock_guard lock(Node::mutex);
  if (!node.pullback) throw freed_error(node);
}

SavedPullback saved_pullback(const std::shared_ptr<Node>& node, bool free) {
  const std::lock_guard lock(Node::mutex);
  if (!node->pullback) throw freed_error(*node);
  if (!free) return {node->pullback, Tensor(node->output, node)};
  return {std::exchange(node->pullback, nullptr), Tensor(std::exchange(node->output, {}), node)};
}

void add_to_grads(const std::vector<TargetGradient>& gradients) {
  bool done = false;
  while (!done) done = try_adding_to_grads(gradients);
}

}  // namespace pullback
