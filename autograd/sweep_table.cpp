// Finds a node's entry in the table of a sweep. Entries are sorted by sequence number, so a binary
// search does this with no hash table to build.
#include "autograd/sweep.h"

namespace pullback {

SweepTable::SweepTable(std::vector<std::shared_ptr<Node>> nodes) : entries(nodes.size()) {
  for (size_t i = 0; i < nodes.size(); ++i) entries[i].node = std::move(nodes[i]);
}

SweepEntry* SweepTable::find(const Node* node) {
  if (node == nullptr) return nullptr;
  const auto is_older = [&](const SweepEntry& entry) {
    return entry.node->sequence < node->sequence;
  };
  const auto found = std::partition_point(entries.begin(), entries.end(), is_older);
  return found != entries.end() && found->node.get() == node ? &*found : nullptr;
}

SweepEntry* SweepTable::input(SweepEntry& entry, size_t i) {
  const Node* node = entry.node->inputs[i].get();
  // Most ops take the result of the op just before them.
  if (&entry != entries.data() && (&entry - 1)->node.get() == node) return &entry - 1;
  return find(node);
}

Needed SweepTable::needed_inputs(SweepEntry& entry) {
  needed_.clear();
  for (size_t i = 0; i < entry.node->inputs.size(); ++i) {
    const SweepEntry* source = input(entry, i);
    needed_.push_back(static_cast<char>(source != nullptr && source->is_needed()));
  }
  return needed_;
}

}  // namespace pullback
