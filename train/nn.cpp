#include "pullback/nn.h"

#include <cmath>
#include <cstring>
#include <unordered_map>
#include <unordered_set>

#include "ops/common/window.h"
#include "pullback/matmul.h"
#include "pullback/point_cloud.h"

namespace pullback {
namespace {

/// Identifies a parameter, which may have several names, by its leaf on the tape.
const Node* leaf_of(const Parameter& parameter) { return parameter.value().node().get(); }

bool have_same_bits(const Tensor& a, const Tensor& b) {
  const Array x = a.array().to(Device()), y = b.array().to(Device());
  return std::memcmp(x.data(), y.data(), x.bytes()) == 0;
}

}  // namespace

StateDict state_dict(const NamedParameters& parameters) {
  StateDict state;
  for (const auto& [name, parameter] : parameters) {
    if (!state.emplace(name, parameter.value().detach()).second) {
      throw ValueError("state_dict: two parameters are named '", name, "'. Rename one.");
    }
  }
  return state;
}

void load_state_dict(const NamedParameters& parameters, const StateDict& state) {
  const Call call("load_state_dict");
  // A shared parameter has several names, of which the state needs only one.
  std::unordered_map<const Node*, std::string> given_name;
  for (const auto& [name, parameter] : parameters) {
    if (state.contains(name)) given_name.emplace(leaf_of(parameter), name);
  }
  StateDict wanted = state_dict(parameters);
  for (const auto& [name, parameter] : parameters) {
    if (!state.contains(name) && given_name.contains(leaf_of(parameter))) wanted.erase(name);
  }
  check_state(wanted, state);

  StateDict converted;  // all are converted before any is assigned, in case memory runs out
  for (const auto& [name, current] : wanted) {
    converted[name] = Tensor(state.at(name).array().to(current.device()).astype(current.dtype()));
  }
  for (const auto& [name, parameter] : parameters) {
    const std::string& first = given_name.at(leaf_of(parameter));
    if (name != first && converted.contains(name) &&
        !have_same_bits(converted[name], converted[first])) {
      throw ValueError("'", first, "' and '", name, "' name one shared parameter, but the state ",
                       "gives them different values. Leave one of them out.");
    }
  }
  for (const auto& [name, parameter] : parameters) {
    if (converted.contains(name)) parameter.assign(converted.at(name));
  }
}

void check_state(const StateDict& wanted, const StateDict& given) {
  for (const auto& [name, value] : wanted) {
    if (!given.contains(name)) throw ValueError("'", name, "' is missing from the state.");
    check_shape(text("'", name, "'").c_str(), given.at(name), value.shape(), "of the shape in use");
  }
  for (const auto& [name, value] : given) {
    if (!wanted.contains(name)) {
      throw ValueError("the state holds '", name, "', which has no place here.");
    }
  }
}

namespace nn {
namespace {

/// A parameter that is uniform in [-1 / divisor, 1 / divisor).
Parameter uniform_parameter(const Shape& shape, double divisor, Random& random) {
  return Parameter(random.uniform(shape, -1 / divisor, 1 / divisor));
}

double sqrt_of(int64_t fan_in) { return std::sqrt(static_cast<double>(fan_in)); }

}  // namespace

Module::Member::Member(std::string name, const Parameter& parameter) {
  if (parameter) parameters_.emplace_back(std::move(name), parameter);
}

Module::Member::Member(const std::string& name, const Module& child)
    : parameters_(child.named_parameters()) {
  for (auto& named : parameters_) named.first = text(name, ".", named.first);
}

NamedParameters Module::named_parameters() const {
  NamedParameters all;
  for (const Member& member : members()) {
    all.insert(all.end(), member.parameters_.begin(), member.parameters_.end());
  }
  return all;
}

std::vector<Parameter> Module::parameters() const {
  std::vector<Parameter> distinct;
  std::unordered_set<const Node*> seen;
  for (const auto& [name, parameter] : named_parameters()) {
    if (seen.insert(leaf_of(parameter)).second) distinct.push_back(parameter);
  }
  return distinct;
}

StateDict Module::state_dict() const { return pullback::state_dict(named_parameters()); }

void Module::load_state_dict(const StateDict& state) const {
  pullback::load_state_dict(named_parameters(), state);
}

void Module::to(Device device) const {
  for (const Parameter& parameter : parameters()) parameter.move_to(device);
}

Linear::Linear(int64_t n_in, int64_t n_out, Random& random, bool with_bias) {
  const Call call("Linear");
  check_option("n_in", n_in, 1);
  check_option("n_out", n_out, 1);
  weight = uniform_parameter({n_out, n_in}, sqrt_of(n_in), random);
  if (with_bias) bias = uniform_parameter({n_out}, sqrt_of(n_in), random);
}

Tensor Linear::operator()(const Tensor& input) const { return linear(input, weight, bias); }

Conv2d::Conv2d(int64_t c_in, int64_t c_out, Pair kernel_size, Random& random,
               const ConvOptions& options, bool with_bias)
    : options(options) {
  const Call call("Conv2d");
  check_option("c_in", c_in, 1);
  check_option("c_out", c_out, 1);
  check_pair("kernel_size", kernel_size, 1);
  check_pair("stride", options.stride, 1);
  check_pair("padding", options.padding, 0);
  check_pair("dilation", options.dilation, 1);
  const Shape filter{c_in, kernel_size.h, kernel_size.w};
  weight = uniform_parameter(Shape{c_out} + filter, sqrt_of(filter.elements()), random);
  if (with_bias) bias = uniform_parameter({c_out}, sqrt_of(filter.elements()), random);
}

Tensor Conv2d::operator()(const Tensor& input) const {
  return conv2d(input, weight, bias, options);
}

FlexConvolution::FlexConvolution(int64_t d_in, int64_t d_out, int64_t k, Random& random,
                                 int64_t dims) {
  const Call call("FlexConvolution");
  check_option("d_in", d_in, 1);
  check_option("d_out", d_out, 1);
  check_option("k", k, 1);
  check_option("dims", dims, 1);
  const double divisor = static_cast<double>(k) * sqrt_of(d_in);
  theta = uniform_parameter({dims, d_in, d_out}, divisor, random);
  bias = uniform_parameter({d_in, d_out}, divisor, random);
}

Tensor FlexConvolution::operator()(const Tensor& features, const Tensor& position,
                                   const Tensor& neighborhood) const {
  return flex_convolution(features, position, neighborhood, theta, bias);
}

CorrelationCost::CorrelationCost(const CorrelationOptions& options) : options(options) {
  const Call call("CorrelationCost");
  options.check();
}

Tensor CorrelationCost::operator()(const Tensor& a, const Tensor& b) const {
  return correlation_cost(a, b, options);
}

Shape CorrelationCost::compute_output_shape(const Shape& a, const Shape& b) const {
  const Call call("CorrelationCost.compute_output_shape");
  if (a.rank() != 4 || a != b) {
    throw ValueError("needs two equal shapes of four axes, but was given ", a, " and ", b, ".");
  }
  const Shape known = a[0] == -1 ? a.with(0, 1) : a;  // An unknown batch is passed through.
  return correlation_cost_shape(known, options).with(0, a[0]);
}

}  // namespace nn
}  // namespace pullback
