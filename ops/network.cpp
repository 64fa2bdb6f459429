// The classification loss, composed of other ops.
#include "pullback/network.h"

#include "ops/common/gather.h"
#include "pullback/elementwise.h"
#include "pullback/reduce.h"

namespace pullback {

Tensor cross_entropy(const Tensor& input, const Tensor& target,
                     const CrossEntropyOptions& options) {
  const Call call("cross_entropy");
  const Precision precision({input});
  common_device({input, target});
  if (input.rank() == 0) throw ValueError("input must be [N, C, ...] or [C], but is ", input, ".");
  const int axis = input.rank() == 1 ? 0 : 1;
  const Shape& shape = input.shape();
  if (!is_integer(target.dtype())) {
    throw TypeError("target must hold class numbers as int32 or int64, but is ", target, ".");
  }
  check_shape("target", target, shape.part(0, axis) + shape.part(axis + 1, input.rank()),
              text("the shape of input ", input, " without its class axis"));
  if (options.reduction == Reduction::mean && target.size() == 0) {
    throw ValueError("there is no mean over the empty target ", target, ".");
  }
  if (shape[axis] == 0 && target.size() > 0) throw ValueError("input ", input, " has no classes.");
  const Tensor is_counted = target != options.ignore_index;
  const Array classes = checked_indices("target", target, 0, shape[axis] - 1, options.ignore_index);

  // Ignored logits are replaced, as a NaN among them would survive being multiplied by 0. The CPU
  // skips that pass if none is ignored. A GPU always runs it, since reading `count` would wait.
  Tensor logits = precision.in(input);
  const Tensor count = sum(is_counted);
  if (!input.device().is_cpu() || count.item() < static_cast<double>(target.size())) {
    logits = where(expand_dims(is_counted, axis), logits, 0);
  }
  const Tensor log_probabilities = log_softmax(logits, axis);
  const GatherIndices selection(shape, target.shape(), axis_view(shape, axis, axis + 1),
                                /*count=*/1, classes);
  const auto notation = [&] { return text("take_along_axis($0, $1, axis=", axis, ")"); };
  const Tensor chosen =
      written_as(gather("take_along_axis", log_probabilities, selection), notation, {target});
  const Tensor losses = where(is_counted, -chosen, 0);
  if (options.reduction == Reduction::none) return precision.out(losses);
  const Tensor total = sum(losses);
  return precision.out(options.reduction == Reduction::sum ? total : total / count);
}

}  // namespace pullback
