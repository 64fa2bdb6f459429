// The conversions and GIL helpers that convert.h declares.
#include "bindings/convert.h"

#include <unistd.h>

#include <chrono>

namespace pullback::python {
namespace {

TypeError wrong_type(const Argument& argument, const char* expected) {
  return TypeError(argument.name, " must be ", expected, ", but is ",
                   describe_object(argument.value), ".");
}

py::object from_dtypes_module(const char* name) {
  return py::module_::import("pullback._dtypes").attr(name);
}

bool is_numpy_scalar(py::handle object) {
  static const py::handle generic = py::object(from_dtypes_module("np").attr("generic")).release();
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(generic.ptr()));
}

/// The first tensor among the arguments of the same call, or `none`.
Tensor sibling_tensor(const Argument& argument) {
  PyObject* sibling = first_tensor(argument.siblings);
  return sibling != nullptr ? as_tensor_object(sibling)->current() : none;
}

/// An integer must fit in 64 bits unless it meets a float tensor, as in `x / math.factorial(25)`.
Scalar read_python_int(const Argument& argument, py::handle integer) {
  int overflow = 0;
  const int64_t value = PyLong_AsLongLongAndOverflow(integer.ptr(), &overflow);
  if (overflow == 0) return value;
  if (const Tensor sibling = sibling_tensor(argument); sibling && is_float(sibling.dtype())) {
    return static_cast<double>(py::float_(py::reinterpret_borrow<py::object>(integer)));
  }
  throw ValueError(argument.name, " must fit in 64 bits, but is ", std::string(py::str(integer)),
                   ".");
}

/// The value of a Python number or a NumPy scalar, and nothing for any other object. NumPy scalars
/// count as plain numbers so that `x / np.sqrt(2)` keeps the dtype of x.
std::optional<Scalar> try_read_number(const Argument& argument) {
  PyObject* value = argument.value.ptr();
  if (PyFloat_Check(value)) return PyFloat_AS_DOUBLE(value);
  if (PyBool_Check(value)) return value == Py_True;
  if (PyLong_Check(value)) return read_python_int(argument, value);
  if (!is_numpy_scalar(value)) return std::nullopt;
  const py::object item = argument.value.attr("item")();
  // The item of a long double is a NumPy scalar again.
  return is_numpy_scalar(item) ? std::nullopt : try_read_number({item, argument.name});
}

/// Also accepts a tensor or an array without axes. For anything else, it throws an error that says
/// what was `expected`.
Scalar read_number(const Argument& argument, const char* expected) {
  if (const std::optional<Scalar> number = try_read_number(argument)) return *number;
  const py::object rank = py::getattr(argument.value, "ndim", py::none());
  if (PyLong_Check(rank.ptr()) && rank.equal(py::int_(0))) {
    const TensorObject* tensor = as_tensor_object(argument.value);
    if (tensor != nullptr && is_recording() && tensor->current().requires_grad()) {
      throw TypeError(argument.name, " has no gradient, but is a tracked tensor. Use its item().");
    }
    const py::object item = argument.value.attr("item")();
    if (const std::optional<Scalar> number = try_read_number({item, argument.name})) return *number;
  }
  throw wrong_type(argument, expected);
}

int64_t now_ms() {
  return std::chrono::steady_clock::now().time_since_epoch() / std::chrono::milliseconds(1);
}

}  // namespace

