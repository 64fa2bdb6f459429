#include "autograd/journal.h"

namespace pullback {
namespace {

thread_local JournaledRun* innermost_run = nullptr;

/// The innermost replay, or null. It hides the runs around it from those inside it.
JournaledRun* innermost_replay() {
  JournaledRun* run = innermost_run;
  while (run != nullptr && !run->is_replay) run = run->outer;
  return run;
}

}  // namespace

JournaledRun::JournaledRun(Journal& journal, Kind kind)
    : journal(journal),
      is_replay(kind == Kind::replay),
      outer(innermost_run),
      innermost(innermost_run, this) {}

bool is_in_journaled_run() { return innermost_run != nullptr; }

Tensor journaled_read(const Journal::Slot& slot, Tensor stored) {
  JournaledRun* const replay = innermost_replay();
  if (replay != nullptr) stored = replay->journal.values.try_emplace(slot, stored).first->second;
  for (JournaledRun* run = innermost_run; run != replay; run = run->outer) {
    run->journal.values.try_emplace(slot, stored);
  }
  return stored;
}

bool divert_write(const Journal::Slot& slot, const Tensor& value) {
  JournaledRun* const replay = innermost_replay();
  if (replay != nullptr) replay->journal.values[slot] = value;
  return replay != nullptr;
}

RandomPosition journaled_draw(std::uint64_t seed, std::uint64_t& drawn, int64_t count) {
  RandomPosition position{seed, drawn};
  JournaledRun* const replay = innermost_replay();
  if (replay == nullptr) {
    drawn += count;
  } else if (replay->replayed_draws < replay->journal.draws.size()) {
    position = replay->journal.draws[replay->replayed_draws++];
  }
  for (JournaledRun* run = innermost_run; run != replay; run = run->outer) {
    run->journal.draws.push_back(position);
  }
  return position;
}

}  // namespace pullback
