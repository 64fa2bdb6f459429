// The thread pool behind `parallel_for`.
#include "core/parallel.h"

#include <pthread.h>

#include <atomic>
#include <cfenv>
#include <chrono>
#include <exception>
#include <future>
#include <memory>
#include <mutex>
#include <thread>
#include <unsupported/Eigen/CXX11/ThreadPool>
#include <vector>

#include "core/cores.h"
#include "core/environment.h"
#include "pullback/device.h"

namespace pullback {
namespace {

constexpr int max_threads = 1024;  // more is surely a mistake

thread_local bool inside_task = false;

/// One call's tasks, in one run of neighbours per thread. So a thread streams through its own part
/// of an array, which is often the part that it wrote in the kernel before, and then helps the
/// others. A worker that wakes late finds no task left and touches nothing else, so the caller
/// waits only for tasks that were begun.
struct Job {
  struct Share {
    std::atomic<std::int64_t> next;
    std::int64_t end;
    std::byte padding[48];  // gives each share a cache line of its own
  };

  Job(std::int64_t count, std::int64_t threads) : shares(std::min(count, threads)) {
    const auto parts = std::ssize(shares);
    for (std::int64_t i = 0; i < parts; ++i) {
      shares[i].next = count * i / parts;
      shares[i].end = count * (i + 1) / parts;
    }
  }

  void work(std::size_t thread) {
    inside_task = true;
    std::int64_t done = 0;
    for (std::size_t offset = 0; offset < shares.size(); ++offset) {
      Share& share = shares[(thread + offset) % shares.size()];
      if (share.next >= share.end) continue;  // Reading is cheaper than claiming.
      for (std::int64_t i = share.next++; i < share.end; i = share.next++, ++done) {
        try {
          if (!failed) task(context, i);
        } catch (...) {
          if (!failed.exchange(true)) error = std::current_exception();
        }
      }
    }
    finished += done;
    inside_task = false;
  }

  std::vector<Share> shares;
  void (*task)(const void*, std::int64_t) = nullptr;
  const void* context = nullptr;
  std::fenv_t float_mode{};  // the caller's rounding, and whether it flushes denormals
  std::atomic<std::int64_t> finished = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr error;
};

std::atomic<std::int64_t> jobs_posted = 0;

/// Keeps a worker awake until the job after `job_number` is posted, or for a little while. Waking a
/// sleeping thread takes as long as a small kernel, and Eigen's pool keeps only one awake.
void linger(std::int64_t job_number) {
  // This spans the Python and the small serial ops between the kernels of a training step.
  constexpr std::chrono::microseconds patience{200};
  const auto deadline = std::chrono::steady_clock::now() + patience;
  while (jobs_posted <= job_number && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::yield();
  }
}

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
  const auto job = std::make_shared<Job>(count, threads->NumThreads() + 1);
  job->task = task;
  job->context = context;
  std::fegetenv(&job->float_mode);
  try {
    for (std::size_t i = 1; i < job->shares.size(); ++i) {
      // A pool outlives its workers, so they need not own it.
      threads->Schedule([job, own_pool = threads.get(), number = jobs_posted + 1] {
        std::fesetenv(&job->float_mode);
        job->work(own_pool->CurrentThreadId() + 1);
        linger(number);
      });
    }
  } catch (const std::bad_alloc&) {
    // Some workers may be at work already, and this thread does whatever they leave.
  }
  ++jobs_posted;
  job->work(0);
  while (job->finished < count) std::this_thread::yield();
  if (job->error) std::rethrow_exception(job->error);
}

}  // namespace pullback
