// How a C++ function becomes a Python one.
//
//   const Bindings bindings([](py::module_& m) {
//     def(m, "flip(x, axis=None)", "Reverses the order along some axes, or all.", flip);
//   });
//
// That one line gives the keywords, the defaults, the docstring, the stub and the entry in
// `__all__`. It stands in for pybind11's own `def`, whose errors list signatures instead of naming
// the argument that is wrong.
#pragma once

#include "bindings/convert.h"

namespace pullback::python {

/// One of these at file scope adds the file's functions to the module.
struct Bindings {
  explicit Bindings(void (*add)(py::module_&));
  static std::vector<void (*)(py::module_&)>& all();
};

/// Turns the exception that is being handled into Python's current error.
void raise_in_python();

/// For a function that CPython calls: an exception becomes a Python error and the value `failed`.
template <class Result, class Body>
Result guarded(Result failed, const Body& body) {
  const CallScope scope;
  try {
    return body();
  } catch (const std::exception&) {
    raise_in_python();
    return failed;
  }
}

/// Whether an argument could make a call slow enough for releasing the GIL to be worth its cost.
inline bool is_heavy(const Tensor& x) { return x && (x.size() > 1024 || !x.device().is_cpu()); }
inline bool is_heavy(const Operand& x) { return is_heavy(x.tensor()); }
inline bool is_heavy(const std::vector<Tensor>&) { return true; }
inline bool is_heavy(const Shape& shape) {
  double size = 1;
  for (const int64_t length : shape) size *= static_cast<double>(length);
  return size > 1024;
}
template <class T>
bool is_heavy(const T&) {
  return false;
}

struct Definition {
  using Erased = void (*)();
  using Invoke = py::object (*)(const Definition&, std::span<PyObject* const>);

  Erased function;
  Invoke invoke;
  std::vector<std::string> annotations;
  std::string result;

  // The rest comes from the signature.
  std::string owner, name, parameters, doc;
  std::vector<std::string> names;
  std::vector<py::object> defaults;
  size_t positional = 0;  // how many may be given by position
  bool variadic = false;  // whether the one after those collects any more
  PyMethodDef method;

  /// A private function is named after the public one that calls it, so errors drop the underscore.
  const char* shown_name() const {
    return name.c_str() + (name[0] == '_' && name[1] != '_' ? 1 : 0);
  }
};

void add_definition(py::handle scope, std::string_view signature, const char* doc,
                    Definition definition);
/// Owner, name, parameters, annotations and result of each definition so far.
py::list describe_definitions();

template <class Result, class... Types, size_t... I>
py::object invoke(const Definition& definition, std::span<PyObject* const> values,
                  std::index_sequence<I...>) {
  constexpr bool needs_gil =
      std::is_base_of_v<py::handle, Result> || (std::is_same_v<py::handle, Types> || ...);
  std::optional<Call> reading(std::in_place, definition.shown_name());
  const auto run = [&](auto&&... arguments) {
    reading.reset();
    const Unlocked unlocked(!needs_gil && (is_heavy(arguments) || ...));
    return reinterpret_cast<Result (*)(Types...)>(definition.function)(std::move(arguments)...);
  };
  const auto call = [&] {
    return run(read<std::decay_t<Types>>({values[I], definition.names[I].c_str(), values})...);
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

/// Adds a function to a module, or a method to a class. `signature` is Python's, with literal
/// defaults and perhaps a `*` or `*name`. It ends in "-> type" unless the result is a Tensor or
/// void. Each parameter's type needs a `Reader`. A function that takes or gives a Python object
/// keeps the GIL; any other runs without it if an argument is heavy.
template <class Result, class... Types>
void def(py::handle scope, std::string_view signature, const char* doc,
         Result (*function)(Types...)) {
  add_definition(scope, signature, doc,
                 {.function = reinterpret_cast<Definition::Erased>(function),
                  .invoke =
                      [](const Definition& definition, std::span<PyObject* const> values) {
                        return invoke<Result, Types...>(definition, values,
                                                        std::index_sequence_for<Types...>());
                      },
                  .annotations = {Reader<std::decay_t<Types>>::annotation()...},
                  .result = std::is_void_v<Result>           ? "None"
                            : std::is_same_v<Result, Tensor> ? "Tensor"
                                                             : "Any"});
}

/// The same for a lambda without captures.
template <class Lambda>
requires std::is_class_v<Lambda>
void def(py::handle scope, std::string_view signature, const char* doc, Lambda lambda) {
  def(scope, signature, doc, +lambda);
}

/// The scope for Tensor's methods.
inline py::handle tensor_class() { return reinterpret_cast<PyObject*>(tensor_type); }

}  // namespace pullback::python
