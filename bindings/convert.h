// Values, errors and the GIL between Python and the library.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "bindings/pullbacks.h"
#include "pullback/elementwise.h"
#include "pullback/movement.h"
#include "pullback/pair.h"
#include "pullback/transforms.h"

namespace py = pybind11;

namespace pullback::python {

// ---- Tensors ----

/// An instance of Python's Tensor: a parameter's slot, or else a value.
struct TensorObject {
  PyObject header;
  PyObject* weak_references;
  PyObject* pullbacks;  // of the custom ops behind the value, or null: see pullbacks.h
  Tensor value;
  Parameter parameter;

  Tensor current() const {
    if (pullbacks != nullptr) CallScope::keep(pullbacks);
    return parameter ? parameter.value() : value;
  }
};
extern PyTypeObject* tensor_type;

/// Null unless the object is a Tensor.
inline TensorObject* as_tensor_object(py::handle object) {
  return Py_IS_TYPE(object.ptr(), tensor_type) ? reinterpret_cast<TensorObject*>(object.ptr())
                                               : nullptr;
}

/// `none` becomes None.
py::object to_python(Tensor tensor);
py::object to_python(Parameter parameter);
py::object to_python(DType dtype);
py::object to_python(Device device);
py::object to_python(const Shape& shape);
py::tuple to_tuple(Tensors tensors);

/// A copy of a NumPy array, a number, nested lists or another library's tensor. `name` is for
/// errors. Python floats become float32 unless there is a `dtype`. The copy is a constant, unless
/// it is of a list that holds tracked tensors.
Tensor copy_of(py::handle data, const char* name, std::optional<DType> dtype, Device device);
/// A read-only view of CPU data, or of a copy of a GPU's. It does not call `note_host_read`.
py::object numpy_view(const Array& array);

/// Takes over the result of a CPython call, or throws its error.
py::object owned(PyObject* result);
/// "a str" or "None", for errors.
std::string kind_of(py::handle object);

/// A Python object that owns a C++ value, and that value again.
template <class T>
py::object capsule_with(T value) {
  auto held = std::make_unique<T>(std::move(value));
  py::capsule capsule(held.get(), typeid(T).name(), [](void* own) { delete static_cast<T*>(own); });
  std::ignore = held.release();
  return capsule;
}
template <class T>
const T& held_in(py::handle capsule) {
  const void* value = PyCapsule_GetPointer(capsule.ptr(), typeid(T).name());
  if (value == nullptr) throw py::error_already_set();
  return *static_cast<const T*>(value);
}

// ---- Arguments ----

struct Argument {
  py::handle value;
  const char* name = "an argument";
  /// All the arguments of the call. A NumPy array goes to the device of a tensor among them.
  std::span<PyObject* const> all = {};
};

/// `Reader<T>::read` converts an argument, or throws an error that names it. `annotation` is its
/// type in the stubs.
template <class T>
struct Reader;

template <class T>
T read(const Argument& argument) {
  return Reader<T>::read(argument);
}

#define PULLBACK_READER(Type, python_type)                  \
  template <>                                               \
  struct Reader<Type> {                                     \
    static std::string annotation() { return python_type; } \
    static Type read(const Argument& argument);             \
  }
PULLBACK_READER(Tensor, "TensorLike");
PULLBACK_READER(Operand, "TensorLike");
PULLBACK_READER(Parameter, "Tensor");
PULLBACK_READER(Scalar, "float");
PULLBACK_READER(double, "float");
PULLBACK_READER(int64_t, "SupportsIndex");
PULLBACK_READER(bool, "bool");
PULLBACK_READER(std::string, "str");
PULLBACK_READER(Shape, "ShapeLike");
PULLBACK_READER(Pair, "ShapeLike");
PULLBACK_READER(Axes, "ShapeLike | None");
PULLBACK_READER(DType, "DTypeLike");
PULLBACK_READER(Device, "str | None");

/// A tensor as it is. Numbers and lists take the dtype of `like`, and arrays its device too.
Tensor read_like(const Argument& argument, const Tensor& like);
/// Python's own values for an array or tensor, by its `tolist`. Anything else comes back as it is.
py::object as_plain(py::handle value);
/// The first tensor among the objects, or null.
PyObject* first_tensor(std::span<PyObject* const> objects);
/// A list with the items of any iterable but a string.
py::list items_of(const Argument& argument);

template <>
struct Reader<py::handle> {
  static std::string annotation() { return "Any"; }
  static py::handle read(const Argument& argument) { return argument.value; }
};

template <class T>
struct Reader<std::optional<T>> {
  static std::string annotation() { return Reader<T>::annotation() + " | None"; }
  static std::optional<T> read(const Argument& argument) {
    if (argument.value.is_none()) return std::nullopt;
    return Reader<T>::read(argument);
  }
};

template <class T>
struct Reader<std::vector<T>> {
  static std::string annotation() { return "Iterable[" + Reader<T>::annotation() + "]"; }
  static std::vector<T> read(const Argument& argument) {
    const py::list items = items_of(argument);
    const std::span<PyObject* const> all(PySequence_Fast_ITEMS(items.ptr()), items.size());
    PyObject* const partner = first_tensor(all);
    std::vector<T> values;
    values.reserve(all.size());
    for (PyObject* item : all) {
      const std::string name = text(argument.name, "[", values.size(), "]");
      values.push_back(
          Reader<T>::read({item, name.c_str(), {&partner, partner != nullptr ? 1U : 0U}}));
    }
    return values;
  }
};

/// The position of a string among `words`, which are quoted and separated by commas.
int read_choice(const Argument& argument, std::string_view words);

/// Makes an enum readable from the words for its members, which are listed in their order.
#define PULLBACK_CHOICES(Enum, words)                      \
  template <>                                              \
  struct Reader<Enum> {                                    \
    static std::string annotation() { return "str"; }      \
    static Enum read(const Argument& given) {              \
      return static_cast<Enum>(read_choice(given, words)); \
    }                                                      \
  }

// ---- The GIL ----

/// Lets other Python threads run while it lives. Observers and pullbacks may therefore run without
/// the GIL, and must take it before they touch Python.
class Unlocked {
 public:
  explicit Unlocked(bool wanted = true) : state_(wanted ? PyEval_SaveThread() : nullptr) {}
  ~Unlocked();
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;

