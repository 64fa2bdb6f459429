// A lock for the C++ objects that change as Python uses them: random generators and optimisers.
#pragma once

#include <unistd.h>

#include "bindings/convert.h"

namespace pullback::python {

/// An object whose methods run without the GIL, and so need a mutex of their own.
template <class T>
class Synchronized {
 public:
  explicit Synchronized(T object) : object_(std::move(object)) {}

  /// Runs `body(object)` under the mutex. It first releases the GIL, if the caller holds it.
  template <class Body>
  auto with_lock(const Body& body) {
    const GilRelease no_gil(PyGILState_Check() != 0);
    const std::lock_guard lock(mutex_);
    return body(object_);
  }

  /// In a forked child the mutex may be held by a thread that no longer exists, so the first call
  /// there makes a new one. The caller must hold the GIL.
  Synchronized* reset_lock_if_forked() {
    if (std::exchange(process_id_, getpid()) != getpid()) new (&mutex_) std::mutex;
    return this;
  }

 private:
  pid_t process_id_ = getpid();
  std::mutex mutex_;
  T object_;
};

template <class T>
struct Reader<Synchronized<T>*> {
  static std::string annotation() { return "Any"; }
  static Synchronized<T>* read(const Argument& argument) {
    if (py::isinstance<Synchronized<T>>(argument.value)) {
      return argument.value.cast<Synchronized<T>*>()->reset_lock_if_forked();
    }
    throw TypeError(argument.name, " must be a ",
                    std::string(py::str(py::type::handle_of<Synchronized<T>>().attr("__name__"))),
                    ", but is ", describe_object(argument.value), ".");
  }
};

}  // namespace pullback::python
