// Reads arguments, and keeps the rules of the GIL.
#include "bindings/convert.h"

#include <unistd.h>

#include <chrono>

namespace pullback::python {
namespace {

TypeError wrong_type(const Argument& argument, const char* wanted) {
  return TypeError(argument.name, " must be ", wanted, ", but is ", kind_of(argument.value), ".");
}

py::object dtypes(const char* name) { return py::module_::import("pullback._dtypes").attr(name); }

bool is_numpy_scalar(py::handle object) {
  static const py::handle generic = py::object(dtypes("np").attr("generic")).release();
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(generic.ptr()));
}

/// The tensor among a call's arguments that gives its dtype or device to the others.
Tensor partner_of(const Argument& argument) {
  PyObject* partner = first_tensor(argument.all);
  return partner != nullptr ? as_tensor_object(partner)->current() : none;
}

/// Beside a float tensor an integer may have any size, as in `x / math.factorial(25)`.
Scalar whole_number(const Argument& argument, py::handle integer) {
  int overflow = 0;
  const int64_t value = PyLong_AsLongLongAndOverflow(integer.ptr(), &overflow);
  if (overflow == 0) return value;
  if (const Tensor partner = partner_of(argument); partner && is_float(partner.dtype())) {
    return static_cast<double>(py::float_(py::reinterpret_borrow<py::object>(integer)));
  }
  throw ValueError(argument.name, " must fit in 64 bits, but is ", std::string(py::str(integer)),
                   ".");
}

/// A NumPy scalar counts as a plain number, so that `x / np.sqrt(2)` keeps the dtype of x.
std::optional<Scalar> plain_number(const Argument& argument) {
  PyObject* value = argument.value.ptr();
  if (PyFloat_Check(value)) return PyFloat_AS_DOUBLE(value);
  if (PyBool_Check(value)) return value == Py_True;
  if (PyLong_Check(value)) return whole_number(argument, value);
  if (!is_numpy_scalar(value)) return std::nullopt;
  const py::object item = argument.value.attr("item")();
  return is_numpy_scalar(item) ? std::nullopt : plain_number({item, argument.name});
}

/// The same, or the element of a tensor or array without axes.
Scalar single_number(const Argument& argument, const char* wanted) {
  if (const std::optional<Scalar> number = plain_number(argument)) return *number;
  const py::object rank = py::getattr(argument.value, "ndim", py::none());
  if (PyLong_Check(rank.ptr()) && rank.equal(py::int_(0))) {
    const TensorObject* tensor = as_tensor_object(argument.value);
    if (tensor != nullptr && is_recording() && tensor->current().requires_grad()) {
      throw TypeError(argument.name, " has no gradient, but is a tracked tensor. Use its item().");
    }
    const py::object item = argument.value.attr("item")();
    if (const std::optional<Scalar> number = plain_number({item, argument.name})) return *number;
  }
  throw wrong_type(argument, wanted);
}

int64_t milliseconds() {
  return std::chrono::steady_clock::now().time_since_epoch() / std::chrono::milliseconds(1);
}

}  // namespace

