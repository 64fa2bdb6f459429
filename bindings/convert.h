// Converts arguments and results between Python and C++, and manages the GIL.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "bindings/pullback_ownership.h"
#include "pullback/elementwise.h"
#include "pullback/movement.h"
#include "pullback/pair.h"
#include "pullback/transforms.h"

namespace py = pybind11;

namespace pullback::python {

// ---- Tensors ----

/// An instance of Python's Tensor class. It holds either `parameter` or `value`.
struct TensorObject {
  PyObject header;
  PyObject* weak_references;
  PyObject* pullbacks;  // null unless `value` depends on a custom op: see pullback_ownership.h
  Tensor value;
  Parameter parameter;

  /// The present value. Whatever this call computes from it will keep its pullbacks alive too.
  Tensor current() const {
    if (pullbacks != nullptr) PullbackCollector::add(pullbacks);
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
Tensor copy_to_tensor(py::handle data, const char* name, std::optional<DType> dtype, Device device);
/// A read-only NumPy view of the array, which is first copied to the host if it is on a GPU. The
/// caller decides whether this counts as a `note_host_read`.
py::object numpy_view(const Array& array);

/// Takes over the new reference that a CPython call returned, or throws that call's error.
py::object steal_or_throw(PyObject* result);
/// Completes "..., but is " in an error: "None", "of type str", or a tensor's dtype and shape.
std::string describe_object(py::handle object);

/// An opaque Python object that owns a C++ value, which `capsule_value` reads back.
template <class T>
py::object make_capsule(T value) {
  auto owner = std::make_unique<T>(std::move(value));
  py::capsule capsule(owner.get(), typeid(T).name(),
                      [](void* own) { delete static_cast<T*>(own); });
  std::ignore = owner.release();
  return capsule;
}
template <class T>
const T& capsule_value(py::handle capsule) {
  const void* value = PyCapsule_GetPointer(capsule.ptr(), typeid(T).name());
  if (value == nullptr) throw py::error_already_set();
  return *static_cast<const T*>(value);
}

// ---- Arguments ----

/// One argument of a call from Python. `name` is for errors.
struct Argument {
  py::handle value;
  const char* name = "an argument";
  /// All the call's arguments. A NumPy array is copied to the device of the first tensor here.
  std::span<PyObject* const> siblings = {};
};

/// `Reader<T>::read` converts an argument, or throws an error that names it. `annotation` is its
/// type in the stubs.
template <class T>
struct Reader;

template <class T>
T read(const Argument& argument) {
  return Reader<T>::read(argument);
}

/// Declares a Reader whose `read` is defined elsewhere.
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

/// Returns a tensor unchanged, and converts anything else to the dtype and device of `like`.
Tensor read_like(const Argument& argument, const Tensor& like);
/// `value.tolist()` for an array or a tensor. Anything else is returned unchanged.
py::object tolist_if_array(py::handle value);
inline bool is_list_or_tuple(py::handle x) {
  return PyList_Check(x.ptr()) || PyTuple_Check(x.ptr());
}
/// The first tensor among the objects, or null.
PyObject* first_tensor(std::span<PyObject* const> objects);
/// The items of any iterable except a string, as a new list.
py::list read_list(const Argument& argument);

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
    const py::list items = read_list(argument);
    const std::span<PyObject* const> all(PySequence_Fast_ITEMS(items.ptr()), items.size());
    // Only the first tensor matters as a sibling. Finding it once keeps this loop linear.
    PyObject* const sibling = first_tensor(all);
    const std::span<PyObject* const> siblings(&sibling, sibling != nullptr ? 1U : 0U);
    std::vector<T> values;
    values.reserve(all.size());
    for (PyObject* item : all) {
      const std::string name = text(argument.name, "[", values.size(), "]");
      values.push_back(Reader<T>::read({item, name.c_str(), siblings}));
    }
    return values;
  }
};

/// The position of a string argument among `choices`, which is written like "'mean', 'sum'".
int read_choice(const Argument& argument, std::string_view choices);

/// Defines a Reader for an enum. `choices` names its members in the order of their declaration.
#define PULLBACK_CHOICES(Enum, choices)                      \
  template <>                                                \
  struct Reader<Enum> {                                      \
    static std::string annotation() { return "str"; }        \
    static Enum read(const Argument& given) {                \
      return static_cast<Enum>(read_choice(given, choices)); \
    }                                                        \
  }

// ---- The GIL ----

/// Releases the GIL for as long as it exists. Observers and pullbacks may therefore run without the
/// GIL, and must take it before they touch Python.
class GilRelease {
 public:
  explicit GilRelease(bool should_release = true)
      : state_(should_release ? PyEval_SaveThread() : nullptr) {}
  ~GilRelease();
  GilRelease(const GilRelease&) = delete;
  GilRelease& operator=(const GilRelease&) = delete;

 private:
  PyThreadState* state_;
};

/// A reference that can be copied and dropped on any thread, with or without the GIL.
std::shared_ptr<PyObject> shared_reference(py::handle object);

/// A Python callable as a function of tensors, which can be called, copied and dropped without the
/// GIL. `convert` runs with the GIL, and turns the callable's result into a `Result`.
template <class Result, class Convert>
FunctionOf<Result> wrap_callable(py::handle callable, Convert convert) {
  return [f = shared_reference(callable), convert](Tensors xs) -> Result {
    const py::gil_scoped_acquire gil;
    return convert(py::handle(f.get())(*to_tuple(xs)));
  };
}

/// While it exists, this thread's backward passes check for signals between steps, so that Ctrl-C
/// raises KeyboardInterrupt.
class InterruptCheck : public Observer {
 public:
  InterruptCheck();
  void arrived(const Node& node, const Tensor& cotangent) override;
  bool wants_gradients() const override { return false; }

 private:
  int64_t last_check_ms_;
};

/// Runs `body` without the GIL, and lets Ctrl-C interrupt it.
template <class Body>
auto run_backward_pass(const Body& body) {
  const GilRelease no_gil;
  const InterruptCheck interrupt_check;
  return body();
}

}  // namespace pullback::python

namespace pybind11::detail {

// Teach pybind11 our types. `def` converts results with py::cast, which needs these, also for the
// elements of a pair, a vector or a map.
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
