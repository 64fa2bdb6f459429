#include "ops/common/indices.h"

#include <algorithm>
#include <deque>
#include <mutex>

#include "core/backend.h"
#include "core/foreign.h"
#include "core/fork.h"
#include "core/kernels/indexing.h"
#include "pullback/elementwise.h"

namespace pullback {
namespace {

/// A check that an array passed. Arrays never change, so it holds as long as the array lives.
struct Check {
  std::weak_ptr<const void> array;
  int64_t low, high;
  std::optional<int64_t> ignored;

  bool implies(const Check& other) const {
    const bool is_same_array = !array.owner_before(other.array) && !other.array.owner_before(array);
    return is_same_array && low >= other.low && high <= other.high &&
           (!ignored || ignored == other.ignored);
  }
};

/// Enough for the neighbourhoods and labels of a deep network, and few enough to search one by one.
constexpr size_t max_remembered_checks = 256;
std::deque<Check> passed_checks;  // oldest first
std::mutex mutex;
[[maybe_unused]] const int fork_handlers = hold_across_fork<mutex>();

bool has_passed(const Check& check) {
  const std::lock_guard lock(mutex);
  return std::ranges::any_of(passed_checks, [&](const Check& old) { return old.implies(check); });
}

void remember(const Check& check) {
  const std::lock_guard lock(mutex);
  std::erase_if(passed_checks, [](const Check& old) { return old.array.expired(); });
  if (passed_checks.size() == max_remembered_checks) passed_checks.pop_front();
  passed_checks.push_back(check);
}

void check_range(const char* name, const Array& indices, int64_t low, int64_t high) {
  int64_t offset = -1;  // of the first index that is out of range
  if (indices.size() > 0) {
    launch(indices.device(), kernel::FindOutOfRange{indices.dtype(), indices.size(), low, high,
                                                    indices.data(), &offset});
  }
  if (offset < 0) return;

  const int64_t value = Tensor(indices).to_vector<int64_t>()[offset];
  Shape position = indices.shape();
  for (int axis = position.rank() - 1; axis >= 0; --axis) {
    position[axis] = offset % indices.shape()[axis];
    offset /= indices.shape()[axis];
  }
  throw IndexError(name, position.rank() > 0 ? to_text(position) : "", " is ", value,
                   high < low ? ", but the axis that it picks from is empty."
                              : text(", but must be from ", low, " to ", high, "."));
}

}  // namespace

Array checked_indices(const char* name, const Tensor& indices, int64_t low, int64_t high,
                      std::optional<int64_t> ignored) {
  if (!is_integer(indices.dtype())) {
    throw TypeError(name, " must be int32 or int64, but is ", indices, ". Convert it with astype.");
  }
  Array result =
      ignored ? where(indices != *ignored, indices, low).array() : unshared(indices.array());
  if (indices.device().is_cpu() || indices.array().is_borrowed()) {
    check_range(name, result, low, high);
  } else if (const Check check{indices.array().identity(), low, high, ignored};
             !has_passed(check)) {
    check_range(name, result, low, high);
    remember(check);
  }
  return result;
}

}  // namespace pullback
