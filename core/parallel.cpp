// The thread pool behind `parallel_for`.
#include "core/parallel.h"

#include <dlfcn.h>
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
#include <utility>
#include <vector>

#include "core/cores.h"
#include "core/environment.h"
#include "pullback/device.h"

namespace pullback {
namespace {

constexpr int max_threads = 1024;  // more is surely a mistake

thread_local bool inside_task = false;
thread_local int followed_count = 0;  // see GuestOfThreads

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

std::mutex mutex;      // guards the next three
int thread_count = 0;  // 0 until it is first needed
// Whether the user or the system has fixed the count, so that no other library's is followed.
bool is_fixed = false;
// On the heap and never destroyed: a forked child has none of the pool's threads to join.
auto* pool = new std::shared_ptr<Pool>;
bool is_forked = false;  // OpenMP in a forked child would wait for its parent's threads

[[maybe_unused]] const int fork_handlers =
    pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); },
                   [] {
                     new (pool) std::shared_ptr<Pool>;
                     is_forked = true;
                     mutex.unlock();
                   });

/// The caller must hold `mutex`.
int locked_thread_count() {
  if (thread_count == 0) {
    const std::optional<int> chosen = environment_number("PULLBACK_NUM_THREADS", 1, max_threads);
    thread_count = chosen ? *chosen : std::min(usable_cores(), max_threads);
    is_fixed = chosen.has_value();
  }
  return is_fixed || followed_count == 0 ? thread_count : followed_count;
}

/// The threads besides the caller's, or null if it works alone. There may be more than it asks for.
/// Where the system refuses some, the count drops to half of those that it allowed, which leaves
/// the program room for its own.
std::shared_ptr<Pool> workers() {
  const std::lock_guard lock(mutex);
  for (int wanted = locked_thread_count() - 1; wanted > 0; wanted = thread_count - 1) {
    if (*pool && (*pool)->NumThreads() >= wanted) return *pool;
    std::promise<bool> all_started;
    int started = 0;
    auto made =
        std::make_shared<Pool>(wanted, AllOrNoThreads{{}, all_started.get_future(), &started});
    all_started.set_value(started == wanted);
    if (started == wanted) return *pool = std::move(made);
    thread_count = 1 + started / 2;
    is_fixed = true;
  }
  return nullptr;
}

void run_with_pool(const std::shared_ptr<Job>& job, std::int64_t count) {
  const std::shared_ptr<Pool> threads = workers();
  const std::size_t helpers =
      threads ? std::min<std::size_t>(job->shares.size() - 1, threads->NumThreads()) : 0;
  try {
    for (std::size_t i = 0; i < helpers; ++i) {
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
}

/// Runs the job as `#pragma omp parallel` would, if the process has loaded OpenMP. This library is
/// not linked with it, because a second copy beside PyTorch's would bring threads of its own.
bool run_with_openmp(Job& job) {
  using Parallel = void (*)(void (*body)(void*), void* data, unsigned threads, unsigned flags);
  static const auto parallel = reinterpret_cast<Parallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  static const auto number = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "omp_get_thread_num"));
  if (parallel == nullptr || is_forked) return false;
  const auto body = [](void* data) {
    Job& shared = *static_cast<Job*>(data);
    std::fenv_t own_mode;
    std::fegetenv(&own_mode);
    std::fesetenv(&shared.float_mode);
    Call::prepare_thread();
    shared.work(number());
    std::fesetenv(&own_mode);
  };
  parallel(body, &job, followed_count, 0);
  return true;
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
  is_fixed = true;
}

GuestOfThreads::GuestOfThreads(int count)
    : outer_count_(std::exchange(followed_count, std::min(count, max_threads))) {}
GuestOfThreads::~GuestOfThreads() { followed_count = outer_count_; }

void run_tasks(std::int64_t count, void (*task)(const void*, std::int64_t), const void* context) {
  const int threads = inside_task ? 1 : get_num_threads();
  if (threads == 1) {
    for (std::int64_t i = 0; i < count; ++i) task(context, i);
    return;
  }
  const auto job = std::make_shared<Job>(count, threads);
  job->task = task;
  job->context = context;
  std::fegetenv(&job->float_mode);
  if (threads != followed_count || !run_with_openmp(*job)) run_with_pool(job, count);
  if (job->error) std::rethrow_exception(job->error);
}

}  // namespace pullback
