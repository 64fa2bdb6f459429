// Collects and releases the pullbacks of custom ops. The header explains why.
#include "bindings/pullback_ownership.h"

#include <utility>

#include "bindings/convert.h"

namespace pullback::python {
namespace {

thread_local PyObject* collected_so_far = nullptr;

}  // namespace

PullbackCollector::PullbackCollector() : outer_(std::exchange(collected_so_far, nullptr)) {}
PullbackCollector::~PullbackCollector() { Py_XDECREF(std::exchange(collected_so_far, outer_)); }

void PullbackCollector::add(py::handle pullbacks) {
  if (collected_so_far == pullbacks.ptr()) return;
  py::object all = collected_so_far == nullptr
                       ? py::reinterpret_borrow<py::object>(pullbacks)
                       : steal_or_throw(PyTuple_Pack(2, collected_so_far, pullbacks.ptr()));
  Py_XDECREF(std::exchange(collected_so_far, all.release().ptr()));
}

py::handle PullbackCollector::collected() { return collected_so_far; }

WeakPullback::WeakPullback(py::handle function) {
  const py::object holder =
      py::module_::import("pullback._derivatives").attr("PullbackHolder")(function);
  PullbackCollector::add(holder);
  holder_ = steal_or_throw(PyWeakref_NewRef(holder.ptr(), nullptr)).release().ptr();
}

WeakPullback::~WeakPullback() {
  if (Py_IsInitialized() == 0) return;
  const py::gil_scoped_acquire gil;
  const py::error_scope pending_error;  // Restores any pending error, and discards new ones.
  PyObject* holder = PyObject_CallNoArgs(holder_);
  if (holder != nullptr && holder != Py_None) PyObject_SetAttrString(holder, "function", Py_None);
  Py_XDECREF(holder);
  Py_DECREF(holder_);
}

py::object WeakPullback::function() const {
  const py::object holder = py::handle(holder_)();
  if (holder.is_none()) {
    throw RuntimeError("a custom op's pullback is gone, with the last tensor that depended on it.");
  }
  return holder.attr("function");
}

}  // namespace pullback::python
