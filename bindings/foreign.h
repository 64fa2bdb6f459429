// Describes the memory of other libraries' arrays, so that foreign.cpp can copy or borrow it.
#pragma once

#include "bindings/convert.h"
#include "core/foreign.h"

namespace pullback::python {

/// Another library's elements, and what keeps them alive.
struct ForeignArray {
  Foreign elements;
  std::shared_ptr<const void> owner;
};

/// Empty unless the object is a NumPy array whose elements fit one of our dtypes.
std::optional<ForeignArray> describe_numpy_array(py::handle object);
/// Takes a DLPack capsule, which it consumes, or an object that exports one. `name` is for errors.
ForeignArray import_dlpack(py::handle source, const char* name);
/// A capsule that shares the array's memory, in the unversioned form that every consumer reads.
py::object export_dlpack(const Array& array);

}  // namespace pullback::python
