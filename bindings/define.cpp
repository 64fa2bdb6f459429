// Matches a call's arguments with a signature.
#include "bindings/define.h"

#include <pybind11/detail/exception_translation.h>
#include <pybind11/eval.h>

#include <deque>

namespace pullback::python {
namespace {

constexpr size_t most_parameters = 12;

/// Never destroyed, because Python may be gone by then.
auto& definitions = *new std::deque<Definition>;

TypeError misuse(const Definition& definition, const std::string& cause) {
  return TypeError(definition.name, ": ", cause, ". Call it as ", definition.name, "(",
                   definition.parameters, ").");
}

py::object match(const Definition& definition, std::span<PyObject* const> given,
                 PyObject* keywords) {
  const std::vector<std::string>& names = definition.names;
  PyObject* values[most_parameters] = {};
  const size_t placed = std::min(given.size(), definition.positional);
  std::copy_n(given.begin(), placed, values);

  py::object rest;
  if (definition.variadic) {
    py::list more;
    for (PyObject* value : given.subspan(placed)) more.append(py::handle(value));
    rest = std::move(more);
    values[definition.positional] = rest.ptr();
  } else if (given.size() > placed) {
    throw misuse(definition,
                 text("takes at most ", placed, " arguments by position, not ", given.size()));
  }

  for (Py_ssize_t k = 0; keywords != nullptr && k < PyTuple_GET_SIZE(keywords); ++k) {
    const std::string keyword = py::str(PyTuple_GET_ITEM(keywords, k));
    const size_t i = std::find(names.begin(), names.end(), keyword) - names.begin();
    if (i == names.size()) throw misuse(definition, text("there is no argument '", keyword, "'"));
    if (values[i] != nullptr) throw misuse(definition, text(keyword, " was given twice"));
    values[i] = given.data()[given.size() + k];
  }

  for (size_t i = placed; i < names.size(); ++i) {
    if (values[i] == nullptr) values[i] = definition.defaults[i].ptr();
    if (values[i] == nullptr) throw misuse(definition, text(names[i], " is missing"));
  }
  return definition.invoke(definition, {values, names.size()});
}

// A function finds its definition in the state of a module of its own. With any other kind of
// object there, CPython would show and pickle it as that object's method.
PyModuleDef holder = {PyModuleDef_HEAD_INIT, "pullback", nullptr, sizeof(void*)};

PyObject* dispatch(PyObject* self, PyObject* const* given, Py_ssize_t count, PyObject* keywords) {
  const Definition& definition = **static_cast<Definition**>(PyModule_GetState(self));
  return guarded<PyObject*>(nullptr, [&] {
    return match(definition, {given, static_cast<size_t>(count)}, keywords).release().ptr();
  });
}

void parse_parameters(Definition& definition) {
  bool by_position = true;
  for (std::string_view rest = definition.parameters; !rest.empty();) {
    std::string_view item = rest.substr(0, rest.find(", "));
    rest.remove_prefix(std::min(item.size() + 2, rest.size()));
    if (item.starts_with('*')) {
      item.remove_prefix(1);
      by_position = false;
      definition.variadic = !item.empty();
      if (item.empty()) continue;
    }
    const size_t equals = item.find('=');
    definition.names.emplace_back(item.substr(0, equals));
    definition.defaults.push_back(equals == std::string_view::npos
                                      ? py::object()
                                      : py::eval(py::str(item.substr(equals + 1)), py::dict()));
    definition.positional += by_position ? 1 : 0;
  }
  if (definition.names.size() != definition.annotations.size() ||
      definition.names.size() > most_parameters) {
    throw TypeError("the signature of ", definition.name, " does not fit its function.");
  }
}

}  // namespace

void raise_in_python() {
  // pybind11 reports an object that it could not allocate as a RuntimeError, over Python's own.
  if (PyErr_ExceptionMatches(PyExc_MemoryError) == 0) py::detail::try_translate_exceptions();
  // What the cache holds is of no use to Python, or to the small allocations that may have failed.
  if (PyErr_ExceptionMatches(PyExc_MemoryError) != 0) empty_cache();
}

Bindings::Bindings(void (*add)(py::module_&)) { all().push_back(add); }

std::vector<void (*)(py::module_&)>& Bindings::all() {
  static std::vector<void (*)(py::module_&)> list;
  return list;
}

void add_definition(py::handle scope, std::string_view signature, const char* doc,
                    Definition definition) {
  Definition& kept = definitions.emplace_back(std::move(definition));
  const size_t open = signature.find('('), arrow = signature.find(" -> ");
  const std::string_view call = signature.substr(0, arrow);
  if (arrow != std::string_view::npos) kept.result = signature.substr(arrow + 4);
  kept.name = call.substr(0, open);
  kept.parameters = call.substr(open + 1, call.size() - open - 2);
  kept.doc = text(call, "\n--\n\n", doc);  // the form that inspect.signature reads
  parse_parameters(kept);

  kept.method = {kept.name.c_str(),
                 reinterpret_cast<PyCFunction>(reinterpret_cast<Definition::Erased>(dispatch)),
                 METH_FASTCALL | METH_KEYWORDS, kept.doc.c_str()};
  const py::object self = owned(PyModule_Create(&holder));
  *static_cast<Definition**>(PyModule_GetState(self.ptr())) = &kept;
  const py::str home(kept.name.starts_with('_') ? "pullback._core" : "pullback");
  py::object function = owned(PyCFunction_NewEx(&kept.method, self.ptr(), home.ptr()));
  if (PyType_Check(scope.ptr())) {
    kept.owner = py::str(scope.attr("__name__"));
    function = owned(PyInstanceMethod_New(function.ptr()));
  }
  scope.attr(kept.name.c_str()) = function;
}

py::list describe_definitions() {
  py::list all;
  for (const Definition& d : definitions) {
    all.append(py::make_tuple(d.owner, d.name, d.parameters, d.annotations, d.result));
  }
  return all;
}

}  // namespace pullback::python
