// Tensor's methods. Those that are also functions of the module, such as `sum`, are in ops.cpp.
#include "bindings/define.h"
#include "bindings/tensor_type.h"
#include "pullback/creation.h"

namespace pullback::python {
namespace {

/// Any tensor of more than one element goes to Tensor::item, which throws the error for that.
py::object item(const Tensor& x) {
  if (is_float(x.dtype()) || x.size() != 1) return py::float_(x.item());
  const int64_t value = x.to_vector<int64_t>()[0];
  return x.dtype() == DType::boolean ? py::object(py::bool_(value != 0)) : py::int_(value);
}

/// A NumPy view in which half floats have become float32, since NumPy has no bfloat16.
py::object view_without_halves(const Tensor& x) {
  return numpy_view(x.array().astype(is_half(x.dtype()) ? DType::float32 : x.dtype()));
}

py::object to_list(const Tensor& x) {
  note_host_read(x.dtype());
  return view_without_halves(x).attr("tolist")();
}

std::string tensor_repr(const Tensor& x) {
  std::string out = "tensor(";
  const std::string indent(out.size(), ' ');
  for (const char c : format_values(x.array())) {
    out += c;
    if (c == '\n') out += indent;
  }
  if (x.size() == 0) out += text(", shape=", std::string(py::repr(to_python(x.shape()))));
  out += text(", dtype=", x.dtype());
  if (!x.device().is_cpu()) out += text(", device='", x.device(), "'");
  if (x.requires_grad()) out += ", requires_grad=True";
  return out + ")";
}

int64_t length(const Tensor& x) {
  if (x.rank() == 0) throw TypeError("len: ", x, " has no axes. Read it with item().");
  return x.shape()[0];
}

/// A conversion that changes nothing gives the same object, so that a parameter stays one.
template <class Target, Tensor (*convert)(const Tensor&, Target)>
py::object convert_unless_same(py::handle self, Target target) {
  const auto x = read<Tensor>({self, "self"});
  Tensor y;
  {
    const GilRelease no_gil(is_expensive(x));
    y = convert(x, target);
  }
  const bool is_unchanged = y.dtype() == x.dtype() && y.device() == x.device();
  if (is_unchanged && as_tensor_object(self) != nullptr) {
    return py::reinterpret_borrow<py::object>(self);
  }
  return to_python(y);
}

/// Accepts `x.reshape(2, 3)`, `x.reshape((2, 3))` and `x.reshape(shape=(2, 3))`.
Tensor reshape_method(const Tensor& x, py::handle lengths, const std::optional<Shape>& shape) {
  const Call call("reshape");
  const py::list given = read_list({lengths});
  if (shape.has_value() != given.empty()) throw TypeError("give the shape, and give it once.");
  if (shape) return reshape(x, *shape);
  return reshape(x, read<Shape>({given.size() == 1 ? given[0].ptr() : lengths, "shape"}));
}

void assign(const Parameter& self, py::handle value) {
  const Call call("assign");
  const Tensor given = read_like({value, "value"}, self);
  self.assign(given.rank() == 0 ? broadcast_to(given.detach(), self.value().shape()) : given);
}

void backward(const Tensor& self, py::handle cotangent, bool retain_graph) {
  Tensor output_cotangent;
  if (!cotangent.is_none()) {
    const Call call("backward");
    output_cotangent = read_like({cotangent, "cotangent"}, self);
  }
  const GilRelease no_gil;
  const InterruptCheck interrupt_check;
  self.backward(output_cotangent, retain_graph);
}

// ---- Pickling ----

/// `__reduce__`: the function `_unpickle`, and the arguments from which it rebuilds the tensor.
py::object pickle(py::handle self) {
  const auto x = read<Tensor>({self, "self"});
  const Parameter slot = as_tensor_object(self) ? as_tensor_object(self)->parameter : Parameter();
  const Array host = x.array().to(Device());
  const py::bytes bytes(static_cast<const char*>(host.data()), host.bytes());
  return py::make_tuple(py::module_::import("pullback._core").attr("_unpickle"),
                        py::make_tuple(bytes, x.shape(), to_text(x.dtype()), x.device(),
                                       self.attr("is_parameter"), slot ? slot.grad() : none,
                                       slot && !slot.requires_grad(), slot && slot.is_buffer()));
}

py::object unpickle(py::handle bytes, const Shape& shape, DType dtype, Device device,
                    bool is_parameter, py::handle grad, bool is_frozen, bool is_buffer) {
  const std::string_view data = py::bytes(py::reinterpret_borrow<py::object>(bytes));
  if (std::ssize(data) != shape.elements() * item_size(dtype)) {
    throw ValueError("a pickled ", describe(shape, dtype, device), " has ", data.size(), " bytes.");
  }
  const Tensor value(Array::from_host(data.data(), shape, dtype, device));
  py::object x =
      is_buffer ? to_python(Parameter::buffer(value)) : tensor_or_parameter(value, is_parameter);
  x.attr("grad") = grad;
  if (is_frozen) x.attr("requires_grad") = false;
  return x;
}

void add_special_methods(py::handle type) {
  def(type, "__repr__(self) -> str", "", tensor_repr);
  def(type, "__format__(self, spec) -> str", "", [](const Tensor& x, const std::string& spec) {
    if (spec.empty()) return py::str(tensor_repr(x));
    if (x.size() != 1) throw TypeError("format: '", spec, "' is for one number, not ", x, ".");
    return py::str(view_without_halves(x).attr("item")().attr("__format__")(spec));
  });
  def(type, "__len__(self) -> int", "", length);
  def(type, "__iter__(self) -> Iterator[Tensor]", "", [](const Tensor& x) {
    const py::module_ builtins = py::module_::import("builtins");
    return builtins.attr("map")(to_python(x).attr("__getitem__"),
                                builtins.attr("range")(length(x)));
  });
  def(type, "__bool__(self) -> bool", "", [](const Tensor& x) {
    if (x.size() == 1) return Tensor(x.array().astype(DType::boolean)).item() != 0;
    throw ValueError("bool: ", x, " is neither true nor false. Reduce it with any or all.");
  });
  def(type, "__int__(self) -> int", "",
      [](const Tensor& x) { return steal_or_throw(PyNumber_Long(item(x).ptr())); });
  def(type, "__index__(self) -> int", "", [](const Tensor& x) {
    if (x.rank() == 0 && is_integer(x.dtype())) return item(x);
    throw TypeError("only an integer tensor without axes is an index, but this is ", x, ".");
  });
  def(type, "__setitem__(self, index, value)", "", [](py::handle, py::handle, py::handle) {
    throw TypeError(
        "a tensor's elements never change. Make a new one with where or concat, or "
        "give a parameter a whole new value with assign.");
  });
  def(type, "__reduce__(self)", "", pickle);
}

const Bindings bindings([](py::module_& m) {
  const py::handle type = tensor_class();
  def(type, "item(self)", "The tensor's only element, as a Python float, int or bool.", item);
  def(type, "tolist(self)", "The elements as nested lists of Python numbers.", to_list);
  def(type, "detach(self)", "The same values as a constant, through which no gradient flows.",
      [](const Tensor& x) { return x.detach(); });
  def(type, "to(self, device) -> Tensor",
      "The tensor on `device`, such as 'cpu' or 'cuda'. The move is differentiable.",
      convert_unless_same<Device, to>);
  def(type, "astype(self, dtype) -> Tensor",
      "The tensor converted to `dtype`, as by the function `astype`.",
      convert_unless_same<DType, astype>);
  def(type, "reshape(self, *lengths, shape=None)",
      "The same elements in another shape, given as `x.reshape(2, 3)` or `x.reshape((2, 3))`.\n"
      "One length may be -1, to be inferred.",
      reshape_method);
  def(type, "assign(self, value)",
      "Gives a parameter a new value: a tensor or an array of its shape, or one number for all\n"
      "its elements. Ops that were recorded earlier keep the value that they saw.",
      assign);
  def(type, "backward(self, cotangent=None, retain_graph=False)",
      "Adds the gradient of this tensor to the `grad` of each parameter that it depends on.\n\n"
      "A tensor of more than one element needs a `cotangent`: weights of the tensor's shape,\n"
      "so that what is differentiated is `sum(cotangent * self)`. The values that the ops\n"
      "saved are freed on the way, so a second call needs `retain_graph=True` in the first.",
      backward);
  add_special_methods(type);
  def(m,
      "_unpickle(data, shape, dtype, device, is_parameter, grad, is_frozen=False, is_buffer=False)",
      "", unpickle);
});

}  // namespace
}  // namespace pullback::python
