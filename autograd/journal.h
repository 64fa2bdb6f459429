// Lets `recompute` run a function a second time just as it ran the first.
//
// Tensors never change, so the library's only state is in the slots of parameters and buffers and
// in random generators. The first run notes what it found there. A replay finds the same, whatever
// has happened since, and leaves the real state alone.
#pragma once

#include <map>

#include "autograd/scoped_value.h"
#include "pullback/tensor.h"

namespace pullback {

/// A place in a stream of random numbers.
struct RandomPosition {
  std::uint64_t seed, drawn;
};

struct Journal {
  /// A slot's identity. Holding it keeps its address from being used for another.
  using Slot = std::shared_ptr<const void>;

  std::map<Slot, Tensor> values;      // what each slot held when it was first read
  std::vector<RandomPosition> draws;  // where each random tensor began, in order
};

/// While it lives, this thread fills the journal or, in a replay, uses it up. Runs may nest.
struct JournaledRun {
  enum class Kind { first, replay };
  JournaledRun(Journal& journal, Kind kind);

  Journal& journal;
  bool is_replay;
  size_t replayed_draws = 0;
  JournaledRun* outer;
  ScopedValue<JournaledRun*> innermost;
};

bool is_in_journaled_run();
/// The value that this thread should see in a slot that really holds `stored`.
Tensor journaled_read(const Journal::Slot& slot, Tensor stored);
/// In a replay, this keeps the slot's new value for that replay alone, and gives true.
bool divert_write(const Journal::Slot& slot, const Tensor& value);
/// Where the next `count` numbers of a generator begin. Outside a replay, it advances `drawn`.
RandomPosition journaled_draw(std::uint64_t seed, std::uint64_t& drawn, int64_t count);

}  // namespace pullback
