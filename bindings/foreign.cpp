// Makes tensors from Python data: arrays, numbers, lists and other libraries' tensors.
//
// All such data takes the same three steps. pullback/_foreign.py reduces it to a NumPy array or an
// object that exports DLPack. numpy.cpp or dlpack.cpp describes that object's memory. Then
// core/foreign.h checks the description, and gives dense, aligned elements of one of our dtypes.
#include "bindings/foreign.h"

#include "bindings/define.h"
#include "bindings/tensor_type.h"
#include "core/streams.h"
#include "pullback/reduce.h"

namespace pullback::python {
namespace {

py::object from_foreign_module(const char* name) {
  return py::module_::import("pullback._foreign").attr(name);
}

/// Such as "add: x1". Errors that are raised in Python do not get the call's name otherwise.
std::string name_with_call(const char* name) {
  return Call::current() != nullptr ? text(Call::current(), ": ", name) : name;
}

ForeignArray describe_memory(py::handle array_like, const char* name) {
  if (const TensorObject* tensor = as_tensor_object(array_like)) {
    const Array x = tensor->current().array();
    return {Foreign::dense(x.data(), x.shape(), Encoding::of(x.dtype()), x.device()),
            std::make_shared<Array>(x)};
  }
  if (std::optional<ForeignArray> array = describe_numpy_array(array_like)) return *array;
  ForeignArray array = import_dlpack(array_like, name);
  if (const Device device = array.elements.device; !device.is_cpu()) {
    array.owner = outlasting_queued_work(std::move(array.owner), device);
  }
  return array;
}

/// A copy that keeps the data's dtype. `dtype` only guides how Python's own numbers are read.
Tensor copy_in_own_dtype(py::handle data, const char* name, std::optional<DType> dtype,
                         Device device) {
  static const py::handle ndarray = py::object(from_foreign_module("np").attr("ndarray")).release();
  std::optional<ForeignArray> source;
  // The two common cases need no help from Python. A subclass of ndarray might hold a mask.
  if (py::type::handle_of(data).is(ndarray)) source = describe_numpy_array(data);
  if (as_tensor_object(data) != nullptr) source = describe_memory(data, name);
  if (!source) {
    const py::object array_like =
        from_foreign_module("to_array_like")(data, name_with_call(name), dtype, device);
    if (const TensorObject* stacked = as_tensor_object(array_like)) return stacked->current();
    source = describe_memory(array_like, name);
  }
  const GilRelease no_gil(is_expensive(source->elements.shape) || !device.is_cpu());
  return Tensor(source->elements.copy_to(device));
}

Tensor borrow(py::handle x) {
  const Call call("from_dlpack");
  if (const TensorObject* tensor = as_tensor_object(x)) {
    note_host_read(tensor->current().dtype());
    return tensor->current().detach();
  }
  if (!PyCapsule_CheckExact(x.ptr()) && !py::hasattr(x, "__dlpack__")) {
    throw TypeError("x must have __dlpack__, but is ", describe_object(x),
                    ". Use tensor to copy it.");
  }
  const ForeignArray source =
      describe_memory(from_foreign_module("to_shareable")(x, name_with_call("x")), "x");
  return Tensor(source.elements.borrow(source.owner));
}

const Bindings bindings([](py::module_& m) {
  def(m, "tensor(data, dtype=None, device='cpu', requires_grad=False) -> Tensor",
      "Makes a tensor by copying `data`: an array, a tensor, a number or nested lists.\n\n"
      "Without a `dtype`, Python floats become float32 and an array keeps its own, except that\n"
      "narrow and unsigned integers widen. With `requires_grad`, the result is a parameter: a\n"
      "tensor that collects gradients and can be given new values. A copy of a tensor is a\n"
      "constant, but a list of tracked tensors is joined by `stack`, so gradients flow through\n"
      "it.",
      [](py::handle data, std::optional<DType> dtype, Device device, bool requires_grad) {
        const Call call("tensor");
        const TensorObject* given = as_tensor_object(data);
        if (given != nullptr) note_host_read(given->current().dtype());
        return tensor_or_parameter(copy_to_tensor(data, "data", dtype, device), requires_grad);
      });
  def(m, "from_dlpack(x)",
      "Makes a tensor that shares the memory of `x`, another library's array. It copies only\n"
      "if that memory is not dense and aligned, or if the dtype must widen.\n\n"
      "Writing to the memory before a backward pass that needs it gives wrong gradients, with\n"
      "no error.",
      borrow);
});

}  // namespace

Tensor copy_to_tensor(py::handle data, const char* name, std::optional<DType> dtype,
                      Device device) {
  Tensor copy = copy_in_own_dtype(data, name, dtype, device);
  if (!dtype || dtype == copy.dtype()) return copy;
  const GilRelease no_gil(is_expensive(copy));
  if (dtype == DType::int32 && copy.dtype() == DType::int64 && copy.size() > 0) {
    for (const Tensor& extreme : {min(copy), max(copy)}) {
      Array::full({}, extreme.to_vector<int64_t>()[0], *dtype);  // Throws if it does not fit.
    }
  }
  return copy.requires_grad() ? astype(copy, *dtype) : Tensor(copy.array().astype(*dtype));
}

}  // namespace pullback::python
