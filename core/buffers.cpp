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
#include "core/streams.h"

namespace pullback {
namespace {

thread_local bool caching = true;

/// malloc reuses host buffers smaller than a page without page faults, so only a few of each size
/// are cached. Keeping all those of a long tape would take the heap from the rest of the program.
constexpr int64_t page_bytes = 4096;
constexpr std::size_t max_small_buffers = 256;

/// One device's freed buffers. The newest of a size is reused first, and the oldest of all is
/// dropped first. A GPU may still be using a freed buffer, so it is reused only on the stream of
/// the thread that freed it, where its next user queues behind that work.
class Cache {
 public:
  explicit Cache(Device device)
      : backend_(backend_for(device)), device_(device.index()), is_host_(device.is_cpu()) {
    const std::optional<int> megabytes = environment_number("PULLBACK_CACHE_MB", 0, 1 << 30);
    limit_ = megabytes ? int64_t{*megabytes} << 20 : backend_.cache_limit(device_);
  }

  void* take(int64_t bytes, Stream stream) {
    const int64_t size = size_class(bytes);
    out_of_memory_ = false;
    const auto bin = bins_.find({size, stream});
    if (bin != bins_.end() && !bin->second.empty()) {
      void* buffer = bin->second.back().buffer;
      bin->second.pop_back();
      cached_bytes_ -= size;
      return buffer;
    }
    if (void* buffer = backend_.allocate(device_, size)) return buffer;
    shrink_to(0);
    void* buffer = backend_.allocate(device_, size);
    out_of_memory_ = buffer == nullptr;
    return buffer;
  }

  void put_back(void* buffer, int64_t bytes, Stream stream) {
    const int64_t size = size_class(bytes);
    if (size > limit_ || !caching || out_of_memory_) return backend_.release(device_, buffer);
    try {
      std::deque<FreeBuffer>& bin = bins_[{size, stream}];
      if (is_host_ && size < page_bytes && bin.size() >= max_small_buffers) {
        return backend_.release(device_, buffer);
      }
      bin.push_back({buffer, ++clock_});
    } catch (const std::bad_alloc&) {
      return backend_.release(device_, buffer);
    }
    cached_bytes_ += size;
    shrink_to(limit_);
  }

  /// Releases the least recently freed buffers until the cache holds at most `bytes`.
  void shrink_to(int64_t bytes) {
    const auto oldest_time = [](const auto& bin) {
      return bin.second.empty() ? INT64_MAX : bin.second.front().freed_at;
    };
    const auto is_older = [&](auto& a, auto& b) { return oldest_time(a) < oldest_time(b); };
    while (cached_bytes_ > bytes) {
      auto& [key, oldest] = *std::min_element(bins_.begin(), bins_.end(), is_older);
      backend_.release(device_, oldest.front().buffer);
      oldest.pop_front();
      cached_bytes_ -= key.first;
    }
  }

 private:
  /// Rounds up to one of a few sizes per power of two, so that similar shapes share buffers. A
  /// buffer that will not be cached keeps its exact size, which lets a sanitizer see its end.
  int64_t size_class(int64_t bytes) const {
    if (bytes > limit_) return bytes;
    constexpr int64_t classes_per_doubling = 8, min_step = 64;
    const int64_t power_of_two = std::bit_floor(static_cast<std::uint64_t>(bytes));
    const int64_t step = std::max(power_of_two / classes_per_doubling, min_step);
    return (bytes + step - 1) & -step;
  }

  struct FreeBuffer {
    void* buffer;
    int64_t freed_at;
  };
  const Backend& backend_;
  int device_;
  bool is_host_;
  bool out_of_memory_ = false;  // The last `take` failed, so freed buffers go back to the system.
  int64_t limit_, cached_bytes_ = 0;  // bytes
  int64_t clock_ = 0;                 // counts the buffers that have been cached
  // By size class and stream, and oldest first.
  std::map<std::pair<int64_t, Stream>, std::deque<FreeBuffer>> bins_;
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

void* allocate_buffer(Device device, int64_t bytes) {
  const std::lock_guard lock(mutex);
  return cache_of(device).take(bytes, own_stream(device));
}

void free_buffer(Device device, void* buffer, int64_t bytes) noexcept {
  const std::lock_guard lock(mutex);
  cache_of(device).put_back(buffer, bytes, own_stream(device));
}

Uncached::Uncached() : was_caching_(std::exchange(caching, false)) {}
Uncached::~Uncached() { caching = was_caching_; }

void empty_cache() {
  const std::lock_guard lock(mutex);
  for (auto& [key, cache] : caches()) cache.shrink_to(0);
}

}  // namespace pullback
