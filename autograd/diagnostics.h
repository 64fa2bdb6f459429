// The sweep's checks and error messages. None of them changes the value of a right gradient.
#pragma once

#include "autograd/scoped_value.h"
#include "pullback/tape.h"

namespace pullback {

/// The gradient that a sweep starts from at the output `y`. It is `given`, in the dtype of `y`, or
/// 1 if none is given and `y` is a single number.
Tensor checked_seed(const char* call, const Tensor& y, const Tensor& given);

/// Lives while a node's pullback runs, so that errors and observers can name that node.
class PullbackMonitor {
 public:
  explicit PullbackMonitor(const Node& node);

  /// Checks the gradients that the pullback gave, drops any that are not needed, and shows them to
  /// the observers. `g` and `y` are the pullback's arguments.
  void check(const Tensor& g, const Tensor& y, Needed needed, Gradients& gradients) const;

 private:
  const Node& node_;
  ScopedValue<const Node*> running_;
  int64_t host_reads_before_;
};

/// The error for a sweep through a node whose pullback an earlier `backward` has freed.
RuntimeError freed_error(const Node& node);

}  // namespace pullback
