// Copies between the host and the current GPU, in the order of the current stream.
#pragma once

#include "pullback/dtype.h"

namespace pullback::cuda {

/// Returns without waiting for the GPU, and the host's memory may then change at once.
void copy_to_gpu(void* to, const void* from_host, int64_t bytes);
/// Waits for the work queued so far, and for the copy.
void copy_to_host(void* to_host, const void* from, int64_t bytes);

}  // namespace pullback::cuda
