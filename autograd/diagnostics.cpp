#include "autograd/diagnostics.h"

#include "autograd/observers.h"

namespace pullback {
namespace {

thread_local const Node* running_pullback = nullptr;
thread_local int64_t host_reads = 0;  // how often this thread has read floats out of a tensor

/// The likeliest fix for a gradient of the shape `given`, whose input has the shape `wanted`.
const char* shape_advice(const Shape& given, const Shape& wanted) {
  const int rank = wanted.rank();
  if (rank >= 2 && given == wanted.with(-1, wanted[-2]).with(-2, wanted[-1]) && wanted[-1] > 1 &&
      wanted[-2] > 1) {
    return " It has the shape of the transpose.";
  }
  if (given.rank() < rank && given.elements() == wanted.elements()) {
    return " It lacks an axis. Sum with keepdims, or reshape it.";
  }
  bool was_broadcast = given.rank() >= rank;
  for (int i = 1; i <= rank && was_broadcast; ++i)
    was_broadcast = wanted[-i] == 1 || wanted[-i] == given[-i];
  return was_broadcast ? " Sum over the axes that were broadcast."
                       : " A gradient must have the shape of its input.";
}

void check_gradient(const Node& node, size_t i, const Tensor& g) {
  const Node& x = *node.inputs[i];
  if (g.shape() == x.shape && g.dtype() == x.dtype && g.device() == x.device) return;
  const std::string message = text(node.name, ": its pullback gave ", g, " for input ", i,
                                   ", which is ", describe(x.shape, x.dtype, x.device), ".");
  if (g.shape() != x.shape) throw ValueError(message, shape_advice(g.shape(), x.shape));
  if (g.dtype() != x.dtype) throw TypeError(message, " Convert it with astype.");
  throw RuntimeError(message, " Move it with to.");
}

/// A pullback that computes with plain numbers, as in `g * x.item()`, gives a right gradient. But
/// the tape does not know how that depends on `x`, so a second derivative would lack a term. This
/// gives the same gradient under a node that throws if anyone differentiates it.
Tensor forbid_differentiation(const Node& node, const Tensor& g, const Tensor& y,
                              const Tensor& gradient) {
  const auto refuse = [name = node.name](const Tensor&, Needed) -> Gradients {
    throw RuntimeError(name,
                       ": its pullback reads values off the tape, so it has "
                       "no jvp or higher derivative. Write it with tensor ops, since the tape "
                       "cannot follow what numpy() or item() takes out.");
  };
  return record(node.name + " pullback", gradient.array(), {g, y, gradient}, refuse);
}

}  // namespace

const Node* step_being_pulled() { return running_pullback; }

void note_host_read(DType dtype) {
  if (is_float(dtype) && !is_inside_observer()) ++host_reads;
}

ComputingResult::ComputingResult() : reads_before_(host_reads) {}
ComputingResult::~ComputingResult() { host_reads = reads_before_; }

Tensor checked_seed(const char* call, const Tensor& y, const Tensor& given) {
  if (!is_float(y.dtype())) {
    throw TypeError(call, ": ", y, " has no derivative: it is not a float.");
  }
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

PullbackMonitor::PullbackMonitor(const Node& node)
    : node_(node), running_(running_pullback, &node), host_reads_before_(host_reads) {}

void PullbackMonitor::check(const Tensor& g, const Tensor& y, Needed needed,
                            Gradients& gradients) const {
  if (gradients.size() != needed.size()) {
    throw ValueError(node_.name, ": its pullback must give one gradient for each of its ",
                     needed.size(), " inputs, but gave ", gradients.size(), ".");
  }
  const bool bypassed_tape = host_reads != host_reads_before_ && is_recording();
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (needed[i] == 0) gradients[i] = none;
    if (!gradients[i]) continue;
    check_gradient(node_, i, gradients[i]);
    if (bypassed_tape) gradients[i] = forbid_differentiation(node_, g, y, gradients[i]);
  }
  notify_pulled(node_, g, gradients);
}

RuntimeError freed_error(const Node& node) {
  return RuntimeError("backward: an earlier backward freed what ", node.name,
                      " had saved. Pass retain_graph to that one, or compute the result again.");
}

}  // namespace pullback
