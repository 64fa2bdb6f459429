#include "pullback/optim.h"

#include <cmath>
#include <unordered_set>

#include "ops/common/support.h"
#include "pullback/creation.h"
#include "pullback/elementwise.h"

namespace pullback::optim {
namespace {

double checked(const char* name, double value, double below = INFINITY) {
  if (!(value >= 0 && value < below)) {
    throw ValueError(name, " must be at least 0 and below ", below, ", but is ", value, ".");
  }
  return value;
}

/// A constant in the dtype and on the device where the parameter is updated.
Tensor beside(const Tensor& parameter, const Tensor& x) {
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
  checked("lr", lr);
  checked("weight_decay", weight_decay);
  if (parameters_.empty()) throw ValueError("needs at least one parameter.");
  std::unordered_set<const Node*> leaves;
  for (const Parameter& parameter : parameters_) {
    if (!leaves.insert(parameter.value().node().get()).second) {
      throw ValueError("the parameter ", parameter.value(), " is listed twice.");
    }
    const Tensor value = parameter.value(), start = zeros_like(value, widened(value.dtype()));
    histories_.push_back({0, std::vector<Tensor>(average_names_.size(), start)});
  }
}

void Optimizer::step() {
  const Call call("step");
  checked("lr", lr);
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const Tensor gradient = parameters_[i].grad(), stored = parameters_[i].value();
    History& history = histories_[i];
    if (!gradient || (history.applied && history.applied.data() == gradient.array().data()))
      continue;
    History next{history.steps + 1, history.averages, gradient.array()};
    for (Tensor& average : next.averages) average = beside(stored, average);
    const Tensor value = beside(stored, stored), wide = beside(stored, gradient);
    const Tensor decayed = weight_decay_ == 0 ? wide : wide + weight_decay_ * value;
    parameters_[i].assign(value - change(decayed, next.averages, next.steps));
    history = std::move(next);
  }
  for (History& history : histories_) history.applied = {};
}

void Optimizer::zero_grad() const {
  for (const Parameter& parameter : parameters_) parameter.set_grad(none);
}

StateDict Optimizer::state_dict() const {
  StateDict state{{"lr", full({}, lr, DType::float64)}};
  for (size_t i = 0; i < histories_.size(); ++i) {
    state[text(i, ".step")] = full({}, histories_[i].steps);
    for (size_t k = 0; k < average_names_.size(); ++k) {
      state[text(i, ".", average_names_[k])] = histories_[i].averages[k];
    }
  }
  return state;
}

void Optimizer::load_state_dict(const StateDict& state) {
  const Call call("load_state_dict");
  check_state(state_dict(), state);
  std::vector<History> loaded(histories_.size());
  for (size_t i = 0; i < loaded.size(); ++i) {
    loaded[i].steps = state.at(text(i, ".step")).to_vector<int64_t>()[0];
    check_option("a step count", loaded[i].steps, 0, INT64_MAX / 2);
    for (const std::string& name : average_names_) {
      loaded[i].averages.push_back(beside(parameters_[i], state.at(text(i, ".", name))));
    }
  }
  lr = checked("lr", state.at("lr").item());
  histories_ = std::move(loaded);
}

SGD::SGD(std::vector<Parameter> parameters, const SGDOptions& options)
    : Optimizer("SGD", std::move(parameters), options.lr, options.weight_decay,
                std::vector<std::string>(options.momentum == 0 ? 0 : 1, "momentum_buffer")),
      momentum_(options.momentum) {
  const Call call("SGD");
  checked("momentum", momentum_);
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
  checked("beta1", beta1_, 1);
  checked("beta2", beta2_, 1);
  checked("eps", eps_);
}

Tensor Adam::change(const Tensor& gradient, std::span<Tensor> averages, int64_t step) const {
  Tensor &mean = averages[0], &square = averages[1];
  mean = beta1_ * mean + (1 - beta1_) * gradient;
  square = beta2_ * square + (1 - beta2_) * (gradient * gradient);
  const auto filled = [&](double beta) { return 1 - std::pow(beta, static_cast<double>(step)); };
  return lr / filled(beta1_) * mean / (sqrt(square) / std::sqrt(filled(beta2_)) + eps_);
}

}  // namespace pullback::optim
