// Copies steps off the tape: those behind a tensor, or those of one run with all their values.
#include <map>
#include <unordered_map>

#include "autograd/view/tracer.h"

namespace pullback {
namespace {

Tape::Step step_for(const Node& node) {
  return {.op = node.name,
          .name = name_of(node),
          .shape = node.shape,
          .dtype = node.dtype,
          .device = node.device,
          .call = node.call != nullptr ? node.call : "",
          .call_number = node.call_number,
          .sequence = node.sequence};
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

Tape tape(const Tensor& y) {
  if (!y) throw ValueError("tape: there is no tensor to look at.");
  return tape_of(steps_behind({y}), 0);
}

Tape tape(const Function& f, Tensors xs, const Tensor& cotangent) {
  ValueRecorder recorder;
  Tracer tracer;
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
  tracer.end_forward_pass(y);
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
  tracer.attach_to(copy);
  return copy;
}

}  // namespace pullback
