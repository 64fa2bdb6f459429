// Extrapolates differences to a step of zero, and tells smooth points from kinks and jumps.
#include "autograd/check/finite_differences.h"

#include <array>

namespace pullback::check {
namespace {

/// Five levels give the last row of a table the three entries that an error estimate needs.
constexpr int initial_levels = 5, max_levels = 40, table_rows = 3;
/// The left and right derivatives differ if they are this many times their errors apart.
constexpr double kink_margin = 4;
/// A quantity is not rounding error if it is this many times the expected rounding error.
constexpr double rounding_margin = 16;
/// The relative errors within which a derivative's sign, and its size, count as known.
constexpr double sign_known = 0.5, size_known = 0.1;

using PerLevel = std::array<double, max_levels>;  // coarsest first
using Table = std::array<PerLevel, table_rows>;   // [row][k] comes from levels k to k + row

double step_size(int level) {
  // With a constant ratio between steps, rounding errors or a periodic function could repeat from
  // level to level and look like convergence. Four bits keep the steps exact in float32 too.
  constexpr std::array<double, 5> mantissas = {15, 13, 14, 11, 12};
  return std::ldexp(mantissas[(level % 5 + 5) % 5], -2 * level - 5);
}

/// Richardson extrapolation for uneven steps. Row r removes the error in step^powers[r - 1].
class Richardson {
 public:
  Richardson(const PerLevel& steps, int levels, std::array<int, table_rows - 1> powers)
      : levels_(levels) {
    for (int row = 1; row < table_rows; ++row) {
      // Each weight cancels what the rows before leave of this row's error term.
      Table term;
      for (int k = 0; k < levels; ++k) term[0][k] = std::pow(steps[k], powers[row - 1]);
      extrapolate(term, row);
      for (int k = 0; k + row < levels; ++k) {
        weights_[row][k] = term[row - 1][k + 1] / (term[row - 1][k] - term[row - 1][k + 1]);
      }
    }
  }

  /// Fills the table from its row 0.
  void extrapolate(Table& table, int rows = table_rows) const {
    for (int row = 1; row < rows; ++row) {
      const PerLevel& previous = table[row - 1];
      for (int k = 0; k + row < levels_; ++k) {
        table[row][k] = previous[k + 1] + weights_[row][k] * (previous[k + 1] - previous[k]);
      }
    }
  }

 private:
  int levels_;
  Table weights_{};
};

struct Estimate {
  bool is_accurate_to(double relative) const { return error <= relative * std::abs(value); }

  double value = not_a_number, error = infinity;
  int level = -1;  // its column in the table, or -1 if no entry was usable
};

/// Turns the differences of each output into its derivative, and notes which further levels would
/// help. Throughout, `rounding` is the absolute rounding error in one value of the output.
class Estimator {
 public:
  Estimator(const FiniteDifferences::Options& options, const PerLevel& steps, int levels)
      : options_(options),
        steps_(steps),
        levels_(levels),
        central_(steps, levels, {2, 4}),
        asymmetry_(steps, levels, {1, 3}),
        one_sided_(steps, levels, {1, 2}) {}

  Derivative estimate(double y, const PerLevel& up, const PerLevel& down) {
    if (!std::isfinite(y)) return {.converged = true};
    const Precision& precision = options_.precision;
    int first_flat = levels_;
    while (first_flat > 0 && up[first_flat - 1] == 0 && down[first_flat - 1] == 0) --first_flat;
    if (first_flat < levels_) return flat_or_quantised(up, down, first_flat);

    const double rounding = precision.epsilon * std::abs(y);
    const Estimate centre = central(up, down, rounding);
    if (centre.is_accurate_to(precision.target_error)) {
      return two_sided(centre, Derivative::smooth, /*converged=*/true);
    }

    Estimate left = one_sided(down, -1, rounding), right = one_sided(up, 1, rounding);
    const bool sides_differ =
        std::abs(right.value - left.value) >
        kink_margin * (left.error + right.error) + precision.tolerance * std::abs(centre.value);
    const bool has_left = std::isfinite(left.value), has_right = std::isfinite(right.value);
    if (!sides_differ && has_left && has_right && centre.level >= 0) {
      request_levels(centre, rounding);
      return two_sided(centre, Derivative::smooth);
    }

    Derivative result{.kind = Derivative::kink, .left = left.value, .right = right.value};
    if (!has_left || !has_right) wants_finer = true;  // a shorter step may stay inside the domain
    if (!has_left && !has_right) {
      result.kind = Derivative::unknown;
      return result;
    }
    if (!has_left) left = right;
    if (!has_right) right = left;
    result.low = std::min(left.value, right.value);
    result.high = std::max(left.value, right.value);
    result.error = std::max(left.error, right.error);
    result.converged = sides_differ && result.error <= precision.target_error * result.size();
    if (result.converged) return result;
    const Estimate& worse = left.error > right.error ? left : right;
    request_levels(worse, rounding);
    // An error far above rounding suggests that this side's steps cross a kink beside the point.
    wants_finer |= worse.error > rounding_margin * rounding_margin *
                                     quotient_rounding(rounding, worse.value, worse.level + 1);
    return result;
  }

