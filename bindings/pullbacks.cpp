#include "bindings/pullbacks.h"

#include <utility>

#include "bindings/convert.h"

namespace pullback::python {
namespace {

thread_local PyObject* innermost = nullptr;

}  // namespace

CallScope::CallScope() : outer_(std::exchange(innermost, nullptr)) {}
CallScope::~CallScope() { Py_XDECREF(std::exchange(innermost, outer_)); }

void CallScope::keep(py::handle pullbacks) {
  if (innermost == pullbacks.ptr()) return;
  py::object all = innermost == nullptr ? py::reinterpret_borrow<py::object>(pullbacks)
                                        : owned(PyTuple_Pack(2, innermost, pullbacks.ptr()));
  Py_XDECREF(std::exchange(innermost, all.release().ptr()));
}

py::handle CallScope::kept() { return innermost; }

WeakPullback::WeakPullback(py::handle function) {
  const py::object holder = py::module_::import("pullback._derivatives").attr("Holder")(function);
  CallScope::keep(holder);
  holder_ = owned(PyWeakref_NewRef(holder.ptr(), nullptr)).release().ptr();
}

WeakPullback::~WeakPullback() {
  if (Py_IsInitialized() == 0) return;
  const py::gil_scoped_acquire locked;
  const py::error_scope pending_error;  // also discards any error from here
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
