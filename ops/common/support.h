// What all ops share: argument checks, the rule for half precision, and launching a kernel.
#pragma once

#include <initializer_list>

#include "core/backend.h"
#include "core/kernels/views.h"
#include "pullback/tape.h"

namespace pullback {

// ---- Checks ----

/// The axis of `x` that `axis` names. `extra` more are allowed, for ops that add axes.
int checked_axis(int64_t axis, const Tensor& x, int extra = 0);

/// The most for an integer option, so that index arithmetic cannot overflow.
inline constexpr int64_t largest_option = INT32_MAX;
void check_option(const char* name, int64_t value, int64_t least, int64_t most = largest_option);
void check_finite(const char* name, double value);

/// `x` must match `form`, which lists a length for each axis or -1 for any. `words` spells it out.
void check_shape(const char* name, const Tensor& x, const Shape& form, std::string_view words);

/// Checks that `indices` are integers from `low` to `high`, and gives them in memory that nobody
/// else can change. It waits for their device.
Array checked_indices(const char* name, const Tensor& indices, int64_t low, int64_t high);

/// The device of all the tensors but those that are `none`.
Device common_device(Tensors xs);
Shape broadcast_shapes(const Shape& a, const Shape& b);
DType promote(DType a, DType b);

// ---- Precision ----

constexpr DType widened(DType dtype) { return is_half(dtype) ? DType::float32 : dtype; }

/// A public op passes its inputs through `in` and its result through `out`. Both are recorded
/// casts, so the op and its gradient compute in at least float32 and round once.
struct Precision {
  /// For operands on one device, of which at least one is a float.
  explicit Precision(Tensors xs);
  /// For an op that also has a meaning for integers, and gives float32 for them.
  static Precision real(const Tensor& x);
  explicit Precision(DType result) : result(result), compute(widened(result)) {}

  Tensor in(const Tensor& x) const;
  Tensor out(const Tensor& y) const;

  DType result, compute;
};

// ---- Launching ----

/// A new array on the operands' device, filled by the kernel `make(its data)`. Kernels never see an
/// empty array: where an operand is empty the result is a sum of nothing, and so zeros.
template <class MakeKernel>
Array compute(const Shape& shape, DType dtype, std::initializer_list<const Array*> operands,
              const MakeKernel& make) {
  const Device device = (*operands.begin())->device();
  for (const Array* operand : operands) {
    if (*operand && operand->size() == 0) return Array::full(shape, 0, dtype, device);
  }
  Array out = Array::empty(shape, dtype, device);
  if (out.size() > 0) launch(device, make(out.mutable_data()));
  return out;
}

inline const void* data_or_null(const Tensor& x) { return x ? x.array().data() : nullptr; }

/// The shape as the axes before `first`, those from there up to `last`, and the rest.
inline kernel::AxisView axis_view(const Shape& shape, int first, int last) {
  return {shape.part(0, first).elements(), shape.part(first, last).elements(),
          shape.part(last, shape.rank()).elements()};
}

/// `x` if the gradient of `reader` will need it, so that a step keeps no more than it must.
inline Tensor saved_for(const Tensor& reader, const Tensor& x) {
  return reader.requires_grad() ? x : none;
}

}  // namespace pullback
