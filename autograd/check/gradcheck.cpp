// Checks each input at each order, and gathers the report.
#include "pullback/gradcheck.h"

#include "autograd/check/diagnosis.h"

namespace pullback {
namespace {

using namespace check;

constexpr int highest_order = 8;

/// A function at a point, with names for messages.
struct Problem {
  FunctionOf<Outputs> f;
  std::vector<Tensor> inputs;
  std::vector<int> wrt;
  std::vector<std::string> input_names, output_names;
};

std::vector<int> checked_positions(Tensors inputs, const GradcheckOptions& options) {
  const Call call("gradcheck");
  if (options.order < 1 || options.order > highest_order) {
    throw ValueError("order must be from 1 to ", highest_order, ", but is ", options.order, ".");
  }
  std::vector<int> wrt = options.wrt.value_or(std::vector<int>());
  for (int i = 0; i < std::ssize(inputs) && !options.wrt; ++i) {
    if (inputs[i] && is_float(inputs[i].dtype())) wrt.push_back(i);
  }
  if (wrt.empty()) throw ValueError("there is nothing to check. Give at least one float input.");
  std::set<int> seen;
  for (const int i : wrt) {
    if (i < 0 || i >= std::ssize(inputs) || !seen.insert(i).second) {
      throw ValueError("wrt must list distinct positions among the ", inputs.size(),
                       " inputs, but holds ", i, ".");
    }
    if (!inputs[i] || !is_float(inputs[i].dtype())) {
      throw TypeError("wrt lists input ", i, ", but that is ", inputs[i],
                      " and only floats have derivatives.");
    }
  }
  return wrt;
}

/// The floats among `xs`, each in float64 or else in the dtype of its partner in `like`.
std::vector<Tensor> converted(std::vector<Tensor> xs, Tensors like = {}) {
  for (size_t i = 0; i < xs.size(); ++i) {
    if (!xs[i] || !is_float(xs[i].dtype())) continue;
    xs[i] = Tensor(xs[i].array().astype(like.empty() ? DType::float64 : like[i].dtype()));
  }
  return xs;
}

/// The pullback, as a function of the inputs and of the cotangents. Checking it checks the next
/// order.
Problem next_order(const Problem& problem, const Subject& subject) {
  Problem next{problem.f, subject.inputs, problem.wrt, problem.input_names, {}};
  const double* cotangent = subject.cotangents[0].data();
  const std::vector<int>& floats = subject.base.floats;
  for (const int k : floats) {
    const Tensor& y = subject.base.ys[k];
    next.wrt.push_back(std::ssize(next.inputs));
    next.inputs.push_back(from_host(cotangent, y));
    next.input_names.push_back("the cotangent of " + problem.output_names[k]);
    cotangent += y.size();
  }
  for (const int i : problem.wrt) {
    next.output_names.push_back("the gradient of " + problem.input_names[i]);
  }
  next.f = [f = problem.f, wrt = problem.wrt, count = problem.inputs.size(), floats](Tensors all) {
    const Outputs results = f(Tensors(all.data(), count));
    std::vector<Tensor> ys, xs;
    for (const int k : floats) ys.push_back(results.at(k));
    for (const int i : wrt) xs.push_back(all[i]);
    return gradients(ys, xs, Tensors(all.data() + count, floats.size()), true);
  };
  return next;
}

/// The first place where two results differ by more than this share.
std::optional<size_t> first_difference(const Values& a, const Values& b, double share) {
  for (size_t i = 0; i < a.size(); ++i) {
    const bool same = i < b.size() && (a[i] == b[i] || (std::isnan(a[i]) && std::isnan(b[i])) ||
                                       std::abs(a[i] - b[i]) <= share * std::abs(a[i]));
    if (!same) return i;
  }
  return {};
}

std::string output_text(const Problem& problem, const Subject& subject, size_t offset) {
  const Finding place = subject.locate(offset);
  return text(problem.output_names[place.output], " at ", index_text(place.output_index));
}

/// Says how a second run differs from the first, if it does.
std::string unrepeatable(const Problem& problem, const Subject& subject, bool with_pullback) {
  // Both may add in another order. A pullback that scatters does so the most, often in float32.
  constexpr double reordered_sum = 0x1p-50, reordered_pullback = 4e-6;
  const std::string advice = "\n  Fix its random seed, and keep no state between calls.";
  const Subject::Run run = subject.run(subject.inputs);
  if (const auto at = first_difference(subject.base.y, run.y, reordered_sum)) {
    return text("the function is not repeatable: the same inputs gave two values for ",
                output_text(problem, subject, *at), ".", advice);
  }
  const Values& u = subject.cotangents[0];
  for (const int input : with_pullback ? problem.wrt : std::vector<int>()) {
    if (first_difference(subject.pull(u, input), subject.pull(run, u, input), reordered_pullback)) {
      return text("the pullback is not repeatable: the same cotangent gave two gradients of ",
                  problem.input_names[input], ".", advice);
    }
  }
  return "";
}

/// Says where the function makes NaN of numbers, if it does.
std::string undefined(const Problem& problem, const Subject& subject) {
  const auto found = std::ranges::find_if(subject.base.y, [](double y) { return std::isnan(y); });
  const auto is_finite = [](const Tensor& x) { return !x || count_finite(to_host(x)) == x.size(); };
  if (found == subject.base.y.end() || !std::ranges::all_of(problem.inputs, is_finite)) return "";
  return text(output_text(problem, subject, found - subject.base.y.begin()),
              " is NaN, so there is no derivative to check.\n  Choose inputs inside the function's "
              "domain. detect_nan finds the op that makes the NaN.");
}

/// The elements where the gradient for the narrow `xs` is far from that for the same numbers in
/// float64, if all together they are off by more than `share`. NaN and inf always are.
std::vector<Finding> departures(const Subject& subject, const std::vector<Tensor>& xs, int input,
                                double share) {
  const Values& u = subject.cotangents[0];
  const auto narrow = subject.try_run(xs), wide = subject.try_run(converted(xs));
  if (!narrow || !wide) return {};
  const Values found = subject.pull(*narrow, u, input);
  const Values right = to_host(from_host(subject.pull(*wide, u, input).data(), xs[input]));
  // Where terms cancel, the gradient keeps their rounding, which is some hundred float32 epsilons.
  const double rounding = 1e-5 * subject.magnitude / Point(xs[input]).typical;
  std::vector<Finding> far_off;
  double excess = 0;
  for (size_t i = 0; i < found.size(); ++i) {
    if (!std::isfinite(right[i])) continue;
    const double beyond = std::abs(found[i] - right[i]) - share * std::abs(right[i]) - rounding;
    excess += beyond;
    if (beyond <= 0) continue;
    far_off.push_back({input, unravel(i, xs[input].shape()), 0, {}, 1, found[i], right[i]});
  }
  return excess <= 0 ? std::vector<Finding>() : far_off;
}

class Checker {
 public:
  Checker(Problem problem, std::uint64_t seed) : problem_(std::move(problem)), dice_(seed) {}

