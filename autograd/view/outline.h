// The tape as its user wrote it: a name for each value, one entry for each call of a public op, and
// the formulas of each entry. `explain` and the web page both show this.
#pragma once

#include <map>
#include <set>

#include "autograd/view/excerpt.h"
#include "autograd/view/formula.h"

namespace pullback {

/// The steps from `first` to `last`, seen as one. Only the last is used by other steps.
struct Entry {
  bool is_composite() const { return first < last; }
  bool hides(int64_t step) const { return step >= first && step < last; }

  int64_t first, last;
  bool is_whole_call = false;  // and not one step of a call that is shown in parts
};

/// "name = formula".
struct Line {
  Formula name, formula;
  TermId value;
  /// The step to whose gradient this is a contribution, or -1 for an intermediate value.
  int64_t target = -1;
};

class Outline {
 public:
  Outline(const Tape& tape, const Excerpt& excerpt);

  const Trace& trace() const { return *trace_; }
  /// In the order of the tape. The excerpt's gap is one entry, of its first step.
  const std::vector<Entry>& entries() const { return entries_; }

  /// No two steps or constants have the same label, unless they are equal constants.
  const std::string& label(int64_t step) const { return labels_[step]; }
  /// A step's result, its cotangent or a constant, by its label. A plain number stands for itself.
  Formula reference(TermId id) const;
  /// Whether the term is a constant that the user passed to an op, other than a plain number.
  bool is_data(TermId id) const;

  /// The steps and constants that the entry computes with, with repeats.
  std::vector<TermId> sources(Entry entry) const;
  /// The entry as the user wrote it, such as "linear(x, weight, bias)". The last line gives the
  /// result, and any others give intermediate values.
  std::vector<Line> as_called(Entry entry) const;
  /// The same in terms of the ops that ran, such as "x @ weight.T + bias".
  std::vector<Line> as_computed(Entry entry) const;
  /// The same for what the entry's pullbacks send to its inputs.
  std::vector<Line> backward(Entry entry) const;
  /// The contributions that add up to the step's gradient, in the order of their arrival.
  std::span<const TermId> contributions(int64_t step) const;

 private:
  // In labels.cpp.
  void choose_labels(const Excerpt& excerpt);
  bool is_plain_number(TermId id) const;

  void find_entries(const Excerpt& excerpt);
  /// Whether the entry's formulas spell the term out, and do not just refer to it.
  bool is_inside(Entry entry, TermId id) const;
  /// What the formula of `root` refers to, from left to right.
  std::vector<TermId> leaves(Entry entry, TermId root) const;
  /// Where the call itself was not seen, as in C++, this lists the tensors that it used.
  Formula guess_call(Entry entry) const;
  /// Fills in the formulas of `results`, and puts the intermediate values before them.
  std::vector<Line> write(Entry entry, std::vector<Line> results) const;

  const Tape& tape_;
  std::shared_ptr<const Trace> trace_;
  std::vector<Entry> entries_;
  std::vector<std::string> labels_;
  std::map<int64_t, std::string> data_labels_;  // by position among the tape's constants
  std::set<std::string> taken_labels_;
};

}  // namespace pullback
