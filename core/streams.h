// Which stream a thread's GPU work goes to, and whose memory it uses. See docs/devices.md.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "pullback/device.h"
#include "pullback/dtype.h"

namespace pullback {

/// Another library, such as PyTorch, that lends its streams and its GPU memory.
class Lender {
 public:
  /// `owner` gives the memory back when it is dropped. `data` is null if there was no room.
  struct Loan {
    void* data;
    std::shared_ptr<const void> owner;
  };

  virtual ~Lender() = default;
  virtual Stream stream(Device gpu) = 0;
  /// Memory that may be given back as soon as the last work on it is queued on `stream(gpu)`.
  virtual Loan lend(Device gpu, int64_t bytes) = 0;
};

/// While it lives, this thread's GPU work uses the lender's streams and memory. The lender is not
/// asked about a GPU until that GPU is used.
class Borrowing {
 public:
  /// With `joins_own_stream`, the work follows what the thread has queued on its own stream, and
  /// what it queues there later follows the work. That is needed if both use the same tensors.
  Borrowing(Lender& lender, bool joins_own_stream);
  ~Borrowing();
  Borrowing(const Borrowing&) = delete;
  Borrowing& operator=(const Borrowing&) = delete;

  /// This thread's innermost one, or null.
  static Borrowing* current();
  Lender& lender() const { return lender_; }
  /// The lender's stream, which is asked for only once.
  Stream stream(Device gpu);
  /// The stream that this thread last used on the GPU. It never calls a lender.
  static Stream last_used(const Borrowing* innermost, Device gpu);

 private:
  Lender& lender_;
  bool joins_own_stream_;
  Borrowing* outer_;
  std::vector<std::pair<Device, Stream>> streams_;
};

/// This thread's stream apart from any lender, to which the buffers that it frees belong.
Stream own_stream(Device device);

/// Wraps the owner of another library's GPU memory. Once the result is dropped, `owner` lives on
/// until the work that was queued by then has run, since its library may reuse the memory at once.
std::shared_ptr<const void> outlasting_queued_work(std::shared_ptr<const void> owner, Device gpu);
/// Drops those owners whose work has run. Dropping one may call Python, so no lock may be held.
void drop_finished_owners();

}  // namespace pullback
