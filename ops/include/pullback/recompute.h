// Trades time for memory, as PyTorch's activation checkpointing does.
#pragma once

#include "pullback/transforms.h"

namespace pullback {

/// `f(xs)`, recorded as one step that saves only `xs`. The backward pass runs `f` again, so all
/// that `f` captures by reference must live until then.
///
/// Parameters and other tracked tensors that `f` captures get their gradients. The second run sees
/// the parameters, buffers and `Random` numbers that the first saw, and changes none of them. If it
/// gives another result all the same, the backward pass throws.
Tensor recompute(const Function& f, Tensors xs);
template <std::convertible_to<Tensor>... Xs>
Tensor recompute(const Function& f, const Xs&... xs) {
  return recompute(f, Tensors{Tensor(xs)...});
}

/// The same for an `f` with several results, which share one second run.
std::vector<Tensor> recompute_several(const FunctionOf<std::vector<Tensor>>& f, Tensors xs);

}  // namespace pullback
