// The thread pool behind `parallel_for`.
#include "core/parallel.h"

#include <pthread.h>

#include <atomic>
#include <cfenv>
#include <exception>
#include <future>
#include <memory>
#include <mutex>
#include <thread>
#include <unsupported/Eigen/CXX11/ThreadPool>

#include "core/cores.h"
#include "core/environment.h"
#include "pullback/device.h"

namespace pullback {
namespace {

constexpr int max_threads = 1024;  // more is surely a mistake

thread_local bool inside_task = false;

/// One call's tasks, which any thread may claim. A worker that wakes late finds none left and
/// touches nothing else, so the caller waits only for tasks that were begun.
struct Job {
  std::int64_t count = 0;
  void (*task)(const void*, std::int64_t) = nullptr;
  const void* context = nullptr;
  std::fenv_t float_mode{};  // the caller's rounding, and whether it flushes denormals
  std::atomic<std::int64_t> claimed = 0, finished = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr error;

  void work() {
    inside_task = true;
    for (std::int64_t i = claimed++; i < count; i = claimed++) {
      try {
        if (!failed) task(context, i);
      } catch (...) {
        if (!failed.exchange(true)) error = std::current_exception();
      }
      ++finished;
    }
    inside_task = false;
  }
};

/// Starts the threads of Eigen's pool, which would hang if one failed to start. So each waits here
/// until all have been tried, and enters the pool only if none is missing.
struct AllOrNoThreads : Eigen::StlThreadEnvironment {
  struct EnvThread : std::thread {
    using thread::thread;
    ~EnvThread() { join(); }
    void OnCancel() {}
  };

  template <class Work>
  EnvThread* CreateThread(Work work) {
    try {
      auto* thread = new EnvThread([work, all_started = all_started] {
        Call::prepare_thread();
        if (all_started.get()) work();
      });
      ++*started;
      return thread;
    } catch (const std::exception&) {
      return nullptr;
    }
  }

  std::shared_future<bool> all_started;
  int* started;
};
using Pool = Eigen::ThreadPoolTempl<AllOrNoThreads>;

std::mutex mutex;      // guards the next two
int thread_count = 0;  // 0 until it is first needed
// On the heap and never destroyed: a forked child has none of the pool's threads to join.
auto* pool = new std::shared_ptr<Pool>;

[[maybe_unused]] const int fork_handlers =
    pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); },
                   [] {
                     new (pool) std::shared_ptr<Pool>;
                     mutex.unlock();
                   });

/// The caller must hold `mutex`.
int locked_thread_count() {
  if (thread_count == 0) {
    const std::optional<int> chosen = environment_number("PULLBACK_NUM_THREADS", 1, max_threads);
    thread_count = chosen ? *chosen : std::min(usable_cores(), max_threads);
  }
  return thread_count;
}

/// The threads besides the caller's, or null if there are none. Where the system refuses some, the
/// count drops to half of those that it allowed, which leaves the program room for its own.
std::shared_ptr<Pool> workers() {
  const std::lock_guard lock(mutex);
  while (!*pool && locked_thread_count() > 1) {
    std::promise<bool> all_started;
    int started = 0;
    auto made = std::make_shared<Pool>(thread_count - 1,
                                       AllOrNoThreads{{}, all_started.get_future(), &started});
    all_started.set_value(started == thread_count - 1);
    if (started == thread_count - 1) {
      *pool = std::move(made);
    } else {
      thread_count = 1 + started / 2;
    }
  }
  return *pool;
}

}  // namespace

int get_num_threads() {
  const std::lock_guard lock(mutex);
  return locked_thread_count();
}

void set_num_threads(int count) {
  if (count < 1 || count > max_threads) {
    throw ValueError("set_num_threads: the count must be from 1 to ", max_threads, ", but is ",
                     count, ".");
  }
  const std::lock_guard lock(mutex);
  if (count != thread_count) pool->reset();
  thread_count = count;
}

void run_tasks(std::int64_t count, void (*task)(const void*, std::int64_t), const void* context) {
  const std::shared_ptr<Pool> threads = inside_task ? nullptr : workers();
  if (!threads) {
    for (std::int64_t i = 0; i < count; ++i) task(context, i);
    return;
  }
  const auto job = std::make_shared<Job>();
  job->count = count;
  job->task = task;
  job->context = context;
  std::fegetenv(&job->float_mode);
  try {
    for (std::int64_t i = 0; i < std::min<std::int64_t>(threads->NumThreads(), count - 1); ++i) {
      threads->Schedule([job] {
        std::fesetenv(&job->float_mode);
        job->work();
      });
    }
  } catch (const std::bad_alloc&) {
    // Some workers may be at work already, and this thread does whatever they leave.
  }
  job->work();
  while (job->finished < count) std::this_thread::yield();
  if (job->error) std::rethrow_exception(job->error);
}

}  // namespace pullback