py::object steal_or_throw(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

std::string describe_object(py::handle object) {
  if (object.is_none()) return "None";
  if (const TensorObject* tensor = as_tensor_object(object)) return to_text(tensor->current());
  return text("of type ", Py_TYPE(object.ptr())->tp_name);
}

// ---- Results ----

py::object to_python(DType dtype) {
  static const py::handle all = from_dtypes_module("ALL").release();
  return py::reinterpret_borrow<py::object>(PyTuple_GET_ITEM(all.ptr(), static_cast<int>(dtype)));
}

py::object to_python(Device device) { return py::str(to_text(device)); }

py::object to_python(const Shape& shape) {
  py::tuple lengths(shape.rank());
  for (int axis = 0; axis < shape.rank(); ++axis) lengths[axis] = shape[axis];
  return lengths;
}

py::tuple to_tuple(Tensors tensors) {
  py::tuple all(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) all[i] = to_python(tensors[i]);
  return all;
}

// ---- Arguments ----

Tensor Reader<Tensor>::read(const Argument& argument) {
  if (const TensorObject* tensor = as_tensor_object(argument.value)) return tensor->current();
  const Tensor sibling = sibling_tensor(argument);
  return copy_to_tensor(argument.value, argument.name, {}, sibling ? sibling.device() : Device());
}

Tensor read_like(const Argument& argument, const Tensor& like) {
  if (const TensorObject* tensor = as_tensor_object(argument.value)) return tensor->current();
  return copy_to_tensor(argument.value, argument.name, like.dtype(), like.device());
}

Operand Reader<Operand>::read(const Argument& argument) {
  if (const TensorObject* tensor = as_tensor_object(argument.value)) return tensor->current();
  if (const std::optional<Scalar> number = try_read_number(argument)) return *number;
  return Reader<Tensor>::read(argument);
}

Parameter Reader<Parameter>::read(const Argument& argument) {
  const TensorObject* tensor = as_tensor_object(argument.value);
  if (tensor == nullptr) throw wrong_type(argument, "a parameter");
  if (tensor->parameter) return tensor->parameter;
  throw RuntimeError(argument.name, " must be a parameter, but is a plain ", tensor->value,
                     ", which never changes. Make one with tensor(data, requires_grad=True).");
}

Scalar Reader<Scalar>::read(const Argument& argument) { return read_number(argument, "a number"); }

double Reader<double>::read(const Argument& argument) {
  return read_number(argument, "a number").real();
}

int64_t Reader<int64_t>::read(const Argument& argument) {
  const Scalar number = read_number({argument.value, argument.name}, "an integer");
  if (number.dtype() != DType::int64) throw wrong_type(argument, "an integer");
  return number.integer();
}

bool Reader<bool>::read(const Argument& argument) {
  const Scalar number = read_number(argument, "True or False");
  if (is_float(number.dtype())) throw wrong_type(argument, "True or False");
  return number.integer() != 0;
}

std::string Reader<std::string>::read(const Argument& argument) {
  if (!PyUnicode_Check(argument.value.ptr())) throw wrong_type(argument, "a string");
  return py::str(argument.value);
}

py::object tolist_if_array(py::handle value) {
  if (!py::hasattr(value, "tolist")) return py::reinterpret_borrow<py::object>(value);
  return value.attr("tolist")();
}

PyObject* first_tensor(std::span<PyObject* const> objects) {
  const auto found = std::find_if(objects.begin(), objects.end(), as_tensor_object);
  return found != objects.end() ? *found : nullptr;
}

py::list read_list(const Argument& argument) {
  if (PyUnicode_Check(argument.value.ptr()) || !py::isinstance<py::iterable>(argument.value)) {
    throw wrong_type(argument, "a sequence");
  }
  return steal_or_throw(PySequence_List(argument.value.ptr()));
}

Shape Reader<Shape>::read(const Argument& argument) {
  if (argument.value.is_none()) {
    throw ValueError(argument.name, " must hold integers, but is None.");
  }
  auto value = py::reinterpret_borrow<py::object>(argument.value);
  if (!is_list_or_tuple(value)) {
    value = tolist_if_array(value);
    if (!PySequence_Check(value.ptr())) return {Reader<int64_t>::read({value, argument.name})};
    if (PyUnicode_Check(value.ptr()) || !py::isinstance<py::iterable>(value)) {
      throw wrong_type(argument, "a sequence");
    }
  }
  Shape shape;  // push_back throws past the maximum rank, so even an endless sequence ends.
  for (const py::handle item : value) {
    if (is_list_or_tuple(item)) {
      throw ValueError(argument.name, " must be a flat sequence of integers, but is nested.");
    }
    shape.push_back(Reader<int64_t>::read({item, text("each of ", argument.name).c_str()}));
  }
  return shape;
}

Pair Reader<Pair>::read(const Argument& argument) {
  const char* expected = " must be an integer or an (h, w) pair, but is ";
  if (py::isinstance<py::str>(argument.value)) {
    throw TypeError(argument.name, expected, describe_object(argument.value), ".");
  }
  const Shape numbers = Reader<Shape>::read(argument);
  if (numbers.rank() == 1 || numbers.rank() == 2) return {numbers[0], numbers[-1]};
  throw ValueError(argument.name, expected, numbers, ".");
}

Axes Reader<Axes>::read(const Argument& argument) {
  return argument.value.is_none() ? Axes() : Axes(Reader<Shape>::read(argument));
}

DType Reader<DType>::read(const Argument& argument) {
  for (int i = 0; i <= static_cast<int>(DType::float64); ++i) {
    if (argument.value.is(to_python(static_cast<DType>(i)))) return static_cast<DType>(i);
  }
  return parse_dtype(std::string(py::str(from_dtypes_module("name_of")(argument.value))));
}

Device Reader<Device>::read(const Argument& argument) {
  return argument.value.is_none() ? Device() : Device(Reader<std::string>::read(argument));
}

int read_choice(const Argument& argument, std::string_view choices) {
  const std::string quoted = py::repr(py::str(argument.value));
  // A string with a comma in it could match across two choices.
  if (PyUnicode_Check(argument.value.ptr()) && quoted.find(',') == std::string::npos) {
    if (const size_t start = choices.find(quoted); start != std::string_view::npos) {
      return static_cast<int>(std::count(choices.begin(), choices.begin() + start, ','));
    }
  }
  throw ValueError(argument.name, " must be one of ", choices, ", but is ",
                   std::string(py::repr(argument.value)), ".");
}

// ---- The GIL ----

GilRelease::~GilRelease() {
  try {
    if (state_ != nullptr) PyEval_RestoreThread(state_);
  } catch (...) {
    // While Python exits, it ends a daemon thread that asks for the GIL by unwinding its stack.
    // Unwinding out of a destructor would abort the process, so wait here for the exit instead.
    while (true) pause();
  }
}

std::shared_ptr<PyObject> shared_reference(py::handle object) {
  return {object.inc_ref().ptr(), [](PyObject* reference) {
            if (Py_IsInitialized() == 0) return;
            const py::gil_scoped_acquire gil;
            Py_DECREF(reference);
          }};
}

InterruptCheck::InterruptCheck() : last_check_ms_(now_ms()) {}

void InterruptCheck::arrived(const Node&, const Tensor&) {
  // Taking the GIL from a busy thread costs 5 ms, so checking more often would slow the pass.
  constexpr int64_t check_interval_ms = 50;
  if (now_ms() - last_check_ms_ < check_interval_ms || Py_IsInitialized() == 0) return;
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  last_check_ms_ = now_ms();
}

}  // namespace pullback::python
