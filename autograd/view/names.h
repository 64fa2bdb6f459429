// The names that tensors were given, and how the viewer recognises a tensor when it sees it again.
#pragma once

#include "pullback/viewer.h"

namespace pullback {

using Key = std::pair<const void*, const void*>;

/// The addresses of an array's shape and of its buffer, which all copies of the handle share. A
/// detached tensor has the key of the original. Only a live array's key is its own.
inline Key array_key(const Tensor& x) { return {&x.shape(), x.array().data()}; }

/// The name that `named` gave to the node's tensor, or an empty string.
std::string name_of(const Node& node);

}  // namespace pullback
