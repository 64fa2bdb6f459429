// Copies steps off the tape, and keeps the names that tensors were given.
#include <map>
#include <unordered_map>

#include "autograd/view/view.h"
#include "core/fork.h"

namespace pullback {
namespace {

using Key = std::pair<const void*, const void*>;

std::mutex mutex;
[[maybe_unused]] const int fork_handlers = hold_across_fork<mutex>();

/// Names are kept beside the tape, so that steps without one pay nothing for them.
class Names {
 public:
  void set(const Key& key, std::weak_ptr<const void> owner, std::string name) {
    const std::lock_guard lock(mutex);
    if (entries_.size() >= prune_at_) {
      std::erase_if(entries_, [](const auto& entry) { return entry.second.first.expired(); });
      prune_at_ = 2 * entries_.size() + 64;
    }
    entries_[key] = {std::move(owner), std::move(name)};
  }
  std::string get(const Key& key) {
    const std::lock_guard lock(mutex);
    const auto found = entries_.find(key);
    return found == entries_.end() || found->second.first.expired() ? "" : found->second.second;
  }

 private:
  std::map<Key, std::pair<std::weak_ptr<const void>, std::string>> entries_;
  size_t prune_at_ = 0;
} names;

/// Copies of a constant share one shape and one buffer, whose addresses tell it from any other.
Key identity(const Tensor& x) {
  return x.node() ? Key{x.node().get(), nullptr} : Key{&x.shape(), x.array().data()};
}

Tape::Step step_for(const Node& node) {
  return {node.name, names.get({&node, nullptr}), node.shape, node.dtype, node.device};
}

/// Links each step to its inputs. The nodes are in the order of recording.
Tape tape_of(const std::vector<std::shared_ptr<Node>>& nodes, int64_t oldest) {
  Tape copy;
  for (const auto& node : nodes) {
    Tape::Step& step = copy.steps.emplace_back(step_for(*node));
    const bool is_fresh = node->name == "input" && node->inputs.size() == 1 && !node->inputs[0];
    if (node->sequence < oldest || is_fresh) continue;
    for (const auto& input : node->inputs) {
      const auto older = [&](const auto& other) { return other->sequence < input->sequence; };
      step.inputs.push_back(
          input ? std::partition_point(nodes.begin(), nodes.end(), older) - nodes.begin() : -1);
    }
  }
  return copy;
}

/// Keeps all that flows through the steps, by their sequence numbers.
struct Recorder : Observer {
  void computed(std::string_view, Tensors inputs, const Tensor& output) override {
    if (sweeping || !output.node()) return;
    Tape::Step& step = seen[output.node()->sequence];
    step.value = output.detach();
    for (const Tensor& x : inputs) {
      step.arguments.push_back(x.detach());
      if (x.node()) seen[x.node()->sequence].value = x.detach();
    }
  }
  void arrived(const Node& node, const Tensor& cotangent) override {
    if (sweeping) seen[node.sequence].cotangent = cotangent.detach();
  }
  void pulled(const Node& node, const Tensor&, Tensors gradients) override {
    if (sweeping) seen[node.sequence].gradients.assign(gradients.begin(), gradients.end());
  }

  std::unordered_map<int64_t, Tape::Step> seen;
  bool sweeping = false;
};

}  // namespace

std::string name_of(const Tensor& x) { return x ? names.get(identity(x)) : ""; }

Tensor named(const Tensor& x, std::string name) {
  if (x.node()) {
    names.set(identity(x), x.node(), std::move(name));
    return x;
  }
  const Call call("named");
  const auto original = std::make_shared<Array>(x.array());
  Tensor alias(Array::borrow(x.array().data(), x.shape(), x.dtype(), x.device(), original));
  names.set(identity(alias), original, std::move(name));
  return alias;
}

Tape tape(const Tensor& y) {
  if (!y) throw ValueError("tape: there is no tensor to look at.");
  return tape_of(steps_behind({y}), 0);
}

Tape tape(const Function& f, Tensors xs, const Tensor& cotangent) {
  Recorder recorder;
  const Recording on(true);
  const int64_t oldest = watch(Tensor(Array::full({}, 0, DType::float32))).node()->sequence;
  std::map<int64_t, std::shared_ptr<Node>> nodes;
  std::vector<Tensor> arguments;
  for (const Tensor& x : xs) {
    const std::string name = name_of(x).empty() ? text("x", arguments.size()) : name_of(x);
    const bool is_variable = x && is_float(x.dtype());
    arguments.push_back(is_variable ? named(watch(x.detach()), name) : x);
    if (is_variable) nodes[arguments.back().node()->sequence] = arguments.back().node();
  }
  const Tensor y = f(arguments);
  if (!y || !is_float(y.dtype())) {
    throw TypeError("tape: the function must give a float tensor, but gave ", y, ".");
  }

  // Tracked values from outside are shown, but not how they came about.
  const auto keep = [&](const std::shared_ptr<Node>& node) {
    if (node) nodes[node->sequence] = node;
  };
  keep(y.node());
  if (y.node()) recorder.seen[y.node()->sequence].value = y.detach();
  for (const auto& node : steps_behind({y}, oldest)) {
    std::for_each(node->inputs.begin(), node->inputs.end(), keep);
  }
  std::vector<std::shared_ptr<Node>> ordered;
  std::vector<Tensor> sources;
  for (const auto& [sequence, node] : nodes) {
    ordered.push_back(node);
    if (sequence < oldest || node->is_leaf || node->name == "input") {
      sources.emplace_back(recorder.seen[sequence].value.array(), node);
    }
  }
  recorder.sweeping = true;
  const Tensor ones(Array::full(y.shape(), 1, y.dtype(), y.device()));
  gradients(y, sources, cotangent ? cotangent : ones);

  Tape copy = tape_of(ordered, oldest);
  for (size_t i = 0; i < ordered.size(); ++i) {
    Tape::Step &step = copy.steps[i], &seen = recorder.seen[ordered[i]->sequence];
    step.value = seen.value;
    step.cotangent = seen.cotangent;
    seen.arguments.resize(step.inputs.size());
    seen.gradients.resize(step.inputs.size());
    step.arguments = std::move(seen.arguments);
    step.gradients = std::move(seen.gradients);
  }
  return copy;
}

}  // namespace pullback
