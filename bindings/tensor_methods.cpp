// Tensor's methods, apart from the ops that it shares with the module.
#include "bindings/define.h"
#include "bindings/tensor_type.h"
#include "pullback/creation.h"

namespace pullback::python {
namespace {

py::object item(const Tensor& x) {
  if (is_float(x.dtype()) || x.size() != 1) return py::float_(x.item());
  const int64_t value = x.to_vector<int64_t>()[0];
  return x.dtype() == DType::boolean ? py::object(py::bool_(value != 0)) : py::int_(value);
}

py::object widened_view(const Tensor& x) {
  return numpy_view(x.array().astype(is_half(x.dtype()) ? DType::float32 : x.dtype()));
}

py::object to_list(const Tensor& x) {
  note_host_read(x.dtype());
  return widened_view(x).attr("tolist")();
}

std::string represent(const Tensor& x) {
  std::string out = "tensor(";
  for (const char c : format_values(x.array())) out += c == '\n' ? "\n       " : std::string(1, c);
  if (x.size() == 0) out += text(", shape=", std::string(py::repr(to_python(x.shape()))));
  return text(out, ", dtype=", x.dtype(),
              x.device().is_cpu() ? "" : text(", device='", x.device(), "'"),
              x.requires_grad() ? ", requires_grad=True)" : ")");
}

int64_t length(const Tensor& x) {
  if (x.rank() == 0) throw TypeError("len: ", x, " has no axes. Read it with item().");
  return x.shape()[0];
}

/// A conversion that changes nothing gives the same object, so that a parameter stays one.
template <class Target, Tensor (*convert)(const Tensor&, Target)>
py::object converted(py::handle self, Target target) {
  const auto x = read<Tensor>({self, "self"});
  Tensor y;
  {
    const Unlocked unlocked(is_heavy(x));
    y = convert(x, target);
  }
  const bool same = y.dtype() == x.dtype() && y.device() == x.device();
  return same && as_tensor_object(self) != nullptr ? py::reinterpret_borrow<py::object>(self)
                                                   : to_python(y);
}

void assign(const Parameter& self, py::handle value) {
  const Call call("assign");
  const Tensor given = read_like({value, "value"}, self);
  self.assign(given.rank() == 0 ? broadcast_to(given.detach(), self.value().shape()) : given);
}

void backward(const Tensor& self, py::handle cotangent, bool retain_graph) {
  Tensor seed;
  if (!cotangent.is_none()) {
    const Call call("backward");
    seed = read_like({cotangent, "cotangent"}, self);
  }
  const Unlocked unlocked;
  const Interruptible interruptible;
  self.backward(seed, retain_graph);
}

// ---- Pickling ----

py::object reduce(py::handle self) {
  const auto x = read<Tensor>({self, "self"});
  const Array host = x.array().to(Device());
  const py::bytes bytes(static_cast<const char*>(host.data()), host.bytes());
  return py::make_tuple(py::module_::import("pullback._core").attr("_unpickle"),
                        py::make_tuple(bytes, x.shape(), to_text(x.dtype()), x.device(),
                                       self.attr("is_parameter"), self.attr("grad")));
}

py::object unpickle(py::handle bytes, const Shape& shape, DType dtype, Device device,
                    bool is_parameter, py::handle grad) {
  const std::string_view data = py::bytes(py::reinterpret_borrow<py::object>(bytes));
  if (std::ssize(data) != shape.elements() * item_size(dtype)) {
    throw ValueError("a pickled ", describe(shape, dtype, device), " has ", data.size(), " bytes.");
  }
  py::object x = leaf(Tensor(Array::from_host(data.data(), shape, dtype, device)), is_parameter);
  x.attr("grad") = grad;
  return x;
}

void add_protocols(py::handle type) {
  def(type, "__repr__(self) -> str", "", represent);
  def(type, "__format__(self, spec) -> str", "", [](const Tensor& x, const std::string& spec) {
    if (spec.empty()) return py::str(represent(x));
    if (x.size() != 1) throw TypeError("format: '", spec, "' is for one number, not ", x, ".");
    return py::str(widened_view(x).attr("item")().attr("__format__")(spec));
  });
  def(type, "__len__(self) -> int", "", length);
  def(type, "__iter__(self) -> Iterator[Tensor]", "", [](const Tensor& x) {
    const py::module_ builtins = py::module_::import("builtins");
    return builtins.attr("map")(to_python(x).attr("__getitem__"),
                                builtins.attr("range")(length(x)));
  });
  def(type, "__bool__(self) -> bool", "", [](const Tensor& x) {
    if (x.size() == 1) return Tensor(x.array().astype(DType::boolean)).item() != 0;
    throw ValueError("bool: ", x, " is neither true nor false. Reduce it, as with max or min.");
  });
  def(type, "__int__(self) -> int", "",
      [](const Tensor& x) { return owned(PyNumber_Long(item(x).ptr())); });
  def(type, "__index__(self) -> int", "", [](const Tensor& x) {
    if (x.rank() == 0 && is_integer(x.dtype())) return item(x);
    throw TypeError("only an integer tensor without axes is an index, but this is ", x, ".");
  });
  def(type, "__setitem__(self, index, value)", "", [](py::handle, py::handle, py::handle) {
    throw TypeError(
        "a tensor's elements never change. Make a new one with where or concat, or "
        "give a parameter a whole new value with assign.");
  });
  def(type, "__reduce__(self)", "", reduce);
}

const Bindings bindings([](py::module_& m) {
  const py::handle type = tensor_class();
  def(type, "item(self)", "The only element, as a Python float, int or bool.", item);
  def(type, "tolist(self)", "The elements as nested lists of Python numbers.", to_list);
  def(type, "detach(self)", "The same values, as a constant.",
      [](const Tensor& x) { return x.detach(); });
  def(type, "to(self, device) -> Tensor", "The tensor on a device. Its gradient is moved back.",
      converted<Device, to>);
  def(type, "astype(self, dtype) -> Tensor",
      "The tensor in a dtype. Between floats, its gradient is converted back.",
      converted<DType, astype>);
  def(type, "reshape(self, *lengths, shape=None)",
      "The same elements in a shape, given whole or length by length. One length may be -1.",
      [](const Tensor& x, py::handle lengths, const std::optional<Shape>& shape) {
        const Call call("reshape");
        const py::list given = items_of({lengths});
        if (shape.has_value() != given.empty())
          throw TypeError("give the shape, and give it once.");
        if (shape) return reshape(x, *shape);
        return reshape(x, read<Shape>({given.size() == 1 ? given[0].ptr() : lengths, "shape"}));
      });
  def(type, "assign(self, value)",
      "Gives a parameter a new value: one of its shape, or a number for every element.\n"
      "Steps that were recorded earlier keep the value that they saw.",
      assign);
  def(type, "backward(self, cotangent=None, retain_graph=False)",
      "Adds to each parameter's grad the derivative of sum(cotangent * self).\n"
      "A single number needs no cotangent. Saved values are freed, unless retain_graph.",
      backward);
  add_protocols(type);
  def(m, "_unpickle(data, shape, dtype, device, is_parameter, grad)", "", unpickle);
});

}  // namespace
}  // namespace pullback::python
