// Frees chains of objects that own each other, with no recursion and no allocation.
#pragma once

#include <memory>
#include <utility>

namespace pullback {

/// Like `std::make_shared`, for objects that can form long chains. One that dies while another of
/// its type is dying waits in a list, so the stack stays flat. The link is part of the object,
/// because freeing must work when memory has run out.
template <class T, class... Arguments>
std::shared_ptr<T> make_chained(const Arguments&... arguments) {
  struct Linked : T {
    using T::T;
    Linked* next = nullptr;
  };
  const auto free = [](Linked* object) {
    thread_local Linked* waiting = nullptr;
    thread_local bool freeing = false;
    object->next = std::exchange(waiting, object);
    if (std::exchange(freeing, true)) return;
    while (waiting != nullptr) delete std::exchange(waiting, waiting->next);
    freeing = false;
  };
  return std::shared_ptr<T>(new Linked(arguments...), free);
}

}  // namespace pullback
