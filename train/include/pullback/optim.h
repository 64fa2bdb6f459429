// Optimisers, with PyTorch's update rules. Half parameters keep float32 state.
#pragma once

#include "pullback/nn.h"

namespace pullback::optim {

class Optimizer {
 public:
  virtual ~Optimizer() = default;

  /// Updates each parameter that has a gradient and is not frozen. If memory runs out on the way,
  /// calling it again updates only those that it had not reached.
  void step();
  void zero_grad() const;
  /// "lr", and for parameter i "i.step" and its running averages, such as "i.exp_avg".
  StateDict state_dict() const;
  /// Changes nothing unless all of it fits.
  void load_state_dict(const StateDict& state);

  double lr;

 protected:
  Optimizer(const char* name, std::vector<Parameter> parameters, double lr, double weight_decay,
            std::vector<std::string> average_names);

  /// Updates the running `averages`, which start as zeros, and returns what to subtract from the
  /// parameter. `step` counts that parameter's updates from 1.
  virtual Tensor change(const Tensor& gradient, std::span<Tensor> averages, int64_t step) const = 0;
  /// The parameter's next value: `value - change(gradient + weight_decay * value, ...)`. The
  /// optimisers below override it with one kernel.
  virtual Tensor next_value(const Tensor& value, const Tensor& gradient, double weight_decay,
                            std::span<Tensor> averages, int64_t step) const;

 private:
  struct ParameterState {
    int64_t steps = 0;
    std::vector<Tensor> averages;
    Array applied_gradient = {};  // set until `step` finishes, so that a retry skips the parameter
  };
  std::vector<Parameter> parameters_;
  double weight_decay_;
  std::vector<std::string> average_names_;
  std::vector<ParameterState> states_;
};

struct SGDOptions {
  double lr, momentum = 0, weight_decay = 0;
};
class SGD : public Optimizer {
 public:
  SGD(std::vector<Parameter> parameters, const SGDOptions& options);

 private:
  Tensor change(const Tensor& gradient, std::span<Tensor> averages, int64_t step) const override;
  Tensor next_value(const Tensor& value, const Tensor& gradient, double weight_decay,
                    std::span<Tensor> averages, int64_t step) const override;
  double momentum_;
};

struct AdamOptions {
  double lr = 1e-3, beta1 = 0.9, beta2 = 0.999, eps = 1e-8, weight_decay = 0;
};
class Adam : public Optimizer {
 public:
  explicit Adam(std::vector<Parameter> parameters, const AdamOptions& options = {});

 private:
  Tensor change(const Tensor& gradient, std::span<Tensor> averages, int64_t step) const override;
  Tensor next_value(const Tensor& value, const Tensor& gradient, double weight_decay,
                    std::span<Tensor> averages, int64_t step) const override;
  AdamOptions options_;
};

struct AdamWOptions {
  double lr = 1e-3, beta1 = 0.9, beta2 = 0.999, eps = 1e-8, weight_decay = 0.01;
};
/// Adam whose weight decay multiplies the parameter by 1 - lr * weight_decay, instead of being
/// added to the gradient.
class AdamW final : public Optimizer {
 public:
  explicit AdamW(std::vector<Parameter> parameters, const AdamWOptions& options = {});

 private:
  Tensor change(const Tensor& gradient, std::span<Tensor> averages, int64_t step) const override;
  Tensor next_value(const Tensor& value, const Tensor& gradient, double weight_decay,
                    std::span<Tensor> averages, int64_t step) const override;
  AdamOptions options_;
};

/// Returns the 2-norm of all the gradients taken as one vector, and multiplies each of them by
/// min(1, max_norm / (that norm + 1e-6)). A parameter without a gradient is left out.
Tensor clip_grad_norm(const std::vector<Parameter>& parameters, double max_norm);

}  // namespace pullback::optim