  bool wants_coarser = false, wants_finer = false;

 private:
  static Derivative two_sided(const Estimate& both, Derivative::Kind kind, bool converged = false) {
    return {kind, converged, both.value, both.value, both.value, both.value, both.error};
  }

  /// The error in a difference quotient at level k from rounding the output and the input.
  double quotient_rounding(double rounding, double slope, int k) const {
    const double of_input = options_.exact_steps ? 0 : options_.precision.epsilon * std::abs(slope);
    return (rounding + of_input) / steps_[k];
  }

  /// The error at level k from rounding the largest term inside the function.
  double internal_rounding(int k) const {
    return options_.precision.rounding_error(options_.largest_term, steps_[k]);
  }

  /// Longer steps may help if the longest was best, and shorter ones if truncation error dominates.
  void request_levels(const Estimate& best, double rounding) {
    wants_coarser |= best.level == 0;
    wants_finer |=
        best.error > rounding_margin * quotient_rounding(rounding, best.value, levels_ - 1);
  }

  /// The table's entry with the least estimated error. Any disagreement between finer levels may be
  /// noise in y, so it counts against coarser levels too, divided by their longer steps.
  Estimate best_entry(const Table& table, const Table* asymmetry, double rounding) const {
    Estimate best;
    std::array<double, table_rows> noise{};
    for (int k = levels_ - 2; k >= 0; --k) {
      for (int row = 0; row < table_rows && k + row + 1 < levels_; ++row) {
        const double value = table[row][k], change = std::abs(value - table[row][k + 1]);
        if (!std::isfinite(change)) continue;
        noise[row] = std::max(noise[row], change * steps_[k]);
        // Two entries can agree by luck, so a candidate needs two finer entries to compare with.
        if (k + row + 2 >= levels_ || !std::isfinite(table[row][k + 2])) continue;
        double error = 2 * noise[row] / steps_[k] + 2 * quotient_rounding(rounding, value, k + row);
        // The error must also cover a kink that is too slight to tell from noise.
        if (asymmetry != nullptr) error += std::abs((*asymmetry)[std::max(row, 1)][k]);
        // A long step can pass over a narrow feature, so it must also agree with the finer best.
        if (best.level >= 0) error = std::max(error, std::abs(value - best.value) - best.error);
        if (error < best.error) best = {value, error, k};
      }
    }
    return best;
  }

  /// The central difference. Its asymmetry, (right - left) / 2, tends to 0 except at a kink.
  Estimate central(const PerLevel& up, const PerLevel& down, double rounding) const {
    Table quotients, asymmetry;
    for (int k = 0; k < levels_; ++k) {
      quotients[0][k] = (up[k] - down[k]) / (2 * steps_[k]);
      asymmetry[0][k] = (up[k] + down[k]) / (2 * steps_[k]);
    }
    central_.extrapolate(quotients);
    asymmetry_.extrapolate(asymmetry);
    Estimate best = best_entry(quotients, &asymmetry, rounding);
    if (best.is_accurate_to(sign_known) || best.level < 0) return best;
    // The derivative may be 0 because terms cancel. Then the pullback has their rounding error too.
    best.error = std::max(best.error, internal_rounding(0));
    // Half precision has so few levels that the true slope may show only at the finest, which are
    // never candidates.
    for (int k = 0; k < levels_ && is_half(options_.precision.dtype); ++k) {
      best.error = std::max(best.error, std::abs(quotients[0][k]));
    }
    return best;
  }

