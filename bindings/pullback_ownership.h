// Keeps the Python pullback of a custom op alive for as long as it is needed, and no longer.
//
// That function often captures the op's result, as in `y = custom_op(..., lambda g, x: g * y)(x)`.
// If the tape owned the function, the cycle from y through the tape back to y would pass through
// C++, where Python's garbage collector cannot follow it. So the tape has only a weak reference,
// and the Python Tensor objects are the owners: each tracked result of a call refers to the
// pullbacks of all the tensors that the call has read.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>

namespace pullback::python {

/// Exists for one call from Python, and collects the pullbacks that the call's results must own.
class PullbackCollector {
 public:
  PullbackCollector();
  ~PullbackCollector();
  PullbackCollector(const PullbackCollector&) = delete;
  PullbackCollector& operator=(const PullbackCollector&) = delete;

  /// Adds a PullbackHolder, or nested tuples of them, to this thread's innermost collector.
  static void add(pybind11::handle pullbacks);
  /// What that collector has so far, in the same form, or null.
  static pybind11::handle collected();

 private:
  PyObject* outer_;  // what the enclosing collector had, to be restored
};

/// The tape's weak reference to a pullback. Its destructor empties the holder, so that freeing the
/// tape frees the function even while tensors still refer to the holder.
class WeakPullback {
 public:
  /// Hands `function` to the current `PullbackCollector`.
  explicit WeakPullback(pybind11::handle function);
  ~WeakPullback();
  WeakPullback(const WeakPullback&) = delete;
  WeakPullback& operator=(const WeakPullback&) = delete;

  /// The caller must hold the GIL.
  pybind11::object function() const;

 private:
  PyObject* holder_;  // a weak reference to the PullbackHolder (pullback/_derivatives.py)
};

}  // namespace pullback::python
