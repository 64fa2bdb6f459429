// Runs a function, or one of its derivatives, on PyTorch's tensors, through their Python methods.
// pullback/torch/_evaluation.py is the only caller, and explains what a step is.
#include <map>

#include "bindings/define.h"
#include "bindings/foreign.h"
#include "core/parallel.h"
#include "core/streams.h"

namespace pullback::python {
namespace {

using Indices = std::vector<size_t>;

struct Step {
  Indices of, by;
};

/// What one evaluation recorded, from which a derivative can go on. It keeps no result, so that
/// PyTorch may overwrite or free those.
struct Tape {
  size_t step_count = 0;
  std::vector<Tensor> xs;
  std::vector<int64_t> addresses;            // of each input's memory
  std::vector<std::shared_ptr<Node>> nodes;  // of each result, or null for a constant one
  py::object pullbacks;                      // see pullback_ownership.h
};

/// Calls a method. Its name is made once, which halves the cost of a quick one.
template <const char* name>
py::object call_method(py::handle self) {
  static PyObject* const interned = PyUnicode_InternFromString(name);
  return steal_or_throw(PyObject_CallMethodNoArgs(self.ptr(), interned));
}
constexpr char data_ptr[] = "data_ptr", detach[] = "detach", nbytes[] = "nbytes",
               untyped_storage[] = "untyped_storage";

int64_t address_of(py::handle owner) { return call_method<data_ptr>(owner).cast<int64_t>(); }

/// Sharded training frees a parameter's memory after the forward pass, and fills other memory.
bool serves(const Tape& tape, const py::list& tensors, const std::vector<bool>& is_variable) {
  for (size_t i = 0; i < tape.xs.size(); ++i) {
    if (address_of(tensors[i]) != tape.addresses[i]) return false;
    if (is_variable[i] && !tape.xs[i].node()) return false;
  }
  return true;
}

/// A tensor keeps its shape when its storage is freed or shrunk.
void check_within(const Foreign& x, py::handle storage) {
  if (x.shape.elements() == 0) return;
  int64_t end = reinterpret_cast<std::intptr_t>(x.data) + x.encoding.bytes;
  for (int axis = 0; axis < x.shape.rank(); ++axis) {
    end += (x.shape[axis] - 1) * x.byte_strides[axis];
  }
  const int64_t start = address_of(storage);
  if (start != 0 && end - start <= call_method<nbytes>(storage).cast<int64_t>()) return;
  throw TypeError(
      "an input is a tensor without dense memory, because its storage has been freed "
      "or shrunk. Pass a plain tensor.");
}

/// Adds a tensor to the tape's inputs.
void borrow(Tape& tape, py::handle tensor, py::handle to_dlpack, bool is_variable) {
  const ForeignArray source = import_dlpack(to_dlpack(call_method<detach>(tensor)), "an input");
  check_within(source.elements, call_method<untyped_storage>(tensor));
  const Tensor x(source.elements.borrow(source.owner));
  tape.xs.push_back(is_variable ? Parameter(x).value() : x);
  tape.addresses.push_back(reinterpret_cast<std::intptr_t>(source.elements.data));
}

/// Lends PyTorch's current streams and its GPU memory, through `_evaluation.Gpus`.
class TorchLender final : public Lender {
 public:
  explicit TorchLender(py::handle gpus) : gpus_(gpus) {}

  Stream stream(Device gpu) override {
    const py::gil_scoped_acquire gil;
    return gpus_.attr("stream")(gpu.index()).cast<Stream>();
  }

  Loan lend(Device gpu, int64_t bytes) override {
    const py::gil_scoped_acquire gil;
    const py::object storage = gpus_.attr("allocate")(gpu.index(), bytes);
    // NOLINTNEXTLINE(performance-no-int-to-ptr): PyTorch gives the address as a number.
    void* data = reinterpret_cast<void*>(address_of(storage));
    const std::shared_ptr<PyObject> owner = shared_reference(storage);
    storages_[data] = owner;
    return {data, owner};
  }

  /// The storage that was lent at this address, or null.
  std::shared_ptr<PyObject> storage_at(const void* data) const {
    const auto found = storages_.find(data);
    return found != storages_.end() ? found->second.lock() : nullptr;
  }

