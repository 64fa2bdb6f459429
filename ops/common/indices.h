// Checks that indices are in range, which kernels rely on.
#pragma once

#include <optional>

#include "pullback/tensor.h"

namespace pullback {

/// Checks that `indices` are integers in [low, high], and returns them in memory that nobody else
/// can change. Any that equal `ignored` come back as `low`.
///
/// The check waits for a GPU. So there it is made only once for the same array and range, unless
/// the array's memory is borrowed.
Array checked_indices(const char* name, const Tensor& indices, int64_t low, int64_t high,
                      std::optional<int64_t> ignored = {});

}  // namespace pullback
