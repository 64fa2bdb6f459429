// What a back end gives the core, and how the core reaches it.
#pragma once

#include <functional>
#include <string>

#include "pullback/device.h"
#include "pullback/dtype.h"

namespace pullback {

struct KernelTable;

/// A back end is a shared object that exports one function, `pullback_backend`, which returns this
/// table. Failures are thrown as the library's errors. `device` is an index within the back end.
struct Backend {
  /// Throws a RuntimeError that says what is missing if there is no device.
  int (*device_count)();
  std::string (*device_name)(int device);
  /// Makes `device` the one that this thread's next kernels run on. Not called for the CPU.
  void (*activate)(int device);
  void (*synchronize)(int device);

  /// Returns null if memory has run out.
  void* (*allocate)(int device, int64_t bytes);
  void (*release)(int device, void* buffer) noexcept;
  /// How many bytes of freed buffers the core may keep for reuse.
  int64_t (*cache_limit)(int device);
  /// The host memory may be reused as soon as either copy returns.
  void (*upload)(int device, void* to, const void* from_host, int64_t bytes);
  void (*download)(int device, void* to_host, const void* from, int64_t bytes);

  // The CPU has no streams, and leaves these two null.
  /// Makes later work on `second` wait for the work that has been queued on `first`.
  void (*order_streams)(int device, Stream first, Stream second);
  /// Gives a function that tells, without waiting, whether the work queued so far has run.
  std::function<bool()> (*watch_stream)(int device, Stream stream) noexcept;

  const KernelTable* kernels;
};

/// For a back end's own namespace: declares a kernel's `run`. The back end's table declares them
/// all, so that a missing one does not link.
#define PULLBACK_DECLARE_RUN(Kernel) void run(const kernel::Kernel& k);

/// The device's back end, loaded on first use. Throws if the device does not exist.
const Backend& backend_for(Device device);

/// Runs one of the kernels of core/kernels/ or, on a GPU, queues it.
template <class Kernel>
void launch(Device device, const Kernel& k);

}  // namespace pullback

extern "C" [[gnu::visibility("default")]] const pullback::Backend* pullback_backend();
