#include "pullback/array.h"

#include <atomic>

#include "core/backend.h"
#include "core/buffers.h"
#include "core/elements.h"
#include "core/foreign.h"
#include "core/freeing.h"
#include "core/kernels/movement.h"
#include "core/streams.h"

namespace pullback {
namespace {

std::atomic<int64_t> bytes_in_arrays = 0;

/// The bytes of `value` as an element of `dtype`, for `kernel::Fill`.
std::uint64_t bits_of(Scalar value, DType dtype) {
  if (dtype == DType::int32 && value.dtype() == DType::int64 &&
      value.integer() != static_cast<int32_t>(value.integer())) {
    throw ValueError("the number ", value.integer(), " does not fit int32. Use int64.");
  }
  std::uint64_t bits = 0;
  kernel::with_dtype(dtype, [&]<class T>(T) {
    const T element = is_float(value.dtype()) ? kernel::convert<T>(value.real())
                                              : kernel::convert<T>(value.integer());
    std::memcpy(&bits, &element, sizeof element);
  });
  return bits;
}

/// A buffer of the cache has no owner. One that another library lends has.
Lender::Loan allocate(Device device, int64_t bytes) {
  if (!device.is_cpu()) {
    if (const Borrowing* borrowing = Borrowing::current()) {
      return borrowing->lender().lend(device, bytes);
    }
    drop_finished_owners();
  }
  return {allocate_buffer(device, bytes), nullptr};
}

}  // namespace

int64_t live_bytes() { return bytes_in_arrays; }

Array::Block::Block(const Shape& shape, DType dtype, Device device)
    : shape(shape), size(shape.elements()), dtype(dtype), device(device) {}

Array::Block::~Block() {
  if (borrowed || is_view || data == nullptr) return;
  const int64_t bytes = size * item_size(dtype);
  bytes_in_arrays.fetch_sub(bytes, std::memory_order_relaxed);
  if (data != inline_storage && !owner) free_buffer(device, data, bytes);
}

void Array::throw_missing() {
  throw ValueError("a tensor is missing: it was never given a value, or is an absent gradient.");
}

Array Array::empty(const Shape& shape, DType dtype, Device device) {
  auto block = std::make_shared<Block>(shape, dtype, device);
  const int64_t bytes = block->size * item_size(dtype);
  if (!device.is_cpu()) backend_for(device);  // throws if the device does not exist
  const int64_t inline_bytes = device.is_cpu() ? int64_t{sizeof block->inline_storage} : 0;
  if (bytes > inline_bytes) {
    Lender::Loan memory = allocate(device, bytes);
    block->data = memory.data;
    block->owner = std::move(memory.owner);
    if (block->data == nullptr) {
      throw MemoryError("there is no room for ", describe(shape, dtype, device), ", which takes ",
                        bytes, " bytes. Use smaller sizes, or drop tensors that are not needed.");
    }
  } else if (device.is_cpu()) {
    block->data = block->inline_storage;
  }
  bytes_in_arrays.fetch_add(bytes, std::memory_order_relaxed);
  return Array(std::move(block));
}

Array Array::full(const Shape& shape, Scalar value, DType dtype, Device device) {
  const std::uint64_t bits = bits_of(value, dtype);
  Array out = empty(shape, dtype, device);
  if (out.size() > 0) {
    launch(device, kernel::Fill{item_size(dtype), out.size(), bits, out.mutable_data()});
  }
  return out;
}

Array Array::from_host(const void* data, const Shape& shape, DType dtype, Device device) {
  return Foreign::dense(data, shape, Encoding::of(dtype)).copy_to(device);
}

Array Array::from_strided(const void* data, const Shape& shape, const Shape& strides, DType dtype,
                          Device device) {
  return Foreign::strided(data, shape, strides, Encoding::of(dtype), device).copy_to(device);
}

Array Array::borrow(const void* data, const Shape& shape, DType dtype, Device device,
                    std::shared_ptr<const void> owner) {
  return Foreign::dense(data, shape, Encoding::of(dtype), device).borrow(std::move(owner));
}

Array Array::borrow_unchecked(const void* data, const Shape& shape, DType dtype, Device device,
                              std::shared_ptr<const void> owner) {
  // The owner may itself hold a borrowed array, and so on without limit.
  auto block = make_chained<Block>(shape, dtype, device);
  block->data = const_cast<void*>(data);
  block->borrowed = true;
  block->owner = std::move(owner);
  return Array(std::move(block));
}

Array Array::reshape(const Shape& shape) const {
  if (shape.elements() != size()) {
    throw ValueError("", *this, " has ", size(), " elements, so it cannot have shape ", shape, ".");
  }
  if (shape == this->shape()) return *this;
  auto block = std::make_shared<Block>(shape, dtype(), device());
  block->data = block_->data;
  block->borrowed = block_->borrowed;
  // A view holds the original owner, so that repeated reshapes do not form a chain.
  block->owner = block_->is_view ? block_->owner : block_;
  block->is_view = true;
  return Array(std::move(block));
}

Array Array::astype(DType dtype) const {
  if (dtype == this->dtype()) return *this;
  Array out = empty(shape(), dtype, device());
  if (size() > 0) {
    launch(device(), kernel::Cast{this->dtype(), dtype, size(), data(), out.mutable_data()});
  }
  return out;
}

Array Array::to(Device device) const {
  const Device here = this->device();
  if (device == here) return *this;
  if (here.is_cpu()) {
    Array out = empty(shape(), dtype(), device);
    if (size() > 0) backend_for(device).upload(device.index(), out.mutable_data(), data(), bytes());
    return out;
  }
  Array host = empty(shape(), dtype());
  if (size() > 0) backend_for(here).download(here.index(), host.mutable_data(), data(), bytes());
  return host.to(device);
}

std::string describe(const Shape& shape, DType dtype, Device device) {
  return text(dtype, shape, device.is_cpu() ? "" : text(" on ", device));
}

std::string to_text(const Array& array) {
  return array ? describe(array.shape(), array.dtype(), array.device()) : "none";
}

}  // namespace pullback