  Report run(int orders) {
    std::string trouble;
    for (order_ = 1; order_ <= orders && trouble.empty(); ++order_) {
      const Subject subject = widest_subject();
      const size_t outputs = subject.base.ys.size();
      for (size_t k = 0; k < outputs && order_ == 1; ++k) {
        problem_.output_names.push_back(outputs == 1 ? "the output" : text("output ", k));
      }
      trouble = examine(subject);
      if (trouble.empty() && order_ == 1) trouble = examine_given_dtypes(subject);
      if (trouble.empty() && order_ < orders) problem_ = next_order(problem_, subject);
    }
    report_.ok = trouble.empty();
    report_.message = "gradcheck: " + (report_.ok ? summary(orders) : trouble);
    return report_;
  }

 private:
  /// Tries float64 first. A function that refuses it is checked in the dtypes that came.
  Subject widest_subject() {
    try {
      return {problem_.f, converted(problem_.inputs), problem_.wrt, dice_, report_.evaluations};
    } catch (const std::exception&) {
      // If float64 was not the cause, the same error comes again.
      return {problem_.f, problem_.inputs, problem_.wrt, dice_, report_.evaluations};
    }
  }

  /// What is wrong at this order, if anything.
  std::string examine(const Subject& subject) {
    std::string trouble = unrepeatable(problem_, subject, false);
    report_.repeatable = trouble.empty();
    if (trouble.empty() && order_ == 1) trouble = undefined(problem_, subject);
    if (!trouble.empty()) return trouble;

    for (const int input : problem_.wrt) {
      const std::string found = examine_input(subject, input);
      trouble += trouble.empty() || found.empty() ? found : "\nAlso, " + found;
    }
    std::string drift = trouble.empty() ? "" : unrepeatable(problem_, subject, true);
    report_.repeatable = drift.empty();
    if (!drift.empty()) return drift;
    if (trouble.empty() && report_.unchecked > 0 && !measured_) {
      return "nothing was checked: every slope is lost in rounding, or is that of a result that is "
             "not finite.\n  Try a wider dtype, or a point where the inputs matter more.";
    }
    if (trouble.empty() || order_ == 1) return trouble;
    return text("derivatives are right only to order ", order_ - 1, ". At order ", order_, ", ",
                trouble);
  }