  /// The forward difference if `sign` is 1, and the backward one if it is -1.
  Estimate one_sided(const PerLevel& change, double sign, double rounding) const {
    Table quotients;
    for (int k = 0; k < levels_; ++k) quotients[0][k] = sign * change[k] / steps_[k];
    one_sided_.extrapolate(quotients);
    const Estimate best = best_entry(quotients, nullptr, 2 * rounding);
    if (best.is_accurate_to(size_known) || !diverges(change, rounding)) return best;
    return {std::copysign(infinity, quotients[0][levels_ - 1])};
  }

  /// Whether y changes as step^p over the finest levels, for one p clearly below 1. The derivative
  /// is then infinite, as at a jump (p = 0) or for sqrt at zero (p = 0.5).
  bool diverges(const PerLevel& change, double rounding) const {
    if (!(std::abs(change[levels_ - 1]) > rounding_margin * rounding)) return false;
    const auto power = [&](int k) {
      return std::log(change[k - 1] / change[k]) / std::log(steps_[k - 1] / steps_[k]);
    };
    constexpr double max_power = 0.9, max_variation = 0.05;
    const double finest = power(levels_ - 1);
    for (int k = levels_ - (initial_levels - 1); k < levels_; ++k) {
      if (!(power(k) < max_power && std::abs(power(k) - finest) < max_variation)) return false;
    }
    return true;
  }

  /// The derivative of an output that does not change from level `first_flat` on. Either it is
  /// constant near the point, or it is rounded to multiples of a quantum that short steps miss.
  Derivative flat_or_quantised(const PerLevel& up, const PerLevel& down, int first_flat) {
    const Derivative flat{.error = internal_rounding(first_flat)};
    if (first_flat == 0) return flat;
    double quantum = infinity;
    bool rises = false, falls = false;
    for (int k = 0; k < first_flat; ++k) {
      for (const double change : {up[k], down[k]}) {
        if (change != 0) quantum = std::min(quantum, std::abs(change));
        rises |= change > 0;
        falls |= change < 0;
      }
    }
    if (!rises || !falls) return flat;
    const Estimate coarse = central(up, down, quantum / 2);
    wants_coarser |= coarse.level == 0;
    if (!coarse.is_accurate_to(size_known)) return flat;
    // A quantum that float rounding cannot explain is part of the function, as in round(x).
    const Precision& precision = options_.precision;
    const bool is_deliberate =
        quantum > std::abs(coarse.value) * step_size(precision.single_level) &&
        quantum > precision.rounding_error(options_.largest_term, 1);
    return two_sided(coarse, is_deliberate ? Derivative::quantised : Derivative::smooth);
  }

