// Modules, which hold a model's parameters and buffers, and their state by name.
#pragma once

#include <map>

#include "pullback/tensor.h"

namespace pullback {

/// Tensors by name, as modules, optimisers and checkpoints exchange them.
using StateDict = std::map<std::string, Tensor>;
using NamedParameters = std::vector<std::pair<std::string, Parameter>>;

/// The names that a state lacks, and those that it holds and that have no place.
struct IncompatibleKeys {
  std::vector<std::string> missing_keys, unexpected_keys;
};

/// The parameters' values, as constants.
StateDict state_dict(const NamedParameters& parameters);
/// Needs exactly these names, with these shapes, and changes nothing unless all fit. A parameter
/// with several names needs any one of them, and those that are given must agree.
void load_state_dict(const NamedParameters& parameters, const StateDict& state);
/// Unless `strict`, this loads the names that both have, and returns the others.
IncompatibleKeys load_state_dict(const NamedParameters& parameters, const StateDict& state,
                                 bool strict);
/// Throws unless `given` has the names and shapes of `wanted`.
void check_state(const StateDict& wanted, const StateDict& given);

namespace nn {

/// Something with parameters. A subclass lists them, and its children, in `members`:
///
///   Members members() const override { return {{"scale", scale}, {"head", head}}; }
///
/// Copies of a module share its parameters, its mode and the buffers that it has so far.
class Module {
 public:
  class Member {
   public:
    /// A parameter that has no value is left out.
    Member(std::string name, const Parameter& parameter);
    Member(const std::string& name, const Module& child);

   private:
    friend Module;
    NamedParameters state_;  // parameters and buffers
    std::vector<std::shared_ptr<bool>> modes_;
  };
  using Members = std::vector<Member>;

  virtual ~Module() = default;
  virtual Members members() const = 0;

  /// Adds state that is saved, loaded and moved, but not trained. `members` need not list it.
  Parameter register_buffer(const std::string& name, const Tensor& value);

  /// A child's are named "child.name". Frozen parameters are included.
  NamedParameters named_parameters() const;
  NamedParameters named_buffers() const;
  /// One that is shared is listed once.
  std::vector<Parameter> parameters() const;
  std::vector<Parameter> buffers() const;

  /// These cover both the parameters and the buffers.
  StateDict state_dict() const;
  void load_state_dict(const StateDict& state) const;
  IncompatibleKeys load_state_dict(const StateDict& state, bool strict) const;
  void to(Device device) const;

  /// Sets the mode of this module and of all below it. A module starts in training mode.
  void train(bool mode = true) const;
  void eval() const { train(false); }
  bool training() const { return *training_; }

 private:
  /// All that this module and those below it hold, as one member without a name.
  Member contents() const;

  NamedParameters buffers_;
  std::shared_ptr<bool> training_ = std::make_shared<bool>(true);
};

}  // namespace nn
}  // namespace pullback
