#include "pullback/optim.h"

#include <cmath>
#include <typeinfo>
#include <unordered_set>

#include "core/kernels/optimizers.h"
#include "ops/common/support.h"
#include "pullback/creation.h"
#include "pullback/elementwise.h"
#include "pullback/movement.h"
#include "pullback/reduce.h"

namespace pullback::optim {
namespace {

/// `value`, after checking that it is in [0, below).
double checked_hyperparameter(const char* name, double value, double below = INFINITY) {
  if (!(value >= 0 && value < below)) {
    throw ValueError(name, " must be at least 0 and below ", below, ", but is ", value, ".");
  }
  return value;
}

/// x as a constant on the parameter's device, in the dtype that its update is computed in.
Tensor for_update(const Tensor& parameter, const Tensor& x) {
  return astype(to(x.detach(), parameter.device()), widened(parameter.dtype()));
}

AdamOptions checked_options(const char* name, const AdamOptions& options) {
  const Call call(name);
  checked_hyperparameter("beta1", options.beta1, 1);
  checked_hyperparameter("beta2", options.beta2, 1);
  checked_hyperparameter("eps", options.eps);
  return options;
}

Array empty_like(const Tensor& x) { return Array::empty(x.shape(), x.dtype(), x.device()); }

/// Replaces the velocity, if there is one, and returns the next value.
Tensor sgd_step(const Tensor& value, const Tensor& gradient, std::span<Tensor> averages,
                const SGDOptions& options) {
  Array next = empty_like(value), velocity = averages.empty() ? Array() : empty_like(value);
  const kernel::SgdStep k{.dtype = value.dtype(),
                          .size = value.size(),
                          .lr = options.lr,
                          .momentum = options.momentum,
                          .weight_decay = options.weight_decay,
                          .value = value.array().data(),
                          .gradient = gradient.array().data(),
                          .velocity = velocity ? averages[0].array().data() : nullptr,
                          .next_value = next.mutable_data(),
                          .next_velocity = velocity ? velocity.mutable_data() : nullptr};
  if (k.size > 0) launch(value.device(), k);
  if (velocity) averages[0] = Tensor(velocity);
  return constant("sgd_step", next, {value, gradient});
}

/// The numbers of Adam's kernel for update number `step`, without weight decay.
kernel::AdamStep adam_numbers(const AdamOptions& options, double lr, int64_t step) {
  const auto bias_correction = [&](double beta) {
    return 1 - std::pow(beta, static_cast<double>(step));
  };
  return {.beta1 = options.beta1,
          .beta2 = options.beta2,
          .eps = options.eps,
          .shrink = 1,
          .step_size = lr / bias_correction(options.beta1),
          .root_scale = 1 / std::sqrt(bias_correction(options.beta2))};
}

/// Replaces both averages, and returns the next value. The arrays of `k` are filled in here.
Tensor adam_step(const Tensor& value, const Tensor& gradient, std::span<Tensor> averages,
                 kernel::AdamStep k) {
  Array next = empty_like(value), mean = empty_like(value), square = empty_like(value);
  k.dtype = value.dtype();
  k.size = value.size();
  k.value = value.array().data();
  k.gradient = gradient.array().data();
  k.mean = averages[0].array().data();
  k.square = averages[1].array().data();
  k.next_value = next.mutable_data();
  k.next_mean = mean.mutable_data();
  k.next_square = square.mutable_data();
  if (k.size > 0) launch(value.device(), k);
  averages[0] = Tensor(mean);
  averages[1] = Tensor(square);
  return constant("adam_step", next, {value, gradient});
}

}  // namespace

Optimizer::Optimizer(const char* name, std::vector<Parameter> parameters, double lr,
                     double weight_decay, std::vector<std::string> average_names)
    : lr(lr),
      parameters_(std::move(parameters)),
      weight_decay_(weight_decay),
      average_names_(std::move(average_names)) {
  const Call call(name);
  checked_hyperparameter("lr", lr);
  checked_hyperparameter("weight_decay", weight_decay);
  if (parameters_.empty()) throw ValueError("needs at least one parameter.");
  std::unordered_set<const void*> seen;
  for (const Parameter& parameter : parameters_) {
    if (parameter.is_buffer()) {
      throw ValueError("", parameter.value(),
                       " is a buffer, which is never trained. Leave it out.");
    }
    if (!seen.insert(parameter.id()).second) {
      throw ValueError("the parameter ", parameter.value(), " is listed twice.");
    }
    const Tensor value = parameter.value(), start = zeros_like(value, widened(value.dtype()));
    states_.push_back({0, std::vector<Tensor>(average_names_.size(), start)});
  }
}

void Optimizer::step() {
  const Call call("step");
  checked_hyperparameter("lr", lr);
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const Tensor gradient = parameters_[i].grad(), parameter = parameters_[i].value();
    ParameterState& state = states_[i];
    if (!gradient || !parameter.requires_grad()) continue;
    if (state.applied_gradient && state.applied_gradient.data() == gradient.array().data())
      continue;

    // The state is replaced last, so that it is unchanged if an op runs out of memory.
    ParameterState next{state.steps + 1, state.averages, gradient.array()};
    for (Tensor& average : next.averages) average = for_update(parameter, average);
    const Tensor value = for_update(parameter, parameter), g = for_update(parameter, gradient);
    parameters_[i].assign(next_value(value, g, weight_decay_, next.averages, next.steps));
    state = std::move(next);
  }
  for (ParameterState& state : states_) state.applied_gradient = {};
}

Tensor Optimizer::next_value(const Tensor& value, const Tensor& gradient, double weight_decay,
                             std::span<Tensor> averages, int64_t step) const {
  const Tensor decayed = weight_decay == 0 ? gradient : gradient + weight_decay * value;
  return value - change(decayed, averages, step);
}

