// Imports memory that the library did not write. Every such import goes through this file.
//
// NumPy, DLPack, checkpoints, pickles and `Array`'s own constructors all describe their elements
// as a `Foreign`. What comes out is what kernels rely on: dense, aligned, in this machine's byte
// order, of one of the seven dtypes, and with bools that are 0 or 1.
#pragma once

#include <optional>

#include "pullback/array.h"

namespace pullback {

/// How one element is stored.
struct Encoding {
  enum Kind { boolean, signed_integer, unsigned_integer, ieee_float, brain_float };
  static Encoding of(DType dtype);

  /// The dtype that holds every such value, if there is one. Narrow and unsigned integers widen.
  std::optional<DType> dtype() const;
  bool operator==(const Encoding&) const = default;

  Kind kind;
  int64_t bytes;
  bool byte_swapped = false;
};

/// A description of elements in someone else's memory. It owns nothing.
struct Foreign {
  /// Row-major elements with no gaps.
  static Foreign dense(const void* data, const Shape& shape, Encoding encoding, Device device = {});
  /// Elements that lie `strides` elements apart.
  static Foreign strided(const void* data, const Shape& shape, const Shape& strides,
                         Encoding encoding, Device device = {});

  Array copy_to(Device target) const;
  /// Shares the memory, which `owner` keeps alive, if kernels can read it as it is, or else copies.
  Array borrow(std::shared_ptr<const void> owner) const;

  const void* data;
  Shape shape, byte_strides;
  Encoding encoding;
  Device device;
};

/// The array, or a copy if it is borrowed. Indices and masks go through this before they are
/// checked, so that their owner cannot change them between the check and the kernel.
Array unshared(const Array& array);

}  // namespace pullback
