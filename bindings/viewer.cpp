// Binds the tape viewer and detect_nan, which pullback/_viewer.py wraps.
#include "pullback/viewer.h"

#include "autograd/scoped_value.h"
#include "bindings/call_reports.h"
#include "bindings/define.h"
#include "pullback/detect_nan.h"

namespace pullback::python {
namespace {

/// One for each `with detect_nan()` block that this thread is inside.
thread_local std::vector<std::unique_ptr<DetectNan>> detectors;

/// Calls a Python function after each recorded op, so that it can see which variables hold the
/// results.
class AfterEachOp : Observer {
 public:
  explicit AfterEachOp(py::handle function) : function_(function) {}

 private:
  void computed(std::string_view, Tensors, const Tensor& output) override {
    if (!output.requires_grad()) return;
    const py::gil_scoped_acquire gil;
    function_();
  }
  bool wants_gradients() const override { return false; }

  py::handle function_;
};

/// `tape(f, *xs)`. `names` are those of f's parameters.
py::object tape_of_run(py::handle f, const std::vector<std::optional<Tensor>>& xs,
                       const std::vector<std::string>& names,
                       const std::optional<Tensor>& cotangent, py::handle after_each_op) {
  std::vector<Tensor> arguments;
  arguments.reserve(xs.size());
  for (const auto& x : xs) arguments.push_back(x.value_or(none));
  const auto function = [&](Tensors inputs) {
    // An argument without a name of its own takes that of f's parameter.
    for (size_t i = 0; i < std::min(inputs.size(), names.size()); ++i) {
      if (inputs[i].requires_grad() && name_of(arguments[i]).empty()) named(inputs[i], names[i]);
    }
    const AfterEachOp observer(after_each_op);
    const py::object result = f(*to_tuple(inputs));
    if (const TensorObject* tensor = as_tensor_object(result)) return tensor->current();
    throw TypeError(
        "tape: the function must give a tensor, but its result is ", describe_object(result),
        ". Return one tensor, computed with pullback's ops and not those of math or NumPy.");
  };
  const InterruptCheck interrupt_check;
  const ScopedValue taping(is_taping, true);
  return make_capsule(tape(function, arguments, cotangent.value_or(none)));
}

/// The fields of Python's Step class, in their order.
py::tuple describe_step(py::handle tape, int64_t position) {
  const Tape::Step& step = capsule_value<Tape>(tape).steps.at(position);
  return py::make_tuple(step.op, step.name, step.shape, step.dtype, step.inputs, step.value,
                        step.cotangent, to_tuple(step.gradients));
}

/// The constants that have an axis and no name.
std::vector<Tensor> unnamed_data(py::handle tape) {
  std::vector<Tensor> data;
  for (const auto& [name, value] : capsule_value<Tape>(tape).constants) {
    if (name.empty() && value.rank() > 0) data.push_back(value);
  }
  return data;
}

/// A copy of the tape, in which each of `xs` goes by its entry of `names`.
py::object with_names(py::handle tape, const std::vector<std::string>& names,
                      const std::vector<Tensor>& xs) {
  std::vector<std::pair<std::string, Tensor>> tensors;
  tensors.reserve(names.size());
  for (size_t i = 0; i < names.size(); ++i) tensors.emplace_back(names[i], xs.at(i));
  Tape copy = capsule_value<Tape>(tape);
  copy.add_names(tensors);
  return make_capsule(std::move(copy));
}

/// A tracked tensor is returned as the same Python object, so that a parameter stays a parameter.
py::object with_name(py::handle x, const std::string& name) {
  const Tensor result = named(read<Tensor>({x, "x"}), name);
  return result.requires_grad() ? py::reinterpret_borrow<py::object>(x) : to_python(result);
}

void enter_detect_nan(py::handle locate) {
  detectors.push_back(std::make_unique<DetectNan>([f = shared_reference(locate)] {
    const py::gil_scoped_acquire gil;
    return py::handle(f.get())().cast<std::string>();
  }));
}

void translate_exception(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const FloatingPointError& error) {
    py::set_error(PyExc_FloatingPointError, error.what());
  }
}

const Bindings bindings([](py::module_& m) {
  py::register_local_exception_translator(translate_exception);
  const char* named_doc = "Returns the tensor, which `tape` will now show under `name`.";
  def(m, "named(x, name) -> Tensor", named_doc, with_name);
  def(tensor_class(), "named(self, name) -> Tensor", named_doc, with_name);

  def(m, "_tape(y)", "", [](const Tensor& y) { return make_capsule(tape(y)); });
  def(m, "_tape_of_run(f, xs, names, cotangent, after_each_op)", "", tape_of_run);
  def(m, "_is_taping() -> bool", "", [] { return is_taping; });
  def(m, "_tape_unnamed_data(tape) -> list[Tensor]", "", unnamed_data);
  def(m, "_tape_with_names(tape, names, xs) -> object", "", with_names);
  def(m, "_tape_explain(tape) -> str", "",
      [](py::handle tape) { return capsule_value<Tape>(tape).explain(); });
  def(m, "_tape_size(tape) -> int", "",
      [](py::handle tape) { return capsule_value<Tape>(tape).size(); });
  def(m, "_tape_step(tape, position)", "", describe_step);
  def(m, "_tape_table(tape) -> str", "",
      [](py::handle tape) { return capsule_value<Tape>(tape).table(); });
  def(m, "_tape_dot(tape) -> str", "",
      [](py::handle tape) { return capsule_value<Tape>(tape).to_dot(); });
  def(m, "_tape_html(tape) -> str", "",
      [](py::handle tape) { return capsule_value<Tape>(tape).to_html(); });

  def(m, "_enter_detect_nan(locate)", "", enter_detect_nan);
  def(m, "_detect_nan_depth() -> int", "", [] { return detectors.size(); });
  def(m, "_exit_detect_nan()", "", [] {
    if (detectors.empty()) throw RuntimeError("detect_nan: this thread has not entered it.");
    detectors.pop_back();
  });
});

}  // namespace
}  // namespace pullback::python