  const FiniteDifferences::Options& options_;
  const PerLevel& steps_;
  int levels_;
  Richardson central_, asymmetry_, one_sided_;
};

/// Bounds a sum of terms with random signs by three standard deviations, or by the worst case.
struct RandomSum {
  void add(long double term) {
    absolutes += std::abs(term);
    squares += term * term;
  }
  double bound() const { return std::min(absolutes, 3 * std::sqrt(squares)); }
  long double absolutes = 0, squares = 0;
};

}  // namespace

// A tighter tolerance catches smaller bugs, but fails more right pullbacks for their rounding. The
// finest step is near the limit of the type, and the single step is near the cube root of epsilon,
// where the truncation and rounding errors of a central difference balance.
Precision Precision::of(DType dtype) {
  switch (dtype) {
    // epsilon, tolerance, target_error, min_weight, tie_shift, kink_shift and the three levels
    case DType::bfloat16: return {dtype, 0x1p-7, 5e-2, 5e-2, 0x1p-4, 0x1p-3, 0x1p-2, 0, 1, 4};
    case DType::float16: return {dtype, 0x1p-10, 1e-2, 1e-2, 0x1p-4, 0x1p-6, 0x1p-3, 0, 2, 5};
    case DType::float32: return {dtype, 0x1p-23, 1e-4, 1e-4, 0x1p-40, 0x1p-15, 0x1p-5, 1, 3, 11};
    default: return {dtype, 0x1p-52, 1e-6, 1e-9, 0x1p-200, 0x1p-42, 0x1p-7, 4, 8, 23};
  }
}

const FiniteDifferences::Level& FiniteDifferences::level(int number) {
  if (const auto found = levels_.find(number); found != levels_.end()) return found->second;
  const auto change_at = [&](double t) {
    Values y = curve_(t);
    if (y.size() != origin_.size()) y.assign(origin_.size(), not_a_number);
    for (size_t j = 0; j < y.size(); ++j) y[j] = std::isfinite(origin_[j]) ? y[j] - origin_[j] : 0;
    return y;
  };
  const double step = step_size(number);
  return levels_[number] = {step, change_at(step), change_at(-step)};
}

const Derivatives& FiniteDifferences::derivatives() {
  for (int k = 0; k < initial_levels; ++k) level(options_.precision.first_level + k);
  if (levels_used_ == levels_.size()) return derivatives_;
  levels_used_ = levels_.size();
  derivatives_.resize(origin_.size());

  PerLevel steps{}, up{}, down{};
  std::vector<const Level*> ordered;
  for (const auto& entry : levels_) {
    steps[ordered.size()] = entry.second.step;
    ordered.push_back(&entry.second);
  }
  Estimator estimator(options_, steps, std::ssize(ordered));
  for (size_t j = 0; j < origin_.size(); ++j) {
    if (derivatives_[j].converged) continue;
    for (size_t k = 0; k < ordered.size(); ++k) {
      up[k] = ordered[k]->up[j];
      down[k] = ordered[k]->down[j];
    }
    derivatives_[j] = estimator.estimate(origin_[j], up, down);
  }
  wants_coarser_ = estimator.wants_coarser;
  wants_finer_ = estimator.wants_finer;
  return derivatives_;
}

bool FiniteDifferences::refine(bool try_coarser) {
  derivatives();
  const auto add_levels = [&](int first, int second) {
    for (const int n : {first, second}) {
      const bool fits = step_size(n) <= options_.max_step && n <= options_.precision.finest_level;
      if (fits && std::ssize(levels_) < max_levels) level(n);
    }
    return levels_.size() > levels_used_;
  };
  const int coarsest = levels_.begin()->first, finest = levels_.rbegin()->first;
  if (wants_coarser_ && add_levels(coarsest - 1, coarsest - 2)) return true;
  if (wants_finer_ && add_levels(finest + 1, finest + 2)) return true;
  return try_coarser && add_levels(coarsest - 1, coarsest - 2);
}

Comparison::Comparison(const Derivatives& derivatives, const Values& cotangent, double analytic,
                       double tolerance)
    : analytic(analytic) {
  RandomSum errors, sizes;
  long double low = 0, high = 0, quantised_part = 0;
  bool any_unknown = false, any_infinite = false;
  for (size_t j = 0; j < derivatives.size(); ++j) {
    const Derivative& derivative = derivatives[j];
    const double weight = cotangent[j];
    if (weight == 0) continue;
    low += weight * (weight > 0 ? derivative.low : derivative.high);
    high += weight * (weight > 0 ? derivative.high : derivative.low);
    errors.add(weight * derivative.error);
    sizes.add(weight * derivative.size());
    if (derivative.kind == Derivative::quantised) quantised_part += weight * derivative.low;
    any_unknown |= derivative.kind == Derivative::unknown;
    any_infinite |= derivative.is_infinite();
  }
  const auto distance_outside = [&](long double value) -> double {
    return std::max({low - value, value - high, 0.0L});
  };
  numeric = (low + high) / 2;
  // The second distance is for a pullback that gives 0 for the quantised outputs.
  gap = std::min(distance_outside(analytic), distance_outside(analytic + quantised_part));
  if (any_unknown || (any_infinite && std::isinf(analytic))) gap = 0;
  if (std::isnan(analytic)) gap = not_a_number;
  error = errors.bound();
  size = sizes.bound();
  allowed_gap = error + tolerance * std::max(size, std::abs(numeric));
}

}  // namespace pullback::check
