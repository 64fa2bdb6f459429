// Reports an op or a pullback whose result is worse than its inputs, where finite < inf < NaN.
#include "pullback/detect_nan.h"

#include "autograd/host.h"

namespace pullback {
namespace {

enum class Severity { finite, inf, nan };

/// A tensor's first NaN, or else its first inf.
struct WorstElement {
  explicit WorstElement(const Tensor& x) {
    if (!x || !is_float(x.dtype())) return;
    const Values values = to_host(x);
    for (int64_t i = 0; i < x.size() && severity != Severity::nan; ++i) {
      const double value = values[i];
      if (std::isfinite(value) || (std::isinf(value) && severity == Severity::inf)) continue;
      severity = std::isnan(value) ? Severity::nan : Severity::inf;
      description = number_text(value);
      if (x.rank() > 0) description += " at index " + index_text(unravel(i, x.shape()));
      offset = i;
    }
  }

  Severity severity = Severity::finite;
  std::string description;
  int64_t offset = 0;
};

Severity worst_severity(Tensors xs) {
  Severity severity = Severity::finite;
  for (const Tensor& x : xs) severity = std::max(severity, WorstElement(x).severity);
  return severity;
}

template <class Items, class Describe>
std::string listed(const Items& items, const Describe& describe) {
  constexpr size_t max_listed = 8;
  std::string list;
  for (size_t i = 0; i < std::min(items.size(), max_listed); ++i) {
    list += text(i == 0 ? "" : ", ", describe(items[i]));
  }
  return items.size() > max_listed ? text(list, " and ", items.size() - max_listed, " more") : list;
}

std::string shapes_of(Tensors xs) {
  return listed(xs, [](const Tensor& x) { return to_text(x); });
}

std::string part_of(std::string_view name, const char* call) {
  return call == nullptr || name == call ? "" : text(", a part of ", call, ",");
}

}  // namespace

void DetectNan::computed(std::string_view name, Tensors inputs, const Tensor& output) {
  // Inside a pullback an inf may yet be masked, so only the pullback's results are checked.
  const Node* outer = step_being_pulled();
  const WorstElement worst(outer == nullptr ? output : none);
  const bool is_not_finite = worst.severity != Severity::finite;
  if (!is_not_finite && !output.node()) return;
  const std::string place = locate_ ? locate_() : "";

  if (is_not_finite && !inputs.empty() && worst.severity > worst_severity(inputs)) {
    const auto describe_input = [&](const Tensor& x) {
      if (!x || (x.size() != 1 && x.shape() != output.shape())) return to_text(x);
      return text(x, " holding ", number_text(to_host(x)[x.size() == 1 ? 0 : worst.offset]));
    };
    // Inside a public op, the error puts that op's name in front of the message.
    const char* call = Call::current();
    std::string subject = text(name, ": it");
    if (call != nullptr) subject = name == call ? "it" : text("its step ", name);
    throw FloatingPointError(subject, " made ", worst.description, " in the forward pass, from ",
                             listed(inputs, describe_input), ".", place.empty() ? "" : "\n  At ",
                             place);
  }
  if (!output.node()) return;
  if (origins_.size() >= prune_at_) {
    std::erase_if(origins_, [](const auto& entry) { return entry.second.node.expired(); });
    prune_at_ = 2 * origins_.size() + 1024;  // doubling keeps the cost per op constant
  }
  origins_[output.node()->sequence] = {output.node(), shapes_of(inputs), place,
                                       worst.severity == Severity::nan};
}

void DetectNan::pulled(const Node& node, const Tensor& cotangent, Tensors gradients) {
  for (size_t i = 0; i < gradients.size(); ++i) {
    const WorstElement worst(gradients[i]);
    if (worst.severity == Severity::finite) continue;
    if (worst.severity <= WorstElement(cotangent).severity) continue;
    const auto found = origins_.find(node.sequence);
    const bool is_known = found != origins_.end();
    if (is_known && found->second.had_nan) continue;
    const std::string inputs = is_known ? found->second.inputs : listed(node.inputs, [](auto& x) {
      return x ? describe(x->shape, x->dtype, x->device) : "a constant";
    });
    const std::string place = is_known ? found->second.place : "";
    std::string hint = place.empty() ? "" : "\n  Recorded at " + place;
    if (!is_known) hint = "\n  To see where it was recorded, detect NaN in the forward pass too.";
    throw FloatingPointError(node.name, ": its pullback", part_of(node.name, node.call), " made ",
                             worst.description, " in the backward pass, in the gradient of input ",
                             i, ". The inputs were ", inputs, ".", hint);
  }
}

}  // namespace pullback
