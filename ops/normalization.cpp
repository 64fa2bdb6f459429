// Batch, instance, group and layer norm, which are four views of one kernel. The first derivatives
// are a second kernel, and higher ones come from the same formulas composed of ordinary ops.
// core/kernels/normalization.h has the formulas.
#include "pullback/normalization.h"

#include "core/kernels/normalization.h"
#include "ops/common/support.h"
#include "pullback/elementwise.h"
#include "pullback/reduce.h"
#include "pullback/transforms.h"

namespace pullback {
namespace {

/// All that the tape keeps of a norm besides its input and its weight.
struct Norm {
  kernel::NormView view;
  Shape weight_shape;
  double eps;
  bool fixed_statistics = false;
  Array mean, variance;  // in float64, for each group

  kernel::NormArrays arrays(const Tensor& x, const Tensor& weight) const {
    const auto data = [](Array array) { return static_cast<double*>(array.mutable_data()); };
    return {
        x.dtype(),  view,          eps, fixed_statistics, x.array().data(), data_or_null(weight),
        data(mean), data(variance)};
  }
};

/// The inputs of a norm, in the order in which they are recorded.
enum Input { of_x, of_weight, of_bias };

/// One result of `kernel::NormGrad`, from ordinary ops. `arguments` are g, x and perhaps weight.
Tensor composed_gradient(const Norm& norm, Input input, Tensors arguments) {
  const kernel::NormView& view = norm.view;
  const Shape shape{view.batch, view.groups, view.channels, view.plane};
  const Tensor g = reshape(arguments[0], shape), x = reshape(arguments[1], shape);
  if (input == of_bias) return reshape(sum(g, {0, 3}), norm.weight_shape);

  const auto saved = [&](const Array& statistic) {
    const Shape per_group{view.across_batch ? 1 : view.batch, view.groups, 1, 1};
    return Tensor(statistic.astype(x.dtype()).reshape(per_group));
  };
  const auto group_mean = [&](const Tensor& terms) {
    return mean(terms, view.across_batch ? Axes{0, 3} : Axes{2, 3}, /*keepdims=*/true);
  };
  // The saved mean is a constant. Subtracting the mean of what is left restores its derivatives.
  Tensor centred = x - saved(norm.mean);
  if (!norm.fixed_statistics) centred = centred - group_mean(centred);
  const Tensor variance =
      norm.fixed_statistics ? saved(norm.variance) : group_mean(centred * centred);
  const Tensor deviation = sqrt(variance + norm.eps), z = centred / deviation;
  if (input == of_weight) return reshape(sum(g * z, {0, 3}), norm.weight_shape);

  Tensor u = arguments.size() > 2 ? g * reshape(arguments[2], {view.groups, view.channels, 1}) : g;
  if (!norm.fixed_statistics) u = u - group_mean(u) - z * group_mean(u * z);
  return reshape(u / deviation, arguments[1].shape());
}

/// Launches `kernel::NormGrad`, and records each result that is needed.
Gradients fused_gradients(const Norm& norm, const Tensor& g, const Tensor& x, const Tensor& weight,
                          Needed needed) {
  Array results[3];
  const auto allocate = [&](Input input, bool is_wanted, const Shape& shape) -> void* {
    if (!is_wanted) return nullptr;
    results[input] = x.size() > 0 ? Array::empty(shape, x.dtype(), x.device())
                                  : Array::full(shape, 0, x.dtype(), x.device());
    return results[input].mutable_data();
  };
  const bool needs_sums = needed[of_weight] || needed[of_bias];
  void* x_grad = allocate(of_x, needed[of_x], x.shape());
  void* weight_grad = allocate(of_weight, needs_sums, norm.weight_shape);
  void* bias_grad = allocate(of_bias, needs_sums, norm.weight_shape);
  if (x.size() > 0) {
    launch(x.device(), kernel::NormGrad{norm.arrays(x, weight), g.array().data(), x_grad,
                                        weight_grad, bias_grad});
  }

  std::vector<Tensor> arguments{g, x};
  if (weight) arguments.push_back(weight);
  const char* names[] = {"norm_grad", "norm_weight_grad", "norm_bias_grad"};
  Gradients gradients(3);
  for (const Input input : {of_x, of_weight, of_bias}) {
    if (!needed[input]) continue;
    const auto composed = [=](Tensors given) { return composed_gradient(norm, input, given); };
    gradients[input] =
        record(names[input], results[input], arguments, [=](const Tensor& h, Needed) {
          return x.size() > 0 ? vjp(composed, arguments).pull(h) : Gradients(arguments.size());
        });
  }
  return gradients;
}

/// Checks what all four norms take, and launches and records `kernel::Norm`. Unless the statistics
/// are fixed or the input is empty, it leaves them in `norm`.
Tensor fused_norm(const char* name, Norm& norm, const Tensor& input, const Tensor& given_weight,
                  const Tensor& bias, const char* weight_description = "[C]") {
  check_finite("eps", norm.eps);
  if (norm.eps < 0) throw ValueError("eps must be at least 0, but is ", norm.eps, ".");
  if (given_weight) check_shape("weight", given_weight, norm.weight_shape, weight_description);
  if (bias) check_shape("bias", bias, norm.weight_shape, weight_description);
  Precision precision({input, given_weight, bias});
  // In mixed precision, a norm keeps its weights in float32 between layers that work on halves.
  if (is_half(input.dtype()) && precision.result == DType::float32)
    precision.result = input.dtype();
  const Tensor x = precision.in(input), weight = precision.in(given_weight);
  const Tensor shift = precision.in(bias);

  Array out = compute(x.shape(), x.dtype(), {&x.array()}, [&](void* data) {
    if (!norm.fixed_statistics) {
      norm.mean = Array::empty({norm.view.statistics()}, DType::float64, x.device());
      norm.variance = Array::empty({norm.view.statistics()}, DType::float64, x.device());
    }
    return kernel::Norm{norm.arrays(x, weight), data_or_null(shift), data};
  });

  const auto pullback = [norm, x, weight](const Tensor& g, Needed needed) {
    return fused_gradients(norm, g, x, weight, needed);
  };
  return precision.out(record(name, std::move(out), {x, weight, shift}, pullback));
}

/// The norm of input [N, C, ...] in which each channel of each sample is a group.
Norm by_channel(const Tensor& input, double eps) {
  if (input.rank() < 2) throw ValueError("input must be [N, C, ...], but is ", input, ".");
  const auto [batch, channels, plane] = axis_view(input.shape(), 1, 2);
  return {{batch, channels, 1, plane, /*across_batch=*/false}, {channels}, eps};
}

/// Checks the arguments of `batch_norm` that the other norms lack.
Norm across_batch(const Tensor& input, const Tensor& running_mean, const Tensor& running_var,
                  const BatchNormOptions& options) {
  Norm norm = by_channel(input, options.eps);
  norm.view.across_batch = true;
  check_finite("momentum", options.momentum);
  if (options.training && norm.view.count() == 1) {
    throw ValueError("training needs more than one value per channel, but input is ", input,
                     ". Use a larger batch, or evaluation mode.");
  }
  if (options.training && !running_mean && !running_var) return norm;

  for (const auto& [name, statistic] :
       {std::pair("running_mean", running_mean), std::pair("running_var", running_var)}) {
    if (!statistic) {
      throw ValueError(name, " is missing. Give both running statistics or, in training, neither.");
    }
    check_shape(name, statistic, norm.weight_shape, "[C]");
    if (!is_float(statistic.dtype())) {
      throw TypeError(name, " must hold floats, but is ", statistic, ". Convert it with astype.");
    }
    common_device({input, statistic});
  }
  if (!options.training) {
    norm.fixed_statistics = true;
    norm.mean = running_mean.array().astype(DType::float64);
    norm.variance = running_var.array().astype(DType::float64);
  }
  return norm;
}

}  // namespace

Tensor batch_norm(const Tensor& input, const Parameter& running_mean, const Parameter& running_var,
                  const Tensor& weight, const Tensor& bias, const BatchNormOptions& options) {
  const Call call("batch_norm");
  Norm norm = across_batch(input, running_mean, running_var, options);
  const bool updates = options.training && running_mean;
  if (updates && running_mean == running_var) {
    throw ValueError("running_mean and running_var are one tensor, but each needs its own.");
  }
  Tensor out = fused_norm("batch_norm", norm, input, weight, bias);

  if (updates && input.size() > 0) {
    // This is in float64, and `assign` rounds once.
    const auto update = [&](const Parameter& running, const Array& batch, double factor) {
      const Tensor old(running.value().array().astype(DType::float64));
      running.assign((1 - options.momentum) * old + options.momentum * factor * Tensor(batch));
    };
    const auto count = static_cast<double>(norm.view.count());
    update(running_mean, norm.mean, 1);
    update(running_var, norm.variance, count / (count - 1));
  }
  return out;
}

Tensor batch_norm(const Tensor& input, const Tensor& running_mean, const Tensor& running_var,
                  const Tensor& weight, const Tensor& bias, const BatchNormOptions& options) {
  const Call call("batch_norm");
  Norm norm = across_batch(input, running_mean, running_var, options);
  if (options.training && running_mean) {
    throw RuntimeError(
        "training gives running_mean and running_var new values, but a plain tensor never changes. "
        "Make each with Parameter::buffer, or give neither.");
  }
  return fused_norm("batch_norm", norm, input, weight, bias);
}

Tensor instance_norm(const Tensor& input, const Tensor& weight, const Tensor& bias, double eps) {
  const Call call("instance_norm");
  Norm norm = by_channel(input, eps);
  if (norm.view.plane == 1) {
    throw ValueError("input must be [N, C, ...] with more than one value per channel of a sample, ",
                     "but is ", input, ".");
  }
  return fused_norm("instance_norm", norm, input, weight, bias);
}

Tensor group_norm(const Tensor& input, int64_t num_groups, const Tensor& weight, const Tensor& bias,
                  double eps) {
  const Call call("group_norm");
  Norm norm = by_channel(input, eps);
  check_option("num_groups", num_groups, 1);
  const int64_t channels = input.shape()[1];
  if (channels % num_groups != 0) {
    throw ValueError("num_groups must divide the ", channels, " channels of input ", input,
                     ", but is ", num_groups, ".");
  }
  norm.view.groups = num_groups;
  norm.view.channels = channels / num_groups;
  return fused_norm("group_norm", norm, input, weight, bias);
}

Tensor layer_norm(const Tensor& input, const Shape& normalized_shape, const Tensor& weight,
                  const Tensor& bias, double eps) {
  const Call call("layer_norm");
  const int rank = input.rank(), first = rank - normalized_shape.rank();
  if (first < 0 || first == rank || input.shape().part(first, rank) != normalized_shape) {
    throw ValueError("normalized_shape must be the lengths of one or more last axes of input ",
                     input, ", but is ", normalized_shape, ".");
  }
  const kernel::AxisView rows = axis_view(input.shape(), first, rank);
  Norm norm{{rows.outer, 1, rows.length, 1, /*across_batch=*/false}, normalized_shape, eps};
  return fused_norm("layer_norm", norm, input, weight, bias, "of the normalized_shape");
}

}  // namespace pullback
