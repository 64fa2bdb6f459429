// What an outline calls each value.
#include <tuple>

#include "autograd/view/outline.h"

namespace pullback {
namespace {

/// Hands out names. The second to ask for "h" gets "h_2", unless something is really called that.
class UniqueNames {
 public:
  void reserve(const std::string& name) { reserved_.insert(name); }

  std::string claim(const std::string& name) {
    int64_t& uses = uses_[name];
    std::string label = name;
    while (++uses > 1 && reserved_.contains(label = text(name, "_", uses))) continue;
    reserved_.insert(label);
    return label;
  }
  /// The same for a name that the user did not choose, which gives way to one that they did.
  std::string make_up(const std::string& name) {
    if (reserved_.contains(name)) uses_.try_emplace(name, 1);
    return claim(name);
  }

  const std::set<std::string>& all() const { return reserved_; }

 private:
  std::set<std::string> reserved_;
  std::map<std::string, int64_t> uses_;
};

size_t hash_of_values(const Tensor& x) {
  const Values values = to_host(x);
  return std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(double)});
}

/// A name such as "a+b" needs brackets beside an operator.
Precedence precedence_of_name(std::string_view name, Precedence otherwise) {
  return name.find_first_of("+-*/@%") == std::string_view::npos ? otherwise
                                                                : Precedence::comparison;
}

/// With as few digits as give the same number in its dtype. One such as 1/3 is rounded.
Formula literal(const Tensor& x) {
  constexpr int usual_digits = 6, max_digits = 9;
  const double value = to_host(x)[0];
  for (int digits = usual_digits; digits <= max_digits; ++digits) {
    const double read = std::strtod(number_text(value, digits).c_str(), nullptr);
    const Array rounded = Array::from_host(&read, {}, DType::float64).astype(x.dtype());
    if (to_host(rounded)[0] == value) return Formula::number(value, digits);
  }
  return Formula::number(value, usual_digits);
}

}  // namespace

// Names that were given are claimed first, and then the others in the order of the tape.
void Outline::choose_labels(const Excerpt& excerpt) {
  UniqueNames names;
  labels_.resize(tape_.size());
  for (const Tape::Step& step : tape_) names.reserve(step.name.empty() ? step.variable : step.name);
  for (const Tape::Constant& constant : tape_.constants) names.reserve(constant.name);
  for (size_t i = 0; i < tape_.size(); ++i) {
    if (!tape_.steps[i].name.empty()) labels_[i] = names.claim(tape_.steps[i].name);
  }

  // Each use of a NumPy array makes a new copy of it, and all those share one label.
  std::map<std::tuple<std::string, std::string, size_t>, std::string> copies;
  const auto label_data = [&](TermId id) {
    const Term& term = trace_->terms[id];
    if (term.kind != Term::Kind::constant || !term.value || is_plain_number(id) || is_data(id))
      return;
    const std::string& name = tape_.constants[term.index].name;
    std::string& label = copies[{name, to_text(term.value), hash_of_values(term.value)}];
    if (name.empty() || label.empty())
      label = name.empty() ? names.make_up("data") : names.claim(name);
    data_labels_[term.index] = label;
  };
  auto entry = entries_.begin();
  for (int64_t i = 0; i < std::ssize(labels_); ++i) {
    if (entry != entries_.end() && entry->first == i) {
      if (!excerpt.is_gap(i)) std::ranges::for_each(sources(*entry), label_data);
      ++entry;
    }
    const Tape::Step& step = tape_.steps[i];
    if (!labels_[i].empty()) continue;
    const bool is_result = i + 1 == std::ssize(labels_) && !step.inputs.empty();
    labels_[i] = step.variable.empty() ? names.make_up(is_result ? "result" : text("t", i))
                                       : names.claim(step.variable);
  }
  taken_labels_ = names.all();
}

bool Outline::is_plain_number(TermId id) const {
  const Term& term = trace_->terms[id];
  return term.kind == Term::Kind::constant && term.value && term.value.rank() == 0 &&
         tape_.constants.at(term.index).name.empty();
}

bool Outline::is_data(TermId id) const {
  const Term& term = trace_->terms[id];
  return term.kind == Term::Kind::constant && data_labels_.contains(term.index);
}

Formula Outline::reference(TermId id) const {
  const Term& term = trace_->terms[id];
  // A cotangent gets brackets in "(grad y).T", but not in "grad y * x" or "-grad y".
  if (term.kind == Term::Kind::cotangent) {
    const std::string& name = label(term.index);
    return Formula::name("grad " + name, id, precedence_of_name(name, Precedence::power));
  }
  if (term.kind == Term::Kind::constant && !term.value) return Formula::name("constant", no_term);
  if (is_plain_number(id)) return literal(term.value);

  std::string name = term.kind == Term::Kind::step ? label(term.index)
                     : is_data(id)                 ? data_labels_.at(term.index)
                                                   : tape_.constants[term.index].name;
  if (name.empty()) name = "array";  // It was made inside an op or a pullback.
  return Formula::name(name, id, precedence_of_name(name, Precedence::atom));
}

}  // namespace pullback
