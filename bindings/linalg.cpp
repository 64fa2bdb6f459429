// Binds what pullback/linalg.py presents.
#include "pullback/linalg.h"

#include "bindings/define.h"

namespace pullback::python {
namespace {

const Bindings bindings([](py::module_& m) {
  def(m, "_solve(a, b)", "", linalg::solve);
  def(m, "_inv(a)", "", linalg::inv);
  def(m, "_cross(a, b, axis)", "", linalg::cross);
});

}  // namespace
}  // namespace pullback::python
