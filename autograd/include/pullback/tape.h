// The tape: the record of the ops that made a value, from which its derivatives are computed.
//
// An op that depends on a tracked tensor records a step, which is a `Node`. The node holds the op's
// pullback: the function from the gradient of the op's output, called its cotangent, to the
// gradients of its inputs. A sweep runs the pullbacks from the last step to the first.
#pragma once

#include <functional>
#include <mutex>
#include <type_traits>

#include "pullback/tensor.h"

namespace pullback {

/// A view of the tensors in a braced list or a vector.
struct Tensors : std::span<const Tensor> {
  using std::span<const Tensor>::span;
  Tensors(std::initializer_list<Tensor> list) : span(list.begin(), list.size()) {}
};

/// One gradient per input of a step, each with that input's shape, dtype and device, or `none`.
using Gradients = std::vector<Tensor>;
/// `needed[i]` tells whether anyone will read the gradient of input i.
using Needed = std::span<const char>;
/// From the cotangent `g` of a step's output `y` to the gradients of its inputs.
using Pullback = std::function<Gradients(const Tensor& g, const Tensor& y, Needed needed)>;

/// A recorded step, or a leaf: the node of a parameter, which has no inputs.
struct Node {
  Node(std::string_view name, const Array& value);
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;

  std::string name;
  const char* call;  // the public op that this step is part of, or null
  int64_t sequence;  // greater than that of each input
  Shape shape;
  DType dtype;
  Device device;
  bool is_leaf = false;
  std::uint32_t call_number;                  // the same for all the steps of one call
  std::vector<std::shared_ptr<Node>> inputs;  // null for a constant

  /// Guards the members below, in all nodes, and the value of every parameter. There is just one
  /// mutex, so that `fork` can wait for it. Nothing is computed or freed while it is held.
  static std::mutex mutex;
  Pullback pullback;  // empty in a leaf, and once `backward` has freed it
  Array output;       // kept only for a pullback that takes `y`
  Array grad;         // what `backward` has added up, in a leaf
};

/// Whether this thread records steps.
bool is_recording();
/// The step whose pullback this thread is running, or null.
const Node* step_being_pulled();

/// Turns this thread's recording on or off while it lives.
class Recording {
 public:
  explicit Recording(bool on);
  ~Recording();
  Recording(const Recording&) = delete;
  Recording& operator=(const Recording&) = delete;

 private:
  bool was_on_;
};

struct NoGrad : Recording {
  NoGrad() : Recording(false) {}
};

/// Gives the text of an op in a formula, with $0, $1 and so on for its inputs: "sum($0, axis=1)".
/// $* stands for all the inputs, with commas between them.
using Notation = std::function<std::string()>;

/// While it lives, it is told of each op and each pullback that this thread runs, as the viewer and
/// `detect_nan` are. The newest observer is told first. It may throw to stop the work.
/// No observer sees the ops that an observer runs.
class Observer {
 public:
  Observer();
  virtual ~Observer();
  Observer(const Observer&) = delete;
  Observer& operator=(const Observer&) = delete;