py::object owned(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

std::string kind_of(py::handle object) {
  if (object.is_none()) return "None";
  if (const TensorObject* tensor = as_tensor_object(object)) return to_text(tensor->current());
  return text("of type ", Py_TYPE(object.ptr())->tp_name);
}

// ---- Results ----

py::object to_python(DType dtype) {
  static const py::handle all = dtypes("ALL").release();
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
  const Tensor partner = partner_of(argument);
  return copy_of(argument.value, argument.name, {}, partner ? partner.device() : Device());
}

Tensor read_like(const Argument& argument, const Tensor& like) {
  if (const TensorObject* tensor = as_tensor_object(argument.value)) return tensor->current();
  return copy_of(argument.value, argument.name, like.dtype(), like.device());
}

Operand Reader<Operand>::read(const Argument& argument) {
  if (const TensorObject* tensor = as_tensor_object(argument.value)) return tensor->current();
  if (const std::optional<Scalar> number = plain_number(argument)) return *number;
  return Reader<Tensor>::read(argument);
}

Parameter Reader<Parameter>::read(const Argument& argument) {
  const TensorObject* tensor = as_tensor_object(argument.value);
  if (tensor == nullptr) throw wrong_type(argument, "a parameter");
  if (tensor->parameter) return tensor->parameter;
  throw RuntimeError(argument.name, " must be a parameter, but is a plain ", tensor->value,
                     ", which never changes. Make one with tensor(data, requires_grad=True).");
}

Scalar Reader<Scalar>::read(const Argument& argument) {
  return single_number(argument, "a number");
}

double Reader<double>::read(const Argument& argument) {
  return single_number(argument, "a number").real();
}

int64_t Reader<int64_t>::read(const Argument& argument) {
  const Scalar number = single_number({argument.value, argument.name}, "an integer");
  if (number.dtype() != DType::int64) throw wrong_type(argument, "an integer");
  return number.integer();
}

bool Reader<bool>::read(const Argument& argument) {
  const Scalar number = single_number(argument, "True or False");
  if (is_float(number.dtype())) throw wrong_type(argument, "True or False");
  return number.integer() != 0;
}

std::string Reader<std::string>::read(const Argument& argument) {
  if (!PyUnicode_Check(argument.value.ptr())) throw wrong_type(argument, "a string");
  return py::str(argument.value);
}

py::object as_plain(py::handle value) {
  if (!py::hasattr(value, "tolist")) return py::reinterpret_borrow<py::object>(value);
  return value.attr("tolist")();
}

PyObject* first_tensor(std::span<PyObject* const> objects) {
  const auto found = std::find_if(objects.begin(), objects.end(), as_tensor_object);
  return found != objects.end() ? *found : nullptr;
}

py::list items_of(const Argument& argument) {
  if (PyUnicode_Check(argument.value.ptr()) || !py::isinstance<py::iterable>(argument.value)) {
    throw wrong_type(argument, "a sequence");
  }
  return owned(PySequence_List(argument.value.ptr()));
}

Shape Reader<Shape>::read(const Argument& argument) {
  if (argument.value.is_none())
    throw ValueError(argument.name, " must hold integers, but is None.");
  auto value = py::reinterpret_borrow<py::object>(argument.value);
  if (!PyTuple_Check(value.ptr()) && !PyList_Check(value.ptr())) {
    value = as_plain(value);
    if (!PySequence_Check(value.ptr())) return {Reader<int64_t>::read({value, argument.name})};
    if (PyUnicode_Check(value.ptr()) || !py::isinstance<py::iterable>(value)) {
      throw wrong_type(argument, "a sequence");
    }
  }
  Shape shape;  // which refuses a thirteenth length, so even an endless sequence ends
  for (const py::handle item : value) {
    if (PyList_Check(item.ptr()) || PyTuple_Check(item.ptr())) {
      throw ValueError(argument.name, " must be a flat sequence of integers, but is nested.");
    }
    shape.push_back(Reader<int64_t>::read({item, text("each of ", argument.name).c_str()}));
  }
  return shape;
}

Pair Reader<Pair>::read(const Argument& argument) {
  const Shape numbers = Reader<Shape>::read(argument);
  if (numbers.rank() == 1 || numbers.rank() == 2) return {numbers[0], numbers[-1]};
  throw ValueError(argument.name, " must be an integer or an (h, w) pair, but is ", numbers, ".");
}

Axes Reader<Axes>::read(const Argument& argument) {
  return argument.value.is_none() ? Axes() : Axes(Reader<Shape>::read(argument));
}

DType Reader<DType>::read(const Argument& argument) {
  for (int i = 0; i <= static_cast<int>(DType::float64); ++i) {
    if (argument.value.is(to_python(static_cast<DType>(i)))) return static_cast<DType>(i);
  }
  return parse_dtype(std::string(py::str(dtypes("name_of")(argument.value))));
}

Device Reader<Device>::read(const Argument& argument) {
  return argument.value.is_none() ? Device() : Device(Reader<std::string>::read(argument));
}

int read_choice(const Argument& argument, std::string_view words) {
  const std::string given = py::repr(py::str(argument.value));
  const size_t at = given.find(',') == std::string::npos ? words.find(given) : words.size();
  if (at < words.size() && PyUnicode_Check(argument.value.ptr())) {
    return static_cast<int>(std::count(words.begin(), words.begin() + at, ','));
  }
  throw ValueError(argument.name, " must be one of ", words, ", but is ",
                   std::string(py::repr(argument.value)), ".");
}

// ---- The GIL ----

Unlocked::~Unlocked() {
  try {
    if (state_ != nullptr) PyEval_RestoreThread(state_);
  } catch (...) {
    // Python is exiting and wants to unwind this daemon thread, which would abort the process.
    while (true) pause();
  }
}

std::shared_ptr<PyObject> share(py::handle object) {
  return {object.inc_ref().ptr(), [](PyObject* held) {
            if (Py_IsInitialized() == 0) return;
            const py::gil_scoped_acquire locked;
            Py_DECREF(held);
          }};
}

Interruptible::Interruptible() : last_look_(milliseconds()) {}

void Interruptible::arrived(const Node&, const Tensor&) {
  constexpr int64_t interval = 50;  // taking the GIL from a busy thread costs 5 ms
  if (milliseconds() - last_look_ < interval || Py_IsInitialized() == 0) return;
  const py::gil_scoped_acquire locked;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  last_look_ = milliseconds();
}

}  // namespace pullback::python
