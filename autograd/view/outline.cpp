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
    if (has_one_result) entries_.push_back({first, last, /*is_whole_call=*/true});
    for (int64_t i = first; i <= last && !has_one_result; ++i) entries_.push_back({i, i});
  }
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

std::vector<TermId> Outline::leaves(Entry entry, TermId root) const {
  std::vector<TermId> found, pending{root};
  std::set<TermId> spelled_out;
  while (!pending.empty()) {
    const TermId id = pending.back();
    pending.pop_back();
    if (id != root && !is_inside(entry, id)) {
      found.push_back(id);
    } else if (spelled_out.insert(id).second) {
      const std::vector<TermId>& operands = trace_->terms[id].operands;
      pending.insert(pending.end(), operands.rbegin(), operands.rend());
    }
  }
  return found;
}

// An op may make constants of its own, and may not record all that it was given. So the call's
// arguments say which constants count, if they are known.
std::vector<TermId> Outline::sources(Entry entry) const {
  const Trace::StepTerms& step = trace_->steps[entry.last];
  std::vector<TermId> found = leaves(entry, step.result);
  if (!entry.is_whole_call || step.call == no_term) return found;
  const auto is_constant = [&](TermId id) { return trace_->terms[id].kind == Kind::constant; };
  std::erase_if(found, is_constant);
  std::ranges::copy_if(leaves(entry, step.call), std::back_inserter(found), is_constant);
  return found;
}

Formula Outline::guess_call(Entry entry) const {
  const std::string& call = tape_.steps[entry.last].call;
  const std::vector<TermId> used = sources(entry);
  const std::string notation = operator_notation(call, used.size());
  std::set<TermId> seen;
  std::vector<Formula> arguments;
  for (const TermId id : used) {
    if (!notation.empty() || (!is_plain_number(id) && seen.insert(id).second)) {
      arguments.push_back(reference(id));
    }
  }
  return notation.empty() ? Formula::call(call, arguments) : Formula::fill(notation, arguments);
}

std::vector<Line> Outline::as_called(Entry entry) const {
  const Trace::StepTerms& terms = trace_->steps[entry.last];
  const Formula name = reference(terms.result);
  if (entry.is_whole_call && terms.call != no_term) {
    std::vector<Line> lines =
        write({entry.last, entry.last}, {{.name = name, .value = terms.call}});
    lines.back().value = terms.result;
    return lines;
  }
  // A step's own name may be that of a kernel, as box_sum is in avg_pool2d.
  const Tape::Step& step = tape_.steps[entry.last];
  const bool is_renamed = entry.is_whole_call && !step.call.empty() && step.call != step.op &&
                          trace_->terms[terms.result].notation.empty();
  if (entry.is_composite() || is_renamed) return {{name, guess_call(entry), terms.result}};
  return as_computed(entry);
}

std::vector<Line> Outline::as_computed(Entry entry) const {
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
      const Formula name = Formula::name(new_temporary(), id);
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
