// Python's Tensor class: its lifetime, operators and attributes. It is a plain CPython type,
// because with a pybind11 class, making an instance and looking up an operator would take longer
// than an op on scalars does.
#include "bindings/tensor_type.h"

#include <structmember.h>

#include "bindings/call_reports.h"
#include "bindings/define.h"
#include "pullback/matmul.h"

namespace pullback::python {

PyTypeObject* tensor_type = nullptr;

namespace {

TensorObject& object_of(py::handle self) { return *reinterpret_cast<TensorObject*>(self.ptr()); }
Tensor value_of(py::handle self) { return object_of(self).current(); }

py::object new_object(Tensor value, Parameter parameter) {
  py::object self = steal_or_throw(PyObject_GC_New(PyObject, tensor_type));
  TensorObject& object = object_of(self);
  object.weak_references = nullptr;
  object.pullbacks =
      value.requires_grad() ? PullbackCollector::collected().inc_ref().ptr() : nullptr;
  new (&object.value) Tensor(std::move(value));
  new (&object.parameter) Parameter(std::move(parameter));
  // Only a tensor that owns pullbacks can be part of a reference cycle.
  if (object.pullbacks != nullptr) PyObject_GC_Track(self.ptr());
  return self;
}

int traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(object_of(self).pullbacks);
  Py_VISIT(Py_TYPE(self));
  return 0;
}

void deallocate(PyObject* self) {
  PyObject_GC_UnTrack(self);
  if (object_of(self).weak_references != nullptr) PyObject_ClearWeakRefs(self);
  PyObject* pullbacks = object_of(self).pullbacks;
  object_of(self).~TensorObject();
  PyObject_GC_Del(self);
  Py_XDECREF(pullbacks);
  Py_DECREF(tensor_type);
}

/// The result of `body` as CPython expects it: a new reference, or null with an error set.
template <class Body>
PyObject* python_result(const Body& body) {
  return with_python_errors<PyObject*>(nullptr, [&] { return body().release().ptr(); });
}

// ---- Operators ----

using BinaryOp = Tensor (*)(const Operand&, const Operand&);

Tensor matmul_operator(const Operand& a, const Operand& b) {
  if (a.number() || b.number()) throw ValueError("matmul: a number has no axes. Use * instead.");
  return matmul(a.tensor(), b.tensor());
}

bool is_operand(PyObject* x) {
  return Py_IS_TYPE(x, tensor_type) || PyFloat_Check(x) || PyLong_Check(x) || PyList_Check(x) ||
         PyTuple_Check(x) || py::hasattr(x, "__array_interface__");
}

Tensor convert_and_apply(BinaryOp op, PyObject* left, PyObject* right) {
  PyObject* const operands[] = {left, right};
  const auto a = read<Operand>({left, "the left operand", operands});
  const auto b = read<Operand>({right, "the right operand", operands});
  const GilRelease no_gil(is_expensive(a) || is_expensive(b));
  Tensor result = op(a, b);
  report_operator(a, b, result);
  return result;
}

PyObject* binary_operator(BinaryOp op, PyObject* left, PyObject* right) {
  if (!is_operand(left) || !is_operand(right)) Py_RETURN_NOTIMPLEMENTED;
  return python_result([&] { return to_python(convert_and_apply(op, left, right)); });
}

template <BinaryOp op>
PyObject* binary_slot(PyObject* left, PyObject* right) {
  return binary_operator(op, left, right);
}

/// `-=` and the like assign to a parameter. For any other tensor, NotImplemented makes Python fall
/// back on the plain operator, which gives a new tensor.
template <BinaryOp op>
PyObject* in_place_slot(PyObject* self, PyObject* other) {
  if (!object_of(self).parameter || !is_operand(other)) Py_RETURN_NOTIMPLEMENTED;
  return python_result([&] {
    const NoGrad no_grad;
    object_of(self).parameter.assign(convert_and_apply(op, self, other));
    return py::reinterpret_borrow<py::object>(self);
  });
}

/// Adapts a binary slot to the three arguments of Python's `pow(base, exponent, modulus)`.
template <PyObject* (*slot)(PyObject*, PyObject*)>
PyObject* without_modulus(PyObject* base, PyObject* exponent, PyObject* modulus) {
  if (modulus != Py_None) Py_RETURN_NOTIMPLEMENTED;
  return slot(base, exponent);
}

PyObject* compare(PyObject* left, PyObject* right, int comparison) {
  // These are in the order of Py_LT, Py_LE, Py_EQ, Py_NE, Py_GT and Py_GE.
  constexpr BinaryOp ops[] = {less, less_equal, equal, not_equal, greater, greater_equal};
  return binary_operator(ops[comparison], left, right);
}

template <Tensor (*op)(const Tensor&)>
PyObject* unary_slot(PyObject* self) {
  return python_result([&] {
    Tensor x = value_of(self);
    {
      const GilRelease no_gil(is_expensive(x));
      x = op(x);
    }
    return to_python(std::move(x));
  });
}

Tensor identity(const Tensor& x) { return x; }

PyObject* subscript(PyObject* self, PyObject* index) {
  return python_result([&] {
    py::object result = to_python(index_tensor(value_of(self), index));
    report_subscript(self, index, result);
    return result;
  });
}

// ---- Attributes ----

template <auto get>
PyObject* getter(PyObject* self, void*) {
  return python_result([&] { return py::cast(get(object_of(self))); });
}

Shape get_shape(const TensorObject& x) { return x.current().shape(); }
int get_ndim(const TensorObject& x) { return x.current().rank(); }
int64_t get_size(const TensorObject& x) { return x.current().size(); }
DType get_dtype(const TensorObject& x) { return x.current().dtype(); }
Device get_device(const TensorObject& x) { return x.current().device(); }
bool get_requires_grad(const TensorObject& x) { return x.current().requires_grad(); }
bool get_is_parameter(const TensorObject& x) { return x.parameter && !x.parameter.is_buffer(); }

Tensor get_grad(const TensorObject& x) {
  if (x.parameter) return x.parameter.grad();
  if (!x.value.requires_grad()) return none;
  constexpr const char* reason =
      "grad: this tensor is an intermediate result, and backward keeps gradients only for "
      "parameters, so its grad is None. For the gradient of an intermediate h, compute loss "
      "afresh and call pb.gradients(loss, [h]). To see every gradient of a function f, use "
      "pb.tape(f, *xs). If this tensor was meant to stay a parameter, update it with w -= step, "
      "not with w = w - step.";
  if (PyErr_WarnEx(PyExc_UserWarning, reason, 1) < 0) throw py::error_already_set();
  return none;
}

/// The usual lookup, with our spelling in the error for a name of PyTorch's.
PyObject* get_attribute(PyObject* self, PyObject* name) {
  PyObject* found = PyObject_GenericGetAttr(self, name);
  if (found != nullptr || PyErr_ExceptionMatches(PyExc_AttributeError) == 0) return found;
  // NumPy and others probe for special names all the time, and that must stay quick.
  if (PyUnicode_GET_LENGTH(name) == 0 || PyUnicode_READ_CHAR(name, 0) == '_') return nullptr;
  PyErr_Clear();
  return python_result([&] {
    py::set_error(PyExc_AttributeError,
                  py::module_::import("pullback._habits")
                      .attr("missing_attribute")("'pullback.Tensor' object", py::handle(name)));
    return py::object();
  });
}

Tensor get_transpose(const TensorObject& object) {
  const Tensor x = object.current();
  Shape axes;
  for (int axis = x.rank(); axis-- > 0;) axes.push_back(axis);
  const GilRelease no_gil(is_expensive(x));
  return permute_dims(x, axes);
}

PyObject* get_matrix_transpose(PyObject* self, void*) {
  const Call call("mT");
  return unary_slot<matrix_transpose>(self);
}

int set_requires_grad(PyObject* self, PyObject* value, void*) {
  return with_python_errors(-1, [&] {
    const Call call("requires_grad");
    const bool on = read<bool>({value == nullptr ? Py_None : value, "the value"});
    if (on == get_requires_grad(object_of(self))) return 0;
    if (!on && !object_of(self).parameter) {
      throw RuntimeError("only a parameter can be frozen. Use detach() for a constant.");
    }
    read<Parameter>({self, "the tensor"}).set_requires_grad(on);
    return 0;
  });
}

int set_grad(PyObject* self, PyObject* value, void*) {
  return with_python_errors(-1, [&] {
    const bool is_clearing = value == nullptr || value == Py_None;
    if (is_clearing && !object_of(self).parameter) return 0;
    const Call call("grad");
    const auto parameter = read<Parameter>({self, "the tensor"});
    parameter.set_grad(is_clearing ? none : read_like({value, "the gradient"}, parameter));
    return 0;
  });
}

PyGetSetDef attributes[] = {
    {"shape", getter<get_shape>, nullptr, "The length of each axis, as a tuple."},
    {"ndim", getter<get_ndim>, nullptr, "The number of axes."},
    {"size", getter<get_size>, nullptr, "The number of elements."},
    {"dtype", getter<get_dtype>, nullptr, "The type of the elements, as a `DType`."},
    {"device", getter<get_device>, nullptr, "Where the elements are: 'cpu', 'cuda' or 'cuda:N'."},
    {"requires_grad", getter<get_requires_grad>, set_requires_grad,
     "Whether the tensor is tracked: a parameter, or a recorded result of tracked inputs. Set it\n"
     "to False to freeze a parameter, which then acts as a constant, and to True to thaw it."},
    {"is_parameter", getter<get_is_parameter>, nullptr,
     "Whether the tensor was made with `requires_grad=True`, and so can be given a new value."},
    {"grad", getter<get_grad>, set_grad,
     "The gradient that `backward` has added up for this parameter, or None if there is none or\n"
     "the tensor is not a parameter. Set it to None to clear it. Asking an intermediate result\n"
     "for it warns, and says how to get that gradient."},
    {"T", getter<get_transpose>, nullptr, "The transpose: a copy with the axes in reverse order."},
    {"mT", get_matrix_transpose, nullptr, "A copy with the last two axes swapped."},
    {}};

// This tells CPython that `weak_references` comes straight after the object's header.
PyMemberDef members[] = {{"__weaklistoffset__", T_PYSSIZET, sizeof(PyObject), READONLY}, {}};

PyObject* refuse_to_construct(PyTypeObject*, PyObject*, PyObject*) {
  PyErr_SetString(PyExc_TypeError, "Tensor: make one with pullback.tensor(data).");
  return nullptr;
}

template <class Function>
PyType_Slot slot(int id, Function* function) {
  return {id, reinterpret_cast<void*>(function)};
}

}  // namespace

