// Binds the state of modules and the optimisers, which pullback/_module.py and optim.py wrap.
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

using OptimizerPointer = std::unique_ptr<optim::Optimizer>;
using Optimizer = Synchronized<OptimizerPointer>;
using Parameters = std::vector<Parameter>;

void add_module_state(py::module_& m) {
  def(m, "_register_buffer(value) -> Tensor", "",
      [](const Tensor& value) { return Parameter::buffer(value); });
  def(m, "_is_buffer(x) -> bool", "", [](py::handle x) {
    const TensorObject* tensor = as_tensor_object(x);
    return tensor != nullptr && tensor->parameter && tensor->parameter.is_buffer();
  });
  def(m, "_to(parameters, device)", "", [](const Parameters& parameters, Device device) {
    for (const Parameter& parameter : parameters) parameter.move_to(device);
  });
  def(m, "_load_state_dict(names, parameters, state, strict)", "",
      [](const std::vector<std::string>& names, const Parameters& all, const StateDict& state,
         bool strict) {
        NamedParameters named;
        for (const std::string& name : names) named.emplace_back(name, all.at(named.size()));
        const IncompatibleKeys keys = load_state_dict(named, state, strict);
        return std::pair(keys.missing_keys, keys.unexpected_keys);
      });
}

template <class Kind>
std::unique_ptr<Optimizer> make_adam(const Parameters& params, double lr,
                                     const std::vector<double>& betas, double eps,
                                     double weight_decay) {
  if (betas.size() != 2) {
    throw ValueError(std::is_same_v<Kind, optim::Adam> ? "Adam" : "AdamW",
                     ": betas must be a pair of numbers.");
  }
  return std::make_unique<Optimizer>(
      OptimizerPointer(new Kind(params, {lr, betas[0], betas[1], eps, weight_decay})));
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
  def(m, "_Adam(params, lr, betas, eps, weight_decay)", "", make_adam<optim::Adam>);
  def(m, "_AdamW(params, lr, betas, eps, weight_decay)", "", make_adam<optim::AdamW>);
  def(m, "_clip_grad_norm(params, max_norm)", "", optim::clip_grad_norm);
}

const Bindings bindings([](py::module_& m) {
  add_module_state(m);
  add_optimizers(m);
});

}  // namespace
}  // namespace pullback::python
