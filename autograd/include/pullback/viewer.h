// Shows the tape as a table, a Graphviz graph, or a web page that steps through it.
#pragma once

#include <filesystem>

#include "pullback/transforms.h"

namespace pullback {

/// Gives `x` with a name that views of the tape will show. It records no step.
Tensor named(const Tensor& x, std::string name);
/// The name that `named` gave, or an empty string.
std::string name_of(const Tensor& x);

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
  };

  /// Each of these replaces the middle of a long tape with a count of its ops.
  std::string table() const;
  std::string to_dot() const;
  /// One page, which needs no other file and no network.
  std::string to_html() const;
  void save_html(const std::filesystem::path& path) const;

  size_t size() const { return steps.size(); }
  auto begin() const { return steps.begin(); }
  auto end() const { return steps.end(); }

  std::vector<Step> steps;
};
inline std::string to_text(const Tape& tape) { return tape.table(); }

/// The steps and parameters that `y` depends on.
Tape tape(const Tensor& y);
/// The steps of one run of `f`, forward and backward. The cotangent defaults to ones.
Tape tape(const Function& f, Tensors xs, const Tensor& cotangent = none);

}  // namespace pullback
