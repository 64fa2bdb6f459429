// Binds the gradient checkers, which pullback/_checking.py and pullback/testing.py wrap.
#include "bindings/define.h"
#include "pullback/testing.h"

namespace pullback::python {
namespace {

/// The checker takes a std::exception from f to mean that a step has left f's domain, and carries
/// on. Ctrl-C and MemoryError must stop it instead, so they travel in this wrapper.
struct Interruption {
  std::exception_ptr error;
};

/// Reads one tensor or a sequence of them. In a sequence, None and integers are passed over.
Outputs read_outputs(const char* call, py::handle result) {
  const bool is_sequence = is_list_or_tuple(result);
  Outputs ys;
  for (const py::handle y : read_list({is_sequence ? result : py::make_tuple(result)})) {
    const TensorObject* tensor = as_tensor_object(y);
    const bool is_ignored = is_sequence && (y.is_none() || PyLong_Check(y.ptr()));
    if (tensor == nullptr && !is_ignored) {
      throw TypeError(call, ": the function must give tensors, but a result is ",
                      describe_object(y),
                      ". Compute it with pullback's ops, or wrap it in custom_op.");
    }
    ys.push_back(tensor == nullptr ? none : tensor->current());
  }
  return ys;
}

Tensor read_output(const char* call, py::handle result) {
  const Outputs ys = read_outputs(call, result);
  if (ys.size() == 1) return ys[0];
  throw TypeError(call, ": the function must give one tensor, but gave ", ys.size(), ".");
}

/// One tuple per finding, with the fields of Python's Finding class in their order.
py::list describe_findings(const std::vector<Finding>& findings) {
  py::list all;
  for (const Finding& f : findings) {
    all.append(py::make_tuple(f.input, f.index, f.analytic, f.numeric, f.error, f.left, f.right,
                              f.output, f.output_index, f.order));
  }
  return all;
}

int clamp_to_int(int64_t number) { return std::clamp<int64_t>(number, INT32_MIN, INT32_MAX); }

py::tuple run_gradcheck(py::handle f, const std::vector<std::optional<Tensor>>& inputs,
                        int64_t order, const std::optional<std::vector<int64_t>>& wrt,
                        int64_t seed) {
  std::vector<Tensor> xs;
  xs.reserve(inputs.size());
  for (const auto& x : inputs) xs.push_back(x.value_or(none));
  GradcheckOptions options{.order = clamp_to_int(order),
                           .wrt = {},
                           .seed = static_cast<std::uint64_t>(seed),
                           .raise_exception = false};
  if (wrt) {
    options.wrt.emplace(wrt->size());
    std::transform(wrt->begin(), wrt->end(), options.wrt->begin(), clamp_to_int);
  }
  const auto function = [f](Tensors arguments) {
    try {
      return read_outputs("gradcheck", f(*to_tuple(arguments)));
    } catch (const py::error_already_set& error) {
      if (error.matches(PyExc_Exception) && !error.matches(PyExc_MemoryError)) throw;
      throw Interruption{std::current_exception()};
    }
  };
  try {
    const Report report = gradcheck(function, xs, options);
    return py::make_tuple(report.ok, describe_findings(report.failures),
                          describe_findings(report.kinks), report.repeatable, report.culprit,
                          report.evaluations, report.message, report.unchecked);
  } catch (const Interruption& interruption) {
    std::rethrow_exception(interruption.error);
  }
}

py::tuple compute_gradient(py::handle f, const std::vector<Tensor>& xs, double delta) {
  const auto function = [f](Tensors arguments) {
    return read_output("compute_gradient", f(*to_tuple(arguments)));
  };
  const testing::Jacobians jacobians = testing::compute_gradient(function, xs, delta);
  return py::make_tuple(to_tuple(jacobians.theoretical), to_tuple(jacobians.numerical));
}

void check_grad(py::handle f, const std::vector<std::string>& names,
                const std::vector<std::optional<Tensor>>& inputs,
                const std::vector<std::string>& inputs_to_check,
                const std::vector<std::string>& no_grad_set, double numeric_grad_delta,
                double max_relative_error) {
  testing::NamedTensors named;
  for (size_t i = 0; i < names.size(); ++i) {
    if (inputs.at(i)) named[names[i]] = *inputs[i];
  }
  const auto function = [f](const testing::NamedTensors& arguments) {
    return read_output("check_grad", f(**py::cast(arguments)));
  };
  testing::check_grad(function, named, inputs_to_check,
                      {no_grad_set, numeric_grad_delta, max_relative_error});
}

void translate_exception(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const AssertionError& error) {
    py::set_error(PyExc_AssertionError, error.what());
  }
}

const Bindings bindings([](py::module_& m) {
  py::register_local_exception_translator(translate_exception);
  def(m, "_gradcheck(f, inputs, order, wrt, seed)", "", run_gradcheck);
  def(m, "_compute_gradient(f, xs, delta)", "", compute_gradient);
  def(m,
      "_check_grad(f, names, inputs, inputs_to_check, no_grad_set, numeric_grad_delta, "
      "max_relative_error)",
      "", check_grad);
  def(m, "_assert_allclose_by_dtype(a, b, tolerances)", "",
      [](const Tensor& a, const Tensor& b, const std::vector<double>& tolerances) {
        const auto at = [&](size_t i) { return tolerances.at(i); };  // in the order of Tolerances
        testing::assert_allclose_by_dtype(a, b,
                                          {at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7)});
      });
});

}  // namespace
}  // namespace pullback::python