py::object to_python(Tensor tensor) {
  return tensor ? new_object(std::move(tensor), {}) : py::none();
}

py::object to_python(Parameter parameter) {
  return parameter ? new_object({}, std::move(parameter)) : py::none();
}

void add_tensor_type(py::module_& m) {
  char doc[] =
      "A dense array on one device, whose derivatives can be taken. Make one with `tensor`.\n\n"
      "A tensor never changes unless it is a module's buffer or a parameter: one made with\n"
      "`requires_grad=True`, to which `assign`, operators such as `-=`, and optimisers give a new\n"
      "value. Parameters, and the float results computed from them, are called tracked: the ops\n"
      "on them are recorded on the tape, which `backward` follows in reverse. Any other tensor is\n"
      "a constant.\n\n"
      "Tensors support `+ - * / // % ** @ & | ~`, comparisons, `abs`, `len`, iteration, pickling,\n"
      "DLPack and NumPy's indexing. A tensor of one element converts to `float`, `int` or `bool`.";
  PyType_Slot slots[] = {slot(Py_tp_doc, doc),
                         slot(Py_tp_new, refuse_to_construct),
                         slot(Py_tp_dealloc, deallocate),
                         slot(Py_tp_traverse, traverse),
                         slot(Py_tp_getattro, get_attribute),
                         slot(Py_tp_getset, attributes),
                         slot(Py_tp_members, members),
                         slot(Py_tp_hash, PyBaseObject_Type.tp_hash),
                         slot(Py_tp_richcompare, compare),
                         slot(Py_mp_subscript, subscript),
                         slot(Py_nb_negative, unary_slot<negative>),
                         slot(Py_nb_positive, unary_slot<identity>),
                         slot(Py_nb_absolute, unary_slot<abs>),
                         slot(Py_nb_invert, unary_slot<bitwise_invert>),
                         slot(Py_nb_add, binary_slot<add>),
                         slot(Py_nb_subtract, binary_slot<subtract>),
                         slot(Py_nb_multiply, binary_slot<multiply>),
                         slot(Py_nb_true_divide, binary_slot<divide>),
                         slot(Py_nb_floor_divide, binary_slot<floor_divide>),
                         slot(Py_nb_remainder, binary_slot<remainder>),
                         slot(Py_nb_power, without_modulus<binary_slot<pow>>),
                         slot(Py_nb_matrix_multiply, binary_slot<matmul_operator>),
                         slot(Py_nb_and, binary_slot<bitwise_and>),
                         slot(Py_nb_or, binary_slot<bitwise_or>),
                         slot(Py_nb_inplace_add, in_place_slot<add>),
                         slot(Py_nb_inplace_subtract, in_place_slot<subtract>),
                         slot(Py_nb_inplace_multiply, in_place_slot<multiply>),
                         slot(Py_nb_inplace_true_divide, in_place_slot<divide>),
                         slot(Py_nb_inplace_floor_divide, in_place_slot<floor_divide>),
                         slot(Py_nb_inplace_remainder, in_place_slot<remainder>),
                         slot(Py_nb_inplace_power, without_modulus<in_place_slot<pow>>),
                         slot(Py_nb_inplace_matrix_multiply, in_place_slot<matmul_operator>),
                         {}};
  PyType_Spec spec{"pullback.Tensor", sizeof(TensorObject), 0,
                   Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC, slots};
  tensor_type =
      reinterpret_cast<PyTypeObject*>(steal_or_throw(PyType_FromSpec(&spec)).release().ptr());
  m.attr("Tensor") = tensor_class();
}

}  // namespace pullback::python
