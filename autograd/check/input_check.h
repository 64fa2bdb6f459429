// Checks the gradient of one input at one point. gradcheck.cpp outlines the method.
#pragma once

#include <set>

#include "autograd/check/function_under_test.h"

namespace pullback::check {

/// The derivatives along one direction, compared under a cotangent that fails if any was found.
struct Trial {
  bool has_kink() const { return std::ranges::any_of(derivatives, &Derivative::is_nonsmooth); }

  Direction direction;
  Derivatives derivatives;
  Values cotangent;
  Comparison comparison;
};

/// An input element whose gradient is wrong.
struct Failure {
  Finding finding;
  int64_t element;
  double numeric, allowed_gap;  // of its gradient under the function's first cotangent
};

/// The op whose pullback is wrong. The strings are empty if none was found.
struct Culprit {
  std::string op, message;
  bool all_ops_pass = false;
};

class InputCheck {
 public:
  /// What the search of a large input does once it has found a kink.
  enum class AtKink { stop, go_on };
  enum class Signs { positive, random };

  /// Runs the whole check, and leaves the results in the members.
  InputCheck(const FunctionUnderTest& function, int input, Rng& rng, AtKink at_kink);

  /// Whether the failures could come from several kinks that meet, as at a tie in a sort. There a
  /// right gradient need not lie between the one-sided derivatives.
  bool failures_may_be_ties() const;
  /// Whether the pullback is linear, as every right one is, over cotangents with these signs.
  bool is_linear(Signs signs = Signs::random) const;
  /// The differences along a direction, of the outputs or else of `curve`, which is `origin` at 0.
  FiniteDifferences differences_along(const Direction& direction,
                                      FiniteDifferences::Curve curve = {},
                                      const Values* origin = {}) const;
  /// Only a large input has a budget of evaluations.
  bool is_large() const { return evaluation_limit_ != INT64_MAX; }
  bool can_afford(int64_t cost) const { return function.evaluations + cost <= evaluation_limit_; }

  const FunctionUnderTest& function;
  const int input;
  const InputValues x;
  const std::array<Values, 2> gradients;  // analytic, for the function's two cotangents
  Precision precision;

  std::vector<Failure> failures;
  std::optional<Trial> first_failure;
  Culprit culprit;  // of that failure
  std::vector<Finding> kinks;
  int64_t unchecked = 0;      // the elements in which an error could have gone unseen
  bool could_step = false;    // whether some step of the usual size stayed inside the domain
  bool measured_any = false;  // whether some derivative was not lost in rounding error
  bool covered_all = true;    // whether each element was checked, alone or as part of a direction

 private:
  // In choose_elements.cpp.
  enum class Scaling { relative, uniform };
  Direction random_direction(Scaling scaling, Signs signs);
  void search_large_input(AtKink at_kink);
  bool check_direction(Direction direction, AtKink at_kink);
  int64_t find_wrong_element(const FiniteDifferences& whole, const Trial& trial,
                             int64_t output) const;
  int64_t find_kink(const Direction& direction, int64_t output) const;
  void check_average();

  // In check_element.cpp.
  enum class Effort { quick_first, thorough };
  void check_element(int64_t element, Effort effort = Effort::quick_first);
  bool matches_one_step(const FiniteDifferences::Level& level, const Direction& direction) const;
  bool is_zero_within_rounding(const FiniteDifferences::Level& level, const Direction& axis) const;
  Trial run_trial(const Direction& direction, std::optional<FiniteDifferences> begun = {}) const;
  Trial try_cotangents(const Derivatives& derivatives, const Direction& direction,
                       double tolerance) const;
  Values balanced_cotangent(const Derivatives& derivatives) const;
  Comparison compare(const Trial& trial, const Values& cotangent, double tolerance) const;
  bool is_conclusive(const Trial& trial, double element_fraction = 1);
  bool is_negligible(double gap, double amount) const;
  bool can_confirm_zero(double step, const Direction& direction) const;
  int64_t worst_output(const Trial& trial, double tolerance) const;
  Finding jacobian_entry(const Trial& trial, int64_t output) const;
  void add_failure(const Trial& trial);

  // In find_culprit.cpp.
  Culprit find_culprit(const Trial& trial) const;

  Rng& rng_;
  const double max_gradient_;  // the largest finite magnitude in gradients[0]
  int64_t evaluation_limit_ = INT64_MAX;
  std::set<int64_t> thoroughly_checked_;
  bool has_conclusive_direction_ = false;  // along which one wrong element would have shown
};

}  // namespace pullback::check