 private:
  py::handle gpus_;
  std::map<const void*, std::weak_ptr<PyObject>> storages_;
};

/// A result as a capsule or, on a GPU, as a tensor in PyTorch's own storage, which `record_stream`
/// and CUDA graphs need. PyTorch may write to the elements, so they are copied if anything else
/// still holds them: an input, another result, or a pullback that saved them.
py::object hand_over(Array values, const TorchLender& lender, py::handle gpus) {
  const Device device = values.device();
  if (!values.is_unshared() || (!device.is_cpu() && !lender.storage_at(values.data()))) {
    values = Foreign::dense(values.data(), values.shape(), Encoding::of(values.dtype()), device)
                 .copy_to(device);
  }
  if (device.is_cpu()) return export_dlpack(values);
  const py::object storage =
      values.size() > 0 ? py::reinterpret_borrow<py::object>(lender.storage_at(values.data()).get())
                        : gpus.attr("allocate")(device.index(), 0);
  py::list shape;
  for (const int64_t length : values.shape()) shape.append(length);
  return gpus.attr("tensor")(storage, to_text(values.dtype()), shape);
}

/// Takes the steps that the tape has not taken. A tape without nodes has not run the function.
std::vector<Tensor> differentiate(py::handle run, std::span<const Step> steps, const Tape& tape,
                                  bool record_last_step) {
  auto unused = tape.xs.end();
  for (const Step& step : steps) {
    if (std::ssize(step.of) > unused - tape.xs.begin()) throw ValueError("a cotangent is missing.");
    unused -= std::ssize(step.of);
  }
  const bool is_resumed = !tape.nodes.empty();
  std::vector<Tensor> ys;
  if (!is_resumed) {
    const py::object results = run(to_tuple(std::vector(tape.xs.begin(), unused)));
    for (const py::handle y : results) ys.push_back(read<Tensor>({y, "a result"}));
  }
  for (const Step& step : steps) {
    std::vector<Tensor> of, by, cotangents;
    for (const size_t i : step.of) {
      const Tensor& cotangent = cotangents.emplace_back(*unused++);
      // A backward pass starts from a result's node, and takes only the shape from its values.
      const bool is_on_tape = is_resumed && &step == &steps.front();
      of.push_back(is_on_tape ? Tensor(cotangent.array(), tape.nodes.at(i)) : ys.at(i));
    }
    for (const size_t i : step.by) by.push_back(tape.xs.at(i));
    const bool record = record_last_step || &step != &steps.back();
    ys = run_backward_pass([&] { return gradients(of, by, cotangents, record); });
  }
  return ys;
}

py::tuple evaluate(const std::string& name, py::handle run, py::handle listed_steps,
                   py::handle given, py::handle to_dlpack, py::handle listed_tracked,
                   py::handle earlier, int64_t thread_count, py::handle gpus, bool is_pure) {
  TorchLender lender(gpus);
  const Borrowing borrowing(lender, /*joins_own_stream=*/!is_pure);
  const py::list tensors = py::reinterpret_borrow<py::object>(given);
  const auto tracked = listed_tracked.cast<Indices>();
  std::vector<bool> is_variable(tensors.size());
  for (const size_t i : tracked) is_variable.at(i) = true;
  std::vector<Step> steps;
  for (const py::handle listed : listed_steps) {
    auto [of, by] = listed.cast<std::pair<Indices, Indices>>();
    for (const size_t i : by) is_variable.at(i) = true;
    steps.push_back({std::move(of), std::move(by)});
  }

  Tape tape;
  if (!earlier.is_none() && serves(capsule_value<Tape>(earlier), tensors, is_variable)) {
    tape = capsule_value<Tape>(earlier);
    if (tape.pullbacks) PullbackCollector::add(tape.pullbacks);
  }
  for (size_t i = tape.xs.size(); i < tensors.size(); ++i) {
    const Call call(name.c_str());
    borrow(tape, tensors[i], to_dlpack, is_variable[i]);
  }

  const Recording recording(!tracked.empty() || !steps.empty());
  const GuestOfThreads guest(static_cast<int>(thread_count));
  std::vector<Tensor> ys =
      differentiate(run, std::span(steps).subspan(tape.step_count), tape, !tracked.empty());
  tape.step_count = steps.size();
  tape.pullbacks = py::reinterpret_borrow<py::object>(PullbackCollector::collected());
  tape.nodes.clear();
  py::list results, varies;
  for (Tensor& y : ys) {
    varies.append(tape.nodes.emplace_back(y.node()) != nullptr);
    const Call call(name.c_str());
    Array values = std::exchange(y, none).array();
    results.append(hand_over(std::move(values), lender, gpus));
  }
  return py::make_tuple(results, varies,
                        tracked.empty() ? py::none() : make_capsule(std::move(tape)));
}

const Bindings bindings([](py::module_& m) {
  def(m,
      "_evaluate(name, run, steps, tensors, to_dlpack, tracked, tape, thread_count, gpus, is_pure)"
      " -> tuple[list[Any], list[bool], Any]",
      "", evaluate);
});

}  // namespace
}  // namespace pullback::python
