// The checks of TensorFlow and Paddle. Unlike gradcheck, they use one fixed step size.
#include "pullback/testing.h"

#include <numeric>

#include "autograd/host.h"

namespace pullback::testing {
namespace {

double rounded(double value, DType dtype) {
  return to_host(Array::full({}, value, DType::float64).astype(dtype))[0];
}

void check_step_size(const char* call, const char* name, double delta) {
  if (delta > 0 && std::isfinite(delta)) return;
  throw ValueError(call, ": ", name, " must be positive and finite, but is ", delta, ".");
}

Tensor require_float(const char* call, const Tensor& y) {
  if (y && is_float(y.dtype())) return y;
  throw TypeError(call, ": the function must give a float tensor, but gave ", y, ".");
}

/// f(x) with `step` added to element `i` and rounded to x's dtype. It must have the shape of `y`.
template <class F>
Values evaluate_shifted(const char* call, const F& f, const Tensor& x, size_t i, double step,
                        const Tensor& y) {
  Values values = to_host(x);
  values[i] += step;
  const Tensor result = f(watch(from_host(values.data(), x)));
  if (result.shape() != y.shape()) {
    throw ValueError(call, ": a small step changed the result from ", y, " to ", result, ".");
  }
  return to_host(result);
}

}  // namespace

Jacobians compute_gradient(const Function& f, Tensors xs, double delta) {
  const char* call = "compute_gradient";
  check_step_size(call, "delta", delta);
  const Recording on(true);
  std::vector<Tensor> arguments;
  for (const Tensor& x : xs) {
    if (!is_float(x.dtype())) {
      throw TypeError(call, ": xs[", arguments.size(), "] must be a float, but is ", x,
                      ". Let the function capture it.");
    }
    arguments.push_back(watch(x.detach()));
  }
  const Tensor y = require_float(call, f(arguments));

  Jacobians out;
  for (size_t k = 0; k < xs.size(); ++k) {
    const Tensor x = arguments[k].detach();
    const int64_t rows = y.size(), columns = x.size();
    Array theoretical = Array::empty({rows, columns}, DType::float64);
    Array differences = Array::empty({rows, columns}, DType::float64);

    Values one_hot(rows);
    for (int64_t row = 0; row < rows; ++row) {
      one_hot[row] = 1;
      const Values g = to_host(gradients(y, {arguments[k]}, from_host(one_hot.data(), y))[0]);
      std::copy(g.begin(), g.end(),
                static_cast<double*>(theoretical.mutable_data()) + row * columns);
      one_hot[row] = 0;
    }

    const auto f_of_x = [&](const Tensor& other) {
      std::vector<Tensor> changed = arguments;
      changed[k] = other;
      return f(changed);
    };
    const double step = rounded(delta, x.dtype());
    for (int64_t column = 0; column < columns; ++column) {
      const Values up = evaluate_shifted(call, f_of_x, x, column, step, y);
      const Values down = evaluate_shifted(call, f_of_x, x, column, -step, y);
      for (int64_t row = 0; row < rows; ++row) {
        static_cast<double*>(differences.mutable_data())[row * columns + column] =
            up[row] - down[row];
      }
    }
    Values numerical = to_host(differences.astype(y.dtype()));
    for (double& value : numerical) value /= 2 * step;

    out.theoretical.emplace_back(theoretical.astype(x.dtype()));
    out.numerical.push_back(from_host(numerical.data(), out.theoretical.back()));
  }
  return out;
}

void assert_allclose_by_dtype(const Tensor& a, const Tensor& b, const Tolerances& tolerances) {
  const Call call("assert_allclose_by_dtype");
  if (a.shape() != b.shape()) throw AssertionError("the shapes differ: ", a, " and ", b, ".");
  double rtol = tolerances.rtol, atol = tolerances.atol;
  const auto loosen_for = [&](DType dtype, double its_rtol, double its_atol) {
    if (a.dtype() != dtype && b.dtype() != dtype) return;
    rtol = std::max(rtol, its_rtol);
    atol = std::max(atol, its_atol);
  };
  loosen_for(DType::float32, tolerances.float_rtol, tolerances.float_atol);
  loosen_for(DType::float16, tolerances.half_rtol, tolerances.half_atol);
  loosen_for(DType::bfloat16, tolerances.bfloat16_rtol, tolerances.bfloat16_atol);

  const Values x = to_host(a), y = to_host(b);
  int64_t count = 0, first = 0;
  for (int64_t i = 0; i < a.size(); ++i) {
    const bool same = x[i] == y[i] || (std::isnan(x[i]) && std::isnan(y[i]));
    const bool near = std::isfinite(y[i]) && std::abs(x[i] - y[i]) <= atol + rtol * std::abs(y[i]);
    if (!same && !near && count++ == 0) first = i;
  }
  if (count == 0) return;
  throw AssertionError("", count, " of ", a.size(), " elements differ by more than atol ", atol,
                       " + rtol ", rtol, " * |b|. The first is at ",
                       index_text(unravel(first, a.shape())), ": ", number_text(x[first], 10),
                       " against ", number_text(y[first], 10), ".");
}

void check_grad(const std::function<Tensor(const NamedTensors&)>& f, const NamedTensors& inputs,
                const std::vector<std::string>& inputs_to_check, const CheckGradOptions& options) {
  const char* call = "check_grad";
  const double delta = options.numeric_grad_delta;
  check_step_size(call, "numeric_grad_delta", delta);
  if (inputs_to_check.empty()) throw ValueError(call, ": inputs_to_check names no input.");
  const auto is_frozen = [&](const std::string& name) {
    return std::count(options.no_grad_set.begin(), options.no_grad_set.end(), name) > 0;
  };
  for (const std::string& name : inputs_to_check) {
    if (!inputs.contains(name)) throw ValueError(call, ": there is no input named ", name, ".");
    if (is_frozen(name)) {
      throw ValueError(call, ": ", name, " is in both inputs_to_check and no_grad_set.");
    }
    if (!is_float(inputs.at(name).dtype())) {
      throw TypeError(call, ": ", name, " is ", inputs.at(name), ", which has no gradient.");
    }
  }

  const Recording on(true);
  NamedTensors arguments;
  for (const auto& [name, x] : inputs) {
    arguments[name] = is_float(x.dtype()) && !is_frozen(name) ? watch(x.detach()) : x.detach();
  }
  const Tensor y = require_float(call, f(arguments));
  if (y.size() == 0) throw ValueError(call, ": the result, ", y, ", is empty and has no mean.");
  const auto mean = [](const Values& values) {
    return std::accumulate(values.begin(), values.end(), 0.0) / values.size();
  };
  const Tensor mean_cotangent(Array::full(y.shape(), 1.0 / y.size(), y.dtype(), y.device()));

  for (const std::string& name : inputs_to_check) {
    const Tensor& x = arguments.at(name);
    const auto f_of_x = [&](const Tensor& other) {
      NamedTensors changed = arguments;
      changed[name] = other;
      return f(changed);
    };
    const Values analytic = to_host(gradients(y, {x}, mean_cotangent)[0]);
    for (size_t i = 0; i < analytic.size(); ++i) {
      const double numeric = (mean(evaluate_shifted(call, f_of_x, x, i, delta, y)) -
                              mean(evaluate_shifted(call, f_of_x, x, i, -delta, y))) /
                             delta / 2;
      constexpr double absolute_below = 1e-3;  // Paddle's threshold
      const double scale = std::abs(numeric) < absolute_below ? 1 : std::abs(numeric);
      const double error = std::abs(numeric - analytic[i]) / scale;
      if (error <= options.max_relative_error) continue;
      throw AssertionError(call, ": the gradient of ", name, " at ",
                           index_text(unravel(i, x.shape())), " is ", analytic[i],
                           ", but the numeric one is ", numeric, ". The relative error, ", error,
                           ", is over ", options.max_relative_error, ".");
    }
  }
}

}  // namespace pullback::testing
