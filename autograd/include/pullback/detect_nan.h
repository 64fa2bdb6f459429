// Stops at the op that first makes a NaN or inf.
#pragma once

#include <unordered_map>

#include "pullback/tape.h"

namespace pullback {

struct FloatingPointError : Error {
  using Error::Error;
};

/// While it lives, an op or a pullback on this thread throws FloatingPointError if it makes NaN
/// from values without one, or inf from finite values. It reads every result, so it is slow.
class DetectNan : public Observer {
 public:
  /// `locate` gives the current place in the user's program, such as a file and line, for errors.
  explicit DetectNan(std::function<std::string()> locate = nullptr) : locate_(std::move(locate)) {}

  void computed(std::string_view name, Tensors inputs, const Tensor& output) override;
  void pulled(const Node& node, const Tensor& cotangent, Tensors gradients) override;

 private:
  /// What is kept of an op's forward pass, for an error in its pullback.
  struct Origin {
    std::weak_ptr<Node> node;
    std::string inputs, place;
    bool had_nan;
  };

  std::function<std::string()> locate_;
  std::unordered_map<int64_t, Origin> origins_;  // by the node's sequence number
  size_t prune_at_ = 1024;                       // the size at which freed nodes are dropped
};

}  // namespace pullback
