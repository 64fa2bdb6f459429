// The tape viewer and detect_nan. pullback/_viewer.py gives them their public form.
#include "pullback/viewer.h"

#include "bindings/define.h"
#include "pullback/detect_nan.h"

namespace pullback::python {
namespace {

thread_local std::vector<std::unique_ptr<DetectNan>> detectors;

py::object tape_of_run(py::handle f, const std::vector<std::optional<Tensor>>& xs,
                       const std::vector<std::string>& names,
                       const std::optional<Tensor>& cotangent) {
  std::vector<Tensor> arguments;
  arguments.reserve(xs.size());
  for (const auto& x : xs) arguments.push_back(x.value_or(none));
  const auto function = [&](Tensors fresh) {
    // An argument without a name of its own takes that of f's parameter.
    for (size_t i = 0; i < std::min(fresh.size(), names.size()); ++i) {
      if (fresh[i].requires_grad() && name_of(arguments[i]).empty()) named(fresh[i], names[i]);
    }
    const py::object result = f(*to_tuple(fresh));
    if (const TensorObject* tensor = as_tensor_object(result)) return tensor->current();
    throw TypeError("tape: the function must give a tensor, but its result is ", kind_of(result),
                    ".");
  };
  const Interruptible interruptible;
  return capsule_with(tape(function, arguments, cotangent.value_or(none)));
}

py::tuple describe_step(py::handle tape, int64_t position) {
  const Tape::Step& step = held_in<Tape>(tape).steps.at(position);
  return py::make_tuple(step.op, step.name, step.shape, step.dtype, step.inputs, step.value,
                        step.cotangent, to_tuple(step.gradients));
}

/// A parameter stays the same object, so that it is still a parameter.
py::object with_name(py::handle x, const std::string& name) {
  const Tensor result = named(read<Tensor>({x, "x"}), name);
  return result.requires_grad() ? py::reinterpret_borrow<py::object>(x) : to_python(result);
}

void enter_detect_nan(py::handle locate) {
  detectors.push_back(std::make_unique<DetectNan>([f = share(locate)] {
    const py::gil_scoped_acquire locked;
    return py::handle(f.get())().cast<std::string>();
  }));
}

void translate(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const FloatingPointError& error) {
    py::set_error(PyExc_FloatingPointError, error.what());
  }
}

const Bindings bindings([](py::module_& m) {
  py::register_local_exception_translator(translate);
  const char* naming = "The same tensor, which views of the tape will call `name`.";
  def(m, "named(x, name) -> Tensor", naming, with_name);
  def(tensor_class(), "named(self, name) -> Tensor", naming, with_name);

  def(m, "_tape(y)", "", [](const Tensor& y) { return capsule_with(tape(y)); });
  def(m, "_tape_of_run(f, xs, names, cotangent)", "", tape_of_run);
  def(m, "_tape_size(tape) -> int", "", [](py::handle tape) { return held_in<Tape>(tape).size(); });
  def(m, "_tape_step(tape, position)", "", describe_step);
  def(m, "_tape_table(tape) -> str", "",
      [](py::handle tape) { return held_in<Tape>(tape).table(); });
  def(m, "_tape_dot(tape) -> str", "",
      [](py::handle tape) { return held_in<Tape>(tape).to_dot(); });
  def(m, "_tape_html(tape) -> str", "",
      [](py::handle tape) { return held_in<Tape>(tape).to_html(); });

  def(m, "_enter_detect_nan(locate)", "", enter_detect_nan);
  def(m, "_detect_nan_depth() -> int", "", [] { return detectors.size(); });
  def(m, "_exit_detect_nan()", "", [] {
    if (detectors.empty()) throw RuntimeError("detect_nan: this thread has not entered it.");
    detectors.pop_back();
  });
});

}  // namespace
}  // namespace pullback::python
