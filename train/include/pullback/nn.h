// Layers.
#pragma once

#include <map>

#include "pullback/conv.h"
#include "pullback/correlation.h"
#include "pullback/pooling.h"
#include "pullback/random.h"

namespace pullback {

/// Tensors by name, as modules, optimisers and checkpoints exchange them.
using StateDict = std::map<std::string, Tensor>;
using NamedParameters = std::vector<std::pair<std::string, Parameter>>;

/// The parameters' values, as constants.
StateDict state_dict(const NamedParameters& parameters);
/// Needs exactly these names, with these shapes, and changes nothing unless all fit. A parameter
/// with several names needs any one of them, and those that are given must agree.
void load_state_dict(const NamedParameters& parameters, const StateDict& state);
/// Throws unless `given` has the names and shapes of `wanted`.
void check_state(const StateDict& wanted, const StateDict& given);

namespace nn {

/// Something with parameters. A subclass lists them, and its children, in `members`:
///
///   Members members() const override { return {{"scale", scale}, {"head", head}}; }
class Module {
 public:
  class Member {
   public:
    /// A parameter that has no value is left out.
    Member(std::string name, const Parameter& parameter);
    Member(const std::string& name, const Module& child);

   private:
    friend Module;
    NamedParameters parameters_;
  };
  using Members = std::vector<Member>;

  virtual ~Module() = default;
  virtual Members members() const = 0;

  /// A child's parameters are named "child.name".
  NamedParameters named_parameters() const;
  /// A parameter that is shared is listed once.
  std::vector<Parameter> parameters() const;
  StateDict state_dict() const;
  void load_state_dict(const StateDict& state) const;
  void to(Device device) const;
};

/// Weights and bias start uniform within 1 / sqrt(n_in).
struct Linear : Module {
  Linear(int64_t n_in, int64_t n_out, Random& random, bool with_bias = true);
  Tensor operator()(const Tensor& input) const;
  Members members() const override { return {{"weight", weight}, {"bias", bias}}; }

  Parameter weight, bias;
};

/// Weights and bias start uniform within 1 / sqrt(c_in * the kernel's area).
struct Conv2d : Module {
  Conv2d(int64_t c_in, int64_t c_out, Pair kernel_size, Random& random,
         const ConvOptions& options = {}, bool with_bias = true);
  Tensor operator()(const Tensor& input) const;
  Members members() const override { return {{"weight", weight}, {"bias", bias}}; }

  Parameter weight, bias;
  ConvOptions options;
};

/// For `k` neighbours in `dims` dimensions. theta and bias start uniform within 1 / (k sqrt(d_in)).
struct FlexConvolution : Module {
  FlexConvolution(int64_t d_in, int64_t d_out, int64_t k, Random& random, int64_t dims = 3);
  Tensor operator()(const Tensor& features, const Tensor& position,
                    const Tensor& neighborhood) const;
  Members members() const override { return {{"theta", theta}, {"bias", bias}}; }

  Parameter theta, bias;
};

struct CorrelationCost : Module {
  explicit CorrelationCost(const CorrelationOptions& options);
  Tensor operator()(const Tensor& a, const Tensor& b) const;
  /// A batch of -1, for unknown, is passed through.
  Shape compute_output_shape(const Shape& a, const Shape& b) const;
  Members members() const override { return {}; }

  CorrelationOptions options;
};

}  // namespace nn
}  // namespace pullback
