// Values without derivatives.
#pragma once

#include <cstddef>
#include <memory>

#include "pullback/device.h"
#include "pullback/dtype.h"
#include "pullback/error.h"
#include "pullback/shape.h"

namespace pullback {

struct Foreign;

/// A handle to dense, row-major elements on one device. Whoever makes an array fills it; once
/// anyone else can see it, it is never written again.
class Array {
 public:
  /// No array. Every member but `operator bool` throws.
  Array() = default;

  /// An array whose elements are uninitialised. The caller writes them through `mutable_data`.
  static Array empty(const Shape& shape, DType dtype, Device device = {});
  static Array full(const Shape& shape, Scalar value, DType dtype, Device device = {});
  /// A copy of dense elements in host memory.
  static Array from_host(const void* data, const Shape& shape, DType dtype, Device device = {});
  /// A dense copy of elements on `device` that lie `strides` elements apart.
  static Array from_strided(const void* data, const Shape& shape, const Shape& strides, DType dtype,
                            Device device = {});
  /// Dense elements in someone else's memory, which `owner` keeps alive. They are copied if they
  /// are not aligned, or are bools with bytes other than 0 and 1.
  static Array borrow(const void* data, const Shape& shape, DType dtype, Device device,
                      std::shared_ptr<const void> owner);

  explicit operator bool() const { return block_ != nullptr; }
  const Shape& shape() const { return block().shape; }
  int64_t size() const { return block().size; }
  int64_t bytes() const { return size() * item_size(dtype()); }
  DType dtype() const { return block().dtype; }
  Device device() const { return block().device; }
  const void* data() const { return block().data; }
  void* mutable_data() { return block().data; }
  /// Whether the memory came from `borrow`, so that its owner could still write to it.
  bool is_borrowed() const { return block().borrowed; }
  /// Whether nobody else can see the elements, so that this handle's holder may write them again.
  bool is_unshared() const {
    return block_.use_count() == 1 && block().owner.use_count() <= 1 && !is_borrowed();
  }

  /// Tells this array's elements from any other's without keeping them alive. Reshapes share it.
  std::weak_ptr<const void> identity() const { return block().is_view ? block_->owner : block_; }

  /// The same buffer under a shape of the same size.
  Array reshape(const Shape& shape) const;
  /// Floats round to nearest. Floats become integers towards zero, saturating, and NaN becomes 0.
  Array astype(DType dtype) const;
  Array to(Device device) const;

 private:
  friend Foreign;

  /// What all copies of a handle share. It frees `data` unless that has an `owner`.
  struct Block {
    Block(const Shape& shape, DType dtype, Device device);
    Block(const Block&) = delete;
    Block& operator=(const Block&) = delete;
    ~Block();

    Shape shape;
    int64_t size;
    DType dtype;
    Device device;
    void* data = nullptr;
    bool borrowed = false, is_view = false;    // a view comes from `reshape`
    std::shared_ptr<const void> owner;         // keeps borrowed, lent or viewed memory alive
    alignas(16) std::byte inline_storage[16];  // spares a tiny host array its own allocation
  };

  explicit Array(std::shared_ptr<const Block> block) : block_(std::move(block)) {}
  /// `borrow` without checks, for memory that kernels are known to be able to read.
  static Array borrow_unchecked(const void* data, const Shape& shape, DType dtype, Device device,
                                std::shared_ptr<const void> owner);

  const Block& block() const {
    if (!block_) throw_missing();
    return *block_;
  }
  [[noreturn]] static void throw_missing();

  std::shared_ptr<const Block> block_;
};

/// "float32[2, 3]", followed by the device unless that is the CPU.
std::string to_text(const Array& array);
std::string describe(const Shape& shape, DType dtype, Device device);

/// The elements as nested lists, with the middle of long axes left out.
std::string format_values(const Array& array);

}  // namespace pullback
