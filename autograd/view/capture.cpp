// Copies steps off the tape, and keeps the names that tensors were given.
#include <map>
#include <unordered_map>

#include "core/fork.h"
#include "pullback/viewer.h"

namespace pullback {
namespace {

using Key = std::pair<const void*, const void*>;

std::mutex mutex;
[[maybe_unused]] const int fork_handlers = hold_across_fork<mutex>();

/// Names live here and not in the nodes, so unnamed steps pay nothing. Each ends with its `owner`.
class NameTable {
 public:
  void set(const Key& key, std::weak_ptr<const void> owner, std::string name) {
    const std::lock_guard lock(mutex);
    if (entries_.size() >= prune_at_) {
      std::erase_if(entries_, [](const auto& entry) { return entry.second.first.expired(); });
      prune_at_ = 2 * entries_.size() + 64;  // doubling keeps the cost per name constant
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

/// A tracked tensor is known by its node. A constant is known by the addresses of its shape and its
/// buffer, which all its copies share.
Key key_of(const Tensor& x) {
  return x.node() ? Key{x.node().get(), nullptr} : Key{&x.shape(), x.array().data()};
}

Tape::Step step_for(const Node& node) {
  return {node.name, names.get({&node, nullptr}), node.shape, node.dtype, node.device};
}

/// Copies nodes, given in the order of recording. Those before `oldest` are shown without inputs.
Tape tape_of(const std::vector<std::shared_ptr<Node>>& nodes, int64_t oldest) {
  Tape copy;
  for (const auto& node : nodes) {
    Tape::Step& step = copy.steps.emplace_back(step_for(*node));
    const bool is_argument = node->name == "input" && node->inputs.size() == 1 && !node->inputs[0];
    if (node->sequence < oldest || is_argument) continue;
    for (const auto& input : node->inputs) {
      const auto is_older = [&](const auto& other) { return other->sequence < input->sequence; };
      step.inputs.push_back(
          input ? std::partition_point(nodes.begin(), nodes.end(), is_older) - nodes.begin() : -1);
    }
  }
  return copy;
}

/// Keeps the values and gradients of each step, by its sequence number.
struct ValueRecorder : Observer {
  void computed(std::string_view, Tensors inputs, const Tensor& output) override {
    if (in_backward_pass || !output.node()) return;
    Tape::Step& step = seen[output.node()->sequence];
    step.value = output.detach();
    for (const Tensor& x : inputs) {
      step.arguments.push_back(x.detach());
      if (x.node()) seen[x.node()->sequence].value = x.detach();
    }
  }
  void arrived(const Node& node, const Tensor& cotangent) override {
    if (in_backward_pass) seen[node.sequence].cotangent = cotangent.detach();
  }
  void pulled(const Node& node, const Tensor&, Tensors gradients) override {
    if (in_backward_pass) seen[node.sequence].gradients.assign(gradients.begin(), gradients.end());
  }

  std::unordered_map<int64_t, Tape::Step> seen;
  bool in_backward_pass = false;
};

}  // namespace

std::string name_of(const Tensor& x) { return x ? names.get(key_of(x)) : ""; }

Tensor named(const Tensor& x, std::string name) {
  if (x.node()) {
    names.set(key_of(x), x.node(), std::move(name));
    return x;
  }
  // A new array over the same memory has its own key, so `x` itself stays unnamed.
  const Call call("named");
  const auto original = std::make_shared<Array>(x.array());
  Tensor alias(Array::borrow(x.array().data(), x.shape(), x.dtype(), x.device(), original));
  names.set(key_of(alias), original, std::move(name));
  return alias;
}

Tape tape(const Tensor& y) {
  if (!y) throw ValueError("tape: there is no tensor to look at.");
  return tape_of(steps_behind({y}), 0);
}

Tape tape(const Function& f, Tensors xs, const Tensor& cotangent) {
  ValueRecorder recorder;
  const Recording on(true);
  // A throwaway node gives the sequence number at which this run starts.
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

  // Tracked values that `f` captured are shown, but not the steps that computed them.
  const auto include = [&](const std::shared_ptr<Node>& node) {
    if (node) nodes[node->sequence] = node;
  };
  include(y.node());
  if (y.node()) recorder.seen[y.node()->sequence].value = y.detach();
  for (const auto& node : steps_behind({y}, oldest)) {
    std::for_each(node->inputs.begin(), node->inputs.end(), include);
  }
  std::vector<std::shared_ptr<Node>> ordered;
  std::vector<Tensor> leaves;
  for (const auto& [sequence, node] : nodes) {
    ordered.push_back(node);
    if (sequence < oldest || node->is_leaf || node->name == "input") {
      leaves.emplace_back(recorder.seen[sequence].value.array(), node);
    }
  }
  recorder.in_backward_pass = true;
  const Tensor ones(Array::full(y.shape(), 1, y.dtype(), y.device()));
  gradients(y, leaves, cotangent ? cotangent : ones);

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
