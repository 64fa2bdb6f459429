#include "core/streams.h"

#include <list>
#include <mutex>

#include "core/backend.h"
#include "core/fork.h"
#include "pullback/error.h"

namespace pullback {
namespace {

/// More than any machine has. A plain array, unlike a vector, can be read while its thread exits.
constexpr int max_gpus = 64;
thread_local Stream own_streams[max_gpus];  // 0 until one is set
thread_local Borrowing* borrowing = nullptr;

/// CUDA's handle 0 is another name for the default stream.
Stream normalised(Stream stream) { return stream == 0 ? default_stream : stream; }

void check_is_gpu(Device device) {
  if (device.is_cpu()) throw ValueError("the CPU has no streams. Name a GPU, such as 'cuda'.");
  backend_for(device);  // throws if it does not exist
}

void order_streams(Device gpu, Stream first, Stream second) {
  if (first != second) backend_for(gpu).order_streams(gpu.index(), first, second);
}

struct WaitingOwner {
  std::shared_ptr<const void> owner;
  std::function<bool()> has_run;
};
std::mutex mutex;
[[maybe_unused]] const int fork_handlers = hold_across_fork<mutex>();

/// Never destroyed, because the owners' libraries may have shut down by then.
std::list<WaitingOwner>& waiting_owners() {
  static auto* all = new std::list<WaitingOwner>;
  return *all;
}

/// It holds its entry of `waiting_owners` from the start, so that it need not allocate that later.
struct DeferredOwner {
  DeferredOwner(std::shared_ptr<const void> owner, Device gpu)
      : entry{{std::move(owner), nullptr}}, gpu(gpu) {}
  DeferredOwner(const DeferredOwner&) = delete;
  DeferredOwner& operator=(const DeferredOwner&) = delete;
  ~DeferredOwner() {
    entry.front().has_run =
        backend_for(gpu).watch_stream(gpu.index(), Borrowing::last_used(borrowing, gpu));
    const std::lock_guard lock(mutex);
    waiting_owners().splice(waiting_owners().end(), entry);
  }

  std::list<WaitingOwner> entry;
  Device gpu;
};

}  // namespace

Stream own_stream(Device device) {
  if (device.is_cpu() || device.index() >= max_gpus) return default_stream;
  return normalised(own_streams[device.index()]);
}

Stream get_stream(Device device) {
  const Call call("get_stream");
  check_is_gpu(device);
  return borrowing != nullptr ? borrowing->stream(device) : own_stream(device);
}

void set_stream(Stream stream, Device device) {
  const Call call("set_stream");
  check_is_gpu(device);
  if (device.index() >= max_gpus) throw ValueError("only the first ", max_gpus, " GPUs take one.");
  if (borrowing != nullptr) {
    throw RuntimeError("PyTorch chooses the stream of a wrapped function. Use torch.cuda.stream.");
  }
  // A handle is an address, and none lies in the first page. CUDA's handle 2 is no good either: it
  // names another stream on each thread, and the buffer cache could not tell those apart.
  constexpr Stream first_address = 4096;
  if (normalised(stream) != default_stream && stream < first_address) {
    throw ValueError("stream must be the handle of a CUDA stream, or 0 or 1 for the default ",
                     "stream, but is ", stream, ".");
  }
  order_streams(device, own_stream(device), normalised(stream));
  own_streams[device.index()] = stream;
}

Borrowing::Borrowing(Lender& lender, bool joins_own_stream)
    : lender_(lender),
      joins_own_stream_(joins_own_stream),
      outer_(std::exchange(borrowing, this)) {}

Borrowing::~Borrowing() {
  borrowing = outer_;
  if (!joins_own_stream_) return;
  for (const auto& [gpu, stream] : streams_) {
    try {
      order_streams(gpu, stream, last_used(outer_, gpu));
    } catch (const Error&) {
      return;  // The GPU has failed, and the next call that uses it says so.
    }
  }
}

Borrowing* Borrowing::current() { return borrowing; }

Stream Borrowing::stream(Device gpu) {
  for (const auto& [device, stream] : streams_) {
    if (device == gpu) return stream;
  }
  const Stream lent = normalised(lender_.stream(gpu));
  if (joins_own_stream_) order_streams(gpu, last_used(outer_, gpu), lent);
  return streams_.emplace_back(gpu, lent).second;
}

Stream Borrowing::last_used(const Borrowing* innermost, Device gpu) {
  for (const Borrowing* each = innermost; each != nullptr; each = each->outer_) {
    for (const auto& [device, stream] : each->streams_) {
      if (device == gpu) return stream;
    }
  }
  return own_stream(gpu);
}

std::shared_ptr<const void> outlasting_queued_work(std::shared_ptr<const void> owner, Device gpu) {
  // A program that only reads other libraries' tensors never allocates, so it lets go of them here.
  if (borrowing == nullptr) drop_finished_owners();
  return std::make_shared<DeferredOwner>(std::move(owner), gpu);
}

void drop_finished_owners() {
  std::list<WaitingOwner> finished;  // dropped after the lock is released
  const std::lock_guard lock(mutex);
  std::list<WaitingOwner>& waiting = waiting_owners();
  // Work mostly ends in the order in which it was queued, so the first that has not ends the
  // search.
  while (!waiting.empty() && waiting.front().has_run()) {
    finished.splice(finished.end(), waiting, waiting.begin());
  }
}

}  // namespace pullback
