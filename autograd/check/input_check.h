// Reaches the verdict on one input's gradient at one point. elements.cpp judges one element,
// search.cpp chooses which to judge, and blame.cpp judges the recorded steps.
#pragma once

#include <set>

#include "autograd/check/function_under_test.h"

namespace pullback::check {

/// The verdict on one direction, for the cotangent that does worst.
struct Trial {
  bool has_kink() const { return std::ranges::any_of(slopes, &Slope::has_sides); }

  Direction direction;
  Slopes slopes;
  Values cotangent;
  Verdict verdict;
};

/// A wrong element, and its true gradient for the first cotangent.
struct Fault {
  Finding finding;
  int64_t element;
  double numeric, allowance;
};

/// What the recorded steps show along one direction.
struct Blame {
  std::string step, message;
  bool all_are_right = false;
};

class Examiner {
 public:
  /// Judges the input. With `stop_at_kink`, it leaves a large one at the first kink.
  Examiner(const Subject& subject, int input, Dice& dice, bool stop_at_kink);

  /// Whether the faults could come from kinks that meet, as at a tie in a sort. There a right
  /// pullback need not lie between the one-sided slopes.
  bool faults_may_be_ties() const;
  /// Whether the pullback is linear in its cotangent, as every right one is, or at least for
  /// positive cotangents.
  bool is_linear(bool if_positive = false) const;
  /// The slopes of the outputs along the direction, or of whatever `curve` gives for it.
  Ladder ladder(const Direction& direction, Ladder::Curve curve = {},
                const Values* origin = {}) const;
  bool is_large() const { return limit_ != INT64_MAX; }
  bool can_afford(int64_t evaluations) const { return subject.evaluations + evaluations <= limit_; }

  const Subject& subject;
  const int input;
  const Point x;
  const std::array<Values, 2> gradients;  // for the subject's two cotangents
  Resolution resolution;

  std::vector<Fault> faults;
  std::optional<Trial> first_fault;
  Blame blame;  // for that fault
  std::vector<Finding> kinks;
  int64_t unchecked = 0;
  bool stepped = false;   // whether some step of the usual size stayed in the function's domain
  bool measured = false;  // whether some slope stood out of rounding
  bool complete = true;   // whether every element was judged, or agrees as part of a direction

 private:
  Verdict judge(const Trial& trial, const Values& cotangent, double tolerance) const;
  Values balanced(const Slopes& slopes) const;
  bool is_negligible(double allowance, double amount) const;
  bool would_show(double step, const Direction& direction) const;
  bool agrees_at_once(const Ladder::Rung& rung, const Direction& direction) const;
  Trial worst_trial(const Slopes& slopes, const Direction& direction, double tolerance) const;
  Trial settle(const Direction& direction, std::optional<Ladder> begun = {}) const;
  bool is_sharp(const Trial& trial, double share);
  void check_element(int64_t element, bool thorough = false);
  int64_t worst_output(const Trial& trial, double tolerance) const;
  Finding finding(const Trial& trial, int64_t output) const;
  void add_fault(const Trial& trial);

  Direction random_direction(bool relative, bool with_signs);
  void search_large(bool stop_at_kink);
  bool follow(Direction direction, bool wants_kink = false);
  int64_t narrow(const Ladder& ladder, const Trial& trial, int64_t output) const;
  int64_t find_kink(const Direction& direction, int64_t output) const;
  void check_as_a_whole();

  Blame find_blame(const Trial& trial) const;

  Dice& dice_;
  const double steepest_;             // the largest element of the first gradient
  int64_t limit_ = INT64_MAX;         // on evaluations
  std::set<int64_t> judged_;          // thoroughly
  bool has_sharp_direction_ = false;  // along which one wrong element would have shown
};

}  // namespace pullback::check
