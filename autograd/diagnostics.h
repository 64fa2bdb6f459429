// The sweep's checks and error messages. None of them changes the value of a right gradient.
#pragma once

#include "autograd/thread_safety.h"

namespace pullback {

/// The gradient that a sweep starts from at the output `y`. It is `given`, in the dtype of `y`, or
/// 1 if none is given and `y` is a single number.
Tensor checked_seed(const char* call, const Tensor& y, const Tensor& given);

/// Runs a node's pullback on the gradient `g` of its output, checks the result, and shows it to the
/// observers. Gradients that are not needed come back as `none`.
Gradients run_checked(const std::shared_ptr<Node>& node, const SavedPullback& saved,
                      const Tensor& g, Needed needed);

/// The error for a sweep through a node whose pullback an earlier `backward` has freed.
RuntimeError freed_error(const Node& node);

}  // namespace pullback
