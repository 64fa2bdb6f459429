// Tells this thread's observers what the engine does. Each function calls the method of `Observer`
// that it is named after.
#pragma once

#include "pullback/tape.h"

namespace pullback {

void notify_computed(std::string_view name, Tensors inputs, const Tensor& output);
void notify_arrived(const Node& node, const Tensor& g);
void notify_pulled(const Node& node, const Tensor& g, Tensors gradients);
bool observers_want_gradients();

/// Whether this thread is running a method of an observer.
bool is_inside_observer();

}  // namespace pullback
