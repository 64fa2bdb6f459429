// Descriptions of other libraries' arrays, for the door in foreign.cpp.
#pragma once

#include "bindings/convert.h"
#include "core/foreign.h"

namespace pullback::python {

/// Another library's elements, and what keeps them alive.
struct Source {
  Foreign elements;
  std::shared_ptr<const void> owner;
};

/// Nothing unless the object is a NumPy array whose elements some dtype holds.
std::optional<Source> numpy_source(py::handle object);
/// Of a DLPack capsule, which it uses up, or an object that exports one. `name` is for errors.
Source dlpack_source(py::handle source, const char* name);

}  // namespace pullback::python
