// The slopes of a curve t -> y(t) at 0, each with a bound on its own error.
//
// No single step suits every function, so a ladder holds differences at steps that shrink by about
// 4 a rung. Extrapolation removes their leading errors, and what still differs from one rung to the
// next measures what is left, be it curvature, a nearby kink or rounding.
#pragma once

#include <functional>
#include <map>

#include "autograd/host.h"

namespace pullback::check {

/// What the narrowest float type inside a function allows.
struct Resolution {
  static Resolution of(DType dtype);

  /// The largest slope that the rounding of terms of this magnitude could swallow over a step.
  double hidden(double magnitude, double step) const { return 4 * epsilon * magnitude / step; }

  DType dtype;
  double epsilon;    // the spacing of floats at 1
  double tolerance;  // a relative error in a gradient that is put down to rounding
  double goal;       // a relative error in a slope that needs no refining
  double lightest;   // the least weight of an output that does not underflow in a pullback
  double hair;       // a relative move that breaks a tie, and changes little else
  double nudge;      // a relative move that leaves a kink outside most rungs
  int first_rung;    // the coarsest of a new ladder
  int quick_rung;    // the best guess at a single step
  int last_rung;
};

/// The slope of one output.
struct Slope {
  enum Kind : char {
    flat,     // the output does not move
    smooth,   // one slope
    stepped,  // flat nearby, but a fine staircase from afar: either slope is right
    kink,     // two slopes, or one where the other side jumps or is not defined
    unknown,  // no finite slope on either side
  };
  double middle() const { return low / 2 + high / 2; }
  double size() const { return std::max(std::abs(low), std::abs(high)); }
  bool has_sides() const { return kind == kink || kind == unknown; }
  bool is_steep() const { return std::isinf(left) || std::isinf(right); }
  bool is_undefined() const { return std::isnan(left) && std::isnan(right); }

  Kind kind = flat;
  bool settled = false;  // more rungs would not improve it
  double left = 0, right = 0;
  double low = 0, high = 0;  // a right derivative is between these, give or take `error`
  double error = 0;
};
using Slopes = std::vector<Slope>;

class Ladder {
 public:
  /// y(t), or nothing where it is not defined.
  using Curve = std::function<Values(double t)>;
  struct Setup {
    Resolution resolution;
    /// The size of the largest terms behind y, whose rounding can swallow a small change.
    double magnitude;
    /// The largest t to try. At t = 1, the input has moved by about its own size.
    double reach = 0.5;
    /// Whether the input takes each step without rounding.
    bool exact_steps = false;
  };
  /// The rises from y(0) at t = step and t = -step.
  struct Rung {
    double step;
    Values up, down;
  };

  static constexpr int evaluations_to_refine = 4, usual_evaluations = 24;

  Ladder(Curve curve, const Values& origin, const Setup& setup)
      : curve_(std::move(curve)), origin_(origin), setup_(setup) {}

  const Rung& rung(int number);
  const std::map<int, Rung>& rungs() const { return rungs_; }
  /// The slopes that the rungs so far give.
  const Slopes& slopes();
  /// Adds rungs where they should sharpen a slope, and tells whether there was such a place. With
  /// `insist`, it also looks further afield for outputs that have not moved.
  bool refine(bool insist = false);

 private:
  Curve curve_;
  const Values& origin_;
  Setup setup_;
  std::map<int, Rung> rungs_;
  Slopes slopes_;
  size_t rungs_used_ = 0;
  bool wants_coarser_ = false, wants_finer_ = false;
};

/// An analytic derivative of the sum of `cotangent * y`, beside what the slopes allow.
struct Verdict {
  Verdict(const Slopes& slopes, const Values& cotangent, double analytic, double tolerance);

  bool wrong() const { return !(miss <= allowance); }
  /// Whether the slopes' own error is small beside them.
  bool within(double fraction) const { return error <= fraction * size; }

  double analytic, numeric;
  double miss;       // how far the analytic value is outside the slopes
  double error;      // of `numeric`
  double size;       // of the terms in `numeric`
  double allowance;  // for `miss`
};

}  // namespace pullback::check
