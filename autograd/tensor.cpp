// Reading tensors, and the slot behind a parameter.
#include "pullback/tensor.h"

#include "autograd/journal.h"
#include "pullback/tape.h"

namespace pullback {

const void* Tensor::host_data(DType wanted) const {
  const Call call("values");
  if (dtype() != wanted) throw TypeError("", *this, " is not ", wanted, ". Use to_vector.");
  if (!device().is_cpu()) throw RuntimeError("", *this, " is not on the CPU. Use to_vector.");
  note_host_read(wanted);
  return array_.data();
}

double Tensor::item() const {
  const Call call("item");
  if (size() != 1) throw ValueError("the tensor must have one element, but is ", *this, ".");
  note_host_read(dtype());
  return *static_cast<const double*>(array_.to(Device()).astype(DType::float64).data());
}

struct Parameter::Slot {
  Tensor value;               // guarded by Node::mutex
  bool requires_grad = true;  // likewise
  bool is_buffer = false;
};

namespace {

Tensor new_leaf(const Array& value) {
  auto leaf = std::make_shared<Node>("parameter", value);
  leaf->is_leaf = true;
  return Tensor(value, std::move(leaf));
}

/// The values of `given`, in the dtype and on the device of the parameter's `current` value.
Array converted_like(const Tensor& given, const Tensor& current) {
  if (given.shape() != current.shape()) {
    throw ValueError("the parameter is ", current, ", so it cannot take ", given, ".");
  }
  return given.array().to(current.device()).astype(current.dtype());
}

}  // namespace

Parameter::Parameter(const Tensor& value) : slot_(std::make_shared<Slot>()) {
  if (!is_float(value.dtype())) {
    throw TypeError("only floats have derivatives, so ", value, " cannot be a parameter.");
  }
  slot_->value = new_leaf(value.array());
}

Parameter Parameter::buffer(const Tensor& value) {
  Parameter buffer;
  buffer.slot_ = std::make_shared<Slot>(
      Slot{.value = new_leaf(value.array()), .requires_grad = false, .is_buffer = true});
  return buffer;
}

Parameter::Slot& Parameter::slot() const {
  if (!slot_) throw ValueError("a parameter is missing: it was never given a value.");
  return *slot_;
}

Tensor Parameter::leaf() const {
  const std::lock_guard lock(Node::mutex);
  return slot().value;
}

Tensor Parameter::value() const {
  std::unique_lock lock(Node::mutex);
  Tensor stored = slot().requires_grad ? slot_->value : slot_->value.detach();
  lock.unlock();
  return journaled_read(slot_, std::move(stored));
}

bool Parameter::is_buffer() const { return slot().is_buffer; }

bool Parameter::requires_grad() const {
  const std::lock_guard lock(Node::mutex);
  return slot().requires_grad;
}

void Parameter::set_requires_grad(bool on) const {
  const Call call("requires_grad");
  if (on && is_buffer()) {
    throw RuntimeError("", value(),
                       " is a buffer, which is never trained. Make a parameter of it.");
  }
  const std::lock_guard lock(Node::mutex);
  slot().requires_grad = on;
}

Tensor Parameter::grad() const {
  const Tensor current = leaf();
  const std::lock_guard lock(Node::mutex);
  return Tensor(current.node()->grad);
}

void Parameter::set_grad(const Tensor& gradient) const {
  const Call call("grad");
  const Tensor current = leaf();
  Array next = gradient ? converted_like(gradient, current) : Array();
  const std::lock_guard lock(Node::mutex);
  std::swap(current.node()->grad, next);
}

void Parameter::assign(const Tensor& value) const {
  const Call call("assign");
  const Tensor current = leaf();
  Tensor next(converted_like(value, current), current.node());
  if (divert_write(slot_, Tensor(next.array(), this->value().node()))) return;
  const std::lock_guard lock(Node::mutex);
  std::swap(slot_->value, next);
}

void Parameter::move_to(Device device) const {
  const Call call("to");
  const Tensor current = leaf(), gradient = grad();
  if (current.device() == device) return;
  Tensor moved = new_leaf(current.array().to(device));
  if (gradient) moved.node()->grad = gradient.array().to(device);
  const std::lock_guard lock(Node::mutex);
  std::swap(slot_->value, moved);
}

}  // namespace pullback
