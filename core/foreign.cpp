#include "core/foreign.h"

#include <array>

#include "core/backend.h"
#include "core/elements.h"
#include "core/kernels/movement.h"
#include "core/loop.h"
#include "core/parallel.h"

namespace pullback {
namespace {

/// No system maps its first page. A null pointer that a view has moved along often lands there.
constexpr std::uintptr_t first_page_end = 4096;

/// The range of bytes that the elements cover, as offsets from the first element.
kernel::Range byte_range(const Foreign& x) {
  constexpr int64_t max_span = int64_t{1}
                               << 58;  // per axis, so that `max_rank` of them fit an int64
  kernel::Range range{0, x.encoding.bytes};
  for (int axis = 0; axis < x.shape.rank(); ++axis) {
    int64_t span = 0;
    if (__builtin_mul_overflow(x.byte_strides[axis], x.shape[axis] - 1, &span) || span > max_span ||
        span < -max_span) {
      throw ValueError("the strides of an array of shape ", x.shape, " reach past any memory.");
    }
    (span < 0 ? range.begin : range.end) += span;
  }
  return range;
}

DType checked_dtype(const Foreign& x) {
  const std::optional<DType> dtype = x.encoding.dtype();
  if (!dtype) {
    throw TypeError("no dtype holds these elements of ", x.encoding.bytes,
                    " bytes. Convert them to a real float or a signed integer.");
  }
  if (x.shape.elements() == 0) return *dtype;
  if (reinterpret_cast<std::uintptr_t>(x.data) < first_page_end) {
    throw ValueError("an array of shape ", x.shape,
                     " has no memory behind it. Have its owner make a plain copy, and pass that.");
  }
  byte_range(x);  // throws if the strides overflow
  return *dtype;
}

bool is_dense(const Foreign& x) {
  const Shape dense = dense_strides(x.shape);
  for (int axis = 0; axis < x.shape.rank(); ++axis) {
    if (x.shape[axis] > 1 && x.byte_strides[axis] != dense[axis] * x.encoding.bytes) return false;
  }
  return true;
}

/// Whether the elements are aligned and in the encoding of `dtype`, so that they need no
/// conversion.
bool has_plain_elements(const Foreign& x, DType dtype) {
  // Every element is aligned if the address and the strides are, and so if their bitwise OR is.
  auto offsets = reinterpret_cast<std::uintptr_t>(x.data);
  for (int axis = 0; axis < x.shape.rank(); ++axis) {
    if (x.shape[axis] > 1) offsets |= x.byte_strides[axis];
  }
  return x.encoding == Encoding::of(dtype) && offsets % x.encoding.bytes == 0;
}

/// Any byte but 0 means true to NumPy, and image libraries store 255.
bool holds_only_0_and_1(const Array& bools) {
  const Array host = bools.to(Device());
  const auto* bytes = static_cast<const std::uint8_t*>(host.data());
  std::uint8_t bits = 0;
  for (int64_t i = 0, size = host.size(); i < size; ++i) bits |= bytes[i];
  return bits <= 1;
}

/// Fills `out` with elements of type `To`, from host elements of type `From` that may have any
/// strides, alignment and byte order.
template <class From, class To>
void convert_elements(const Foreign& x, Array& out) {
  const kernel::Loop<1> loop = plan_loop<1>(x.shape, {x.byte_strides});
  const int64_t length = loop.shape[loop.rank - 1], stride = loop.strides[0][loop.rank - 1];
  const auto convert_row = [](const std::byte* from, auto step, auto swapped, int64_t count,
                              To* __restrict to) {
    for (int64_t i = 0; i < count; ++i) {
      std::array<std::byte, sizeof(From)> bytes;
      memcpy(&bytes, from + i * step, sizeof bytes);
      if (swapped) std::reverse(bytes.begin(), bytes.end());
      // NOLINTNEXTLINE(bugprone-signed-char-misuse): an int8 is a number here.
      to[i] = static_cast<To>(kernel::bits_as<From>(bytes));
    }
  };
  parallel_for(loop.size, /*nanoseconds=*/0.5, [&](int64_t flat, int64_t end) {
    while (flat < end) {
      int64_t offset = 0;
      kernel::add_offsets(loop, flat, &offset);
      const auto* from = static_cast<const std::byte*>(x.data) + offset;
      To* to = static_cast<To*>(out.mutable_data()) + flat;
      const int64_t count = std::min(end - flat, length - flat % length);
      // The usual case passes its stride and byte order as constants, so that the loop vectorises.
      if (stride == sizeof(From) && !x.encoding.byte_swapped) {
        convert_row(from, std::integral_constant<int64_t, sizeof(From)>(), std::false_type(), count,
                    to);
      } else {
        convert_row(from, stride, x.encoding.byte_swapped, count, to);
      }
      flat += count;
    }
  });
}

Array convert_on_host(const Foreign& x, DType dtype) {
  Array out = Array::empty(x.shape, dtype);
  kernel::with_unsigned_of_size(x.encoding.bytes, [&]<class Word>(Word) {
    if (x.encoding.kind == Encoding::boolean) return convert_elements<std::uint8_t, bool>(x, out);
    if (x.encoding.bytes == item_size(dtype)) return convert_elements<Word, Word>(x, out);
    using Wider = std::conditional_t<sizeof(Word) < 4, int32_t, int64_t>;
    if (x.encoding.kind == Encoding::unsigned_integer) return convert_elements<Word, Wider>(x, out);
    convert_elements<std::make_signed_t<Word>, Wider>(x, out);
  });
  return out;
}

/// Downloads the bytes that the elements cover, and converts them on the host.
Array download_and_convert(Foreign x, DType dtype) {
  const kernel::Range range = byte_range(x);
  Array bytes = Array::empty({range.size()}, DType::boolean);
  backend_for(x.device).download(x.device.index(), bytes.mutable_data(),
                                 static_cast<const std::byte*>(x.data) + range.begin, range.size());
  x.data = static_cast<const std::byte*>(bytes.data()) - range.begin;
  return convert_on_host(x, dtype);
}

}  // namespace

Encoding Encoding::of(DType dtype) {
  if (dtype == DType::boolean) return {boolean, 1};
  if (dtype == DType::bfloat16) return {brain_float, 2};
  return {is_float(dtype) ? ieee_float : signed_integer, item_size(dtype)};
}

std::optional<DType> Encoding::dtype() const {
  for (int i = 0; i <= static_cast<int>(DType::float64); ++i) {
    if (of(static_cast<DType>(i)) == Encoding{kind, bytes}) return static_cast<DType>(i);
  }
  // Other integers widen to a signed type that holds them. None holds a uint64.
  if (kind != signed_integer && kind != unsigned_integer) return std::nullopt;
  if (bytes == 1 || bytes == 2) return DType::int32;
  return bytes == 4 ? std::optional(DType::int64) : std::nullopt;
}

Foreign Foreign::dense(const void* data, const Shape& shape, Encoding encoding, Device device) {
  shape.elements();  // throws before the strides could overflow
  return strided(data, shape, dense_strides(shape), encoding, device);
}

Foreign Foreign::strided(const void* data, const Shape& shape, const Shape& strides,
                         Encoding encoding, Device device) {
  if (strides.rank() != shape.rank()) {
    throw ValueError("shape ", shape, " needs one stride for each axis, but has ", strides, ".");
  }
  Foreign x{data, shape, strides, encoding, device};
  for (int axis = 0; axis < shape.rank(); ++axis) {
    int64_t& bytes = x.byte_strides[axis];
    // An overflow is refused later, and only if the axis is long enough for its stride to matter.
    if (__builtin_mul_overflow(strides[axis], encoding.bytes, &bytes)) bytes = INT64_MAX;
  }
  return x;
}

Array Foreign::copy_to(Device target) const {
  const DType dtype = checked_dtype(*this);
  if (shape.elements() == 0) return Array::empty(shape, dtype, target);
  if (dtype == DType::boolean || !has_plain_elements(*this, dtype)) {
    const Array host =
        device.is_cpu() ? convert_on_host(*this, dtype) : download_and_convert(*this, dtype);
    return host.to(target);
  }
  if (device.is_cpu() && is_dense(*this)) {
    Array out = Array::empty(shape, dtype, target);
    backend_for(target).upload(target.index(), out.mutable_data(), data, out.bytes());
    return out;
  }
  Shape strides = byte_strides;
  for (int axis = 0; axis < shape.rank(); ++axis) strides[axis] /= encoding.bytes;
  Array out = Array::empty(shape, dtype, device);
  launch(device, kernel::Copy{encoding.bytes, plan_loop<2>(shape, {strides, dense_strides(shape)}),
                              data, out.mutable_data()});
  return out.to(target);
}

Array Foreign::borrow(std::shared_ptr<const void> owner) const {
  const DType dtype = checked_dtype(*this);
  if (shape.elements() > 0 && has_plain_elements(*this, dtype) && is_dense(*this)) {
    Array shared = Array::borrow_unchecked(data, shape, dtype, device, std::move(owner));
    // Any copy is made here, while `shared` still keeps the memory alive.
    return dtype != DType::boolean || holds_only_0_and_1(shared) ? shared : copy_to(device);
  }
  return copy_to(device);
}

Array unshared(const Array& array) {
  if (!array.is_borrowed()) return array;
  return Foreign::dense(array.data(), array.shape(), Encoding::of(array.dtype()), array.device())
      .copy_to(array.device());
}

}  // namespace pullback
