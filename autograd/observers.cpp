#include "autograd/observers.h"

#include "autograd/scoped_value.h"

namespace pullback {
namespace {

thread_local std::vector<Observer*> observers;  // oldest first
thread_local bool inside_observer = false;

template <class Notify>
void notify_all(const Notify& notify) {
  // An observer that saw its own ops would call itself without end.
  if (observers.empty() || inside_observer) return;
  const ScopedValue inside(inside_observer, true);
  for (size_t i = observers.size(); i-- > 0;) notify(*observers[i]);
}

}  // namespace

Observer::Observer() { observers.push_back(this); }
Observer::~Observer() { std::erase(observers, this); }

void notify_computed(std::string_view name, Tensors inputs, const Tensor& output) {
  notify_all([&](Observer& observer) { observer.computed(name, inputs, output); });
}

void detail::notify_written(const Notation& notation, Tensors further_inputs) {
  notify_all([&](Observer& observer) { observer.written(notation, further_inputs); });
}

void detail::notify_called(const Tensor& result, const Notation& notation, Tensors arguments) {
  notify_all([&](Observer& observer) { observer.called(result, notation, arguments); });
}

void notify_arrived(const Node& node, const Tensor& g) {
  notify_all([&](Observer& observer) { observer.arrived(node, g); });
}

void notify_pulled(const Node& node, const Tensor& g, Tensors gradients) {
  notify_all([&](Observer& observer) { observer.pulled(node, g, gradients); });
}

bool observers_want_gradients() {
  return std::any_of(observers.begin(), observers.end(), std::mem_fn(&Observer::wants_gradients));
}

bool is_inside_observer() { return inside_observer; }

}  // namespace pullback
