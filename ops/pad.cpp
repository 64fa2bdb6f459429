// Padding. A constant surrounds a copy, and the other modes are a gather along each axis.
#include "ops/common/gather.h"
#include "ops/common/strided_slice.h"
#include "pullback/movement.h"

namespace pullback {
namespace {

/// The element of an axis that `position` shows, which may lie any distance beyond either end.
int64_t source_of(int64_t position, int64_t length, PadMode mode) {
  if (mode == PadMode::edge || length == 1) return std::clamp<int64_t>(position, 0, length - 1);
  const int64_t period = 2 * (length - 1), phase = std::abs(position) % period;
  return std::min(phase, period - phase);
}

Tensor pad_axis(const Tensor& x, int axis, int64_t before, int64_t padded_length, PadMode mode) {
  const int64_t length = x.shape()[axis];
  if (padded_length == length) return x;
  if (length == 0) {
    throw ValueError("axis ", axis, " is empty, so it has nothing to repeat. Pad with a constant.");
  }
  if (x.size() == 0) {  // There is nothing to gather, and the table could be huge.
    return StridedSlice(x.shape().with(axis, padded_length)).narrow(axis, before, length).place(x);
  }
  Array sources = Array::empty({padded_length}, DType::int64);
  auto* source = static_cast<int64_t*>(sources.mutable_data());
  for (int64_t i = 0; i < padded_length; ++i) source[i] = source_of(i - before, length, mode);
  return gather(
      "pad", x,
      GatherIndices::shared(x.shape(), x.shape().with(axis, padded_length),
                            axis_view(x.shape(), axis, axis + 1), sources.to(x.device())));
}

}  // namespace

Tensor pad(const Tensor& x, const std::vector<std::array<int64_t, 2>>& pad_width, Scalar value,
           PadMode mode) {
  const Call call("pad");
  if (pad_width.size() != 1 && std::ssize(pad_width) != x.rank()) {
    throw ValueError("pad_width must be one (before, after) pair, or one for each axis of ", x,
                     ", but has ", pad_width.size(), ".");
  }
  const auto widths = [&](int axis) { return pad_width[pad_width.size() == 1 ? 0 : axis]; };
  Shape padded = x.shape();
  for (int axis = 0; axis < x.rank(); ++axis) {
    for (const int64_t width : widths(axis)) {
      check_option("pad_width", width, 0, kernel::max_elements);
      padded[axis] += width;
    }
  }
  padded.elements();  // throws before the strides could overflow

  if (mode == PadMode::constant) {
    StridedSlice interior(padded);
    for (int axis = 0; axis < x.rank(); ++axis)
      interior.narrow(axis, widths(axis)[0], x.shape()[axis]);
    return interior.place(x, value);
  }
  if (value.real() != 0) {
    throw ValueError("only the mode 'constant' takes a value, but ", value.real(), " was given.");
  }
  Array::empty(padded, x.dtype(), x.device());  // refuses what is too large before the long loops
  // The gradient adds up the copies of an element, which for a half must happen in float32.
  const Precision precision(x.dtype());
  Tensor y = precision.in(x);
  for (int axis = x.rank() - 1; axis >= 0; --axis) {
    y = pad_axis(y, axis, widths(axis)[0], padded[axis], mode);
  }
  return precision.out(y);
}

}  // namespace pullback
