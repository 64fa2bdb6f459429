// Steps that read only some elements of their input, such as slices and gathers.
//
// The gradient of such a step is zeros but for those elements. Were each to fill a whole array, a
// loop over the rows of a matrix would take quadratic time. So the sweep collects the gradients of
// their results, and scatters many of them into one array. This affects only speed.
#pragma once

#include "pullback/tape.h"

namespace pullback {

/// Which elements a step has read.
struct Selection {
  /// A step's selection, and the cotangent of its result.
  struct Piece {
    std::shared_ptr<const Selection> selection;
    Tensor cotangent;
  };

  virtual ~Selection() = default;
  /// Whether `scatter` can take another selection of the same input together with this one.
  virtual bool joins(const Selection& other) const = 0;
  /// Whether `scatter` adds each piece straight into the result. Even large pieces then gain by
  /// sharing one array.
  virtual bool adds_in_place() const { return false; }
  /// The sum of the pieces' gradients, as a recorded op. This selection is the first piece's.
  virtual Tensor scatter(std::span<const Piece> pieces) const = 0;
};

/// The pullback of such a step. The sweep recognises the step by this type.
struct SelectionPullback {
  Gradients operator()(const Tensor& g, const Tensor& /*y*/, Needed) const {
    const Selection::Piece piece{selection, g};
    return {selection->scatter({&piece, 1})};
  }

  std::shared_ptr<const Selection> selection;
};

/// `record`, for an `out` that holds the selected elements of `x`.
template <std::derived_from<Selection> Kind>
Tensor record_selection(std::string_view name, Array out, const Tensor& x, const Kind& selection) {
  Pullback pullback;
  if (detail::is_tracked(name, out, {x})) {
    pullback = SelectionPullback{std::make_shared<Kind>(selection)};
  }
  return detail::finish_step(name, std::move(out), {x}, std::move(pullback), /*keep_output=*/false);
}

}  // namespace pullback
