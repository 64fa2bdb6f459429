// Adds up the gradients that reach one value, which is the only arithmetic that the engine does.
#pragma once

#include "autograd/selection.h"

namespace pullback {

class GradientSum {
 public:
  void add(const Tensor& gradient);
  /// Adds the gradient of a step that selected from `node`, perhaps later and with others.
  void add(Selection::Piece piece, const Node& node);
  /// Empties the sum, and gives it in the node's dtype, or `none` if nothing was added. Halves are
  /// added in float32, since 256 + 1 is 256 in bfloat16.
  Tensor take(const Node& node);

 private:
  void scatter_pieces();

  Tensor total_;
  std::vector<Selection::Piece> pieces_;
  int64_t piece_elements_ = 0;
};

}  // namespace pullback
