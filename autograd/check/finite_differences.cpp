#include "autograd/check/finite_differences.h"

#include <array>

namespace pullback::check {
namespace {

constexpr int first_rungs = 5, most_rungs = 40, orders = 3;
/// Two slopes differ if they are this many of their errors apart.
constexpr double distinct = 4;
/// An error or a rise stands out of rounding at this multiple of it, and far out at its square.
constexpr double above_rounding = 16;
/// The share of itself to which a slope must be known for its sign to be sure, and for its size.
constexpr double sign_known = 0.5, size_known = 0.1;
using Column = std::array<double, most_rungs>;  // a number for each rung, coarsest first
using Table = std::array<Column, orders>;       // row p is extrapolated from p + 1 rungs

double step_of(int number) {
  // Uneven ratios keep rounding errors and periodic functions from lining up between rungs. Few
  // bits keep the steps exact in float32 too.
  constexpr std::array<double, 5> sixteenths = {15, 13, 14, 11, 12};
  return std::ldexp(sixteenths[(number % 5 + 5) % 5], -2 * number - 5);
}

/// Richardson's extrapolation for uneven steps, which removes two powers of the step in turn.
class Extrapolation {
 public:
  Extrapolation(const Column& steps, int count, std::array<int, orders - 1> powers)
      : count_(count) {
    for (int p = 1; p < orders; ++p) {
      Table term;
      for (int k = 0; k < count; ++k) term[0][k] = std::pow(steps[k], powers[p - 1]);
      fill(term, p);
      for (int k = 0; k + p < count; ++k) {
        mix_[p][k] = term[p - 1][k + 1] / (term[p - 1][k] - term[p - 1][k + 1]);
      }
    }
  }

  void fill(Table& table, int rows = orders) const {
    for (int p = 1; p < rows; ++p) {
      const Column& below = table[p - 1];
      for (int k = 0; k + p < count_; ++k) {
        table[p][k] = below[k + 1] + mix_[p][k] * (below[k + 1] - below[k]);
      }
    }
  }

 private:
  int count_;
  Table mix_{};
};

struct Estimate {
  bool within(double fraction) const { return error <= fraction * std::abs(value); }

  double value = not_a_number, error = infinity;
  int rung = -1;
};

/// Turns one output's rises into its slope.
class Estimator {
 public:
  Estimator(const Ladder::Setup& setup, const Column& steps, int count)
      : setup_(setup),
        steps_(steps),
        count_(count),
        central_(steps, count, {2, 4}),
        bend_(steps, count, {1, 3}),
        sided_(steps, count, {1, 2}) {}

  Slope operator()(double y, const Column& up, const Column& down) {
    if (!std::isfinite(y)) return {.settled = true};
    const Resolution& resolution = setup_.resolution;
    int moving = count_;
    while (moving > 0 && up[moving - 1] == 0 && down[moving - 1] == 0) --moving;
    if (moving < count_) return plateau(up, down, moving);

    const double rounding = resolution.epsilon * std::abs(y);
    const Estimate both = central(up, down, rounding);
    if (both.within(resolution.goal)) return single(both, Slope::smooth, true);

    Estimate left = one_sided(down, -1, rounding), right = one_sided(up, 1, rounding);
    const bool split =
        std::abs(right.value - left.value) >
        distinct * (left.error + right.error) + resolution.tolerance * std::abs(both.value);
    const bool has_left = std::isfinite(left.value), has_right = std::isfinite(right.value);
    if (!split && has_left && has_right && both.rung >= 0) {
      vote(both, rounding);
      return single(both, Slope::smooth, false);
    }

    Slope slope{.kind = Slope::kink, .left = left.value, .right = right.value};
    if (!has_left || !has_right) wants_finer = true;  // the edge may only be near
    if (!has_left && !has_right) {
      slope.kind = Slope::unknown;
      return slope;
    }
    if (!has_left) left = right;
    if (!has_right) right = left;
    slope.low = std::min(left.value, right.value);
    slope.high = std::max(left.value, right.value);
    slope.error = std::max(left.error, right.error);
    slope.settled = split && slope.error <= resolution.goal * slope.size();
    if (slope.settled) return slope;
    const Estimate& rougher = left.error > right.error ? left : right;
    vote(rougher, rounding);
    // A side that is rougher than rounding explains may have the kink in it, just off the point.
    wants_finer |= rougher.error > above_rounding * above_rounding *
                                       floor(rounding, rougher.value, rougher.rung + 1);
    return slope;
  }

  bool wants_coarser = false, wants_finer = false;

 private:
  static Slope single(const Estimate& slope, Slope::Kind kind, bool settled) {
    return {kind, settled, slope.value, slope.value, slope.value, slope.value, slope.error};
  }

