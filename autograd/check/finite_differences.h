// Numerical derivatives of a curve t -> y(t) at t = 0, each with an estimate of its own error.
//
// A long step has truncation error, a short one has rounding error, and no one step size suits
// every function. So differences are taken at several levels: level n has a step of about 4^-n / 2.
// Richardson extrapolation removes the leading truncation errors, and the disagreement between
// neighbouring levels measures the error that is left.
#pragma once

#include <functional>
#include <map>

#include "autograd/host.h"

namespace pullback::check {

/// The tolerances and step sizes that suit the narrowest float type inside a function.
struct Precision {
  static Precision of(DType dtype);

  /// A bound on the rounding error of a difference quotient whose terms have this magnitude.
  double rounding_error(double term, double step) const { return 4 * epsilon * term / step; }

  DType dtype;
  double epsilon;       // the spacing of floats at 1
  double tolerance;     // the relative error that a right gradient may have
  double target_error;  // the relative error at which a numerical derivative needs no refining
  double min_weight;    // the least factor on a cotangent that does not underflow in a pullback
  double tie_shift;     // a relative move of the inputs that breaks a tie and changes little else
  double kink_shift;    // a relative move after which most steps no longer cross a kink
  int first_level;      // the coarsest of the levels that are tried first
  int single_level;     // the best guess if only one step is taken
  int finest_level;
};

/// The numerical derivative of one output.
struct Derivative {
  enum Kind : char {
    flat,       // the output does not change
    smooth,     // the left and right derivatives agree
    quantised,  // flat over short steps and sloped over long ones: 0 and that slope are both right
    kink,       // the left and right derivatives differ, or only one of them is finite
    unknown,    // neither of them is finite
  };
  double midpoint() const { return low / 2 + high / 2; }
  double size() const { return std::max(std::abs(low), std::abs(high)); }
  bool is_nonsmooth() const { return kind == kink || kind == unknown; }
  bool is_infinite() const { return std::isinf(left) || std::isinf(right); }
  bool is_undefined() const { return std::isnan(left) && std::isnan(right); }

  Kind kind = flat;
  bool converged = false;      // whether it needs no more levels
  double left = 0, right = 0;  // the one-sided derivatives
  double low = 0, high = 0;    // a correct analytic value is between these, give or take `error`
  double error = 0;
};
using Derivatives = std::vector<Derivative>;

/// The differences of one curve. Each level is evaluated when it is first needed.
class FiniteDifferences {
 public:
  /// Gives y(t), or an empty vector where that is not defined.
  using Curve = std::function<Values(double t)>;
  struct Options {
    Precision precision;
    double largest_term;  // of those that y is computed from, which sets its rounding error
    double max_step;      // at t = 1, the input has moved by about its own size
    bool exact_steps;     // whether a step is added to the input without rounding
  };
  /// For each output, up = y(step) - y(0) and down = y(-step) - y(0).
  struct Level {
    double step;
    Values up, down;
  };

  /// Costs in evaluations of the curve: of one `refine`, and of a typical derivative.
  static constexpr int refine_cost = 4, typical_cost = 24;

  /// `origin` is y(0), and must outlive this object.
  FiniteDifferences(Curve curve, const Values& origin, const Options& options)
      : curve_(std::move(curve)), origin_(origin), options_(options) {}

  const Level& level(int number);
  const std::map<int, Level>& levels() const { return levels_; }
  /// The best estimates from the levels so far.
  const Derivatives& derivatives();
  /// Adds up to two levels, coarser or finer, if they should improve an estimate, and tells whether
  /// it did. Failing that, `try_coarser` adds coarser ones anyway, to move outputs that look flat.
  bool refine(bool try_coarser = false);

 private:
  Curve curve_;
  const Values& origin_;
  Options options_;
  std::map<int, Level> levels_;
  Derivatives derivatives_;
  size_t levels_used_ = 0;  // by `derivatives_`
  bool wants_coarser_ = false, wants_finer_ = false;
};

/// Compares the analytic derivative of the projection sum(cotangent * y) with the numerical one.
struct Comparison {
  Comparison(const Derivatives& derivatives, const Values& cotangent, double analytic,
             double tolerance);

  /// A gap of NaN fails too.
  bool fails() const { return !(gap <= allowed_gap); }
  bool is_accurate_to(double relative_error) const { return error <= relative_error * size; }

  double analytic, numeric;
  double error;        // of `numeric`
  double size;         // of the terms in `numeric`, before they cancel
  double gap;          // how far `analytic` is outside the range that the derivatives allow
  double allowed_gap;  // `error`, plus the relative tolerance
};

}  // namespace pullback::check
