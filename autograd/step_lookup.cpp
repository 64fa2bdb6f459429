// Finds a node's step on the tape of a sweep. Steps are sorted by sequence number, so a binary
// search does this with no hash table to build.
#include "autograd/sweep.h"

namespace pullback {

Tape::Tape(std::vector<std::shared_ptr<Node>> nodes) : steps(nodes.size()) {
  for (size_t i = 0; i < nodes.size(); ++i) steps[i].node = std::move(nodes[i]);
}

Step* Tape::find(const Node* node) {
  if (node == nullptr) return nullptr;
  const auto is_older = [&](const Step& step) { return step.node->sequence < node->sequence; };
  const auto found = std::partition_point(steps.begin(), steps.end(), is_older);
  return found != steps.end() && found->node.get() == node ? &*found : nullptr;
}

Step* Tape::input(Step& step, size_t i) {
  const Node* node = step.node->inputs[i].get();
  // Most ops take the result of the op just before them.
  if (&step != steps.data() && (&step - 1)->node.get() == node) return &step - 1;
  return find(node);
}

Needed Tape::needed_inputs(Step& step) {
  needed_.clear();
  for (size_t i = 0; i < step.node->inputs.size(); ++i) {
    const Step* source = input(step, i);
    needed_.push_back(static_cast<char>(source != nullptr && source->is_needed()));
  }
  return needed_;
}

}  // namespace pullback