  /// The least error that rounding leaves in a difference over rung k.
  double floor(double rounding, double slope, int k) const {
    const double of_input = setup_.exact_steps ? 0 : setup_.resolution.epsilon * std::abs(slope);
    return (rounding + of_input) / steps_[k];
  }

  double hidden(int k) const { return setup_.resolution.hidden(setup_.magnitude, steps_[k]); }

  void vote(const Estimate& slope, double rounding) {
    wants_coarser |= slope.rung == 0;
    wants_finer |= slope.error > above_rounding * floor(rounding, slope.value, count_ - 1);
  }

  /// The entry with the least error. Any disagreement among finer rungs may be noise, which shrinks
  /// only in proportion as the step grows. And a coarse entry is believed no further than the finer
  /// ones bear it out, since a long step can pass over a whole feature.
  Estimate best(const Table& table, const Table* bend, double rounding) const {
    Estimate found;
    std::array<double, orders> noise{};
    for (int k = count_ - 2; k >= 0; --k) {
      for (int p = 0; p < orders && k + p + 1 < count_; ++p) {
        const double value = table[p][k], change = std::abs(value - table[p][k + 1]);
        if (!std::isfinite(change)) continue;
        noise[p] = std::max(noise[p], change * steps_[k]);
        // One agreement can be luck, so the finest entry only serves as a witness.
        if (k + p + 2 >= count_ || !std::isfinite(table[p][k + 2])) continue;
        double error = 2 * noise[p] / steps_[k] + 2 * floor(rounding, value, k + p);
        // A kink that is too faint to tell from noise must still fit inside the error.
        if (bend != nullptr) error += std::abs((*bend)[std::max(p, 1)][k]);
        if (found.rung >= 0) error = std::max(error, std::abs(value - found.value) - found.error);
        if (error < found.error) found = {value, error, k};
      }
    }
    return found;
  }

  Estimate central(const Column& up, const Column& down, double rounding) const {
    Table slope, bend;
    for (int k = 0; k < count_; ++k) {
      slope[0][k] = (up[k] - down[k]) / (2 * steps_[k]);
      bend[0][k] = (up[k] + down[k]) / (2 * steps_[k]);
    }
    central_.fill(slope);
    bend_.fill(bend);
    Estimate found = best(slope, &bend, rounding);
    if (found.within(sign_known) || found.rung < 0) return found;
    // Terms that cancel leave rounding errors in the pullback too.
    found.error = std::max(found.error, hidden(0));
    // Half precision has so few rungs that a whole feature can lie among the witnesses.
    for (int k = 0; k < count_ && is_half(setup_.resolution.dtype); ++k) {
      found.error = std::max(found.error, std::abs(slope[0][k]));
    }
    return found;
  }

  Estimate one_sided(const Column& rise, double side, double rounding) const {
    Table slope;
    for (int k = 0; k < count_; ++k) slope[0][k] = side * rise[k] / steps_[k];
    sided_.fill(slope);
    const Estimate found = best(slope, nullptr, 2 * rounding);
    if (found.within(size_known) || !diverges(rise, rounding)) return found;
    return {std::copysign(infinity, slope[0][count_ - 1])};
  }

  /// Whether the finest rises follow one power of the step that is below 1, as at a jump or a root.
  bool diverges(const Column& rise, double rounding) const {
    if (!(std::abs(rise[count_ - 1]) > above_rounding * rounding)) return false;
    const auto power = [&](int k) {
      return std::log(rise[k - 1] / rise[k]) / std::log(steps_[k - 1] / steps_[k]);
    };
    constexpr double highest_power = 0.9, steady = 0.05;
    const double last = power(count_ - 1);
    for (int k = count_ - 4; k < count_; ++k) {
      if (!(power(k) < highest_power && std::abs(power(k) - last) < steady)) return false;
    }
    return true;
  }

  /// An output that stands still from rung `moving` on: it is constant there, or it is rounded.
  Slope plateau(const Column& up, const Column& down, int moving) {
    const Slope flat{.error = hidden(moving)};
    if (moving == 0) return flat;
    double stair = infinity;
    bool rises = false, falls = false;
    for (int k = 0; k < moving; ++k) {
      for (const double rise : {up[k], down[k]}) {
        if (rise != 0) stair = std::min(stair, std::abs(rise));
        rises |= rise > 0;
        falls |= rise < 0;
      }
    }
    if (!rises || !falls) return flat;
    const Estimate from_afar = central(up, down, stair / 2);
    wants_coarser |= from_afar.rung == 0;
    if (!from_afar.within(size_known)) return flat;
    const double rise = std::abs(from_afar.value) * step_of(setup_.resolution.quick_rung);
    const bool is_real = stair > rise && stair > setup_.resolution.hidden(setup_.magnitude, 1);
    return single(from_afar, is_real ? Slope::stepped : Slope::smooth, false);
  }