 private:
  PyThreadState* state_;
};

/// A reference that can be copied and dropped on any thread, with or without the GIL.
std::shared_ptr<PyObject> share(py::handle object);

/// A Python callable as a function of tensors, which can be called, copied and dropped without the
/// GIL. `convert` turns what it returns into the result, and has the GIL.
template <class Result, class Convert>
FunctionOf<Result> function_of(py::handle callable, Convert convert) {
  return [f = share(callable), convert](Tensors xs) -> Result {
    const py::gil_scoped_acquire locked;
    return convert(py::handle(f.get())(*to_tuple(xs)));
  };
}

/// Raises KeyboardInterrupt from this thread's sweeps while it lives, soon after Ctrl-C.
class Interruptible : public Observer {
 public:
  Interruptible();
  void arrived(const Node& node, const Tensor& cotangent) override;
  bool wants_gradients() const override { return false; }

 private:
  int64_t last_look_;
};

}  // namespace pullback::python

namespace pybind11::detail {

// These serve results, containers and pybind11's own classes.
#define PULLBACK_CASTER(Type, python_type)                                   \
  template <>                                                                \
  struct type_caster<pullback::Type> {                                       \
    PYBIND11_TYPE_CASTER(pullback::Type, const_name(python_type));           \
    bool load(handle source, bool) {                                         \
      value = pullback::python::read<pullback::Type>({source});              \
      return true;                                                           \
    }                                                                        \
    static handle cast(pullback::Type source, return_value_policy, handle) { \
      return pullback::python::to_python(std::move(source)).release();       \
    }                                                                        \
  }
PULLBACK_CASTER(Tensor, "Tensor");
PULLBACK_CASTER(Parameter, "Tensor");
PULLBACK_CASTER(Shape, "tuple[int, ...]");
PULLBACK_CASTER(DType, "DType");
PULLBACK_CASTER(Device, "str");
#undef PULLBACK_CASTER

}  // namespace pybind11::detail
