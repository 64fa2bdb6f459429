#include "pullback/module.h"

#include <cstring>
#include <unordered_map>
#include <unordered_set>

#include "ops/common/support.h"

namespace pullback {
namespace {

std::vector<Parameter> distinct(const NamedParameters& parameters) {
  std::vector<Parameter> list;
  std::unordered_set<const void*> seen;
  for (const auto& [name, parameter] : parameters) {
    if (seen.insert(parameter.id()).second) list.push_back(parameter);
  }
  return list;
}

std::vector<std::string> names_not_in(const StateDict& other, const StateDict& state) {
  std::vector<std::string> names;
  for (const auto& [name, value] : state) {
    if (!other.contains(name)) names.push_back(name);
  }
  return names;
}

/// "'a' is `what`", "'a', 'b' are `what`", or nothing if there are no names.
std::string clause(const std::vector<std::string>& names, const char* what) {
  if (names.empty()) return "";
  std::string list;
  for (const std::string& name : names) list += text(list.empty() ? "'" : ", '", name, "'");
  return text(list, names.size() == 1 ? " is " : " are ", what);
}

bool have_same_bits(const Tensor& a, const Tensor& b) {
  const Array x = a.array().to(Device()), y = b.array().to(Device());
  return std::memcmp(x.data(), y.data(), x.bytes()) == 0;
}

/// Throws unless `given` has the shapes and, if `strict`, the names of `wanted`.
IncompatibleKeys compare_states(const StateDict& wanted, const StateDict& given, bool strict) {
  IncompatibleKeys keys{names_not_in(given, wanted), names_not_in(wanted, given)};
  const auto& [missing, unexpected] = keys;
  if (strict && !(missing.empty() && unexpected.empty())) {
    throw ValueError(clause(missing, "missing from the state"),
                     missing.empty() || unexpected.empty() ? "" : ", and ",
                     clause(unexpected, "in the state but not wanted here"), ".");
  }
  for (const auto& [name, value] : wanted) {
    if (!given.contains(name)) continue;
    check_shape(text("'", name, "'").c_str(), given.at(name), value.shape(), "of the shape in use");
  }
  return keys;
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

IncompatibleKeys load_state_dict(const NamedParameters& parameters, const StateDict& state,
                                 bool strict) {
  const Call call("load_state_dict");
  // A shared parameter has several names, of which the state needs only one.
  std::unordered_map<const void*, std::string> given_name;
  for (const auto& [name, parameter] : parameters) {
    if (state.contains(name)) given_name.emplace(parameter.id(), name);
  }
  StateDict wanted = state_dict(parameters);
  for (const auto& [name, parameter] : parameters) {
    if (!state.contains(name) && given_name.contains(parameter.id())) wanted.erase(name);
  }
  IncompatibleKeys keys = compare_states(wanted, state, strict);

  StateDict converted;  // all are converted before any is assigned, in case memory runs out
  for (const auto& [name, current] : wanted) {
    if (!state.contains(name)) continue;
    converted[name] = Tensor(state.at(name).array().to(current.device()).astype(current.dtype()));
  }
  for (const auto& [name, parameter] : parameters) {
    if (!converted.contains(name)) continue;
    const std::string& first = given_name.at(parameter.id());
    if (name != first && !have_same_bits(converted[name], converted[first])) {
      throw ValueError("'", first, "' and '", name, "' name one shared parameter, but the state ",
                       "gives them different values. Leave one of them out.");
    }
  }
  for (const auto& [name, parameter] : parameters) {
    if (converted.contains(name)) parameter.assign(converted.at(name));
  }
  return keys;
}

void load_state_dict(const NamedParameters& parameters, const StateDict& state) {
  load_state_dict(parameters, state, /*strict=*/true);
}

void check_state(const StateDict& wanted, const StateDict& given) {
  compare_states(wanted, given, /*strict=*/true);
}

namespace nn {

Module::Member::Member(std::string name, const Parameter& parameter) {
  if (parameter) state_.emplace_back(std::move(name), parameter);
}

Module::Member::Member(const std::string& name, const Module& child) : Member(child.contents()) {
  for (auto& named : state_) named.first = text(name, ".", named.first);
}

Module::Member Module::contents() const {
  Member all("", Parameter());
  all.modes_ = {training_};
  for (const Member& member : members()) {
    all.state_.insert(all.state_.end(), member.state_.begin(), member.state_.end());
    all.modes_.insert(all.modes_.end(), member.modes_.begin(), member.modes_.end());
  }
  for (const auto& buffer : buffers_) {
    const bool is_listed = std::count(all.state_.begin(), all.state_.end(), buffer) > 0;
    if (!is_listed) all.state_.push_back(buffer);
  }
  return all;
}

Parameter Module::register_buffer(const std::string& name, const Tensor& value) {
  const Call call("register_buffer");
  const auto has_name = [&](const auto& buffer) { return buffer.first == name; };
  if (name.empty() || std::any_of(buffers_.begin(), buffers_.end(), has_name)) {
    throw ValueError("a buffer needs a name of its own, but was given '", name, "'.");
  }
  return buffers_.emplace_back(name, Parameter::buffer(value)).second;
}

NamedParameters Module::named_parameters() const {
  NamedParameters all = contents().state_;
  std::erase_if(all, [](const auto& named) { return named.second.is_buffer(); });
  return all;
}

NamedParameters Module::named_buffers() const {
  NamedParameters all = contents().state_;
  std::erase_if(all, [](const auto& named) { return !named.second.is_buffer(); });
  return all;
}

std::vector<Parameter> Module::parameters() const { return distinct(named_parameters()); }

std::vector<Parameter> Module::buffers() const { return distinct(named_buffers()); }

StateDict Module::state_dict() const { return pullback::state_dict(contents().state_); }

void Module::load_state_dict(const StateDict& state) const {
  load_state_dict(state, /*strict=*/true);
}

IncompatibleKeys Module::load_state_dict(const StateDict& state, bool strict) const {
  return pullback::load_state_dict(contents().state_, state, strict);
}

void Module::to(Device device) const {
  for (const auto& named : contents().state_) named.second.move_to(device);
}

void Module::train(bool mode) const {
  for (const std::shared_ptr<bool>& training : contents().modes_) *training = mode;
}

}  // namespace nn
}  // namespace pullback
