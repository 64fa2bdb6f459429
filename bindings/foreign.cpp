// The one door by which data enters from Python.
//
// Every argument that is not a tensor comes this way. pullback/_foreign.py first reduces it to a
// NumPy array or a DLPack exporter, numpy.cpp or dlpack.cpp describes the memory of that, and
// core/foreign.h checks it and makes it canonical.
#include "bindings/foreign.h"

#include "bindings/define.h"
#include "bindings/tensor_type.h"
#include "pullback/reduce.h"

namespace pullback::python {
namespace {

py::object helper(const char* name) { return py::module_::import("pullback._foreign").attr(name); }

std::string subject(const char* name) {
  return Call::current() != nullptr ? text(Call::current(), ": ", name) : name;
}

Source source_of(py::handle plain, const char* name) {
  if (const TensorObject* tensor = as_tensor_object(plain)) {
    const Array x = tensor->current().array();
    return {Foreign::dense(x.data(), x.shape(), Encoding::of(x.dtype()), x.device()),
            std::make_shared<Array>(x)};
  }
  std::optional<Source> array = numpy_source(plain);
  return array ? std::move(*array) : dlpack_source(plain, name);
}

Tensor copy_in_own_dtype(py::handle data, const char* name, std::optional<DType> dtype,
                         Device device) {
  static const py::handle ndarray = py::object(helper("np").attr("ndarray")).release();
  std::optional<Source> source;
  if (py::type::handle_of(data).is(ndarray)) source = numpy_source(data);
  if (as_tensor_object(data) != nullptr) source = source_of(data, name);
  if (!source) {
    const py::object plain = helper("to_plain")(data, subject(name), dtype, device);
    if (const TensorObject* stacked = as_tensor_object(plain)) return stacked->current();
    source = source_of(plain, name);
  }
  const Unlocked unlocked(is_heavy(source->elements.shape) || !device.is_cpu());
  return Tensor(source->elements.copy_to(device));
}

Tensor borrow(py::handle x) {
  const Call call("from_dlpack");
  if (const TensorObject* tensor = as_tensor_object(x)) {
    note_host_read(tensor->current().dtype());
    return tensor->current().detach();
  }
  if (!PyCapsule_CheckExact(x.ptr()) && !py::hasattr(x, "__dlpack__")) {
    throw TypeError("x must have __dlpack__, but is ", kind_of(x), ". Use tensor to copy it.");
  }
  const Source source = source_of(helper("to_shareable")(x, subject("x")), "x");
  return Tensor(source.elements.borrow(source.owner));
}

const Bindings bindings([](py::module_& m) {
  def(m, "tensor(data, dtype=None, device='cpu', requires_grad=False) -> Tensor",
      "A copy of an array, a tensor, a number or nested lists.\n\n"
      "An array keeps its dtype, except that narrow and unsigned integers widen. Python floats\n"
      "become float32. A list of tracked tensors is recorded, as by stack. With requires_grad\n"
      "the result is a parameter.",
      [](py::handle data, std::optional<DType> dtype, Device device, bool requires_grad) {
        const Call call("tensor");
        const TensorObject* given = as_tensor_object(data);
        if (given != nullptr) note_host_read(given->current().dtype());
        return leaf(copy_of(data, "data", dtype, device), requires_grad);
      });
  def(m, "from_dlpack(x)",
      "A tensor that borrows the dense memory of another library's array, or copies any other.\n\n"
      "Do not write to borrowed memory before the backward pass that needs it has run.",
      borrow);
});

}  // namespace

Tensor copy_of(py::handle data, const char* name, std::optional<DType> dtype, Device device) {
  Tensor copy = copy_in_own_dtype(data, name, dtype, device);
  if (!dtype || dtype == copy.dtype()) return copy;
  const Unlocked unlocked(is_heavy(copy));
  if (dtype == DType::int32 && copy.dtype() == DType::int64 && copy.size() > 0) {
    for (const Tensor& end : {min(copy), max(copy)}) {
      Array::full({}, end.to_vector<int64_t>()[0], *dtype);  // throws if it does not fit
    }
  }
  return copy.requires_grad() ? astype(copy, *dtype) : Tensor(copy.array().astype(*dtype));
}

}  // namespace pullback::python
