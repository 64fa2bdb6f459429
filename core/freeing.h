// Frees chains of objects that own each other, with no recursion and no allocation.
#pragma once

#include <memory>
#include <utility>

namespace pullback {

/// Like `std::make_shared`, for objects that can form long chains. An object that is released
/// inside the destructor of another of its type is put on a list and deleted afterwards, so the
/// stack stays shallow. The list's link is part of the object, because freeing must not allocate.
template <class T, class... Arguments>
std::shared_ptr<T> make_chained(const Arguments&... arguments) {
  struct Linked : T {
    using T::T;
    Linked* next = nullptr;
  };
  const auto deleter = [](Linked* object) {
    thread_local Linked* pending = nullptr;
    thread_local bool is_deleting = false;
    object->next = std::exchange(pending, object);
    if (std::exchange(is_deleting, true)) return;
    while (pending != nullptr) delete std::exchange(pending, pending->next);
    is_deleting = false;
  };
  return std::shared_ptr<T>(new Linked(arguments...), deleter);
}

}  // namespace pullback
