// The observer that writes a `Trace`.
#pragma once

#include <map>
#include <unordered_map>

#include "autograd/view/names.h"
#include "autograd/view/trace.h"

namespace pullback {

/// Pullbacks run with recording off, so their ops have no nodes to link them. The tracer links them
/// by their arrays instead. Each term holds its array, so that no other can take its address.
class Tracer : Observer {
 public:
  /// Call this between the run's forward pass, which gave `y`, and its backward pass.
  void end_forward_pass(const Tensor& y);
  /// Gives the tape of that run its trace and its constants.
  void attach_to(Tape& tape);

 private:
  void computed(std::string_view name, Tensors inputs, const Tensor& output) override;
  void written(const Notation& notation, Tensors further_inputs) override;
  void called(const Tensor& result, const Notation& notation, Tensors arguments) override;
  void arrived(const Node& node, const Tensor& cotangent) override;
  void pulled(const Node& node, const Tensor& cotangent, Tensors gradients) override;

  /// `add` also makes the term the one that stands for its array, and `append` does not.
  TermId add(Term term);
  TermId append(Term term);
  /// The term that stands for x, which is a new one if x has not been seen.
  TermId term_of(const Tensor& x);
  /// The same for an input of a step, which shows if the gradient is cut off there.
  TermId input_term(const Tensor& x);
  /// The constant of the current call that has x's values, as an op's copy of a NumPy array has.
  TermId copy_of(const Tensor& x) const;
  /// Forgets the constants that the last public op computed on the way.
  void begin_call();

  std::vector<Term> terms_;
  std::map<Key, TermId> by_array_;
  /// Constants that earlier calls computed on the way, such as masks. Their pullbacks may use them.
  std::map<Key, TermId> saved_by_calls_;
  // These two go by a node's sequence number, as a step's `index` does until `attach_to`.
  std::unordered_map<int64_t, Trace::StepTerms> steps_;
  std::unordered_map<int64_t, std::vector<TermId>> cotangent_parts_;

  bool op_was_added_ = false;  // whether the last term is the op that was computed last
  bool in_backward_pass_ = false;
  TermId forward_terms_ = 0;
  /// A pullback may run a sweep of its own. Its ops count, but its steps are not this tape's.
  const Node* const enclosing_step_ = step_being_pulled();
  const Node* current_step_ = nullptr;

  std::uint32_t call_number_ = 0;
  TermId call_start_ = 0;  // the first term of the current public op
  bool call_has_step_ = false, call_reads_tape_ = false;
  bool call_is_condition_ = false;  // such as x > 0, for a tracked x
};

}  // namespace pullback
