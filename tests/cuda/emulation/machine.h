// The inside of the emulated GPU: what its source files share.
#pragma once

#include <cuda_runtime.h>

#include <span>
#include <stdexcept>
#include <vector>

#include "tests/cuda/emulation/controls.h"

namespace emulation {

extern EmulatedCounts counts;

/// A breach of one of CUDA's rules. The API call fails, with this as its error string. For a
/// breach in queued work, that is the call that waits for the work.
struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};
inline void require(bool condition, const char* message) {
  if (!condition) throw Fault(message);
}

/// Runs the body of an API call under the emulation's lock, and turns a Fault into a status.
cudaError_t api_call(const std::function<void()>& body);
int current_device();

// ---- Streams ----

void enqueue(cudaStream_t handle, std::function<void()> work);
void wait_for_stream(cudaStream_t handle);
void wait_for_device();
/// Some calls are forbidden while any stream is capturing, and spoil the capture.
void refuse_in_any_capture();

// ---- Memory ----

inline constexpr int device_count = 2;
/// What unwritten memory holds: NaN in every float type, and -1 as an index.
inline constexpr unsigned char poison = 0xff;

/// Each device's memory: PULLBACK_EMULATED_MB, or 8 GB.
size_t capacity();
/// A buffer that ends at an inaccessible guard page, or null if there is no room.
void* allocate(size_t bytes);
void release(void* buffer);

/// Makes device buffers readable and writable for its lifetime. At any other time they are
/// protected, so the host crashes on them, as does a kernel that was given no pointer to them.
class ScopedAccess {
 public:
  explicit ScopedAccess(int device) : device_(device) {}
  ~ScopedAccess();
  ScopedAccess(const ScopedAccess&) = delete;
  ScopedAccess& operator=(const ScopedAccess&) = delete;

  /// Opens the buffer that holds these bytes, which must be on the device.
  void open(const void* first, size_t bytes);
  /// Opens the buffers that a kernel's parameter points into. Pointers to other memory are made
  /// invalid, so that using one crashes. Merely having one is no error, as it may be stale padding.
  void open_pointers(std::span<std::byte> parameter);
  /// Requires that the bytes before each open buffer, in its first page, are still poison.
  void check_margins() const;
  std::vector<std::span<unsigned char>> buffers() const;

 private:
  int device_;
  std::vector<struct Buffer*> opened_;
};

// ---- Threads ----

inline constexpr size_t max_threads = 1024, max_shared_bytes = size_t{48} << 10;

/// Whether blocks and their threads run from first to last, or from last to first.
enum class Order { forward, backward };
void run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread, Order order);

}  // namespace emulation
