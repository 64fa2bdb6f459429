#include "core/buffers.h"

#include <algorithm>
#include <bit>
#include <deque>
#include <map>
#include <mutex>
#include <utility>

#include "core/backend.h"
#include "core/environment.h"
#include "core/fork.h"

namespace pullback {
namespace {

thread_local bool caching = true;

/// malloc reuses host buffers under a page without faults, so only a few of each size are kept.
/// A long tape's worth would take the heap from the rest of the program.
constexpr int64_t page_bytes = 4096;
constexpr std::size_t most_small_buffers = 256;

/// One device's freed buffers. The newest of a size is reused first, and the oldest of all is
/// dropped first. A GPU may still be using a freed buffer, but its next user queues behind that.
class Cache {
 public:
  explicit Cache(Device device)
      : backend_(backend_for(device)), device_(device.index()), is_host_(device.is_cpu()) {
    const std::optional<int> megabytes = environment_number("PULLBACK_CACHE_MB", 0, 1 << 30);
    limit_ = megabytes ? int64_t{*megabytes} << 20 : backend_.cache_limit(device_);
  }

  void* take(int64_t bytes) {
    const int64_t size = rounded(bytes);
    ran_out_ = false;
    if (const auto shelf = shelves_.find(size); shelf != shelves_.end() && !shelf->second.empty()) {
      void* buffer = shelf->second.back().buffer;
      shelf->second.pop_back();
      held_ -= size;
      return buffer;
    }
    if (void* buffer = backend_.allocate(device_, size)) return buffer;
    shrink_to(0);
    void* buffer = backend_.allocate(device_, size);
    ran_out_ = buffer == nullptr;
    return buffer;
  }

  void give(void* buffer, int64_t bytes) {
    const int64_t size = rounded(bytes);
    if (size > limit_ || !caching || ran_out_) return backend_.release(device_, buffer);
    try {
      std::deque<Freed>& shelf = shelves_[size];
      if (is_host_ && size < page_bytes && shelf.size() >= most_small_buffers) {
        return backend_.release(device_, buffer);
      }
      shelf.push_back({buffer, ++clock_});
    } catch (const std::bad_alloc&) {
      return backend_.release(device_, buffer);
    }
    held_ += size;
    shrink_to(limit_);
  }

  void shrink_to(int64_t bytes) {
    while (held_ > bytes) {
      const auto age = [](const auto& shelf) {
        return shelf.second.empty() ? INT64_MAX : shelf.second.front().freed_at;
      };
      auto& [size, oldest] = *std::min_element(shelves_.begin(), shelves_.end(),
                                               [&](auto& a, auto& b) { return age(a) < age(b); });
      backend_.release(device_, oldest.front().buffer);
      oldest.pop_front();
      held_ -= size;
    }
  }

 private:
  /// Eight sizes per doubling, so that shapes which vary a little share buffers. What will not be
  /// cached keeps its exact size, which lets a sanitizer see its end.
  int64_t rounded(int64_t bytes) const {
    if (bytes > limit_) return bytes;
    const auto step = std::max<int64_t>(std::bit_floor(static_cast<std::uint64_t>(bytes)) / 8, 64);
    return (bytes + step - 1) & -step;
  }

  struct Freed {
    void* buffer;
    int64_t freed_at;
  };
  const Backend& backend_;
  int device_;
  bool is_host_;
  bool ran_out_ = false;  ///< What is freed in answer to that goes back to the system.
  int64_t limit_, held_ = 0, clock_ = 0;
  std::map<int64_t, std::deque<Freed>> shelves_;
};

std::mutex mutex;

/// Never destroyed, because tensors in static storage may be freed after it would be.
std::map<int, Cache>& caches() {
  static auto* all = new std::map<int, Cache>;
  return *all;
}

Cache& cache_of(Device device) {
  return caches().try_emplace(device.is_cpu() ? -1 : device.index(), device).first->second;
}

[[maybe_unused]] const int fork_handlers = hold_across_fork<mutex>();

}  // namespace

void* take_buffer(Device device, int64_t bytes) {
  const std::lock_guard lock(mutex);
  return cache_of(device).take(bytes);
}

void return_buffer(Device device, void* buffer, int64_t bytes) noexcept {
  const std::lock_guard lock(mutex);
  cache_of(device).give(buffer, bytes);
}

Uncached::Uncached() : was_caching_(std::exchange(caching, false)) {}
Uncached::~Uncached() { caching = was_caching_; }

void empty_cache() {
  const std::lock_guard lock(mutex);
  for (auto& [key, cache] : caches()) cache.shrink_to(0);
}

}  // namespace pullback
