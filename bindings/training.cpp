// Binds the layers' initialisation and the optimisers, which pullback/nn.py and optim.py wrap.
#include "bindings/define.h"
#include "bindings/synchronized.h"
#include "pullback/optim.h"

namespace pullback::python {

PULLBACK_READER(StateDict, "Mapping[str, TensorLike]");

StateDict Reader<StateDict>::read(const Argument& argument) {
  if (!py::hasattr(argument.value, "items")) {
    throw TypeError(argument.name, " must be a dict, but is ", describe_object(argument.value),
                    ".");
  }
  StateDict state;
  for (const py::handle item : argument.value.attr("items")()) {
    const py::tuple pair = py::reinterpret_borrow<py::object>(item);
    const std::string name = Reader<std::string>::read({pair[0].ptr(), "each name"});
    state[name] = Reader<Tensor>::read({pair[1].ptr(), text("'", name, "'").c_str()});
  }
  return state;
}

namespace {

using Generator = Synchronized<Random>;
using OptimizerPointer = std::unique_ptr<optim::Optimizer>;
using Optimizer = Synchronized<OptimizerPointer>;
using Parameters = std::vector<Parameter>;

/// Python's layers are classes of their own. They take only their initial parameters from the C++
/// layers, so that a seed gives the same model in both languages.
void add_layers(py::module_& m) {
  def(m, "_Linear(n_in, n_out, random, bias)", "",
      [](int64_t n_in, int64_t n_out, Generator* random, bool bias) {
        const auto layer =
            random->with_lock([&](Random& r) { return nn::Linear(n_in, n_out, r, bias); });
        return std::pair(layer.weight, layer.bias);
      });
  def(m, "_Conv2d(c_in, c_out, kernel_size, stride, padding, dilation, random, bias)", "",
      [](int64_t c_in, int64_t c_out, Pair size, Pair stride, Pair padding, Pair dilation,
         Generator* random, bool bias) {
        const auto layer = random->with_lock([&](Random& r) {
          return nn::Conv2d(c_in, c_out, size, r, {stride, padding, dilation}, bias);
        });
        return std::pair(layer.weight, layer.bias);
      });
  def(m, "_FlexConvolution(d_in, d_out, k, dims, random)", "",
      [](int64_t d_in, int64_t d_out, int64_t k, int64_t dims, Generator* random) {
        const auto layer = random->with_lock(
            [&](Random& r) { return nn::FlexConvolution(d_in, d_out, k, r, dims); });
        return std::pair(layer.theta, layer.bias);
      });
  def(m, "_to(parameters, device)", "", [](const Parameters& parameters, Device device) {
    for (const Parameter& parameter : parameters) parameter.move_to(device);
  });
  def(m, "_load_state_dict(names, parameters, state)", "",
      [](const std::vector<std::string>& names, const Parameters& all, const StateDict& state) {
        NamedParameters named;
        for (const std::string& name : names) named.emplace_back(name, all.at(named.size()));
        load_state_dict(named, state);
      });
}

/// The learning rate is a plain attribute in Python, so it is passed in with each call.
void add_optimizers(py::module_& m) {
  const py::class_<Optimizer> type(m, "_Optimizer");
  def(type, "step(self, lr)", "", [](Optimizer* self, double lr) {
    self->with_lock([&](OptimizerPointer& optimizer) {
      optimizer->lr = lr;
      optimizer->step();
    });
  });
  def(type, "zero_grad(self)", "", [](Optimizer* self) {
    self->with_lock([](OptimizerPointer& optimizer) { optimizer->zero_grad(); });
  });
  def(type, "state_dict(self, lr)", "", [](Optimizer* self, double lr) {
    return self->with_lock([&](OptimizerPointer& optimizer) {
      optimizer->lr = lr;
      return optimizer->state_dict();
    });
  });
  def(type, "load_state_dict(self, state)", "", [](Optimizer* self, const StateDict& state) {
    return self->with_lock([&](OptimizerPointer& optimizer) {
      optimizer->load_state_dict(state);
      return optimizer->lr;
    });
  });
  def(m, "_SGD(params, lr, momentum, weight_decay)", "",
      [](const Parameters& params, double lr, double momentum, double weight_decay) {
        return std::make_unique<Optimizer>(
            OptimizerPointer(new optim::SGD(params, {lr, momentum, weight_decay})));
      });
  def(m, "_Adam(params, lr, betas, eps, weight_decay)", "",
      [](const Parameters& params, double lr, const std::vector<double>& betas, double eps,
         double weight_decay) {
        if (betas.size() != 2) throw ValueError("Adam: betas must be a pair of numbers.");
        return std::make_unique<Optimizer>(
            OptimizerPointer(new optim::Adam(params, {lr, betas[0], betas[1], eps, weight_decay})));
      });
}

const Bindings bindings([](py::module_& m) {
  add_layers(m);
  add_optimizers(m);
});

}  // namespace
}  // namespace pullback::python
