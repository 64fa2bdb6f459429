// The backward sweep, and the table that it works on.
#pragma once

#include "autograd/gradient_sum.h"
#include "autograd/thread_safety.h"

namespace pullback {

/// What to differentiate, and with respect to what.
struct SweepRequest {
  const char* call;  // the function that the user called, for error messages
  Tensors outputs;
  Tensors seeds;                               // the gradient of each output, where `none` means 1
  std::function<bool(const Node&)> is_target;  // whether the caller wants this node's gradient
  int64_t oldest = 0;       // no target has a lower sequence number, so the sweep stops there
  bool free_saved = false;  // whether to free each pullback once it has run
};

/// The gradient of each target that the outputs depend on, in the order of recording.
std::vector<TargetGradient> sweep(const SweepRequest& request);

/// What one sweep knows about one node. It is kept apart from the node, so that sweeps can nest,
/// and so that several threads can sweep the same graph.
struct SweepEntry {
  /// Whether the sweep has any use for this node's gradient.
  bool is_needed() const { return is_target || has_needed_input; }

  std::shared_ptr<Node> node;
  GradientSum gradient;
  bool is_target = false;
  bool has_needed_input = false;
};

/// An entry for each node on the tape, in the order of recording.
class SweepTable {
 public:
  explicit SweepTable(std::vector<std::shared_ptr<Node>> nodes);

  /// A node's entry. It is null for a constant, and for a node from before the tape begins.
  SweepEntry* find(const Node* node);
  /// The entry of input `i` of `entry`, or null likewise.
  SweepEntry* input(SweepEntry& entry, size_t i);
  /// For each input of `entry`, whether its gradient is needed. It is valid until the next call.
  Needed needed_inputs(SweepEntry& entry);

  std::vector<SweepEntry> entries;

 private:
  std::vector<char> needed_;  // reused, to spare an allocation for each entry
};

/// Runs a node's pullback on the gradient `g` of its output, and gives one term for each input.
Gradients run_pullback(const Node& node, const SavedPullback& saved, const Tensor& g,
                       Needed needed);

/// If `entry` is a slice or a small gather, hands `g` to its input to be scattered later and gives
/// true. selection.h says why.
bool postpone_selection(SweepTable& table, SweepEntry& entry, const SavedPullback& saved,
                        const Tensor& g);

}  // namespace pullback