  /// Between the two sides of a kink there is room for a wrong gradient, and at a tie there is too
  /// little for a right one. So in both cases a point nearby has the last word.
  std::string examine_input(const Subject& subject, int input) {
    const Examiner here(subject, input, dice_, true);
    if (here.resolution.epsilon > coarsest_.epsilon) coarsest_ = here.resolution;
    add(here.kinks, report_.kinks);
    measured_ |= here.measured;

    const bool is_open = here.faults.empty() ? !here.kinks.empty() : here.faults_may_be_ties();
    int64_t unchecked = is_open ? std::ssize(here.x.values) : here.unchecked;
    bool cleared = false;
    for (const double side : {1, -1}) {
      if (!is_open || (cleared && here.is_large())) break;
      const auto xs =
          subject.nudged([&](int, int64_t) { return side * here.resolution.nudge * dice_.size(); });
      const auto run = subject.try_run(xs);
      if (!run || count_finite(run->y) < count_finite(subject.base.y)) continue;
      const Subject nearby(problem_.f, xs, problem_.wrt, dice_, report_.evaluations);
      const Examiner there(nearby, input, dice_, false);
      if (!there.faults.empty() && !here.faults.empty()) return failure(here);
      if (!there.faults.empty()) return "just off a kink, " + failure(there);
      unchecked = std::min(unchecked, there.unchecked);
      measured_ |= there.measured;
      cleared = true;
    }
    report_.unchecked += unchecked;
    if (!cleared && !here.faults.empty()) return failure(here);
    for (const Fault& tie : here.faults) add({tie.finding}, report_.kinks);
    const bool is_unchecked = unchecked > 0 && unchecked == std::ssize(here.x.values);
    if (!is_unchecked || here.stepped || cleared || order_ > 1) return "";
    return text("nothing was checked for input ", input,
                ": it is not finite, or the function raised an ",
                "error or gave NaN at every step from it.\n  Let it take the points nearby.");
  }

  std::string failure(const Examiner& examiner) {
    for (const Fault& fault : examiner.faults) add({fault.finding}, report_.failures);
    if (report_.culprit.empty()) report_.culprit = examiner.blame.step;
    return explain(examiner, problem_.input_names[examiner.input], problem_.output_names);
  }

  /// Compares the pullback in the dtypes that came with that in float64, which has passed.
  std::string examine_given_dtypes(const Subject& subject) {
    for (const int input : problem_.wrt) {
      const DType dtype = problem_.inputs[input].dtype();
      if (dtype == subject.inputs[input].dtype()) continue;
      // Rounding can move a value across a kink. So finite gradients are compared off the point,
      // where float32 seldom does that, and not at all in half precision.
      constexpr double only_not_finite = 1e30, a_hundredth = 1e-2;
      std::vector<Finding> found = departures(subject, problem_.inputs, input, only_not_finite);
      if (found.empty() && dtype == DType::float32) {
        const auto moved =
            subject.nudged([&](int, int64_t) { return coarsest_.nudge * dice_.size(); });
        found = departures(subject, converted(moved, problem_.inputs), input, a_hundredth);
      }
      if (found.empty()) continue;
      add(found, report_.failures);
      return text("the gradient of ", problem_.input_names[input],
                  " is right in float64, but wrong in ", dtype, " at ",
                  counted(std::ssize(found), "element"), ".\n  At index ",
                  index_text(found[0].index), " it is ", number_text(found[0].analytic), ", not ",
                  number_text(found[0].numeric), ". Look for a value that overflows or cancels.");
    }
    return "";
  }

  void add(const std::vector<Finding>& findings, std::vector<Finding>& list) const {
    for (const Finding& finding : findings) list.emplace_back(finding).order = order_;
  }

  std::string summary(int orders) const {
    if (!measured_) return "there is no float input or output element, so nothing to check.";
    std::string lines =
        text(report_.unchecked == 0 ? "passed" : "found no error", " to order ", orders, " in ",
             coarsest_.dtype, ", with ", counted(report_.evaluations, "evaluation"), ".");
    if (!report_.kinks.empty()) {
      const Finding& kink = report_.kinks[0];
      lines += text("\n  Found ", counted(std::ssize(report_.kinks), "kink"), ". Input ",
                    kink.input, " at index ", index_text(kink.index),
                    kink.order > 1 ? text(", order ", kink.order) : "", ": left ",
                    number_text(kink.left), ", right ", number_text(kink.right), ", analytic ",
                    number_text(kink.analytic), ".");
    }
    if (report_.unchecked > 0) {
      lines += text("\n  It could not check ", counted(report_.unchecked, "element"),
                    ", where rounding or the edge of the domain would hide an error.");
    }
    return lines;
  }

  Problem problem_;
  Dice dice_;
  Report report_;
  int order_ = 1;
  Resolution coarsest_ = Resolution::of(DType::float64);
  bool measured_ = false;  // whether any slope stood out of rounding
};

}  // namespace

Report gradcheck(const FunctionOf<Outputs>& f, Tensors inputs, const GradcheckOptions& options) {
  Problem problem{f, {}, checked_positions(inputs, options), {}, {}};
  for (const Tensor& x : inputs) {
    problem.input_names.push_back(text("input ", problem.inputs.size()));
    problem.inputs.push_back(x.detach());
  }
  Report report = Checker(std::move(problem), options.seed).run(options.order);
  if (!report.ok && options.raise_exception) throw GradcheckError(std::move(report));
  return report;
}

}  // namespace pullback
