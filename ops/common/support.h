// What all ops share: argument checks, the rule for half precision, and launching a kernel.
#pragma once

#include <initializer_list>

#include "core/backend.h"
#include "core/kernels/views.h"
#include "pullback/tape.h"

namespace pullback {

// ---- Checks ----

/// `axis` counted from the start, after checking that x has it. An op that adds axes to x gives
/// their number as `new_axes`.
int checked_axis(int64_t axis, const Tensor& x, int new_axes = 0);

/// The default limit of an integer option. A product of two such values still fits an int64.
inline constexpr int64_t largest_option = INT32_MAX;
/// Throws unless low <= value <= high.
void check_option(const char* name, int64_t value, int64_t low, int64_t high = largest_option);
void check_finite(const char* name, double value);

/// In a shape that `check_shape` expects, an axis that may have any length.
inline constexpr int64_t any_length = -1;
/// Throws unless x has the `expected` shape. The message says "`name` must be `description`".
void check_shape(const char* name, const Tensor& x, const Shape& expected,
                 std::string_view description);

/// The device that the tensors are on, ignoring any that is `none`. Throws if they differ.
Device common_device(Tensors xs);
/// The shape that both broadcast to, by NumPy's rule. Throws if there is none.
Shape broadcast_shapes(const Shape& a, const Shape& b);
/// The later of the two in the order of `DType`, except that float16 with bfloat16 is float32.
DType promote(DType a, DType b);

// ---- Precision ----

/// The dtype that kernels compute in: float32 for a half, and otherwise the dtype itself.
constexpr DType widened(DType dtype) { return is_half(dtype) ? DType::float32 : dtype; }

/// A public op passes its inputs through `in` and its result through `out`. Both are recorded
/// casts, so the op and its gradient compute in at least float32 and round once.
struct Precision {
  /// For operands on one device, of which at least one is a float.
  explicit Precision(Tensors xs);
  /// For an op that also has a meaning for integers, and gives float32 for them.
  static Precision real(const Tensor& x);
  explicit Precision(DType result) : result(result), compute(widened(result)) {}

  /// x cast to `compute`. `none` stays `none`.
  Tensor in(const Tensor& x) const;
  /// y cast to `result`.
  Tensor out(const Tensor& y) const;

  DType result, compute;  // the dtypes that the user gets, and that the kernel runs in
};

/// The precision of an op that reads images of this `size` at `coordinates`. Any of `values` but
/// the first may be `none`. It also checks the lengths.
Precision sampling_precision(Tensors values, const Tensor& coordinates, const Shape& size);

// ---- Launching ----

/// Allocates a result on the operands' device, and launches `make_kernel(its data pointer)` to fill
/// it. Kernels never see an empty array: if an operand is empty, the result is an empty sum, so 0.
template <class MakeKernel>
Array compute(const Shape& shape, DType dtype, std::initializer_list<const Array*> operands,
              const MakeKernel& make_kernel) {
  const Device device = (*operands.begin())->device();
  for (const Array* operand : operands) {
    if (*operand && operand->size() == 0) return Array::full(shape, 0, dtype, device);
  }
  Array out = Array::empty(shape, dtype, device);
  if (out.size() > 0) launch(device, make_kernel(out.mutable_data()));
  return out;
}

inline const void* data_or_null(const Tensor& x) { return x ? x.array().data() : nullptr; }

/// The shape as [outer, length, inner], where `length` merges the axes in [first, last).
inline kernel::AxisView axis_view(const Shape& shape, int first, int last) {
  return {shape.part(0, first).elements(), shape.part(first, last).elements(),
          shape.part(last, shape.rank()).elements()};
}

/// For a pullback in which only the gradient of `input` reads `value`: `value` if that gradient can
/// be asked for, and otherwise `none`, so that the tape does not keep it alive.
inline Tensor saved_for(const Tensor& input, const Tensor& value) {
  return input.requires_grad() ? value : none;
}

}  // namespace pullback
