// Joins several state dicts into one for a checkpoint, and splits them again.
#include "pullback/checkpoint.h"

namespace pullback {

StateDict join_states(const std::map<std::string, StateDict>& parts) {
  StateDict joined;
  for (const auto& [part, state] : parts) {
    for (const auto& [name, value] : state) {
      if (!joined.emplace(text(part, ".", name), value).second) {
        throw ValueError("join_states: two tensors would be named '", part, ".", name,
                         "'. Rename one.");
      }
    }
  }
  return joined;
}

StateDict state_part(const StateDict& joined, const std::string& part) {
  StateDict state;
  for (const auto& [name, value] : joined) {
    if (name.starts_with(part + ".")) state[name.substr(part.size() + 1)] = value;
  }
  return state;
}

}  // namespace pullback