  const Ladder::Setup& setup_;
  const Column& steps_;
  int count_;
  Extrapolation central_, bend_, sided_;
};

}  // namespace

Resolution Resolution::of(DType dtype) {
  switch (dtype) {
    case DType::bfloat16: return {dtype, 0x1p-7, 5e-2, 5e-2, 0x1p-4, 0x1p-3, 0x1p-2, 0, 1, 4};
    case DType::float16: return {dtype, 0x1p-10, 1e-2, 1e-2, 0x1p-4, 0x1p-6, 0x1p-3, 0, 2, 5};
    case DType::float32: return {dtype, 0x1p-23, 1e-4, 1e-4, 0x1p-40, 0x1p-15, 0x1p-5, 1, 3, 11};
    default: return {dtype, 0x1p-52, 1e-6, 1e-9, 0x1p-200, 0x1p-42, 0x1p-7, 4, 8, 23};
  }
}

const Ladder::Rung& Ladder::rung(int number) {
  if (const auto found = rungs_.find(number); found != rungs_.end()) return found->second;
  const auto rise = [&](double t) {
    Values y = curve_(t);
    if (y.size() != origin_.size()) y.assign(origin_.size(), not_a_number);
    for (size_t j = 0; j < y.size(); ++j) y[j] = std::isfinite(origin_[j]) ? y[j] - origin_[j] : 0;
    return y;
  };
  const double t = step_of(number);
  return rungs_[number] = {t, rise(t), rise(-t)};
}

const Slopes& Ladder::slopes() {
  for (int k = 0; k < first_rungs; ++k) rung(setup_.resolution.first_rung + k);
  if (rungs_used_ == rungs_.size()) return slopes_;
  rungs_used_ = rungs_.size();
  slopes_.resize(origin_.size());

  Column steps{}, up{}, down{};
  std::vector<const Rung*> list;
  for (const auto& entry : rungs_) {
    steps[list.size()] = entry.second.step;
    list.push_back(&entry.second);
  }
  Estimator estimate(setup_, steps, std::ssize(list));
  for (size_t j = 0; j < origin_.size(); ++j) {
    if (slopes_[j].settled) continue;
    for (size_t k = 0; k < list.size(); ++k) {
      up[k] = list[k]->up[j];
      down[k] = list[k]->down[j];
    }
    slopes_[j] = estimate(origin_[j], up, down);
  }
  wants_coarser_ = estimate.wants_coarser;
  wants_finer_ = estimate.wants_finer;
  return slopes_;
}

bool Ladder::refine(bool insist) {
  slopes();
  const auto add = [&](int from, int direction) {
    for (const int number : {from + direction, from + 2 * direction}) {
      const bool fits = step_of(number) <= setup_.reach && number <= setup_.resolution.last_rung;
      if (fits && std::ssize(rungs_) < most_rungs) rung(number);
    }
    return rungs_.size() > rungs_used_;
  };
  const int coarsest = rungs_.begin()->first, finest = rungs_.rbegin()->first;
  return (wants_coarser_ && add(coarsest, -1)) || (wants_finer_ && add(finest, 1)) ||
         (insist && add(coarsest, -1));
}

Verdict::Verdict(const Slopes& slopes, const Values& cotangent, double analytic, double tolerance)
    : analytic(analytic) {
  // The cotangent's signs are random, so many small errors add up like a random walk, which
  // three standard deviations bound.
  struct Spread {
    void add(long double term) {
      sum += std::abs(term);
      squares += term * term;
    }
    double bound() const { return std::min(sum, 3 * std::sqrt(squares)); }
    long double sum = 0, squares = 0;
  } errors, sizes;
  long double low = 0, high = 0, stairs = 0;
  bool unbounded = false, steep = false;
  for (size_t j = 0; j < slopes.size(); ++j) {
    const Slope& slope = slopes[j];
    const double u = cotangent[j];
    if (u == 0) continue;
    low += u * (u > 0 ? slope.low : slope.high);
    high += u * (u > 0 ? slope.high : slope.low);
    errors.add(u * slope.error);
    sizes.add(u * slope.size());
    if (slope.kind == Slope::stepped) stairs += u * slope.low;
    unbounded |= slope.kind == Slope::unknown;
    steep |= slope.is_steep();
  }
  const auto outside = [&](long double value) -> double {
    return std::max({low - value, value - high, 0.0L});
  };
  numeric = (low + high) / 2;
  miss = std::min(outside(analytic), outside(analytic + stairs));
  if (unbounded || (steep && std::isinf(analytic))) miss = 0;
  if (std::isnan(analytic)) miss = not_a_number;
  error = errors.bound();
  size = sizes.bound();
  allowance = error + tolerance * std::max(size, std::abs(numeric));
}

}  // namespace pullback::check
