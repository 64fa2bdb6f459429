// Adds up the gradients that reach one value, which is the only arithmetic that the engine does.
#pragma once

#include "autograd/selection.h"

namespace pullback {

/// The gradient of one value, as the sum of a term from each of its uses. It plays the part of
/// micrograd's `grad += ...`. The additions are recorded, so the sum can be differentiated.
class GradientSum {
 public:
  void add(const Tensor& gradient);
  /// Adds the term from a slice or gather of `node`. It may wait, to be scattered with others.
  void add(Selection::Piece piece, const Node& node);
  /// Empties the sum, and gives it in the node's dtype, or `none` if nothing was added. 16-bit
  /// floats are added in float32, since 256 + 1 is 256 in bfloat16.
  Tensor take(const Node& node);

 private:
  void scatter_pieces();

  Tensor total_;
  std::vector<Selection::Piece> pieces_;  // the terms that are waiting
  int64_t piece_elements_ = 0;            // their total size
};

/// The gradient of a node that the outputs do not depend on.
inline Tensor zero_gradient(const Node& node) {
  return Tensor(Array::full(node.shape, 0, node.dtype, node.device));
}

/// A node whose gradient a sweep was asked for, with that gradient.
struct TargetGradient {
  std::shared_ptr<Node> node;
  Tensor gradient;
};

}  // namespace pullback
