// Who owns the Python function that is a custom op's pullback.
//
// That function often captures the op's result, as in `y = custom_op(..., lambda g, x: g * y)(x)`.
// If the tape owned it, the cycle from y through the tape back to y would pass through C++, where
// Python's collector cannot follow. So the tape refers to it weakly, and Python's tensors own it:
// a tracked result holds the pullbacks of all the tensors that its call has read.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>

namespace pullback::python {

/// Lives for one call from Python, and collects the pullbacks that the call could reach.
class CallScope {
 public:
  CallScope();
  ~CallScope();
  CallScope(const CallScope&) = delete;
  CallScope& operator=(const CallScope&) = delete;

  /// Adds to this thread's innermost scope: one holder of a pullback, or nested tuples of them.
  static void keep(pybind11::handle pullbacks);
  /// What that scope has so far, or null.
  static pybind11::handle kept();

 private:
  PyObject* outer_;
};

/// The tape's reference to a pullback. Once the tape drops it, so do the tensors.
class WeakPullback {
 public:
  /// Hands `function` to the current `CallScope`.
  explicit WeakPullback(pybind11::handle function);
  ~WeakPullback();
  WeakPullback(const WeakPullback&) = delete;
  WeakPullback& operator=(const WeakPullback&) = delete;

  /// Needs the GIL.
  pybind11::object function() const;

 private:
  PyObject* holder_;  // a weak reference
};

}  // namespace pullback::python
