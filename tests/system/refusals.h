// Stands between the library and the system, to refuse its requests or to watch them.
#pragma once

#include <cstdint>
#include <functional>

namespace pullback::test {

/// While it lives, request number `n` for memory or for a thread fails, counted from 0 over all
/// threads. With `and_later`, so does each one after it.
class Refusal {
 public:
  Refusal(std::int64_t n, bool and_later);
  ~Refusal();
  Refusal(const Refusal&) = delete;
  Refusal& operator=(const Refusal&) = delete;

  /// Whether the count has reached `n`.
  static bool happened();
};

/// If set, it is called with each file descriptor that is synced.
extern std::function<void(int)> on_fsync;

}  // namespace pullback::test
