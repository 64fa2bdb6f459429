#include "bindings/call_reports.h"

#include "bindings/tensor_type.h"

namespace pullback::python {
namespace {

/// `describer` is a function of pullback/_call_notation.py. It gives a notation and its operands.
template <class... Arguments>
void report(py::handle result, const char* describer, const Arguments&... arguments) {
  const py::tuple description =
      py::module_::import("pullback._call_notation").attr(describer)(arguments...);
  const auto notation = description[0].cast<std::string>();
  std::vector<Tensor> operands;
  for (const py::handle x : description[1]) operands.push_back(read<Tensor>({x, "an argument"}));
  detail::notify_called(
      as_tensor_object(result)->current(), [&] { return std::string(notation); }, operands);
}

Tensor as_tensor(const Operand& x) {
  return x.number() ? Tensor(Array::full({}, *x.number(), DType::float64)) : x.tensor();
}

}  // namespace

void report_call(const std::string& name, bool is_method, std::span<PyObject* const> positional,
                 PyObject* keywords, py::handle result) {
  if (!is_taping || as_tensor_object(result) == nullptr) return;
  // A private function counts only if it is the op of the public name, as _inv is that of inv.
  const bool is_private = name.starts_with('_');
  const std::string public_name = name.substr(is_private ? 1 : 0);
  const std::shared_ptr<Node> step = as_tensor_object(result)->current().node();
  const bool is_op = step && step->call != nullptr && step->call == public_name &&
                     std::ranges::none_of(positional, PyCallable_Check);
  if (is_private && !is_op) return;

  py::list arguments;
  for (PyObject* value : positional) arguments.append(py::handle(value));
  py::dict options;
  for (Py_ssize_t k = 0; keywords != nullptr && k < PyTuple_GET_SIZE(keywords); ++k) {
    options[PyTuple_GET_ITEM(keywords, k)] = py::handle(positional.data()[positional.size() + k]);
  }
  report(result, "of_call", public_name, is_method, arguments, options);
}

void report_subscript(py::handle x, py::handle index, py::handle result) {
  if (is_taping) report(result, "of_subscript", x, index);
}

void report_operator(const Operand& a, const Operand& b, const Tensor& result) {
  if (!is_taping) return;
  detail::notify_called(result, [] { return std::string(); }, {as_tensor(a), as_tensor(b)});
}

}  // namespace pullback::python
