// Where arrays live, and the threads and memory behind them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace pullback {

/// The CPU, which is the default, or one GPU.
class Device {
 public:
  Device() = default;
  /// "cpu", "cuda" or "cuda:N". Whether it exists is checked when it is first used.
  Device(std::string_view name);
  Device(const char* name) : Device(std::string_view(name)) {}
  Device(const std::string& name) : Device(std::string_view(name)) {}
  static Device cuda(int index);

  bool is_cpu() const { return gpu_ < 0; }
  /// The GPU's number; 0 for the CPU.
  int index() const { return is_cpu() ? 0 : gpu_; }

  friend bool operator==(Device a, Device b) { return a.gpu_ == b.gpu_; }

 private:
  int gpu_ = -1;
};

/// "cpu", "cuda" for the first GPU, or "cuda:N".
std::string to_text(Device device);

/// The CPU, then every usable GPU.
std::vector<Device> devices();
/// What runs the kernels of a device: an instruction set such as "avx2", or a GPU's name.
std::string device_name(Device device = {});
/// Waits for all work that was queued on the device, on any stream.
void synchronize(Device device);

/// A `cudaStream_t` as a number, as DLPack and PyTorch pass it.
using Stream = std::intptr_t;
/// CUDA's legacy default stream, on which every thread starts.
inline constexpr Stream default_stream = 1;

/// The stream that takes this thread's work on a GPU.
Stream get_stream(Device device = "cuda");
/// Sends this thread's later work on that GPU to `stream`, which is first made to wait for the work
/// queued so far. The caller keeps the stream alive until it has set another.
void set_stream(Stream stream, Device device = "cuda");

/// The number of threads that CPU kernels use. Results do not depend on it. The default is
/// PULLBACK_NUM_THREADS or, without that, the cores that the process may run on, within its CPU
/// quota. The count drops if the system refuses to start that many.
int get_num_threads();
void set_num_threads(int count);

/// The bytes that tensors hold now, on all devices.
std::int64_t live_bytes();
/// Returns cached buffers to the system.
void empty_cache();

}  // namespace pullback
