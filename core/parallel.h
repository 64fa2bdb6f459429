// The one way in which CPU kernels use threads.
#pragma once

#include <algorithm>
#include <cstdint>

namespace pullback {

/// Calls `task(context, i)` for each i below `count`, on this thread and the pool's. A call from
/// inside a task runs serially. If tasks throw, the first exception is rethrown here.
void run_tasks(std::int64_t count, void (*task)(const void* context, std::int64_t i),
               const void* context);

/// While it exists, the kernels that this thread launches run inside a library that has `count`
/// threads, and they use as many, unless the user has chosen a number. If that library has loaded
/// OpenMP, they use its very threads, which spin for a while after its ops and would slow ours.
class GuestOfThreads {
 public:
  explicit GuestOfThreads(int count);
  ~GuestOfThreads();
  GuestOfThreads(const GuestOfThreads&) = delete;
  GuestOfThreads& operator=(const GuestOfThreads&) = delete;

 private:
  int outer_count_;
};

/// Below this many nanoseconds of work, waking a thread costs more than it saves.
inline constexpr double serial_nanoseconds = 40'000;

/// Calls `body(begin, end)` on ranges that cover [0, count), where an item takes roughly
/// `nanoseconds`. The ranges depend on the arguments alone, never on the number of threads.
template <class Body>
void parallel_for(std::int64_t count, double nanoseconds, const Body& body) {
  if (count <= 0) return;
  const double total = static_cast<double>(count) * nanoseconds;
  if (total < serial_nanoseconds || count == 1) return body(std::int64_t{0}, count);

  // Many tasks balance the load among threads, but each one costs time to hand out.
  constexpr double min_task_nanoseconds = 10'000, max_tasks = 256;
  const auto wanted = static_cast<std::int64_t>(std::min(total / min_task_nanoseconds, max_tasks));
  const std::int64_t tasks = std::min(count, wanted);
  const std::int64_t per_task = count / tasks, remainder = count % tasks;
  const auto task = [&](std::int64_t i) {
    const std::int64_t begin = i * per_task + std::min(i, remainder);
    body(begin, begin + per_task + (i < remainder ? 1 : 0));
  };
  const auto call_task = [](const void* context, std::int64_t i) {
    (*static_cast<decltype(&task)>(context))(i);
  };
  run_tasks(tasks, call_task, &task);
}

/// The same, with one call of `body(i)` per item.
template <class Body>
void parallel_each(std::int64_t count, double nanoseconds, const Body& body) {
  parallel_for(count, nanoseconds, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) body(i);
  });
}

}  // namespace pullback
