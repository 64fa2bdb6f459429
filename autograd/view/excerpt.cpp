#include "autograd/view/excerpt.h"

#include <map>
#include <set>

namespace pullback {

Excerpt::Excerpt(const Tape& tape, int64_t max_steps) : tape_(tape) {
  const int64_t count = std::ssize(tape.steps);
  if (count > max_steps) {
    const int64_t kept_at_each_end = max_steps / 5;
    gap_start_ = kept_at_each_end;
    gap_end_ = count - kept_at_each_end;
  }
  for (int64_t i = 0; i < count; i = is_gap(i) ? gap_end_ : i + 1) positions_.push_back(i);
}

std::vector<int64_t> Excerpt::sources(int64_t position) const {
  std::set<int64_t> found;
  for (int64_t i = position; i < (is_gap(position) ? gap_end_ : position + 1); ++i) {
    for (const int64_t input : tape_.steps[i].inputs) {
      if (input >= 0 && shown_position(input) != position) found.insert(shown_position(input));
    }
  }
  return {found.begin(), found.end()};
}

std::string Excerpt::gap_ops() const {
  constexpr size_t max_listed = 6;  // the commonest ops, so that the list fits on a line
  std::map<std::string_view, int64_t> counts;
  for (int64_t i = gap_start_; i < gap_end_; ++i) ++counts[tape_.steps[i].op];
  std::vector<std::pair<int64_t, std::string_view>> ranked;
  ranked.reserve(counts.size());
  for (const auto& [op, count] : counts) ranked.emplace_back(-count, op);
  std::sort(ranked.begin(), ranked.end());
  std::string list;
  for (size_t k = 0; k < std::min(ranked.size(), max_listed); ++k) {
    list += text(k == 0 ? "" : ", ", -ranked[k].first, " ", ranked[k].second);
  }
  return ranked.size() > max_listed ? list + ", ..." : list;
}

}  // namespace pullback
