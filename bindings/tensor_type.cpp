// Python's Tensor class. It is a plain CPython type, because a pybind11 class would spend more on
// making each instance and finding each operator than a scalar op takes.
#include "bindings/tensor_type.h"

#include <structmember.h>

#include "bindings/define.h"
#include "pullback/matmul.h"

namespace pullback::python {

PyTypeObject* tensor_type = nullptr;

namespace {

TensorObject& object_of(py::handle self) { return *reinterpret_cast<TensorObject*>(self.ptr()); }
Tensor value_of(py::handle self) { return object_of(self).current(); }

py::object new_object(Tensor value, Parameter parameter) {
  py::object self = owned(PyObject_GC_New(PyObject, tensor_type));
  TensorObject& object = object_of(self);
  object.weak_references = nullptr;
  object.pullbacks = value.requires_grad() ? CallScope::kept().inc_ref().ptr() : nullptr;
  new (&object.value) Tensor(std::move(value));
  new (&object.parameter) Parameter(std::move(parameter));
  if (object.pullbacks != nullptr) PyObject_GC_Track(self.ptr());  // no other can be in a cycle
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

template <class Body>
PyObject* result_of(const Body& body) {
  return guarded<PyObject*>(nullptr, [&] { return body().release().ptr(); });
}

// ---- Operators ----

using Binary = Tensor (*)(const Operand&, const Operand&);

Tensor product(const Operand& a, const Operand& b) {
  if (a.number() || b.number()) throw ValueError("matmul: a number has no axes. Use * instead.");
  return matmul(a.tensor(), b.tensor());
}

bool is_operand(PyObject* x) {
  return Py_IS_TYPE(x, tensor_type) || PyFloat_Check(x) || PyLong_Check(x) || PyList_Check(x) ||
         PyTuple_Check(x) || py::hasattr(x, "__array_interface__");
}

Tensor apply(Binary op, PyObject* left, PyObject* right) {
  PyObject* const both[] = {left, right};
  const auto a = read<Operand>({left, "the left operand", both});
  const auto b = read<Operand>({right, "the right operand", both});
  const Unlocked unlocked(is_heavy(a) || is_heavy(b));
  return op(a, b);
}

PyObject* operate(Binary op, PyObject* left, PyObject* right) {
  if (!is_operand(left) || !is_operand(right)) Py_RETURN_NOTIMPLEMENTED;
  return result_of([&] { return to_python(apply(op, left, right)); });
}

template <Binary op>
PyObject* binary(PyObject* left, PyObject* right) {
  return operate(op, left, right);
}

/// Only a parameter changes. For any other tensor, Python goes on to the plain operator.
template <Binary op>
PyObject* in_place(PyObject* self, PyObject* other) {
  if (!object_of(self).parameter || !is_operand(other)) Py_RETURN_NOTIMPLEMENTED;
  return result_of([&] {
    const NoGrad no_grad;
    object_of(self).parameter.assign(apply(op, self, other));
    return py::reinterpret_borrow<py::object>(self);
  });
}

template <PyObject* (*slot)(PyObject*, PyObject*)>
PyObject* without_modulus(PyObject* base, PyObject* exponent, PyObject* modulus) {
  if (modulus != Py_None) Py_RETURN_NOTIMPLEMENTED;
  return slot(base, exponent);
}

PyObject* compare(PyObject* left, PyObject* right, int which) {
  constexpr Binary ops[] = {less, less_equal, equal, not_equal, greater, greater_equal};
  return operate(ops[which], left, right);
}

template <Tensor (*op)(const Tensor&)>
PyObject* unary(PyObject* self) {
  return result_of([&] {
    Tensor x = value_of(self);
    {
      const Unlocked unlocked(is_heavy(x));
      x = op(x);
    }
    return to_python(std::move(x));
  });
}

Tensor same(const Tensor& x) { return x; }

PyObject* subscript(PyObject* self, PyObject* index) {
  return result_of([&] { return to_python(index_tensor(value_of(self), index)); });
}

// ---- Attributes ----

template <auto get>
PyObject* getter(PyObject* self, void*) {
  return result_of([&] { return py::cast(get(object_of(self))); });
}

Shape get_shape(const TensorObject& x) { return x.current().shape(); }
int get_ndim(const TensorObject& x) { return x.current().rank(); }
int64_t get_size(const TensorObject& x) { return x.current().size(); }
DType get_dtype(const TensorObject& x) { return x.current().dtype(); }
Device get_device(const TensorObject& x) { return x.current().device(); }
bool get_requires_grad(const TensorObject& x) { return x.current().requires_grad(); }
bool get_is_parameter(const TensorObject& x) { return static_cast<bool>(x.parameter); }
Tensor get_grad(const TensorObject& x) { return x.parameter ? x.parameter.grad() : none; }

Tensor get_transpose(const TensorObject& object) {
  const Tensor x = object.current();
  Shape axes;
  for (int axis = x.rank(); axis-- > 0;) axes.push_back(axis);
  const Unlocked unlocked(is_heavy(x));
  return permute_dims(x, axes);
}

int set_grad(PyObject* self, PyObject* value, void*) {
  return guarded(-1, [&] {
    const bool clears = value == nullptr || value == Py_None;
    if (clears && !object_of(self).parameter) return 0;
    const Call call("grad");
    const auto parameter = read<Parameter>({self, "the tensor"});
    parameter.set_grad(clears ? none : read_like({value, "the gradient"}, parameter));
    return 0;
  });
}

PyGetSetDef attributes[] = {
    {"shape", getter<get_shape>, nullptr, "The length of each axis."},
    {"ndim", getter<get_ndim>, nullptr, "The number of axes."},
    {"size", getter<get_size>, nullptr, "The number of elements."},
    {"dtype", getter<get_dtype>, nullptr, "The type of the elements."},
    {"device", getter<get_device>, nullptr, "'cpu', 'cuda' or 'cuda:N'."},
    {"requires_grad", getter<get_requires_grad>, nullptr,
     "Whether it is a parameter or was recorded from one."},
    {"is_parameter", getter<get_is_parameter>, nullptr,
     "Whether it was made with requires_grad=True, and so can be given a new value."},
    {"grad", getter<get_grad>, set_grad,
     "What backward has added up for this parameter, or None. Set it to None to clear it."},
    {"T", getter<get_transpose>, nullptr, "The tensor with its axes in reverse order."},
    {}};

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
      "Dense elements on one device, and the recorded step that made them.\n\n"
      "A tensor never changes, unless it is a parameter: a leaf made with requires_grad=True,\n"
      "which assign, -= and optimisers give a new value. Make one with pullback.tensor.";
  PyType_Slot slots[] = {slot(Py_tp_doc, doc),
                         slot(Py_tp_new, refuse_to_construct),
                         slot(Py_tp_dealloc, deallocate),
                         slot(Py_tp_traverse, traverse),
                         slot(Py_tp_getset, attributes),
                         slot(Py_tp_members, members),
                         slot(Py_tp_hash, PyBaseObject_Type.tp_hash),
                         slot(Py_tp_richcompare, compare),
                         slot(Py_mp_subscript, subscript),
                         slot(Py_nb_negative, unary<negative>),
                         slot(Py_nb_positive, unary<same>),
                         slot(Py_nb_absolute, unary<abs>),
                         slot(Py_nb_invert, unary<bitwise_invert>),
                         slot(Py_nb_add, binary<add>),
                         slot(Py_nb_subtract, binary<subtract>),
                         slot(Py_nb_multiply, binary<multiply>),
                         slot(Py_nb_true_divide, binary<divide>),
                         slot(Py_nb_power, without_modulus<binary<pow>>),
                         slot(Py_nb_matrix_multiply, binary<product>),
                         slot(Py_nb_and, binary<bitwise_and>),
                         slot(Py_nb_or, binary<bitwise_or>),
                         slot(Py_nb_inplace_add, in_place<add>),
                         slot(Py_nb_inplace_subtract, in_place<subtract>),
                         slot(Py_nb_inplace_multiply, in_place<multiply>),
                         slot(Py_nb_inplace_true_divide, in_place<divide>),
                         slot(Py_nb_inplace_power, without_modulus<in_place<pow>>),
                         slot(Py_nb_inplace_matrix_multiply, in_place<product>),
                         {}};
  PyType_Spec spec{"pullback.Tensor", sizeof(TensorObject), 0,
                   Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC, slots};
  tensor_type = reinterpret_cast<PyTypeObject*>(owned(PyType_FromSpec(&spec)).release().ptr());
  m.attr("Tensor") = tensor_class();
}

}  // namespace pullback::python
