// Allocates arrays' memory through a bounded cache of freed buffers, because the page faults of
// fresh memory cost more than most kernels do.
#pragma once

#include "pullback/device.h"
#include "pullback/dtype.h"

namespace pullback {

/// At least `bytes` bytes, or null if there is no room even with the cache emptied.
void* allocate_buffer(Device device, int64_t bytes);
/// Takes back a buffer, with the size that it was asked for.
void free_buffer(Device device, void* buffer, int64_t bytes) noexcept;

/// While it lives, buffers that this thread frees go back to the system. It is for a run of
/// temporary arrays of many sizes, which would otherwise pile up in the cache.
class Uncached {
 public:
  Uncached();
  ~Uncached();
  Uncached(const Uncached&) = delete;
  Uncached& operator=(const Uncached&) = delete;

 private:
  bool was_caching_;
};

}  // namespace pullback