  /// An op has run, perhaps inside a pullback. `output.node()` is null if it was not recorded.
  virtual void computed(std::string_view /*name*/, Tensors /*inputs*/, const Tensor& /*output*/) {}
  /// The op that has just been `computed` tells how it is written. Not every op does.
  virtual void written(const Notation& /*notation*/, Tensors /*further_inputs*/) {}
  /// A function of the Python module has given `result`. The notation is that of the whole call,
  /// with its options. That of an operator is empty.
  virtual void called(const Tensor& /*result*/, const Notation& /*notation*/,
                      Tensors /*arguments*/) {}
  /// A sweep has summed the cotangent of `node`, which may be a leaf or one of its targets.
  virtual void arrived(const Node& /*node*/, const Tensor& /*cotangent*/) {}
  /// The node's pullback has run. Gradients that nobody needs are `none`.
  virtual void pulled(const Node& /*node*/, const Tensor& /*cotangent*/, Tensors /*gradients*/) {}
  /// Whether `pulled` must be called for slices too. False spares building an array of the
  /// input's size for each of them.
  virtual bool wants_gradients() const { return true; }
};

namespace detail {
/// Whether the result `out` needs a node: recording is on, it is a float, and an input is tracked.
bool is_tracked(std::string_view name, const Array& out, Tensors inputs);
/// Wraps `out` in a tensor, with a new node unless `pullback` is empty.
Tensor finish_step(std::string_view name, Array out, Tensors inputs, Pullback pullback,
                   bool keep_output);
void notify_written(const Notation& notation, Tensors further_inputs);
void notify_called(const Tensor& result, const Notation& notation, Tensors arguments);
}  // namespace detail

/// Makes `out` the result of the op `name`, and records the step if any input is tracked. An input
/// may be `none`. `pullback` is `(g, needed) -> Gradients`, or `(g, y, needed)` if it needs the
/// result `y`, which it cannot capture without owning itself. A pullback that is written with ops
/// gives derivatives of every order.
template <class Rule>
Tensor record(std::string_view name, Array out, Tensors inputs, Rule pullback) {
  constexpr bool takes_output = std::is_invocable_v<Rule, Tensor, Tensor, Needed>;
  Pullback kept;
  if (detail::is_tracked(name, out, inputs)) {
    if constexpr (takes_output) {
      kept = std::move(pullback);
    } else {
      kept = [rule = std::move(pullback)](const Tensor& g, const Tensor&, Needed needed) {
        return rule(g, needed);
      };
    }
  }
  return detail::finish_step(name, std::move(out), inputs, std::move(kept), takes_output);
}

/// The result of an op that has no derivative.
inline Tensor constant(std::string_view name, Array out, Tensors inputs) {
  return detail::finish_step(name, std::move(out), inputs, nullptr, /*keep_output=*/false);
}

/// Passes on the result of `record` or `constant`, and tells the viewer what the op's name and
/// inputs do not: its options, or the arithmetic of a fused kernel. Only the viewer calls
/// `notation`, so the text costs nothing otherwise. `further_inputs` are masks and indices that the
/// step does not record. The notation numbers them after the others.
template <class MakeText>
Tensor written_as(Tensor result, const MakeText& notation, Tensors further_inputs = {}) {
  detail::notify_written(std::cref(notation), further_inputs);
  return result;
}

/// The float tensor `x` under a fresh node, recorded even if `x` is a constant or recording is off.
Tensor watch(const Tensor& x, std::string_view name = "input");

/// The nodes that the tensors depend on, in the order of recording. Those with a sequence number
/// below `oldest` are left out.
std::vector<std::shared_ptr<Node>> steps_behind(Tensors ys, int64_t oldest = 0);

/// The derivatives of the sum of `cotangents[i] * ys[i]` by each x, with zeros for one that is
/// unused. With `create_graph` they are recorded, and so differentiable. Nothing is freed.
Gradients gradients(Tensors ys, Tensors xs, Tensors cotangents, bool create_graph = false);
inline Gradients gradients(const Tensor& y, Tensors xs, const Tensor& cotangent = none,
                           bool create_graph = false) {
  return gradients(Tensors{y}, xs, Tensors{cotangent}, create_graph);
}

/// Notes that floats are being read out of a tensor, where the tape cannot follow them. A pullback
/// that does so gives first derivatives only, and differentiating its result is an error. `item`,
/// `values` and `to_vector` call this. Code that reads through `array().data()` must do so itself.
void note_host_read(DType dtype);

/// Lives while a custom op computes its result. Nothing is recorded, and `note_host_read` has no
/// effect, since the op's own pullback accounts for the values that it reads.
class ComputingResult : NoGrad {
 public:
  ComputingResult();
  ~ComputingResult();

 private:
  int64_t reads_before_;
};

}  // namespace pullback
