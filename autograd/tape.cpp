// Recording steps, and the sweep back through them.
#include "pullback/tape.h"

#include <atomic>
#include <queue>
#include <utility>

#include "autograd/gradient_sum.h"
#include "core/fork.h"
#include "core/freeing.h"

namespace pullback {
namespace {

std::atomic<int64_t> steps_so_far = 0;
thread_local bool recording = true;
thread_local int64_t host_reads = 0;
thread_local std::vector<Observer*> observers;
thread_local bool observing = false;
thread_local const Node* pulling = nullptr;

template <class Message>
void tell_observers(const Message& message) {
  if (observers.empty() || observing) return;
  observing = true;
  const std::unique_ptr<bool, void (*)(bool*)> reset(&observing, [](bool* flag) { *flag = false; });
  for (size_t i = observers.size(); i-- > 0;) message(*observers[i]);
}

}  // namespace

// ---- Recording ----

std::mutex Node::mutex;
[[maybe_unused]] const int fork_handlers = hold_across_fork<Node::mutex>();

bool is_recording() { return recording; }
const Node* step_being_pulled() { return pulling; }
Recording::Recording(bool on) : was_on_(std::exchange(recording, on)) {}
Recording::~Recording() { recording = was_on_; }
Observer::Observer() { observers.push_back(this); }
Observer::~Observer() { std::erase(observers, this); }
void note_host_read(DType dtype) { host_reads += is_float(dtype) && !observing ? 1 : 0; }
ComputingResult::ComputingResult() : reads_before_(host_reads) {}
ComputingResult::~ComputingResult() { host_reads = reads_before_; }

Node::Node(std::string_view name, const Array& value)
    : name(name),
      call(Call::current()),
      sequence(++steps_so_far),
      shape(value.shape()),
      dtype(value.dtype()),
      device(value.device()) {}

bool detail::is_tracked(std::string_view name, const Array& out, Tensors inputs) {
  if (!out) throw ValueError("record: ", name, " gave no result.");
  return recording && is_float(out.dtype()) &&
         std::any_of(inputs.begin(), inputs.end(), std::mem_fn(&Tensor::requires_grad));
}

Tensor detail::finish_step(std::string_view name, Array out, Tensors inputs, Pullback pullback,
                           bool keep_output) {
  std::shared_ptr<Node> node;
  if (pullback) {
    node = make_chained<Node>(name, out);
    node->inputs.reserve(inputs.size());
    for (const Tensor& input : inputs) node->inputs.push_back(input.node());
    node->pullback = std::move(pullback);
    if (keep_output) node->output = out;
  }
  Tensor result(std::move(out), std::move(node));
  tell_observers([&](Observer& observer) { observer.computed(name, inputs, result); });
  return result;
}

Tensor watch(const Tensor& x, std::string_view name) {
  if (!is_float(x.dtype())) throw TypeError("only floats have derivatives, but ", x, " was given.");
  const auto pass_on = [](const Tensor& g, const Tensor&, Needed) { return Gradients{g}; };
  return detail::finish_step(name, x.array(), {x}, pass_on, false);
}

// ---- The sweep ----

std::vector<std::shared_ptr<Node>> steps_behind(Tensors ys, int64_t oldest) {
  // Newest first, so all the edges to one node leave the queue together.
  std::priority_queue<std::pair<int64_t, const std::shared_ptr<Node>*>> queue;
  const auto visit = [&](const std::shared_ptr<Node>& node) {
    if (node && node->sequence >= oldest) queue.emplace(node->sequence, &node);
  };
  for (const Tensor& y : ys) visit(y.node());
  std::vector<std::shared_ptr<Node>> steps;
  while (!queue.empty()) {
    const std::shared_ptr<Node>& node = *queue.top().second;
    queue.pop();
    if (!steps.empty() && steps.back() == node) continue;
    steps.push_back(node);
    for (const auto& input : node->inputs) visit(input);
  }
  std::reverse(steps.begin(), steps.end());
  return steps;
}

namespace {

Tensor zeros_for(const Node& node) {
  return Tensor(Array::full(node.shape, 0, node.dtype, node.device));
}

Tensor checked_cotangent(const char* call, const Tensor& y, const Tensor& given) {
  if (!is_float(y.dtype()))
    throw TypeError(call, ": ", y, " has no derivative: it is not a float.");
  if (!given && y.size() == 1) return Tensor(Array::full(y.shape(), 1, y.dtype(), y.device()));
  if (!given) {
    throw ValueError(call, ": ", y, " is not a single number. Reduce it, or pass a cotangent.");
  }
  const std::string_view needs = ": the cotangent must be like the result, ";
  if (given.shape() != y.shape()) throw ValueError(call, needs, y, ", but is ", given, ".");
  if (given.device() != y.device()) throw RuntimeError(call, needs, y, ", but is ", given, ".");
  if (given.dtype() == y.dtype()) return given;
  if (given.requires_grad()) throw TypeError(call, needs, y, ", but is ", given, ". Use astype.");
  return Tensor(given.array().astype(y.dtype()));
}

void check_gradient(const Node& node, size_t i, const Tensor& g) {
  const Node& x = *node.inputs[i];
  if (g.shape() == x.shape && g.dtype() == x.dtype && g.device() == x.device) return;
  const std::string message = text(node.name, ": its pullback gave ", g, " for input ", i,
                                   ", which is ", describe(x.shape, x.dtype, x.device), ".");
  if (g.shape() != x.shape) throw ValueError(message, " Sum over the axes that were broadcast.");
  if (g.dtype() != x.dtype) throw TypeError(message, " Convert it with astype.");
  throw RuntimeError(message, " Move it with to.");
}

RuntimeError freed_error(const Node& node) {
  return RuntimeError("backward: an earlier backward freed what ", node.name,
                      " had saved. Pass retain_graph to that one, or compute the result again.");
}

/// What a step keeps for its backward pass.
struct Saved {
  Pullback pullback;
  Array output;
};

/// A copy or, with `free`, the node's own.
Saved saved_by(Node& node, bool free) {
  const std::lock_guard lock(Node::mutex);
  if (!node.pullback) throw freed_error(node);
  if (free) return {std::exchange(node.pullback, nullptr), std::exchange(node.output, {})};
  return {node.pullback, node.output};
}

/// The selection of a step that reads so little of its input that its gradient is worth deferring.
std::shared_ptr<const Selection> sparse_selection(const Node& node, const Saved& saved) {
  constexpr int64_t sparse_ratio = 8;  // up to this, filling a whole array wastes little
  const auto* rule = saved.pullback.target<SelectionPullback>();
  if (rule == nullptr) return nullptr;
  const bool sparse = node.shape.elements() * sparse_ratio < node.inputs[0]->shape.elements();
  return sparse ? rule->selection : nullptr;
}

/// Runs one step's pullback, and checks what it gives.
Gradients pull(const std::shared_ptr<Node>& node, const Saved& saved, const Tensor& g,
               Needed needed) {
  const Tensor y(saved.output, node);
  struct Restore {
    ~Restore() { pulling = outer; }
    const Node* outer;
  } const restore{std::exchange(pulling, node.get())};
  const int64_t reads_before = host_reads;
  Gradients out = saved.pullback(g, y, needed);
  if (out.size() != needed.size()) {
    throw ValueError(node->name, ": its pullback must give one gradient for each of its ",
                     needed.size(), " inputs, but gave ", out.size(), ".");
  }
  const bool left_tape = recording && host_reads != reads_before;
  for (size_t i = 0; i < out.size(); ++i) {
    if (needed[i] == 0) out[i] = none;
    if (!out[i]) continue;
    check_gradient(*node, i, out[i]);
    if (!left_tape) continue;
    out[i] = record(node->name + " pullback", out[i].array(), {g, y, out[i]},
                    [name = node->name](const Tensor&, Needed) -> Gradients {
                      throw RuntimeError(name,
                                         ": its pullback reads values off the tape, so it has "
                                         "no jvp or higher derivative. Write it with tensor ops.");
                    });
  }
  tell_observers([&](Observer& observer) { observer.pulled(*node, g, out); });
  return out;
}

struct Arrival {
  std::shared_ptr<Node> node;
  Tensor cotangent;
};

/// Pulls the cotangents back from the ys, and returns what arrives at each target that they reach,
/// oldest first.
template <class IsTarget>
std::vector<Arrival> sweep(const char* call, Tensors ys, Tensors seeds, int64_t oldest,
                           const IsTarget& is_target, bool free) {
  const std::vector<std::shared_ptr<Node>> steps = steps_behind(ys, oldest);
  // The place of a node that is among the first `end` steps. Most often it is the last of them.
  const auto place = [&](const Node& node, size_t end) -> size_t {
    if (steps[end - 1].get() == &node) return end - 1;
    const auto older = [&](const auto& step) { return step->sequence < node.sequence; };
    return std::partition_point(steps.data(), steps.data() + end, older) - steps.data();
  };

  // Which steps lead to a target? A freed one is reported now, before this sweep frees any more.
  std::vector<char> leads(steps.size()), needed;
  const auto find_needed = [&](size_t i) {
    needed.clear();
    for (const auto& x : steps[i]->inputs) {
      needed.push_back(x && x->sequence >= oldest ? leads[place(*x, i)] : char{0});
    }
    return std::count(needed.begin(), needed.end(), 1) > 0;
  };
  for (size_t i = 0; i < steps.size(); ++i) {
    const bool passes_on = find_needed(i);
    leads[i] = passes_on || is_target(*steps[i]) ? 1 : 0;
    const std::lock_guard lock(Node::mutex);
    if (passes_on && !steps[i]->pullback) throw freed_error(*steps[i]);
  }

  std::vector<GradientSum> cotangents(steps.size());
  for (size_t k = 0; k < ys.size(); ++k) {
    const Tensor seed = checked_cotangent(call, ys[k], seeds[k]);
    const Node* root = ys[k].node().get();
    if (root == nullptr || root->sequence < oldest) continue;
    cotangents[place(*root, steps.size())].add(seed);
  }

  std::vector<Arrival> arrivals;
  for (size_t i = steps.size(); i-- > 0;) {
    const Node& node = *steps[i];
    const Tensor g = cotangents[i].take(node);
    if (is_target(node)) arrivals.push_back({steps[i], g ? g : zeros_for(node)});
    if (!g || leads[i] == 0) continue;
    tell_observers([&](Observer& observer) { observer.arrived(node, g); });
    if (!find_needed(i)) continue;
    const Saved saved = saved_by(*steps[i], free);
    if (auto selection = sparse_selection(node, saved)) {
      const bool is_watched =
          std::any_of(observers.begin(), observers.end(), std::mem_fn(&Observer::wants_gradients));
      if (is_watched) pull(steps[i], saved, g, needed);  // only for the observers to see
      cotangents[place(*node.inputs[0], i)].add({std::move(selection), g}, *node.inputs[0]);
      continue;
    }
    const Gradients out = pull(steps[i], saved, g, needed);
    for (size_t k = 0; k < out.size(); ++k) {
      if (out[k]) cotangents[place(*node.inputs[k], i)].add(out[k]);
    }
  }
  std::reverse(arrivals.begin(), arrivals.end());
  return arrivals;
}

/// Adds to the `grad` of all the leaves or, if memory runs out, of none. It gives false, having
/// changed nothing, if another thread changed one of them meanwhile.
bool add_to_grads(const std::vector<Arrival>& arrivals) {
  std::vector<Array> before(arrivals.size()), after;
  {
    const std::lock_guard lock(Node::mutex);
    for (size_t i = 0; i < arrivals.size(); ++i) before[i] = arrivals[i].node->grad;
  }
  for (const auto& [leaf, cotangent] : arrivals) {
    GradientSum sum;
    if (const Array& grad = before[after.size()]) sum.add(Tensor(grad));
    sum.add(cotangent);
    after.push_back(sum.take(*leaf).array());
  }

  const auto address = [](const Array& x) { return x ? x.data() : nullptr; };
  const std::lock_guard lock(Node::mutex);
  for (size_t i = 0; i < arrivals.size(); ++i) {
    if (address(arrivals[i].node->grad) != address(before[i])) return false;
  }
  for (size_t i = 0; i < arrivals.size(); ++i) std::swap(arrivals[i].node->grad, after[i]);
  return true;
}

}  // namespace

Gradients gradients(Tensors ys, Tensors xs, Tensors cotangents, bool create_graph) {
  if (ys.size() != cotangents.size()) {
    throw ValueError("gradients: ", ys.size(), " results came with ", cotangents.size(),
                     " cotangents. Give one for each.");
  }
  std::vector<int64_t> targets;
  for (const Tensor& x : xs) {
    if (!x.requires_grad()) {
      throw RuntimeError("gradients: xs[", targets.size(), "], ", x,
                         ", is not tracked. Make it a "
                         "parameter (requires_grad) before computing the result, or use grad.");
    }
    targets.push_back(x.node()->sequence);
  }
  std::sort(targets.begin(), targets.end());
  const auto is_target = [&](const Node& node) {
    return std::binary_search(targets.begin(), targets.end(), node.sequence);
  };
  const Recording mode(create_graph);
  const std::vector<Arrival> arrivals =
      sweep("gradients", ys, cotangents, xs.empty() ? INT64_MAX : targets[0], is_target, false);

  Gradients out;
  for (const Tensor& x : xs) {
    const auto older = [&](const Arrival& a) { return a.node->sequence < x.node()->sequence; };
    const auto found = std::partition_point(arrivals.begin(), arrivals.end(), older);
    const Tensor g = found != arrivals.end() && found->node == x.node() ? found->cotangent
                                                                        : zeros_for(*x.node());
    out.push_back(create_graph ? g : g.detach());
  }
  return out;
}

void Tensor::backward(const Tensor& cotangent, bool retain_graph) const {
  if (!requires_grad()) {
    throw RuntimeError("backward: ", *this,
                       " depends on no parameter, or was computed under "
                       "no_grad. Make the inputs parameters (requires_grad).");
  }
  const NoGrad no_grad;
  // Leaves change only once the sweep is through, so that an error in it leaves them as they were.
  const std::vector<Arrival> arrivals =
      sweep("backward", {*this}, {cotangent}, 0, std::mem_fn(&Node::is_leaf), !retain_graph);
  while (!add_to_grads(arrivals)) {
  }
}

}  // namespace pullback
