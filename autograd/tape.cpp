// The forward pass: each op hands its result here, and gets a node if it depends on a tracked
// tensor. sweep.cpp walks those nodes backward.
#include "pullback/tape.h"

#include <atomic>
#include <utility>

#include "autograd/observers.h"
#include "core/freeing.h"

namespace pullback {
namespace {

std::atomic<int64_t> nodes_so_far = 0;  // shared by all threads, whose graphs may be joined
thread_local bool recording = true;

}  // namespace

bool is_recording() { return recording; }
Recording::Recording(bool on) : was_on_(std::exchange(recording, on)) {}
Recording::~Recording() { recording = was_on_; }

Node::Node(std::string_view name, const Array& value)
    : name(name),
      call(Call::current()),
      sequence(++nodes_so_far),
      shape(value.shape()),
      dtype(value.dtype()),
      device(value.device()),
      call_number(Call::count()) {}

bool detail::is_tracked(std::string_view name, const Array& out, Tensors inputs) {
  if (!out) throw ValueError("record: ", name, " gave no result.");
  return recording && is_float(out.dtype()) &&
         std::any_of(inputs.begin(), inputs.end(), std::mem_fn(&Tensor::requires_grad));
}

Tensor detail::finish_step(std::string_view name, Array out, Tensors inputs, Pullback pullback,
                           bool keep_output) {
  std::shared_ptr<Node> node;
  if (pullback) {
    // A node owns its inputs, so freeing a long chain with plain destructors would overflow the
    // stack.
    node = make_chained<Node>(name, out);
    node->inputs.reserve(inputs.size());
    for (const Tensor& input : inputs) node->inputs.push_back(input.node());
    node->pullback = std::move(pullback);
    if (keep_output) node->output = out;
  }
  Tensor result(std::move(out), std::move(node));
  notify_computed(name, inputs, result);
  return result;
}

Tensor watch(const Tensor& x, std::string_view name) {
  if (!is_float(x.dtype())) throw TypeError("only floats have derivatives, but ", x, " was given.");
  const auto identity = [](const Tensor& g, const Tensor&, Needed) { return Gradients{g}; };
  return detail::finish_step(name, x.array(), {x}, identity, /*keep_output=*/false);
}

}  // namespace pullback
