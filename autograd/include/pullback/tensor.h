// Values with derivatives.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "pullback/array.h"

namespace pullback {

struct Node;

/// An array of values and, if the tensor is tracked, the recorded step that made it. A tensor is
/// tracked if it depends on a parameter, or on an argument of a transform such as `grad`. Any other
/// is a constant. A tensor never changes, and is cheap to copy.
class Tensor {
 public:
  /// No tensor, which as a gradient means zero.
  Tensor() = default;
  explicit Tensor(Array array, std::shared_ptr<Node> node = nullptr)
      : array_(std::move(array)), node_(std::move(node)) {}

  explicit operator bool() const { return static_cast<bool>(array_); }
  const Shape& shape() const { return array_.shape(); }
  int rank() const { return shape().rank(); }
  int64_t size() const { return array_.size(); }
  DType dtype() const { return array_.dtype(); }
  Device device() const { return array_.device(); }
  const Array& array() const { return array_; }
  const std::shared_ptr<Node>& node() const { return node_; }
  bool requires_grad() const { return node_ != nullptr; }

  /// The same values, as a constant.
  Tensor detach() const { return Tensor(array_); }

  /// The elements of a CPU tensor whose dtype is T's, valid while the tensor lives.
  template <Element T>
  std::span<const T> values() const& {
    return {static_cast<const T*>(host_data(dtype_of<T>)), static_cast<size_t>(size())};
  }
  template <Element T>
  void values() const&& = delete;  // the span would outlive a temporary: use to_vector

  /// A copy of the elements, from any device and dtype.
  template <Element T>
  std::vector<T> to_vector() const {
    const Tensor host(array_.to(Device()).astype(dtype_of<T>));
    const std::span<const T> elements = host.values<T>();
    return {elements.begin(), elements.end()};
  }
  /// The only element.
  double item() const;

  /// Adds to each parameter's `grad` the derivative of the sum of `cotangent * this`. A tensor of
  /// one element needs no cotangent. Saved values are freed on the way, unless `retain_graph`.
  void backward(const Tensor& cotangent = {}, bool retain_graph = false) const;

 private:
  const void* host_data(DType wanted) const;

  Array array_;
  std::shared_ptr<Node> node_;
};

inline const Tensor none;

inline std::string to_text(const Tensor& tensor) { return to_text(tensor.array()); }

/// A copy of row-major elements: `tensor({1.0f, 2.0f}, {2, 1})`, or a span, vector or array.
template <class Values, Element T = typename Values::value_type>
Tensor tensor(const Values& values, const Shape& shape, Device device = {}) {
  const Call call("tensor");
  if (std::ssize(values) != shape.elements()) {
    throw ValueError("shape ", shape, " needs ", shape.elements(), " values, but ",
                     std::ssize(values), " were given.");
  }
  return Tensor(Array::from_host(std::data(values), shape, dtype_of<T>, device));
}
template <Element T>
Tensor tensor(std::initializer_list<T> values, const Shape& shape, Device device = {}) {
  return tensor(std::span(values.begin(), values.size()), shape, device);
}

/// A slot that holds a tracked tensor and its gradient. Copies share the slot. Steps that were
/// recorded earlier keep the value that they saw.
class Parameter {
 public:
  /// No parameter, as for a layer without a bias. It converts to `none`.
  Parameter() = default;
  /// A new leaf, cut off from whatever made the float tensor `value`.
  explicit Parameter(const Tensor& value);
  /// A slot for state that is never trained, such as a running mean. It may have any dtype.
  static Parameter buffer(const Tensor& value);

  explicit operator bool() const { return slot_ != nullptr; }
  /// Tracked if `requires_grad`, and otherwise a constant.
  Tensor value() const;
  operator Tensor() const { return slot_ ? value() : none; }

  bool is_buffer() const;
  /// False for a buffer, and for a frozen parameter. Optimisers skip both.
  bool requires_grad() const;
  /// False freezes the parameter, and true thaws it. A buffer cannot be thawed.
  void set_requires_grad(bool on) const;

  /// What `backward` has added up, or `none`.
  Tensor grad() const;
  /// `none` clears it.
  void set_grad(const Tensor& gradient) const;
  /// The value must have the slot's shape, and takes its dtype and device.
  void assign(const Tensor& value) const;
  /// Moves the value and the gradient.
  void move_to(Device device) const;

  /// The same for all copies, and different for each slot.
  const void* id() const { return slot_.get(); }
  friend bool operator==(const Parameter& a, const Parameter& b) { return a.slot_ == b.slot_; }

 private:
  struct Slot;
  Slot& slot() const;
  /// The value under its leaf, even if the parameter is frozen.
  Tensor leaf() const;

  std::shared_ptr<Slot> slot_;
};

}  // namespace pullback
