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

/// Tells one parameter from another, whatever it is called.
const Node* identity(const Parameter& parameter) { return parameter.value().node().get(); }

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
    if (state.contains(name)) given_name.emplace(identity(parameter), name);
  }
  StateDict wanted = state_dict(parameters);
  for (const auto& [name, parameter] : parameters) {
    if (!state.contains(name) && given_name.contains(identity(parameter))) wanted.erase(name);
  }
  check_state(wanted, state);

  StateDict fitted;  // all are converted before any is assigned, in case memory runs out
  for (const auto& [name, now] : wanted) {
    fitted[name] = Tensor(state.at(name).array().to(now.device()).astype(now.dtype()));
  }
  for (const auto& [name, parameter] : parameters) {
    const std::string& first = given_name.at(identity(parameter));
    if (name != first && fitted.contains(name) && !have_same_bits(fitted[name], fitted[first])) {
      throw ValueError("'", first, "' and '", name, "' name one shared parameter, but the state ",
                       "gives them different values. Leave one of them out.");
    }
  }
  for (const auto& [name, parameter] : parameters) {
    if (const auto found = fitted.find(name); found != fitted.end())
      parameter.assign(found->second);
  }
}

void check_state(const StateDict& wanted, const StateDict& given) {
  for (const auto& [name, value] : wanted) {
    if (!given.contains(name)) throw ValueError("'", name, "' is missing from the state.");
    check_shape(text("'", name, "'").c_str(), given.at(name), value.shape(), "of the shape in use");
  }
  for (const auto& [name, value] : given) {
    if (!wanted.contains(name))
      throw ValueError("the state holds '", name, "', which has no place here.");
  }
}

namespace nn {
namespace {

Parameter drawn(const Shape& shape, double fan, Random& random) {
  return Parameter(random.uniform(shape, -1 / fan, 1 / fan));
}

double root(int64_t count) { return std::sqrt(static_cast<double>(count)); }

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
    if (seen.insert(identity(parameter)).second) distinct.push_back(parameter);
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
  weight = drawn({n_out, n_in}, root(n_in), random);
  if (with_bias) bias = drawn({n_out}, root(n_in), random);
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
  weight = drawn(Shape{c_out} + filter, root(filter.elements()), random);
  if (with_bias) bias = drawn({c_out}, root(filter.elements()), random);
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
  const double fan = static_cast<double>(k) * root(d_in);
  theta = drawn({dims, d_in, d_out}, fan, random);
  bias = drawn({d_in, d_out}, fan, random);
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
  return correlation_cost_shape(a[0] == -1 ? a.with(0, 1) : a, options).with(0, a[0]);
}

}  // namespace nn
}  // namespace pullback
