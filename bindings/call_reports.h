// Tells the tape viewer how the user wrote each call: its arguments in order, and its options.
#pragma once

#include "bindings/convert.h"
#include "pullback/elementwise.h"

namespace pullback::python {

/// The functions below do nothing on a thread on which none of these lives.
class ReportingCalls {
 public:
  ReportingCalls();
  ~ReportingCalls();
  ReportingCalls(const ReportingCalls&) = delete;
  ReportingCalls& operator=(const ReportingCalls&) = delete;
};

/// The arguments are as in CPython's vectorcall protocol.
void report_call(const std::string& name, bool is_method, std::span<PyObject* const> positional,
                 PyObject* keywords, py::handle result);
void report_subscript(py::handle x, py::handle index, py::handle result);
void report_operator(const Operand& a, const Operand& b, const Tensor& result);

}  // namespace pullback::python