void Optimizer::zero_grad() const {
  for (const Parameter& parameter : parameters_) parameter.set_grad(none);
}

StateDict Optimizer::state_dict() const {
  StateDict state{{"lr", full({}, lr, DType::float64)}};
  for (size_t i = 0; i < states_.size(); ++i) {
    state[text(i, ".step")] = full({}, states_[i].steps);
    for (size_t k = 0; k < average_names_.size(); ++k) {
      state[text(i, ".", average_names_[k])] = states_[i].averages[k];
    }
  }
  return state;
}

void Optimizer::load_state_dict(const StateDict& state) {
  const Call call("load_state_dict");
  check_state(state_dict(), state);
  std::vector<ParameterState> loaded(states_.size());
  for (size_t i = 0; i < loaded.size(); ++i) {
    loaded[i].steps = state.at(text(i, ".step")).to_vector<int64_t>()[0];
    constexpr int64_t max_steps = INT64_MAX / 2;  // leaves room to go on counting
    check_option("a step count", loaded[i].steps, 0, max_steps);
    for (const std::string& name : average_names_) {
      loaded[i].averages.push_back(for_update(parameters_[i], state.at(text(i, ".", name))));
    }
  }
  lr = checked_hyperparameter("lr", state.at("lr").item());
  states_ = std::move(loaded);
}

SGD::SGD(std::vector<Parameter> parameters, const SGDOptions& options)
    : Optimizer("SGD", std::move(parameters), options.lr, options.weight_decay,
                std::vector<std::string>(options.momentum == 0 ? 0 : 1, "momentum_buffer")),
      momentum_(options.momentum) {
  const Call call("SGD");
  checked_hyperparameter("momentum", momentum_);
}

// A subclass of SGD or Adam may override `change`, so only those classes themselves go straight to
// their kernels. Their own `change` is the step that the kernel takes from a value of zero.

Tensor SGD::change(const Tensor& gradient, std::span<Tensor> averages, int64_t) const {
  return -sgd_step(zeros_like(gradient), gradient, averages, {lr, momentum_});
}

Tensor SGD::next_value(const Tensor& value, const Tensor& gradient, double weight_decay,
                       std::span<Tensor> averages, int64_t step) const {
  if (typeid(*this) != typeid(SGD)) {
    return Optimizer::next_value(value, gradient, weight_decay, averages, step);
  }
  return sgd_step(value, gradient, averages, {lr, momentum_, weight_decay});
}

Adam::Adam(std::vector<Parameter> parameters, const AdamOptions& options)
    : Optimizer("Adam", std::move(parameters), options.lr, options.weight_decay,
                {"exp_avg", "exp_avg_sq"}),
      options_(checked_options("Adam", options)) {}

Tensor Adam::change(const Tensor& gradient, std::span<Tensor> averages, int64_t step) const {
  return -adam_step(zeros_like(gradient), gradient, averages, adam_numbers(options_, lr, step));
}

Tensor Adam::next_value(const Tensor& value, const Tensor& gradient, double weight_decay,
                        std::span<Tensor> averages, int64_t step) const {
  if (typeid(*this) != typeid(Adam)) {
    return Optimizer::next_value(value, gradient, weight_decay, averages, step);
  }
  kernel::AdamStep numbers = adam_numbers(options_, lr, step);
  numbers.weight_decay = weight_decay;
  return adam_step(value, gradient, averages, numbers);
}

AdamW::AdamW(std::vector<Parameter> parameters, const AdamWOptions& options)
    : Optimizer("AdamW", std::move(parameters), options.lr, options.weight_decay,
                {"exp_avg", "exp_avg_sq"}),
      options_(checked_options("AdamW", {options.lr, options.beta1, options.beta2, options.eps})) {}

Tensor AdamW::change(const Tensor& gradient, std::span<Tensor> averages, int64_t step) const {
  return -next_value(zeros_like(gradient), gradient, 0, averages, step);
}

Tensor AdamW::next_value(const Tensor& value, const Tensor& gradient, double weight_decay,
                         std::span<Tensor> averages, int64_t step) const {
  kernel::AdamStep numbers = adam_numbers(options_, lr, step);
  numbers.shrink = 1 - lr * weight_decay;
  return adam_step(value, gradient, averages, numbers);
}

Tensor clip_grad_norm(const std::vector<Parameter>& parameters, double max_norm) {
  const Call call("clip_grad_norm");
  if (!(max_norm >= 0)) throw ValueError("max_norm must be at least 0, but is ", max_norm, ".");
  std::vector<Parameter> clipped;
  std::unordered_set<const void*> seen;
  for (const Parameter& parameter : parameters) {
    if (parameter.grad() && seen.insert(parameter.id()).second) clipped.push_back(parameter);
  }
  if (clipped.empty()) return zeros({});

  // The norm stays on the device, so that a GPU is not waited for.
  const Device device = clipped[0].value().device();
  std::vector<Tensor> norms;
  norms.reserve(clipped.size());
  for (const Parameter& parameter : clipped)
    norms.push_back(to(vector_norm(for_update(parameter, parameter.grad())), device));
  Tensor norm = vector_norm(stack(norms));
  if (std::isinf(max_norm)) return norm;
  constexpr double eps = 1e-6;  // as in PyTorch, against a norm of 0
  const Tensor scale = minimum(max_norm / (norm + eps), 1);
  for (const Parameter& parameter : clipped) {
    parameter.set_grad(for_update(parameter, parameter.grad()) * for_update(parameter, scale));
  }
  return norm;
}

}  // namespace pullback::optim
