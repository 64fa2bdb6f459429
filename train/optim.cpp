#include "pullback/optim.h"

#include <cmath>
#include <unordered_set>

#include "ops/common/support.h"
#include "pullback/creation.h"
#include "pullback/elementwise.h"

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
  std::unordered_set<const Node*> leaves;
  for (const Parameter& parameter : parameters_) {
    if (!leaves.insert(parameter.value().node().get()).second) {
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
    if (!gradient) continue;
    if (state.applied_gradient && state.applied_gradient.data() == gradient.array().data())
      continue;

    // The state is replaced last, so that it is unchanged if an op runs out of memory.
    ParameterState next{state.steps + 1, state.averages, gradient.array()};
    for (Tensor& average : next.averages) average = for_update(parameter, average);
    const Tensor value = for_update(parameter, parameter), g = for_update(parameter, gradient);
    const Tensor decayed = weight_decay_ == 0 ? g : g + weight_decay_ * value;
    parameters_[i].assign(value - change(decayed, next.averages, next.steps));
    state = std::move(next);
  }
  for (ParameterState& state : states_) state.applied_gradient = {};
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

Tensor SGD::change(const Tensor& gradient, std::span<Tensor> averages, int64_t) const {
  if (averages.empty()) return lr * gradient;
  averages[0] = momentum_ * averages[0] + gradient;
  return lr * averages[0];
}

Adam::Adam(std::vector<Parameter> parameters, const AdamOptions& options)
    : Optimizer("Adam", std::move(parameters), options.lr, options.weight_decay,
                {"exp_avg", "exp_avg_sq"}),
      beta1_(options.beta1),
      beta2_(options.beta2),
      eps_(options.eps) {
  const Call call("Adam");
  checked_hyperparameter("beta1", beta1_, 1);
  checked_hyperparameter("beta2", beta2_, 1);
  checked_hyperparameter("eps", eps_);
}

Tensor Adam::change(const Tensor& gradient, std::span<Tensor> averages, int64_t step) const {
  Tensor &mean = averages[0], &mean_square = averages[1];
  mean = beta1_ * mean + (1 - beta1_) * gradient;
  mean_square = beta2_ * mean_square + (1 - beta2_) * (gradient * gradient);
  const auto bias_correction = [&](double beta) {
    return 1 - std::pow(beta, static_cast<double>(step));
  };
  return lr / bias_correction(beta1_) * mean /
         (sqrt(mean_square) / std::sqrt(bias_correction(beta2_)) + eps_);
}

}  // namespace pullback::optim
