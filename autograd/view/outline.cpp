#include "autograd/view/outline.h"

#include <utility>

namespace pullback {
namespace {

/// A part of a formula gets a line of its own if it is longer than this, in characters. The limit
/// is lower for a part that would be written more than once.
constexpr size_t max_inline_length = 44, max_repeated_length = 16;
/// A pullback that loops can run any number of ops. Only the last this many are written.
constexpr size_t max_written_ops = 200;

using Kind = Term::Kind;

bool have_equal_values(const Tensor& a, const Tensor& b) {
  return a.shape() == b.shape() && to_host(a) == to_host(b);
}

Formula spell_out(const Term& term, const std::vector<Formula>& operands) {
  if (term.kind == Kind::cotangent)
    return operands.empty() ? Formula::number(0) : Formula::sum(operands);
  if (term.notation.empty()) return Formula::call(term.op, operands);
  return Formula::fill(term.notation, operands);
}

}  // namespace

Outline::Outline(const Tape& tape, const Excerpt& excerpt) : tape_(tape), trace_(trace_of(tape)) {
  find_entries(excerpt);
  choose_labels(excerpt);
}

// The steps of a call become one entry unless it has several results, as `split` has.
void Outline::find_entries(const Excerpt& excerpt) {
  const std::vector<Tape::Step>& steps = tape_.steps;
  std::vector<int64_t> last_user(steps.size(), -1);
  for (int64_t i = 0; i < std::ssize(steps); ++i) {
    for (const int64_t input : steps[i].inputs) {
      if (input >= 0) last_user[input] = i;
    }
  }
  const auto continues_call = [&](int64_t i) {
    return i < std::ssize(steps) && !excerpt.is_gap(i - 1) && !excerpt.is_gap(i) &&
           !steps[i].call.empty() && steps[i].call == steps[i - 1].call &&
           steps[i].call_number == steps[i - 1].call_number && !steps[i - 1].inputs.empty();
  };
  for (const int64_t first : excerpt.positions()) {
    if (!entries_.empty() && first <= entries_.back().last) continue;
    int64_t last = first;
    while (continues_call(last + 1)) ++last;
    const bool has_one_result = std::all_of(&last_user[first], &last_user[last],
                                            [&](int64_t user) { return user <= last; });
    if (has_one_result) entries_.push_back({first, last});
    for (int64_t i = first; i <= last && !has_one_result; ++i) entries_.push_back({i, i});
  }
}

// Names that were given come first, then those of variables. Later uses of a name get a number.
void Outline::choose_labels(const Excerpt& excerpt) {
  const auto unique = [&](std::string label, int64_t number) {
    while (!taken_labels_.insert(label).second) label += text("_", number);
    return label;
  };
  labels_.resize(tape_.size());
  for (const auto field : {&Tape::Step::name, &Tape::Step::variable}) {
    for (size_t i = 0; i < tape_.size(); ++i) {
      const std::string& name = tape_.steps[i].*field;
      if (labels_[i].empty() && !name.empty()) labels_[i] = unique(name, static_cast<int64_t>(i));
    }
  }

  std::vector<TermId> used;
  for (const Entry entry : entries_) {
    if (excerpt.is_gap(entry.first)) continue;
    for (const TermId source : sources(entry)) used.push_back(source);
  }
  for (const TermId id : used) {
    const int64_t index = trace_->terms[id].index;
    if (!is_data(id) || data_labels_.contains(index)) continue;
    // Each use of a NumPy array makes a new copy of it, and all those share one label.
    const Tape::Constant& data = tape_.constants[index];
    const auto twin = std::find_if(data_labels_.begin(), data_labels_.end(), [&](const auto& seen) {
      const Tape::Constant& other = tape_.constants[seen.first];
      return !data.name.empty() && other.name == data.name &&
             have_equal_values(other.value, data.value);
    });
    const std::string label =
        twin != data_labels_.end()
            ? twin->second
            : unique(data.name.empty() ? "data" : data.name, std::ssize(data_labels_) + 1);
    data_labels_[index] = label;
  }

  for (int64_t i = 0; i < std::ssize(labels_); ++i) {
    const bool is_result = i + 1 == std::ssize(labels_) && !tape_.steps[i].inputs.empty();
    if (labels_[i].empty()) labels_[i] = unique(is_result ? "result" : text("t", i), i);
  }
}

bool Outline::is_data(TermId id) const {
  const Term& term = trace_->terms[id];
  return term.kind == Kind::constant && term.value &&
         (term.value.rank() > 0 || !tape_.constants.at(term.index).name.empty());
}

Formula Outline::reference(TermId id) const {
  const Term& term = trace_->terms[id];
  if (term.kind == Kind::step) return Formula::name(label(term.index), id);
  // This precedence brackets it in "(grad y).T", but not in "grad y * x" or "-grad y".
  if (term.kind == Kind::cotangent) {
    return Formula::name("grad " + label(term.index), id, Precedence::power);
  }
  if (!term.value) return Formula::name("constant", no_term);
  if (!is_data(id)) return Formula::number(to_host(term.value)[0]);
  if (const auto found = data_labels_.find(term.index); found != data_labels_.end()) {
    return Formula::name(found->second, id);
  }
  const std::string& name = tape_.constants[term.index].name;  // Only a pullback uses this one.
  return Formula::name(name.empty() ? "array" : name, id);
}

std::span<const TermId> Outline::contributions(int64_t step) const {
  const TermId cotangent = trace_->steps[step].cotangent;
  if (cotangent == no_term) return {};
  return trace_->terms[cotangent].operands;
}

bool Outline::is_inside(Entry entry, TermId id) const {
  const Term& term = trace_->terms[id];
  return term.kind == Kind::op || (term.kind != Kind::constant && entry.hides(term.index));
}

std::vector<TermId> Outline::sources(Entry entry) const {
  const TermId result = trace_->steps[entry.last].result;
  std::vector<TermId> found, pending{result};
  std::set<TermId> spelled_out;
  while (!pending.empty()) {
    const TermId id = pending.back();
    pending.pop_back();
    if (id != result && !is_inside(entry, id)) {
      found.push_back(id);
    } else if (spelled_out.insert(id).second) {
      const std::vector<TermId>& operands = trace_->terms[id].operands;
      pending.insert(pending.end(), operands.rbegin(), operands.rend());
    }
  }
  return found;
}

Formula Outline::heading(Entry entry) const {
  const std::string& call = tape_.steps[entry.last].call;
  const std::vector<TermId> used = sources(entry);
  // A subscript's own name would not say what it selects.
  if (!entry.is_composite() || (call == "index" && tape_.trace)) {
    const std::vector<Line> lines = forward(entry);
    if (lines.size() == 1 || !entry.is_composite()) return lines.back().formula;
  }
  const std::string notation = operator_notation(call, used.size());
  std::set<TermId> seen;
  std::vector<Formula> arguments;
  for (const TermId id : used) {
    // The numbers inside an op that is not an operator are its own constants and options.
    const Term& term = trace_->terms[id];
    const bool is_number = term.kind == Kind::constant && term.value && !is_data(id);
    if (!notation.empty() || (!is_number && seen.insert(id).second))
      arguments.push_back(reference(id));
  }
  return notation.empty() ? Formula::call(call, arguments) : Formula::fill(notation, arguments);
}

std::vector<Line> Outline::forward(Entry entry) const {
  const TermId result = trace_->steps[entry.last].result;
  return write(entry, {{.name = reference(result), .value = result}});
}

std::vector<Line> Outline::backward(Entry entry) const {
  std::vector<Line> results;
  for (int64_t step = entry.last; step >= entry.first; --step) {
    const std::vector<int64_t>& inputs = tape_.steps[step].inputs;
    const std::vector<TermId>& gradients = trace_->steps[step].gradients;
    for (size_t k = 0; k < std::min(inputs.size(), gradients.size()); ++k) {
      if (gradients[k] == no_term || entry.hides(inputs[k])) continue;
      results.push_back({.name = Formula::name("grad " + label(inputs[k]), no_term),
                         .value = gradients[k],
                         .target = inputs[k]});
    }
  }
  return write(entry, std::move(results));
}

std::vector<Line> Outline::write(Entry entry, std::vector<Line> results) const {
  // How often each term that is spelled out is written. Operands come first in this order.
  std::map<TermId, int> uses;
  for (const Line& result : results) {
    if (result.target < 0 || is_inside(entry, result.value)) uses.emplace(result.value, 0);
  }
  const size_t max_terms = uses.size() + max_written_ops;
  for (auto at = uses.end(); at != uses.begin();) {
    const Term& term = trace_->terms[(--at)->first];
    for (size_t k = 0; k < term.operands.size(); ++k) {
      const TermId operand = term.operands[k];
      if (!is_inside(entry, operand) || (uses.size() >= max_terms && !uses.contains(operand)))
        continue;
      const std::string place = text("$", k);
      uses[operand] += term.notation.find(place) == term.notation.rfind(place) ? 1 : 2;
    }
  }

  std::vector<Line> lines;
  std::map<TermId, Formula> written;
  const auto formula_of = [&](TermId id) {
    if (const auto found = written.find(id); found != written.end()) return found->second;
    return is_inside(entry, id) ? Formula::name("...", id) : reference(id);
  };
  auto new_temporary = [this, number = 0]() mutable {
    while (taken_labels_.contains(text("u", ++number))) continue;
    return text("u", number);
  };
  for (const auto& [id, count] : uses) {
    const Term& term = trace_->terms[id];
    std::vector<Formula> operands;
    operands.reserve(term.operands.size());
    for (const TermId operand : term.operands) operands.push_back(formula_of(operand));
    Formula formula = spell_out(term, operands);
    const size_t limit = count > 1 ? max_repeated_length : max_inline_length;
    const bool is_just_a_name = formula.pieces.size() == 1;
    if (count > 0 && formula.str().size() > limit && !is_just_a_name) {
      const Formula name =
          term.kind == Kind::op ? Formula::name(new_temporary(), id) : reference(id);
      lines.push_back({name, std::exchange(formula, name), id});
    }
    written[id] = std::move(formula);
  }
  for (Line& result : results) {
    result.formula = formula_of(result.value);
    lines.push_back(std::move(result));
  }
  return lines;
}

}  // namespace pullback
