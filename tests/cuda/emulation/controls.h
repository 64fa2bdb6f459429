// What tests and benchmarks can ask of the emulation. Python calls these through ctypes.
#pragma once

#include <cstdint>

extern "C" {

/// Totals since the process began.
struct EmulatedCounts {
  std::int64_t launches;  // kernels, memsets and cuBLAS products
  std::int64_t waits;     // calls that held the host until queued work had run
  std::int64_t atomics;   // on global memory, in the work that has run
  std::int64_t mallocs, batched_products;
};
void emulated_counts(EmulatedCounts* counts);

/// A new stream of a device. Like PyTorch's, it is not ordered with the default stream.
std::intptr_t emulated_stream(int device);
/// How many pieces of work wait on the stream, which for the default one is that of device 0.
std::int64_t emulated_queue_length(std::intptr_t stream);
/// Runs what is queued on the stream, and what that waits for, as if that much time had passed.
void emulated_advance(std::intptr_t stream);
bool emulated_has_context(int device);

/// Between these two, the stream's work is recorded and not run. The second tells whether the
/// capture was left valid, and the third queues what it recorded.
void emulated_begin_capture(std::intptr_t stream);
bool emulated_end_capture(std::intptr_t stream);
void emulated_replay(std::intptr_t stream);

/// From now on, runs each kernel once, without looking for races. That is twice as fast.
void emulated_skip_race_checks();
}
