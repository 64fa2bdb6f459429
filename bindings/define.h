// `def`, which turns a C++ function into a Python one.
//
//   const Bindings bindings([](py::module_& m) {
//     def(m, "flip(x, axis=None)", "Reverses the order along some axes, or all.", flip);
//   });
//
// That one call gives the function its keywords, defaults, docstring, type stub and entry in
// `__all__`. It replaces pybind11's `def`, which answers a bad call with a list of signatures
// instead of naming the argument that is wrong. A call from Python goes through three steps:
// `bind_arguments` (define.cpp) puts the arguments in order, `Reader<T>` (convert.h) converts each
// one, and `convert_and_call` runs the function, without the GIL if that is worthwhile.
#pragma once

#include "bindings/convert.h"
#include "bindings/signature.h"

namespace pullback::python {

/// An instance at file scope registers a function that adds the file's bindings to the module.
struct Bindings {
  explicit Bindings(void (*add)(py::module_&));
  static std::vector<void (*)(py::module_&)>& all();
};

/// Turns the C++ exception that is being handled into Python's current error.
void set_python_error();

/// Runs the body of a function that CPython calls directly. If it throws, this sets Python's error
/// and returns `error_value`.
template <class Result, class Body>
Result with_python_errors(Result error_value, const Body& body) {
  const PullbackCollector collector;
  try {
    return body();
  } catch (const std::exception&) {
    set_python_error();
    return error_value;
  }
}

/// A CPU op on up to this many elements keeps the GIL. It is over in microseconds, whereas
/// getting the GIL back from a busy thread can take milliseconds.
inline constexpr int64_t max_elements_with_gil = 1024;

/// Whether an argument could make a call slow enough that the GIL is worth releasing.
inline bool is_expensive(const Tensor& x) {
  return x && (x.size() > max_elements_with_gil || !x.device().is_cpu());
}
inline bool is_expensive(const Operand& x) { return is_expensive(x.tensor()); }
inline bool is_expensive(const std::vector<Tensor>&) { return true; }
inline bool is_expensive(const Shape& shape) {
  double size = 1;  // The shape has not been checked yet, so an integer could overflow.
  for (const int64_t length : shape) size *= static_cast<double>(length);
  return size > max_elements_with_gil;
}
template <class T>
bool is_expensive(const T&) {
  return false;
}

/// Everything that is known about one function that `def` has added.
struct Definition {
  using ErasedFunction = void (*)();
  using Invoker = py::object (*)(const Definition&, std::span<PyObject* const>);

  // These come from the C++ function's type.
  ErasedFunction function;
  Invoker invoke;                        // casts `function` back to its type and calls it
  std::vector<std::string> annotations;  // each parameter's type in the stubs
  std::string result_annotation;

  // These come from the other arguments of `def`.
  Signature signature;
  std::string class_name;  // empty unless it is a method
  std::string doc;
  std::vector<std::string> parameter_names;
  std::vector<py::object> defaults;  // null for a required parameter
  size_t positional_count = 0;       // how many arguments may be given by position
  bool is_variadic = false;          // whether the parameter after those is a `*name`
  PyMethodDef method;

  /// A private `_name` does the work of a public `name`, so its errors use the public name.
  const char* name_in_errors() const {
    const std::string& name = signature.name;
    const bool is_private = name[0] == '_' && name[1] != '_';
    return name.c_str() + (is_private ? 1 : 0);
  }
};

/// The part of `def` that does not depend on the function's type.
void add_definition(py::handle scope, std::string_view signature, const char* doc,
                    Definition incomplete);
/// (class name, name, parameters, annotations, result) of each definition, for write_stubs.py.
py::list describe_definitions();

/// Converts one Python value per parameter, calls the C++ function and converts its result.
template <class Result, class... Types, size_t... I>
py::object convert_and_call(const Definition& definition, std::span<PyObject* const> values,
                            std::index_sequence<I...>) {
  constexpr bool needs_gil =
      std::is_base_of_v<py::handle, Result> || (std::is_same_v<py::handle, Types> || ...);
  // This names the function in conversion errors. Once it runs, the function names itself.
  std::optional<Call> error_prefix(std::in_place, definition.name_in_errors());
  const auto call_with = [&](auto&&... arguments) {
    error_prefix.reset();
    const GilRelease no_gil(!needs_gil && (is_expensive(arguments) || ...));
    return reinterpret_cast<Result (*)(Types...)>(definition.function)(std::move(arguments)...);
  };
  const auto call = [&] {
    return call_with(
        read<std::decay_t<Types>>({values[I], definition.parameter_names[I].c_str(), values})...);
  };
  if constexpr (std::is_void_v<Result>) {
    call();
    return py::none();
  } else if constexpr (std::is_base_of_v<py::handle, Result>) {
    return call();
  } else {
    return py::cast(call());
  }
}

/// The result's type in the stubs, where the signature gives none.
template <class Result>
const char* default_result_annotation() {
  if (std::is_void_v<Result>) return "None";
  return std::is_same_v<Result, Tensor> ? "Tensor" : "Any";
}

/// Adds a function to a module, or a method to a class.
///
/// `signature` is written as in Python, with literal defaults and perhaps a `*` or `*name`. It ends
/// in "-> type" unless the result is a Tensor or void. Each parameter's C++ type needs a `Reader`.
/// `doc` also goes into docs/api.md. A function that takes or returns a Python object keeps the
/// GIL, and any other runs without it if an argument `is_expensive`.
template <class Result, class... Types>
void def(py::handle scope, std::string_view signature, const char* doc,
         Result (*function)(Types...)) {
  const auto invoke = [](const Definition& definition, std::span<PyObject* const> values) {
    return convert_and_call<Result, Types...>(definition, values,
                                              std::index_sequence_for<Types...>());
  };
  add_definition(scope, signature, doc,
                 {.function = reinterpret_cast<Definition::ErasedFunction>(function),
                  .invoke = invoke,
                  .annotations = {Reader<std::decay_t<Types>>::annotation()...},
                  .result_annotation = default_result_annotation<Result>()});
}

/// The same for a lambda without captures.
template <class Lambda>
requires std::is_class_v<Lambda>
void def(py::handle scope, std::string_view signature, const char* doc, Lambda lambda) {
  def(scope, signature, doc, +lambda);
}

/// The `scope` for Tensor's methods.
inline py::handle tensor_class() { return reinterpret_cast<PyObject*>(tensor_type); }

}  // namespace pullback::python
