// What one run computed, op by op, as a graph of terms. It holds the ops inside the pullbacks as
// well as the recorded steps, so a gradient's formula can be read from it.
#pragma once

#include "pullback/viewer.h"

namespace pullback {

/// A position in `Trace::terms`. A term's operands come before it.
using TermId = int64_t;
inline constexpr TermId no_term = -1;

struct Term {
  enum class Kind {
    op,         // the result of an op that is not a step: a constant, or part of a pullback
    step,       // the result of a step
    cotangent,  // the gradient of a step's result. Its operands are the parts that add up to it.
    constant    // a value that no op was seen to compute
  };

  Kind kind;
  /// A position in `Tape::steps` or, for a constant, in `Tape::constants`. An op has none.
  int64_t index = -1;
  std::string op;
  /// How the op is written, as for `written_as`. If this is empty, it is written as a call.
  std::string notation;
  std::vector<TermId> operands;
  Tensor value;
};

struct Trace {
  struct StepTerms {
    TermId result = no_term, cotangent = no_term;
    TermId call =
        no_term;  // the call that gave this result, as the user wrote it, if that is known
    std::vector<TermId> gradients;  // what the pullback gave each input
  };

  /// Whether the term belongs to the backward pass.
  bool is_gradient(TermId id) const {
    return terms[id].kind == Term::Kind::cotangent ||
           (terms[id].kind == Term::Kind::op && id >= forward_terms);
  }

  std::vector<Term> terms;
  TermId forward_terms = INT64_MAX;  // how many of them the forward pass made
  std::vector<StepTerms> steps;      // one for each step of the tape
};

/// The trace of the run that made the tape. Without one, it has the steps' results and no more.
std::shared_ptr<const Trace> trace_of(const Tape& tape);

/// Python's operator for the op, such as "$0 + $1", or an empty string if there is none.
std::string operator_notation(std::string_view op, size_t operands);

}  // namespace pullback
