// Shows the tape as a table, as formulas, as a Graphviz graph, or as a page that steps through it.
#pragma once

#include <filesystem>

#include "pullback/transforms.h"

namespace pullback {

/// Gives `x` with a name that views of the tape will show. It records no step.
Tensor named(const Tensor& x, std::string name);
/// The name that `named` gave, or an empty string.
std::string name_of(const Tensor& x);

/// The ops that a run computed, forward and inside its pullbacks. Formulas are written from it.
struct Trace;

/// A copy of recorded steps, oldest first. Making one changes no gradient and frees nothing.
struct Tape {
  struct Step {
    /// The op, or "input" or "parameter".
    std::string op;
    /// The name that it was given, if any.
    std::string name;
    Shape shape;
    DType dtype;
    Device device;
    /// The position of the step that computed each input, or -1 for a constant.
    std::vector<int64_t> inputs;
    /// Only `tape(f, xs)` keeps these: the step's result, the gradient with respect to that result,
    /// and for each input its value and the gradient that this step sends to it.
    Tensor value, cotangent;
    std::vector<Tensor> arguments, gradients;
    /// The name that `add_names` found for it. Views show this if `name` is empty.
    std::string variable;
    /// The public op that the step is part of, if any. These three are those of its `Node`.
    std::string call;
    std::uint32_t call_number = 0;
    int64_t sequence = 0;
  };

  /// A constant that the run used: data, or a plain number. Only `tape(f, xs)` keeps these.
  struct Constant {
    std::string name;
    Tensor value;
  };

  /// Names the steps and constants that are these tensors, unless they have a name already. For the
  /// weights of a module, pass its `named_parameters()`.
  Tape& add_names(const std::vector<std::pair<std::string, Tensor>>& tensors);
  Tape& add_names(const std::vector<std::pair<std::string, Parameter>>& parameters);

  /// Each of these replaces the middle of a long tape with a count of its ops.
  std::string table() const;
  /// Each step as a formula, and then each gradient's, as in "grad W = h.T @ grad y".
  std::string explain() const;
  std::string to_dot() const;
  /// One page, which needs no other file and no network.
  std::string to_html() const;
  void save_html(const std::filesystem::path& path) const;

  size_t size() const { return steps.size(); }
  auto begin() const { return steps.begin(); }
  auto end() const { return steps.end(); }

  std::vector<Step> steps;
  std::vector<Constant> constants;
  std::shared_ptr<const Trace> trace;  // null unless the tape is that of a run
};
inline std::string to_text(const Tape& tape) { return tape.table(); }

/// The steps and parameters that `y` depends on.
Tape tape(const Tensor& y);
/// The steps of one run of `f`, forward and backward. The cotangent defaults to ones.
Tape tape(const Function& f, Tensors xs, const Tensor& cotangent = none);

}  // namespace pullback
