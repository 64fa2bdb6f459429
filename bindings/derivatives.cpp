// Derivatives. pullback/_derivatives.py deals with the arguments that are not tensors.
#include <numeric>

#include "bindings/define.h"

namespace pullback::python {
namespace {

thread_local std::vector<std::unique_ptr<Recording>> modes;  // one for each open `with` block

template <class Body>
auto sweeping(const Body& body) {
  const Unlocked unlocked;
  const Interruptible interruptible;
  return body();
}

/// The arguments to differentiate by. A Python integer stands for a float, as in `grad(f)(1)`.
std::vector<Tensor> read_variables(const char* name, py::handle given) {
  const Call call(name);
  py::list items = items_of({given, "xs"});
  for (size_t i = 0; i < items.size(); ++i) {
    if (PyLong_CheckExact(items[i].ptr())) items[i] = py::float_(items[i]);
  }
  return read<std::vector<Tensor>>({items, "xs"});
}

/// An array or a float as the result would mean that the tape was left, and give zeros silently.
Function read_function(const char* name, py::handle f) {
  if (PyCallable_Check(f.ptr()) == 0) {
    throw TypeError(name, ": f must be a function, but is ", kind_of(f), ".");
  }
  return function_of<Tensor>(f, [name](py::handle result) {
    if (const TensorObject* tensor = as_tensor_object(result)) return tensor->current();
    throw TypeError(name, ": the function must give a tensor, but its result is ", kind_of(result),
                    ". Compute it with pullback's ops.");
  });
}

Tensor read_cotangent(const char* name, py::handle given, const Tensor& y) {
  const Call call(name);
  return given.is_none() ? none : read_like({given, "cotangent"}, y);
}

Gradients gradients_of(py::handle y, py::handle xs, py::handle cotangent, bool create_graph) {
  std::optional<Call> reading(std::in_place, "gradients");
  const auto listed = [](py::handle x) -> py::object {
    return as_tensor_object(x) != nullptr ? py::make_tuple(x)
                                          : py::reinterpret_borrow<py::object>(x);
  };
  const bool several = PyList_Check(y.ptr()) || PyTuple_Check(y.ptr());
  const auto ys = several ? read<Gradients>({y, "y"}) : Gradients{read<Tensor>({y, "y"})};
  const auto by = read<Gradients>({listed(xs), "xs"});
  Gradients seeds(ys.size());
  if (!cotangent.is_none()) {
    const py::list given = items_of({several ? cotangent : py::make_tuple(cotangent), "cotangent"});
    seeds.resize(given.size());
    for (size_t i = 0; i < std::min(ys.size(), given.size()); ++i) {
      seeds[i] = read_cotangent("gradients", given[i].ptr(), ys[i]);
    }
  }
  reading.reset();
  return sweeping([&] { return gradients(ys, by, seeds, create_graph); });
}

py::tuple value_and_gradients(py::handle f, py::handle xs, bool with_value) {
  const char* name = with_value ? "value_and_grad" : "grad";
  const Function function = read_function(name, f);
  const std::vector<Tensor> by = read_variables(name, xs);
  std::vector<int> argnums(by.size());
  std::iota(argnums.begin(), argnums.end(), 0);
  const ValueAndGrad both = sweeping([&] {
    if (!with_value && by.size() == 1) return ValueAndGrad{none, {grad(function)(by)}};
    return value_and_grad(function, argnums)(by);
  });
  return py::make_tuple(both.value, to_tuple(both.gradients));
}

Gradients pull_of_run(py::handle run, py::handle pullbacks, py::handle cotangent) {
  if (!pullbacks.is_none()) CallScope::keep(pullbacks);
  const Vjp& held = held_in<Vjp>(run);
  const Tensor seed = read_cotangent("vjp", cotangent, held.value);
  return sweeping([&] { return held.pull(seed); });
}

py::tuple value_and_pull(py::handle f, py::handle xs) {
  const Vjp run = vjp(read_function("vjp", f), read_variables("vjp", xs));
  const py::handle pullbacks = CallScope::kept();
  const py::object make_pull = py::module_::import("pullback._derivatives").attr("make_pull");
  return py::make_tuple(run.value, make_pull(capsule_with(run), pullbacks ? pullbacks : Py_None));
}

py::tuple value_and_tangent(py::handle f, py::handle xs, py::handle tangents) {
  const bool several = PyList_Check(xs.ptr()) || PyTuple_Check(xs.ptr());
  const std::vector<Tensor> by = read_variables("jvp", several ? xs : py::make_tuple(xs));
  std::vector<Tensor> along;
  {
    const Call call("jvp");
    for (const py::handle x :
         items_of({several ? tangents : py::make_tuple(tangents), "tangents"})) {
      along.push_back(along.size() < by.size() ? read_like({x, "a tangent"}, by[along.size()])
                                               : none);
    }
  }
  const Function function = read_function("jvp", f);
  const Jvp both = sweeping([&] { return jvp(function, by, along); });
  return py::make_tuple(both.value, both.tangent);
}

/// A gradient that comes as an array takes its input's dtype and device: NumPy promotes freely.
Gradients read_gradients(const std::string& op, py::handle result, Tensors inputs) {
  const bool several = PyList_Check(result.ptr()) || PyTuple_Check(result.ptr());
  const std::string name = op + ": a gradient from its pullback";
  Gradients out;
  for (const py::handle g : items_of({several ? result : py::make_tuple(result)})) {
    const bool skipped = g.is_none() || out.size() >= inputs.size();
    out.push_back(skipped ? none : read_like({g, name.c_str()}, inputs[out.size()]));
  }
  return out;
}

Tensor run_custom_op(const std::string& name, py::handle forward, py::handle pullback,
                     const std::vector<Tensor>& xs) {
  const Device device = xs.empty() ? Device() : xs[0].device();
  const auto read_result = [&](py::handle y) {
    if (const TensorObject* tensor = as_tensor_object(y)) return tensor->current();
    return copy_of(y, text(name, ": the result of its forward").c_str(), {}, device);
  };
  const auto pull = [name, f = std::make_shared<WeakPullback>(pullback)](Tensors arguments) {
    const py::gil_scoped_acquire locked;
    return read_gradients(name, f->function()(*to_tuple(arguments)),
                          {arguments.data() + 1, arguments.size() - 1});
  };
  return custom_op(name, function_of<Tensor>(forward, read_result), pull)(xs);
}

const Bindings bindings([](py::module_& m) {
  def(m, "gradients(y, xs, cotangent=None, create_graph=False) -> list[Tensor]",
      "The derivative of sum(cotangent * y) by each x, with zeros for one that is unused.\n\n"
      "No grad changes and nothing is freed. With create_graph the results are recorded, and so\n"
      "differentiable. y may be a list, with a list of cotangents.",
      gradients_of);
  def(m, "vjp(f, *xs) -> tuple[Tensor, Callable[..., tuple[Tensor, ...]]]",
      "(y, pull) for y = f(*xs), where pull(cotangent) gives one gradient per x.", value_and_pull);
  def(m, "jvp(f, xs, tangents) -> tuple[Tensor, Tensor]",
      "(y, its tangent) for y = f(*xs), given one tangent per x.", value_and_tangent);
  def(m, "jacobian(f, x)", "Every derivative of y = f(x), with shape y.shape + x.shape.",
      [](py::handle f, py::handle x) {
        const Function function = read_function("jacobian", f);
        const Tensor by = read_variables("jacobian", py::make_tuple(x))[0];
        return sweeping([&] { return jacobian(function, by); });
      });
  def(m, "is_recording() -> bool", "Whether this thread records steps; False under no_grad.",
      is_recording);

  def(m, "_value_and_gradients(f, xs, with_value) -> tuple[Tensor, tuple[Tensor, ...]]", "",
      value_and_gradients);
  def(m, "_pull(run, pullbacks, cotangent) -> list[Tensor]", "", pull_of_run);
  def(m, "_custom_op(name, forward, pullback, xs)", "", run_custom_op);
  def(m, "_parameter(x) -> Tensor", "A new leaf that shares the elements of x.",
      [](const Tensor& x) { return Parameter(x); });
  def(m, "_enter_recording(on)", "",
      [](bool on) { modes.push_back(std::make_unique<Recording>(on)); });
  def(m, "_recording_depth() -> int", "", [] { return modes.size(); });
  def(m, "_exit_recording()", "", [] {
    if (modes.empty()) throw RuntimeError("no_grad: this thread has not entered it.");
    modes.pop_back();
  });
});

}  // namespace
}  // namespace pullback::python
