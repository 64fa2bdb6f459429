// The sweep's shortcut for slices and small gathers, which selection.h explains.
#include "autograd/observers.h"
#include "autograd/sweep.h"

namespace pullback {

bool postpone_selection(SweepTable& table, SweepEntry& entry, const SavedPullback& saved,
                        const Tensor& g) {
  // Up to this many input elements per selected one, filling a whole array wastes little.
  constexpr int64_t max_dense_ratio = 8;
  const auto* rule = saved.pullback.target<SelectionPullback>();
  if (rule == nullptr) return false;
  const Node& input = *entry.node->inputs[0];
  const bool is_small = input.shape.elements() > entry.node->shape.elements() * max_dense_ratio;
  if (!is_small && !rule->selection->adds_in_place()) return false;

  // An observer may want to see the gradient whole, although the sweep has no use for it.
  if (observers_want_gradients()) run_pullback(*entry.node, saved, g, table.needed_inputs(entry));
  table.input(entry, 0)->gradient.add({rule->selection, g}, input);
  return true;
}

}  // namespace pullback
