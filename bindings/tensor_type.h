// The parts of Python's Tensor class that other files supply or need.
#pragma once

#include "bindings/convert.h"

namespace pullback::python {

void add_tensor_type(py::module_& m);

/// `x[index]`, by NumPy's rules.
Tensor index_tensor(const Tensor& x, py::handle index);

/// A new Python Tensor for `value`, which is a parameter if `requires_grad`.
inline py::object tensor_or_parameter(Tensor value, bool requires_grad) {
  return requires_grad ? to_python(Parameter(value)) : to_python(std::move(value));
}

}  // namespace pullback::python
