// Binds the derivative functions. pullback/_derivatives.py handles `argnums` and keyword arguments.
#include <numeric>

#include "bindings/define.h"
#include "pullback/recompute.h"

namespace pullback::python {
namespace {

/// One for each `with` block, such as no_grad, that this thread is inside.
thread_local std::vector<std::unique_ptr<Recording>> recording_stack;

/// Reads the arguments to differentiate with respect to. A Python integer counts as a float, as in
/// `grad(f)(1)`.
std::vector<Tensor> read_variables(const char* name, py::handle given) {
  const Call call(name);
  py::list items = read_list({given, "xs"});
  for (size_t i = 0; i < items.size(); ++i) {
    if (PyLong_CheckExact(items[i].ptr())) items[i] = py::float_(items[i]);
  }
  return read<std::vector<Tensor>>({items, "xs"});
}

/// `f` must return a tensor. An array or a float was not recorded, so accepting one would silently
/// give a gradient of zero.
Function read_function(const char* name, py::handle f) {
  if (PyCallable_Check(f.ptr()) == 0) {
    throw TypeError(name, ": f must be a function, but is ", describe_object(f), ".");
  }
  return wrap_callable<Tensor>(f, [name](py::handle result) {
    if (const TensorObject* tensor = as_tensor_object(result)) return tensor->current();
    throw TypeError(name, ": the function must give a tensor, but its result is ",
                    describe_object(result), ". Compute it with pullback's ops.");
  });
}

Tensor read_cotangent(const char* name, py::handle given, const Tensor& y) {
  const Call call(name);
  return given.is_none() ? none : read_like({given, "cotangent"}, y);
}

Gradients compute_gradients(py::handle y, py::handle xs, py::handle cotangent, bool create_graph) {
  std::optional<Call> error_prefix(std::in_place, "gradients");
  const auto as_sequence = [](py::handle x) -> py::object {
    return as_tensor_object(x) != nullptr ? py::make_tuple(x)
                                          : py::reinterpret_borrow<py::object>(x);
  };
  const bool is_sequence = is_list_or_tuple(y);
  const auto ys = is_sequence ? read<Gradients>({y, "y"}) : Gradients{read<Tensor>({y, "y"})};
  const auto variables = read<Gradients>({as_sequence(xs), "xs"});
  Gradients cotangents(ys.size());
  if (!cotangent.is_none()) {
    const py::list given =
        read_list({is_sequence ? cotangent : py::make_tuple(cotangent), "cotangent"});
    cotangents.resize(given.size());
    for (size_t i = 0; i < std::min(ys.size(), given.size()); ++i) {
      cotangents[i] = read_cotangent("gradients", given[i].ptr(), ys[i]);
    }
  }
  error_prefix.reset();
  return run_backward_pass([&] { return gradients(ys, variables, cotangents, create_graph); });
}

/// Serves both `grad` and `value_and_grad`. Without `with_value`, the value may be None.
py::tuple value_and_gradients(py::handle f, py::handle xs, bool with_value) {
  const char* name = with_value ? "value_and_grad" : "grad";
  const Function function = read_function(name, f);
  const std::vector<Tensor> variables = read_variables(name, xs);
  std::vector<int> argnums(variables.size());
  std::iota(argnums.begin(), argnums.end(), 0);
  const ValueAndGrad result = run_backward_pass([&] {
    if (!with_value && variables.size() == 1) {
      return ValueAndGrad{none, {grad(function)(variables)}};
    }
    return value_and_grad(function, argnums)(variables);
  });
  return py::make_tuple(result.value, to_tuple(result.gradients));
}

/// The body of the `pull` that `vjp` returns. `run` is a capsule with the Vjp, and `pullbacks` are
/// those of the custom ops that it recorded.
Gradients run_pull(py::handle run, py::handle pullbacks, py::handle cotangent) {
  if (!pullbacks.is_none()) PullbackCollector::add(pullbacks);
  const Vjp& recorded = capsule_value<Vjp>(run);
  const Tensor output_cotangent = read_cotangent("vjp", cotangent, recorded.value);
  return run_backward_pass([&] { return recorded.pull(output_cotangent); });
}

py::tuple value_and_pull(py::handle f, py::handle xs) {
  const Vjp run = vjp(read_function("vjp", f), read_variables("vjp", xs));
  const py::handle pullbacks = PullbackCollector::collected();
  const py::object make_pull = py::module_::import("pullback._derivatives").attr("make_pull");
  return py::make_tuple(run.value, make_pull(make_capsule(run), pullbacks ? pullbacks : Py_None));
}

py::tuple value_and_tangent(py::handle f, py::handle xs, py::handle tangents) {
  const bool is_sequence = is_list_or_tuple(xs);
  const std::vector<Tensor> variables =
      read_variables("jvp", is_sequence ? xs : py::make_tuple(xs));
  std::vector<Tensor> input_tangents;
  {
    const Call call("jvp");
    for (const py::handle x :
         read_list({is_sequence ? tangents : py::make_tuple(tangents), "tangents"})) {
      const size_t i = input_tangents.size();  // jvp itself reports a wrong count.
      input_tangents.push_back(i < variables.size() ? read_like({x, "a tangent"}, variables[i])
                                                    : none);
    }
  }
  const Function function = read_function("jvp", f);
  const Jvp result = run_backward_pass([&] { return jvp(function, variables, input_tangents); });
  return py::make_tuple(result.value, result.tangent);
}

/// Reads what a custom op's pullback returned. An array is converted to its input's dtype and
/// device, because NumPy arithmetic often widens float32 to float64 unasked.
Gradients read_gradients(const std::string& op, py::handle result, Tensors inputs) {
  const bool is_sequence = is_list_or_tuple(result);
  const std::string name = op + ": a gradient from its pullback";
  Gradients out;
  for (const py::handle g : read_list({is_sequence ? result : py::make_tuple(result)})) {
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
    return copy_to_tensor(y, text(name, ": the result of its forward").c_str(), {}, device);
  };
  // Its arguments are the cotangent and then the op's inputs.
  const auto pull = [name, f = std::make_shared<WeakPullback>(pullback)](Tensors arguments) {
    const py::gil_scoped_acquire gil;
    return read_gradients(name, f->function()(*to_tuple(arguments)),
                          {arguments.data() + 1, arguments.size() - 1});
  };
  return custom_op(name, wrap_callable<Tensor>(forward, read_result), pull)(xs);
}

/// `results` calls the user's function, on arguments that it holds itself, and gives a list.
std::vector<Tensor> run_recompute(py::handle results, const std::vector<Tensor>& xs) {
  const auto run = [f = std::make_shared<WeakPullback>(results)](Tensors) {
    const py::gil_scoped_acquire gil;
    std::vector<Tensor> ys;
    for (const auto& y : read<std::vector<std::optional<Tensor>>>({f->function()()})) {
      ys.push_back(y.value_or(none));
    }
    return ys;
  };
  return recompute_several(run, xs);
}

const Bindings bindings([](py::module_& m) {
  def(m, "gradients(y, xs, cotangent=None, create_graph=False) -> list[Tensor]",
      "The gradient of `y` with respect to each tracked tensor in `xs`, as a list. It is zeros\n"
      "for one that `y` does not depend on. Unlike `backward`, this changes no `grad` and\n"
      "frees nothing.\n\n"
      "If `y` has more than one element, it needs a `cotangent`: weights of its shape, so that\n"
      "what is differentiated is `sum(cotangent * y)`. `y` may also be a list, with a list of\n"
      "cotangents. With `create_graph`, the results can be differentiated again.",
      compute_gradients);
  def(m, "vjp(f, *xs) -> tuple[Tensor, Callable[..., tuple[Tensor, ...]]]",
      "The vector-Jacobian product, or reverse mode. It returns `(y, pull)`, where\n"
      "`y = f(*xs)`.\n\n"
      "`pull(cotangent)` takes weights of the shape of `y`, and returns a tuple with the\n"
      "gradient of `sum(cotangent * y)` with respect to each x. If `y` has one element,\n"
      "`pull()` is enough.",
      value_and_pull);
  def(m, "jvp(f, xs, tangents) -> tuple[Tensor, Tensor]",
      "The Jacobian-vector product, or forward mode. It returns `y = f(*xs)` and the rate at\n"
      "which `y` changes as each x moves along its tangent, a direction of the same shape as\n"
      "that x.\n\n"
      "`xs` and `tangents` are sequences of equal length, or one tensor each.",
      value_and_tangent);
  def(m, "jacobian(f, x)",
      "The derivative of every element of `y = f(x)` with respect to every element of `x`, as\n"
      "a tensor of shape `y.shape + x.shape`.",
      [](py::handle f, py::handle x) {
        const Function function = read_function("jacobian", f);
        const Tensor variable = read_variables("jacobian", py::make_tuple(x))[0];
        return run_backward_pass([&] { return jacobian(function, variable); });
      });
  def(m, "is_recording() -> bool",
      "Whether this thread records ops for differentiation. It is False inside `no_grad`.",
      is_recording);

  def(m, "_value_and_gradients(f, xs, with_value) -> tuple[Tensor, tuple[Tensor, ...]]", "",
      value_and_gradients);
  def(m, "_pull(run, pullbacks, cotangent) -> list[Tensor]", "", run_pull);
  def(m, "_custom_op(name, forward, pullback, xs)", "", run_custom_op);
  def(m, "_recompute(results, xs) -> list[Tensor | None]", "", run_recompute);
  def(m, "_parameter(x) -> Tensor", "A new parameter that shares the elements of x.",
      [](const Tensor& x) { return Parameter(x); });
  def(m, "_enter_recording(on)", "",
      [](bool on) { recording_stack.push_back(std::make_unique<Recording>(on)); });
  def(m, "_recording_depth() -> int", "", [] { return recording_stack.size(); });
  def(m, "_exit_recording()", "", [] {
    if (recording_stack.empty()) throw RuntimeError("no_grad: this thread has not entered it.");
    recording_stack.pop_back();
  });
});

}  // namespace
}  // namespace pullback::python
