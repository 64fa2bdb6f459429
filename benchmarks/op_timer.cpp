// Times each op inside a running program, for by_op.py. Arrays are computed as ops are called, so
// an op took the time since the one before it ended.
#include <chrono>

#include "pullback/tape.h"

using namespace pullback;

namespace {

using Clock = std::chrono::steady_clock;

struct OpTimer : Observer {
  void computed(std::string_view name, Tensors inputs, const Tensor& output) override {
    const std::chrono::duration<double> seconds = Clock::now() - last;
    const Node* step = step_being_pulled();
    is_backward |= step != nullptr;
    // Between pullbacks, the sweep adds up the gradients of values that were used twice.
    const std::string_view op = step != nullptr ? step->name : is_backward ? "(fan-in)" : name;
    log += text(seconds.count(), "\t", op, "\t", is_backward ? "backward" : "forward", "\t", name);
    for (const Tensor& input : inputs) log += input ? text(" ", input.shape()) : "";
    log += text(" -> ", output.shape(), "\n");
    last = Clock::now();
  }
  bool wants_gradients() const override { return false; }

  Clock::time_point last = Clock::now();
  bool is_backward = false;
  std::string log;
};

}  // namespace

/// Runs one step, and gives a line for each op: its seconds, its step's name, its pass and itself.
extern "C" const char* time_ops(void (*step)()) {
  static std::string log;
  OpTimer timer;
  step();
  log = timer.log;
  return log.c_str();
}
