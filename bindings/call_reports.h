// Tells the tape viewer how the user wrote each call: its arguments in order, and its options.
#pragma once

#include "bindings/convert.h"
#include "pullback/elementwise.h"

namespace pullback::python {

/// Whether this thread is inside `tape(f, *xs)`. The functions below do nothing unless it is.
inline thread_local bool is_taping = false;

/// The arguments are as in CPython's vectorcall protocol.
void report_call(const std::string& name, bool is_method, std::span<PyObject* const> positional,
                 PyObject* keywords, py::handle result);
void report_subscript(py::handle x, py::handle index, py::handle result);
void report_operator(const Operand& a, const Operand& b, const Tensor& result);

}  // namespace pullback::python
