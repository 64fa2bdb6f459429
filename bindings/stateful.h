// C++ objects that change as Python uses them: generators and optimisers.
#pragma once

#include <unistd.h>

#include "bindings/convert.h"

namespace pullback::python {

/// Such an object, with a lock that stands in for the GIL.
template <class T>
class Stateful {
 public:
  explicit Stateful(T object) : object_(std::move(object)) {}

  /// Runs `body(object)` without the GIL, whether or not the caller has it.
  template <class Body>
  auto use(const Body& body) {
    const Unlocked unlocked(PyGILState_Check() != 0);
    const std::lock_guard lock(mutex_);
    return body(object_);
  }

  /// A forked child lacks the thread that may have held the lock. This needs the GIL.
  Stateful* in_this_process() {
    if (std::exchange(process_, getpid()) != getpid()) new (&mutex_) std::mutex;
    return this;
  }

 private:
  pid_t process_ = getpid();
  std::mutex mutex_;
  T object_;
};

template <class T>
struct Reader<Stateful<T>*> {
  static std::string annotation() { return "Any"; }
  static Stateful<T>* read(const Argument& argument) {
    if (py::isinstance<Stateful<T>>(argument.value)) {
      return argument.value.cast<Stateful<T>*>()->in_this_process();
    }
    throw TypeError(argument.name, " must be a ",
                    std::string(py::str(py::type::handle_of<Stateful<T>>().attr("__name__"))),
                    ", but is ", kind_of(argument.value), ".");
  }
};

}  // namespace pullback::python
