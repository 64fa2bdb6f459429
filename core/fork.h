// Locks that a forked child can still take.
#pragma once

#include <pthread.h>

#include <mutex>

namespace pullback {

/// Makes `fork` wait for `mutex`, so that the child finds it unlocked and its data consistent. Call
/// it while the library loads. A thread that holds such a mutex must not wait for another, or for
/// Python.
template <std::mutex& mutex>
int hold_across_fork() {
  return pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });
}

}  // namespace pullback
