// Shortens a long tape for the table, the graph and the web page.
#pragma once

#include "autograd/host.h"
#include "pullback/viewer.h"

namespace pullback {

/// The steps that a view shows. A tape of more than `max_steps` keeps only both ends, and one
/// entry, the gap, stands for all the steps between them.
class Excerpt {
 public:
  Excerpt(const Tape& tape, int64_t max_steps);

  /// The tape positions of the entries. The gap has that of its first step.
  const std::vector<int64_t>& positions() const { return positions_; }
  bool is_gap(int64_t position) const { return position >= gap_start_ && position < gap_end_; }
  /// The entry that stands for a step.
  int64_t shown_position(int64_t position) const {
    return is_gap(position) ? gap_start_ : position;
  }
  /// The entries that an entry takes its inputs from, each once.
  std::vector<int64_t> sources(int64_t position) const;
  /// "99960 more steps", and "50000 multiply, 49960 add".
  std::string gap_title() const { return text(gap_end_ - gap_start_, " more steps"); }
  std::string gap_ops() const;

 private:
  const Tape& tape_;
  int64_t gap_start_ = 0, gap_end_ = 0;
  std::vector<int64_t> positions_;
};

}  // namespace pullback
