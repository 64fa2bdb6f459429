// Layers.
#pragma once

#include "pullback/conv.h"
#include "pullback/correlation.h"
#include "pullback/lookup.h"
#include "pullback/module.h"
#include "pullback/pooling.h"
#include "pullback/random.h"

namespace pullback::nn {

/// Applies its layers in turn, and names them "0", "1" and so on. A layer is a module, which is
/// copied, or a function: `Sequential(Linear(2, 8, random), relu)`. Given only another Sequential,
/// the constructor copies it. To nest that one, push it onto `layers`.
struct Sequential : Module {
  struct Layer : std::function<Tensor(const Tensor&)> {
    template <std::invocable<const Tensor&> Callable>
    Layer(Callable layer) {
      const auto held = std::make_shared<Callable>(std::move(layer));
      if constexpr (std::derived_from<Callable, Module>) module = held;
      function::operator=([held](const Tensor& input) { return (*held)(input); });
    }
    template <class Callable>
    Layer(std::reference_wrapper<Callable> layer) : Layer(layer.get()) {}
    std::shared_ptr<const Module> module;  // null for a function
  };

  template <class... Layers>
  explicit Sequential(const Layers&... layers) : layers{Layer(layers)...} {}
  Tensor operator()(const Tensor& input) const;
  Members members() const override;

  std::vector<Layer> layers;
};

/// Weights and bias start uniform within 1 / sqrt(n_in).
struct Linear : Module {
  Linear(int64_t n_in, int64_t n_out, Random& random, bool with_bias = true);
  Tensor operator()(const Tensor& input) const;
  Members members() const override { return {{"weight", weight}, {"bias", bias}}; }

  Parameter weight, bias;
};

/// Weights and bias start uniform within 1 / sqrt(c_in / groups * the kernel's area).
struct Conv2d : Module {
  Conv2d(int64_t c_in, int64_t c_out, Pair kernel_size, Random& random,
         const ConvOptions& options = {}, bool with_bias = true);
  Tensor operator()(const Tensor& input) const;
  Members members() const override { return {{"weight", weight}, {"bias", bias}}; }

  Parameter weight, bias;
  ConvOptions options;
};

/// Weights and bias start uniform within 1 / sqrt(c_in / groups * the kernel's volume).
struct Conv3d : Module {
  Conv3d(int64_t c_in, int64_t c_out, Triple kernel_size, Random& random,
         const Conv3dOptions& options = {}, bool with_bias = true);
  Tensor operator()(const Tensor& input) const;
  Members members() const override { return {{"weight", weight}, {"bias", bias}}; }

  Parameter weight, bias;
  Conv3dOptions options;
};

/// Weights and bias start uniform within 1 / sqrt(c_out / groups * the kernel's area).
struct ConvTranspose2d : Module {
  ConvTranspose2d(int64_t c_in, int64_t c_out, Pair kernel_size, Random& random,
                  const ConvTransposeOptions& options = {}, bool with_bias = true);
  Tensor operator()(const Tensor& input) const;
  Members members() const override { return {{"weight", weight}, {"bias", bias}}; }

  Parameter weight, bias;
  ConvTransposeOptions options;
};

/// `deform_conv2d` with the parameters of a Conv2d. Its padding is numbers, and not "same".
struct DeformConv2d : Module {
  DeformConv2d(int64_t c_in, int64_t c_out, Pair kernel_size, Random& random,
               const ConvOptions& options = {}, bool with_bias = true);
  Tensor operator()(const Tensor& input, const Tensor& offset, const Tensor& mask = none) const;
  Members members() const override { return {{"weight", weight}, {"bias", bias}}; }

  Parameter weight, bias;
  ConvOptions options;
};

/// The base of the norms. `weight` starts as ones and `bias` as zeros, unless they are left out.
struct Norm : Module {
  Members members() const override { return {{"weight", weight}, {"bias", bias}}; }

  Parameter weight, bias;
  double eps;

 protected:
  Norm(const char* name, const Shape& shape, double eps, bool with_weight, bool with_bias);
};

struct BatchNormLayerOptions {
  double eps = 1e-5;
  std::optional<double> momentum = 0.1;  // with none, all batches count equally
  bool affine = true, track_running_stats = true;
};
/// The base of the norms that can keep running statistics. Training updates those, and evaluation
/// uses them in place of the input's.
struct RunningNorm : Norm {
  Parameter running_mean, running_var, num_batches_tracked;
  std::optional<double> momentum;

 protected:
  RunningNorm(const char* name, int64_t num_features, const BatchNormLayerOptions& options);
  Tensor normalize_batch(const Tensor& input) const;
};

struct BatchNorm2d : RunningNorm {
  explicit BatchNorm2d(int64_t num_features, const BatchNormLayerOptions& options = {});
  Tensor operator()(const Tensor& input) const;
};

struct BatchNorm3d : RunningNorm {
  explicit BatchNorm3d(int64_t num_features, const BatchNormLayerOptions& options = {});
  Tensor operator()(const Tensor& input) const;
};

struct InstanceNormLayerOptions {
  double eps = 1e-5, momentum = 0.1;
  bool affine = false, track_running_stats = false;
};
/// For [N, C, H, W] or [C, H, W]. Its running statistics follow the mean of the samples' own.
struct InstanceNorm2d : RunningNorm {
  explicit InstanceNorm2d(int64_t num_features, const InstanceNormLayerOptions& options = {});
  Tensor operator()(const Tensor& input) const;
};

struct GroupNorm : Norm {
  GroupNorm(int64_t num_groups, int64_t num_channels, double eps = 1e-5, bool affine = true);
  Tensor operator()(const Tensor& input) const;

  int64_t num_groups;
};

struct LayerNorm : Norm {
  explicit LayerNorm(const Shape& normalized_shape, double eps = 1e-5,
                     bool elementwise_affine = true, bool with_bias = true);
  Tensor operator()(const Tensor& input) const;

  Shape normalized_shape;
};

struct ReLU : Module {
  Tensor operator()(const Tensor& input) const;
  Members members() const override { return {}; }
};

struct LeakyReLU : Module {
  explicit LeakyReLU(double negative_slope = 0.01) : negative_slope(negative_slope) {}
  Tensor operator()(const Tensor& input) const;
  Members members() const override { return {}; }

  double negative_slope;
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

}  // namespace pullback::nn
