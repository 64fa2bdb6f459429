// Describes NumPy's arrays to the library, and gives NumPy views of tensors.
#include <pybind11/numpy.h>

#include "bindings/define.h"
#include "bindings/foreign.h"

namespace pullback::python {
namespace {

std::optional<Encoding::Kind> element_kind(const py::dtype& dtype) {
  switch (dtype.kind()) {
    case 'b': return Encoding::boolean;
    case 'i': return Encoding::signed_integer;
    case 'u': return Encoding::unsigned_integer;
    case 'f': return Encoding::ieee_float;
    default: break;
  }
  if (py::str(dtype.attr("name")).equal(py::str("bfloat16"))) return Encoding::brain_float;
  return std::nullopt;
}

/// Lets pullback/_numpy.py warn if NumPy or SciPy is reading a tracked tensor, which would lose its
/// gradient. `hook` names the function there to call.
void report_read(const Tensor& x, const char* hook) {
  if (!x.requires_grad() || !is_recording()) return;
  py::module_::import("pullback._numpy").attr(hook)();
}

py::object to_numpy(const Tensor& x) {
  note_host_read(x.dtype());
  return numpy_view(x.array());
}

/// `__array__`. As in NumPy, `copy` is True for always, False for never and None for if needed.
py::object as_array(const Tensor& x, py::handle dtype, std::optional<bool> copy) {
  if (copy == false && !x.device().is_cpu()) {
    throw ValueError("NumPy cannot view ", x, " without a copy. Allow one, or use to('cpu').");
  }
  report_read(x, "on_array_read");
  py::object view = to_numpy(x);
  if (copy == false && !dtype.is_none() && dtype.not_equal(view.attr("dtype"))) {
    throw ValueError("NumPy cannot view ", x, " in another dtype without a copy.");
  }
  if (dtype.is_none() && copy != true) return view;
  return view.attr("astype")(dtype.is_none() ? view.attr("dtype").ptr() : dtype,
                             py::arg("copy") = copy == true);
}

const Bindings bindings([](py::module_&) {
  def(tensor_class(), "numpy(self) -> NDArray[Any]",
      "A read-only NumPy view of the elements, or of a copy of them if the tensor is on a GPU.\n"
      "No gradient flows through it.",
      to_numpy);
  def(tensor_class(), "__array__(self, dtype=None, copy=None) -> NDArray[Any]", "", as_array);
  def(tensor_class(), "__float__(self) -> float", "", [](const Tensor& x) {
    report_read(x, "on_float_read");
    return py::float_(x.item());
  });
});

}  // namespace

std::optional<ForeignArray> describe_numpy_array(py::handle object) {
  if (!py::isinstance<py::array>(object)) return std::nullopt;
  const auto array = py::reinterpret_borrow<py::array>(object);
  const py::dtype dtype = array.dtype();
  const std::optional<Encoding::Kind> kind = element_kind(dtype);
  if (!kind) return std::nullopt;
  const bool is_big_endian = dtype.byteorder() == '>';
  Foreign elements{array.data(), {}, {}, {*kind, dtype.itemsize(), is_big_endian}, {}};
  if (!elements.encoding.dtype()) return std::nullopt;
  for (int axis = 0; axis < array.ndim(); ++axis) {
    elements.shape.push_back(array.shape(axis));
    elements.byte_strides.push_back(array.strides(axis));
  }
  return ForeignArray{elements, shared_reference(array)};
}

py::object numpy_view(const Array& array) {
  Array host;
  {
    const GilRelease no_gil(!array.device().is_cpu());
    host = array.to(Device());
  }
  const py::dtype dtype = to_python(array.dtype()).attr("dtype");
  py::array view(dtype, {host.shape().begin(), host.shape().end()}, {}, host.data(),
                 make_capsule(host));
  view.attr("setflags")(/*write=*/false);
  return view;
}

}  // namespace pullback::python
