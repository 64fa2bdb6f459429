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

bool is_passed_on(Tensors inputs, const Tensor& output) {
  return std::ranges::any_of(
      inputs, [&](const Tensor& x) { return x && array_key(x) == array_key(output); });
}

}  // namespace

TermId Tracer::append(Term term) {
  terms_.push_back(std::move(term));
  return std::ssize(terms_) - 1;
}

TermId Tracer::add(Term term) {
  by_array_[array_key(term.value)] = std::ssize(terms_);
  if (term.kind == Term::Kind::step) steps_[term.index].result = std::ssize(terms_);
  return append(std::move(term));
}

TermId Tracer::term_of(const Tensor& x) {
  if (x.node()) {
    const int64_t sequence = x.node()->sequence;
    const Term step{.kind = Term::Kind::step, .index = sequence, .value = x.detach()};
    if (const auto found = steps_.find(sequence); found != steps_.end()) {
      // A parameter may have been given a new value since it was first seen.
      const TermId first = found->second.result;
      return array_key(terms_[first].value) == array_key(x) ? first : append(step);
    }
    if (!in_backward_pass_) return add(step);
  }
  const auto found = by_array_.find(array_key(x));
  return found != by_array_.end() ? found->second
                                  : add({.kind = Term::Kind::constant, .value = x.detach()});
}

TermId Tracer::input_term(const Tensor& x) {
  const TermId id = term_of(x);
  if (x.node() || terms_[id].kind != Term::Kind::step) return id;
  return append({.kind = Term::Kind::op, .op = "detach", .operands = {id}, .value = x});
}

TermId Tracer::copy_of(const Tensor& x) const {
  if (x.node() || by_array_.contains(array_key(x))) return no_term;
  for (TermId id = call_start_; id < std::ssize(terms_); ++id) {
    const Tensor& other = terms_[id].value;
    if (terms_[id].kind == Term::Kind::constant && other.shape() == x.shape() &&
        to_host(other) == to_host(x.array().astype(other.dtype()))) {
      return id;
    }
  }
  return no_term;
}

// A constant that an earlier call computed is data to this one, as the user sees it, unless it is a
// condition. Any other call that recorded no step leaves nothing behind, so a long loop under
// no_grad holds no memory.
void Tracer::begin_call() {
  const bool is_dropped = !call_has_step_ && !call_is_condition_;
  for (TermId id = call_start_; id < std::ssize(terms_); ++id) {
    const Term& term = terms_[id];
    const bool is_inner_constant = call_has_step_ && term.kind == Term::Kind::op;
    const auto found = by_array_.find(array_key(term.value));
    if ((is_dropped || is_inner_constant) && found != by_array_.end() && found->second == id) {
      if (is_inner_constant) saved_by_calls_.insert(*found);
      by_array_.erase(found);
    }
    const auto step =
        is_dropped && term.kind == Term::Kind::step ? steps_.find(term.index) : steps_.end();
    if (step != steps_.end() && step->second.result == id) steps_.erase(step);
  }
  if (is_dropped) terms_.resize(call_start_);
  call_number_ = Call::count();
  call_start_ = std::ssize(terms_);
  call_has_step_ = call_reads_tape_ = call_is_condition_ = false;
}

void Tracer::computed(std::string_view name, Tensors inputs, const Tensor& output) {
  op_was_added_ = false;
  if (in_backward_pass_ && step_being_pulled() == enclosing_step_) return;  // the sweep's own sums
  const bool is_new_call = Call::current() == nullptr || Call::count() != call_number_;
  if (!in_backward_pass_ && is_new_call) begin_call();

  const bool is_step = output.node() && !in_backward_pass_;
  if (!is_step && inputs.size() == 1 && is_passed_on(inputs, output)) return;  // as by `watch`
  Term term{.kind = is_step ? Term::Kind::step : Term::Kind::op,
            .index = is_step ? output.node()->sequence : -1,
            .op = std::string(name),
            .value = output.detach()};
  for (const Tensor& x : inputs) {
    if (!x) {  // Either a missing input, or one that `recompute` knows only by its node.
      const auto found = x.node() ? steps_.find(x.node()->sequence) : steps_.end();
      if (found != steps_.end()) term.operands.push_back(found->second.result);
      continue;
    }
    const TermId id = is_step ? input_term(x) : term_of(x);
    const Term& operand = terms_[id];
    const bool is_earlier_condition = operand.kind == Term::Kind::op && id < call_start_;
    call_reads_tape_ |= operand.kind == Term::Kind::step || is_earlier_condition;
    const bool is_reshape =
        operand.kind == Term::Kind::op && operand.notation.starts_with("reshape($0, ");
    const bool is_skipped =
        is_reshape && is_needless_reshape(operand, terms_[operand.operands[0]].value, name);
    term.operands.push_back(is_skipped ? operand.operands[0] : id);
  }
  term.notation = default_notation(name, term.operands.size(), output);
  call_has_step_ |= is_step;
  call_is_condition_ = call_reads_tape_ && output.dtype() == DType::boolean && is_recording();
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

void Tracer::called(const Tensor& result, const Notation& notation, Tensors arguments) {
  op_was_added_ = false;
  if (is_passed_on(arguments, result)) return;
  Term call{.kind = Term::Kind::op, .notation = notation(), .value = result.detach()};
  // NumPy hands `array @ x` on as matmul(array, x).
  const std::string function = call.notation.substr(0, call.notation.find('('));
  if (call.notation == function + "($0, $1)" && !operator_notation(function, 2).empty())
    call.notation = "";
  if (in_backward_pass_) {
    if (call.notation.empty() || step_being_pulled() == enclosing_step_) return;
    for (const Tensor& x : arguments) call.operands.push_back(term_of(x));
    add(std::move(call));
    return;
  }

  const Node* node = result.node().get();
  if (node == nullptr || node->call == nullptr || !steps_.contains(node->sequence)) return;
  if (call.notation.empty()) call.notation = operator_notation(node->call, arguments.size());
  if (call.notation.empty() || steps_[node->sequence].result < call_start_) return;
  for (const Tensor& x : arguments) {
    const TermId copy = copy_of(x);
    call.operands.push_back(copy != no_term ? copy : input_term(x));
  }
  steps_[node->sequence].call = append(std::move(call));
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
