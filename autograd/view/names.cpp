#include "autograd/view/names.h"

#include <map>

#include "core/fork.h"

namespace pullback {
namespace {

std::mutex mutex;
[[maybe_unused]] const int fork_handlers = hold_across_fork<mutex>();

/// Names live here and not in the nodes, so unnamed steps pay nothing. Each ends with its `owner`.
class NameTable {
 public:
  void set(const Key& key, std::weak_ptr<const void> owner, std::string name) {
    const std::lock_guard lock(mutex);
    if (entries_.size() >= prune_at_) {
      std::erase_if(entries_, [](const auto& entry) { return entry.second.first.expired(); });
      prune_at_ = 2 * entries_.size() + 64;  // doubling keeps the cost per name constant
    }
    entries_[key] = {std::move(owner), std::move(name)};
  }
  std::string get(const Key& key) {
    const std::lock_guard lock(mutex);
    const auto found = entries_.find(key);
    return found == entries_.end() || found->second.first.expired() ? "" : found->second.second;
  }

 private:
  std::map<Key, std::pair<std::weak_ptr<const void>, std::string>> entries_;
  size_t prune_at_ = 0;
} names;

/// A tracked tensor is known by its node, and a constant by its array.
Key key_of(const Tensor& x) { return x.node() ? Key{x.node().get(), nullptr} : array_key(x); }

}  // namespace

std::string name_of(const Node& node) { return names.get({&node, nullptr}); }

std::string name_of(const Tensor& x) { return x ? names.get(key_of(x)) : ""; }

Tensor named(const Tensor& x, std::string name) {
  if (x.node()) {
    names.set(key_of(x), x.node(), std::move(name));
    return x;
  }
  // A new array over the same memory has its own key, so `x` itself stays unnamed.
  const Call call("named");
  const auto original = std::make_shared<Array>(x.array());
  Tensor alias(Array::borrow(x.array().data(), x.shape(), x.dtype(), x.device(), original));
  names.set(key_of(alias), original, std::move(name));
  return alias;
}

Tape& Tape::add_names(const std::vector<std::pair<std::string, Tensor>>& tensors) {
  std::map<int64_t, std::string> by_sequence;
  std::map<Key, std::string> by_array;
  for (const auto& [name, x] : tensors) {
    if (x.node()) by_sequence.emplace(x.node()->sequence, name);
    if (x && !x.node()) by_array.emplace(array_key(x), name);
  }
  for (Step& step : steps) {
    const auto found = by_sequence.find(step.sequence);
    if (found != by_sequence.end() && step.variable.empty()) step.variable = found->second;
  }
  for (Constant& constant : constants) {
    const auto found = by_array.find(array_key(constant.value));
    if (found != by_array.end() && constant.name.empty()) constant.name = found->second;
  }
  return *this;
}

Tape& Tape::add_names(const std::vector<std::pair<std::string, Parameter>>& parameters) {
  return add_names(
      std::vector<std::pair<std::string, Tensor>>(parameters.begin(), parameters.end()));
}

}  // namespace pullback
