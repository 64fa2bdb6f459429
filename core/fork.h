// Locks that a forked child can still take.
#pragma once

#include <pthread.h>

#include <mutex>

namespace pullback {

/// Makes `fork` wait for `mutex`, so that the child finds it free and what it guards whole. Call it
/// while the library loads. Whoever holds such a mutex must not wait for another or for Python.
template <std::mutex& mutex>
int hold_across_fork() {
  return pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });
}

}  // namespace pullback
