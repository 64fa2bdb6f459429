#include "autograd/view/tracer.h"

#include "autograd/host.h"

namespace pullback {
namespace {

/// The notation of an op whose options, if it has any, can be read from its result.
std::string default_notation(std::string_view op, size_t operands, const Tensor& result) {
  if (operands == 1 && (op == "reshape" || op == "broadcast_to")) {
    return text(op, "($0, ", index_text(result.shape()), ")");
  }
  if (operands == 1 && op == "astype") return text("astype($0, ", result.dtype(), ")");
  return operator_notation(op, operands);
}

/// Whether the reshape `inner` makes no difference to the op `outer` that takes its result.
bool is_needless_reshape(const Term& inner, const Tensor& original, std::string_view outer) {
  if (outer == "reshape") return true;
  // Broadcasting puts axes of length 1 in front by itself.
  const Shape& shape = inner.value.shape();
  return outer == "broadcast_to" && shape.rank() >= original.rank() &&
         shape.part(shape.rank() - original.rank(), shape.rank()) == original.shape();
}

}  // namespace

TermId Tracer::add(Term term) {
  const TermId id = std::ssize(terms_);
  by_array_[array_key(term.value)] = id;
  if (term.kind == Term::Kind::step) steps_[term.index].result = id;
  terms_.push_back(std::move(term));
  return id;
}

TermId Tracer::term_of(const Tensor& x) {
  if (x.node()) {
    const int64_t sequence = x.node()->sequence;
    if (const auto found = steps_.find(sequence); found != steps_.end())
      return found->second.result;
    if (!in_backward_pass_) {
      return add({.kind = Term::Kind::step, .index = sequence, .value = x.detach()});
    }
  }
  const auto found = by_array_.find(array_key(x));
  return found != by_array_.end() ? found->second
                                  : add({.kind = Term::Kind::constant, .value = x.detach()});
}

// A constant that an earlier call computed is data to this one, as the user sees it. A call that
// recorded no step leaves nothing behind, so a long loop under no_grad holds no memory.
void Tracer::begin_call() {
  for (TermId id = call_start_; id < std::ssize(terms_); ++id) {
    if (call_has_step_ && terms_[id].kind != Term::Kind::op) continue;
    const auto found = by_array_.find(array_key(terms_[id].value));
    if (found != by_array_.end() && found->second == id) by_array_.erase(found);
    if (call_has_step_) {
      saved_by_calls_[array_key(terms_[id].value)] = id;
    } else if (terms_[id].kind == Term::Kind::step) {
      steps_.erase(terms_[id].index);
    }
  }
  if (!call_has_step_) terms_.resize(call_start_);
  call_number_ = Call::count();
  call_start_ = std::ssize(terms_);
  call_has_step_ = false;
}

void Tracer::computed(std::string_view name, Tensors inputs, const Tensor& output) {
  op_was_added_ = false;
  if (in_backward_pass_ && step_being_pulled() == enclosing_step_) return;  // the sweep's own sums
  const bool is_new_call = Call::current() == nullptr || Call::count() != call_number_;
  if (!in_backward_pass_ && is_new_call) begin_call();

  const bool is_step = output.node() && !in_backward_pass_;
  if (!is_step && inputs.size() == 1 && inputs[0] && array_key(inputs[0]) == array_key(output)) {
    return;  // The op passed its input on, as `watch` does.
  }
  Term term{.kind = is_step ? Term::Kind::step : Term::Kind::op,
            .index = is_step ? output.node()->sequence : -1,
            .op = std::string(name),
            .value = output.detach()};
  for (const Tensor& x : inputs) {
    if (!x) continue;  // such as a missing bias
    TermId operand = term_of(x);
    const Term& found = terms_[operand];
    if (is_step && !x.node() && found.kind == Term::Kind::step) {
      terms_.push_back({.kind = Term::Kind::op, .op = "detach", .operands = {operand}, .value = x});
      operand = std::ssize(terms_) - 1;
    } else if (found.kind == Term::Kind::op && found.op == "reshape" &&
               found.operands.size() == 1 &&
               is_needless_reshape(found, terms_[found.operands[0]].value, name)) {
      operand = found.operands[0];
    }
    term.operands.push_back(operand);
  }
  term.notation = default_notation(name, term.operands.size(), output);
  call_has_step_ |= is_step;
  add(std::move(term));
  op_was_added_ = true;
}

void Tracer::written(const Notation& notation, Tensors further_inputs) {
  if (!op_was_added_) return;
  // The op is added again, so that it comes after any new constants among its operands.
  Term op = std::move(terms_.back());
  terms_.pop_back();
  for (const Tensor& x : further_inputs) op.operands.push_back(term_of(x));
  op.notation = notation();
  add(std::move(op));
}

void Tracer::end_forward_pass(const Tensor& y) {
  begin_call();
  if (y.node()) term_of(y);  // `f` may have returned a parameter as it is.
  by_array_.merge(saved_by_calls_);
  in_backward_pass_ = true;
  forward_terms_ = std::ssize(terms_);
}

void Tracer::arrived(const Node& node, const Tensor& cotangent) {
  if (!in_backward_pass_ || step_being_pulled() != enclosing_step_) return;
  const auto step = steps_.find(node.sequence);
  current_step_ = step == steps_.end() ? nullptr : &node;
  if (current_step_ == nullptr) return;

  // Several terms may share an array. Inside this pullback, it means the one that the step used.
  const TermId result = step->second.result;
  by_array_[array_key(terms_[result].value)] = result;
  for (const TermId operand : terms_[result].operands) {
    by_array_[array_key(terms_[operand].value)] = operand;
  }
  step->second.cotangent = add({.kind = Term::Kind::cotangent,
                                .index = node.sequence,
                                .operands = std::move(cotangent_parts_[node.sequence]),
                                .value = cotangent.detach()});
}

void Tracer::pulled(const Node& node, const Tensor&, Tensors gradients) {
  if (&node != current_step_) return;
  std::vector<TermId> terms(gradients.size(), no_term);
  for (size_t i = 0; i < terms.size(); ++i) {
    if (!gradients[i]) continue;
    terms[i] = term_of(gradients[i]);
    cotangent_parts_[node.inputs[i]->sequence].push_back(terms[i]);
  }
  steps_[node.sequence].gradients = std::move(terms);
}

void Tracer::attach_to(Tape& tape) {
  const auto trace = std::make_shared<Trace>();
  std::unordered_map<int64_t, int64_t> positions;
  for (const Tape::Step& step : tape) {
    Trace::StepTerms& seen = steps_[step.sequence];
    // Observers see one thread. If another computed a step, the tape goes without formulas.
    if (seen.result == no_term || (!step.inputs.empty() && terms_[seen.result].op.empty())) return;
    positions[step.sequence] = std::ssize(trace->steps);
    trace->steps.push_back(std::move(seen));
  }
  for (Term& term : terms_) {
    if (term.kind == Term::Kind::op) {
      const bool is_idle = term.op == "detach" && term.operands.size() == 1 &&
                           terms_[term.operands[0]].kind == Term::Kind::constant;
      if (is_idle) term.notation = "$0";
      continue;
    }
    if (const auto found = positions.find(term.index); found != positions.end()) {
      term.index = found->second;
      if (term.kind == Term::Kind::step && tape.steps[term.index].inputs.empty())
        term.operands = {};
      continue;
    }
    // A tracked value through which no gradient flows is not on the tape. It counts as a constant.
    term = {.kind = Term::Kind::constant, .index = std::ssize(tape.constants), .value = term.value};
    tape.constants.push_back({name_of(term.value), term.value});
  }
  trace->terms = std::move(terms_);
  trace->forward_terms = forward_terms_;
  tape.trace = trace;
}

}  // namespace pullback
