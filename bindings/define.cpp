// Creates the Python function for each `def`, and matches a call's arguments to its parameters.
#include "bindings/define.h"

#include <pybind11/detail/exception_translation.h>
#include <pybind11/eval.h>

#include <deque>

#include "bindings/call_reports.h"

namespace pullback::python {
namespace {

/// Arguments are ordered in an array on the stack. Raise this if a function needs more.
constexpr size_t max_parameters = 12;

/// A deque, because CPython keeps pointers to its elements. It is never destroyed, because it holds
/// Python objects and the interpreter may be gone by then.
auto& definitions = *new std::deque<Definition>;

TypeError bad_call(const Definition& definition, const std::string& cause) {
  const Signature& signature = definition.signature;
  return TypeError(signature.name, ": ", cause, ". Call it as ", signature.name, "(",
                   signature.parameter_list, ").");
}

/// Finds each parameter's value by Python's rules, and calls the function. As in CPython's
/// vectorcall protocol, the values of the keyword arguments lie just past the end of `positional`.
py::object bind_arguments(const Definition& definition, std::span<PyObject* const> positional,
                          PyObject* keywords) {
  const std::vector<std::string>& names = definition.parameter_names;
  PyObject* values[max_parameters] = {};
  const size_t bound_count = std::min(positional.size(), definition.positional_count);
  std::copy_n(positional.begin(), bound_count, values);

  py::object variadic_arguments;
  if (definition.is_variadic) {
    py::list extra;
    for (PyObject* value : positional.subspan(bound_count)) extra.append(py::handle(value));
    variadic_arguments = std::move(extra);
    values[definition.positional_count] = variadic_arguments.ptr();
  } else if (positional.size() > bound_count) {
    throw bad_call(definition, text("takes at most ", bound_count, " arguments by position, not ",
                                    positional.size()));
  }

  for (Py_ssize_t k = 0; keywords != nullptr && k < PyTuple_GET_SIZE(keywords); ++k) {
    const std::string keyword = py::str(PyTuple_GET_ITEM(keywords, k));
    const size_t i = std::find(names.begin(), names.end(), keyword) - names.begin();
    if (i == names.size()) throw bad_call(definition, text("there is no argument '", keyword, "'"));
    if (values[i] != nullptr) throw bad_call(definition, text(keyword, " was given twice"));
    values[i] = positional.data()[positional.size() + k];
  }

  for (size_t i = bound_count; i < names.size(); ++i) {
    if (values[i] == nullptr) values[i] = definition.defaults[i].ptr();
    if (values[i] == nullptr) throw bad_call(definition, text(names[i], " is missing"));
  }
  py::object result = definition.invoke(definition, {values, names.size()});
  report_call(definition.signature.name, /*is_method=*/!definition.class_name.empty(), positional,
              keywords, result);
  return result;
}

// A built-in function gets its context from one `self` object. Each of ours has a tiny module as
// `self`, whose state points to its Definition. If `self` were not a module, CPython would print
// and pickle the function as a method of that object.
PyModuleDef context_module = {PyModuleDef_HEAD_INIT, "pullback", nullptr, sizeof(void*)};

/// Lets pullback/_habits.py add our spelling to the error that a call has just raised.
void advise(const Definition& definition, std::span<PyObject* const> positional,
            PyObject* keywords) {
  const py::error_already_set error;
  with_python_errors(false, [&] {
    py::list arguments;
    for (PyObject* value : positional) arguments.append(py::handle(value));
    const py::tuple names =
        keywords != nullptr ? py::reinterpret_borrow<py::tuple>(keywords) : py::tuple();
    py::module_::import("pullback._habits")
        .attr("advise")(error.value(), definition.name_in_errors(), definition.parameter_names,
                        arguments, names);
    return true;
  });
  // If giving advice failed, the call's own error is still the one to report.
  PyErr_Restore(error.type().inc_ref().ptr(), error.value().inc_ref().ptr(),
                error.trace().inc_ref().ptr());
}

/// The C function that CPython calls for every definition.
PyObject* dispatch(PyObject* self, PyObject* const* arguments, Py_ssize_t positional_count,
                   PyObject* keywords) {
  const Definition& definition = **static_cast<Definition**>(PyModule_GetState(self));
  const std::span<PyObject* const> positional(arguments, static_cast<size_t>(positional_count));
  auto* result = with_python_errors<PyObject*>(
      nullptr, [&] { return bind_arguments(definition, positional, keywords).release().ptr(); });
  const auto raised = [](PyObject* type) { return PyErr_ExceptionMatches(type) != 0; };
  if (result == nullptr && (raised(PyExc_TypeError) || raised(PyExc_ValueError))) {
    advise(definition, positional, keywords);
  }
  return result;
}

/// Fills in the parameters' names and defaults, and which of them may be given by position.
void read_parameters(Definition& definition) {
  bool is_before_star = true;
  for (std::string_view parameter : definition.signature.parameters) {
    if (parameter.starts_with('*')) {
      parameter.remove_prefix(1);
      is_before_star = false;
      definition.is_variadic = !parameter.empty();
      if (parameter.empty()) continue;
    }
    const size_t equals = parameter.find('=');
    py::object default_value;
    if (equals != std::string_view::npos) {
      default_value = py::eval(py::str(parameter.substr(equals + 1)), py::dict());
    }
    definition.parameter_names.emplace_back(parameter.substr(0, equals));
    definition.defaults.push_back(std::move(default_value));
    if (is_before_star) ++definition.positional_count;
  }
  const size_t count = definition.parameter_names.size();
  if (count != definition.annotations.size() || count > max_parameters) {
    throw TypeError("the signature of ", definition.signature.name, " does not fit its function.");
  }
}

py::object make_function(Definition& definition) {
  const std::string& name = definition.signature.name;
  // Casting by way of void (*)() avoids the warning about incompatible function types.
  const auto erased_dispatch = reinterpret_cast<Definition::ErasedFunction>(dispatch);
  definition.method = {name.c_str(), reinterpret_cast<PyCFunction>(erased_dispatch),
                       METH_FASTCALL | METH_KEYWORDS, definition.doc.c_str()};
  const py::object self = steal_or_throw(PyModule_Create(&context_module));
  *static_cast<Definition**>(PyModule_GetState(self.ptr())) = &definition;
  const py::str module_name(name.starts_with('_') ? "pullback._core" : "pullback");
  return steal_or_throw(PyCFunction_NewEx(&definition.method, self.ptr(), module_name.ptr()));
}

}  // namespace

void set_python_error() {
  // If Python has already set a MemoryError, pybind11 would replace it with a RuntimeError.
  if (PyErr_ExceptionMatches(PyExc_MemoryError) == 0) py::detail::try_translate_exceptions();
  // Python's own allocations cannot use our cached buffers, so give those back to the system.
  if (PyErr_ExceptionMatches(PyExc_MemoryError) != 0) empty_cache();
}

Bindings::Bindings(void (*add)(py::module_&)) { all().push_back(add); }

std::vector<void (*)(py::module_&)>& Bindings::all() {
  static std::vector<void (*)(py::module_&)> list;
  return list;
}

void add_definition(py::handle scope, std::string_view signature, const char* doc,
                    Definition incomplete) {
  Definition& definition = definitions.emplace_back(std::move(incomplete));
  definition.signature = parse_signature(signature);
  const Signature& parts = definition.signature;
  if (!parts.result.empty()) definition.result_annotation = parts.result;
  // CPython takes what precedes the "--" line as the signature that `inspect` reports.
  definition.doc = text(parts.name, "(", parts.parameter_list, ")\n--\n\n", doc);
  read_parameters(definition);

  py::object function = make_function(definition);
  if (PyType_Check(scope.ptr())) {
    definition.class_name = py::str(scope.attr("__name__"));
    function = steal_or_throw(PyInstanceMethod_New(function.ptr()));
  }
  scope.attr(parts.name.c_str()) = function;
}

py::list describe_definitions() {
  py::list all;
  for (const Definition& definition : definitions) {
    all.append(py::make_tuple(definition.class_name, definition.signature.name,
                              definition.signature.parameters, definition.annotations,
                              definition.result_annotation));
  }
  return all;
}

}  // namespace pullback::python
