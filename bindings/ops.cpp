// Binds the ordinary ops, under the names of the Python array API standard.
#include "bindings/define.h"
#include "pullback/indexing.h"
#include "pullback/matmul.h"
#include "pullback/reduce.h"

namespace pullback::python {

PULLBACK_CHOICES(PadMode, "'constant', 'reflect', 'edge'");

namespace {

/// Adds an op both as `name(x, parameters)` and as the Tensor method `x.name(parameters)`.
template <class Function>
void def_with_method(py::module_& m, const char* name, const char* parameters, const char* doc,
                     Function function) {
  def(m, text(name, "(x, ", parameters, ")"), doc, function);
  def(tensor_class(), text(name, "(self, ", parameters, ")"), doc, function);
}

/// Reads NumPy's forms: one width, one (before, after) pair, or a pair or width for each axis.
std::vector<std::array<int64_t, 2>> read_pad_widths(py::handle pad_width) {
  const py::object given = tolist_if_array(pad_width);
  const bool is_per_axis =
      py::isinstance(given, py::module_::import("collections.abc").attr("Sequence")) &&
      (py::len(given) == 0 || PySequence_Check(given[py::int_(0)].ptr()) != 0);
  std::vector<std::array<int64_t, 2>> widths;
  for (const py::handle entry :
       read_list({is_per_axis ? given : py::object(py::make_tuple(given)), "pad_width"})) {
    const auto pair = read<Shape>({entry, "pad_width"});
    if (pair.rank() != 1 && pair.rank() != 2) {
      throw ValueError("pad_width must hold (before, after) pairs, but holds ", pair, ".");
    }
    widths.push_back({pair[0], pair[-1]});
  }
  return widths;
}

std::vector<Tensor> split_as_numpy(const Tensor& x, py::handle where, int64_t axis) {
  const Call call("split");
  const py::object given = tolist_if_array(where);
  const Argument argument{given, "indices_or_sections"};
  const auto split_at = [&](const auto& indices_or_sections) {
    const GilRelease no_gil(is_expensive(x));
    return split(x, indices_or_sections, axis);
  };
  return py::isinstance<py::iterable>(given) ? split_at(read<std::vector<int64_t>>(argument))
                                             : split_at(read<int64_t>(argument));
}

void add_reductions(py::module_& m) {
  const char* axis_options = "axis=None, keepdims=False";
  def_with_method(
      m, "sum", axis_options,
      "The sum over `axis`, which is an integer, a sequence of them, or None for all axes.\n"
      "With `keepdims`, those axes stay with length 1. Bools and integers give int64.",
      sum);
  def_with_method(m, "mean", axis_options,
                  "The mean over `axis`. The arguments are those of `sum`.", mean);
  def_with_method(
      m, "std", "axis=None, keepdims=False, correction=0",
      "The standard deviation over `axis`, which is as in `sum`. For n elements, the squared\n"
      "deviations are divided by `n - correction`. Where the result is 0, so is its gradient.",
      stddev);
  def_with_method(
      m, "max", axis_options,
      "The largest element over `axis`, which is as in `sum`, or NaN if there is one. If\n"
      "several are equal, the first gets the gradient.",
      max);
  def_with_method(
      m, "min", axis_options,
      "The smallest element over `axis`, which is as in `sum`, or NaN if there is one. If\n"
      "several are equal, the first gets the gradient.",
      min);
  def_with_method(
      m, "argmax", axis_options,
      "The index of the first largest element along one `axis`, or with None its index in the\n"
      "flattened tensor. NaN counts as the largest.",
      argmax);
  def_with_method(
      m, "argmin", axis_options,
      "The index of the first smallest element along one `axis`, or with None its index in the\n"
      "flattened tensor. NaN counts as the smallest.",
      argmin);
  def_with_method(m, "any", axis_options,
                  "Whether any element over `axis`, which is as in `sum`, is other than 0.", any);
  def_with_method(m, "all", axis_options,
                  "Whether every element over `axis`, which is as in `sum`, is other than 0.", all);
  def(m, "vector_norm(x, axis=None, keepdims=False, ord=2)",
      "`sum(abs(x) ** ord) ** (1 / ord)` over `axis`, which is as in `sum`. `ord` may also be\n"
      "0 or infinite, as in NumPy. Where the result is 0, so is its gradient.",
      vector_norm);
  def(m, "matmul(x1, x2)",
      "`x1 @ x2`: `[..., M, K]` times `[..., K, N]` gives `[..., M, N]`, and the leading axes\n"
      "broadcast. A vector is a row on the left and a column on the right. At least one\n"
      "operand must be a float.",
      matmul);
}

void add_movement(py::module_& m) {
  def(m, "reshape(x, shape)",
      "The same elements in another `shape`, without a copy. One length may be -1, to be\n"
      "inferred.",
      reshape);
  def(m, "permute_dims(x, axes)",
      "Reorders the axes: axis i of the result is axis `axes[i]` of `x`.", permute_dims);
  def(m, "broadcast_to(x, shape)",
      "Repeats `x` along its axes of length 1, and along new leading axes, to fill `shape`.",
      broadcast_to);
  def(m, "expand_dims(x, axis=0)", "Inserts an axis of length 1 at position `axis`.", expand_dims);
  def(m, "squeeze(x, axis)",
      "Removes `axis`, an integer or a sequence of them. Each of those axes must have length 1.",
      squeeze);
  def(m, "flip(x, axis=None)",
      "Reverses the order along `axis`: an integer, a sequence of them, or None for all axes.",
      flip);
  def(m, "concat(arrays, axis=0)",
      "Joins a sequence of tensors along an existing `axis`. With None, it flattens them first.",
      [](std::vector<Tensor> arrays, std::optional<int64_t> axis) {
        if (axis) return concat(arrays, *axis);
        for (Tensor& x : arrays) x = reshape(x, {x.size()});
        return concat(arrays);
      });
  def(m, "stack(arrays, axis=0)", "Joins a sequence of tensors of one shape along a new `axis`.",
      [](const std::vector<Tensor>& arrays, int64_t axis) { return stack(arrays, axis); });
  def(m, "unstack(x, axis=0) -> tuple[Tensor, ...]",
      "The inverse of `stack`: a tuple of `x` at each position of `axis`, without that axis.",
      [](const Tensor& x, int64_t axis) {
        std::vector<Tensor> parts;
        {
          const GilRelease no_gil(is_expensive(x));
          parts = unstack(x, axis);
        }
        return to_tuple(parts);
      });
  def(m, "split(x, indices_or_sections, axis=0) -> list[Tensor]",
      "Cuts `x` along `axis`, as NumPy does. An integer is the number of equal parts, and a\n"
      "sequence holds the indices at which to cut. PyTorch's `split` takes lengths instead.",
      split_as_numpy);
  def(m, "take(x, indices, axis=None)",
      "Picks the positions `indices` along `axis`, whose place in the shape is taken by the\n"
      "axes of `indices`. `axis` may be None only if `x` is a vector. Negative indices count\n"
      "from the end.",
      take);
  def(m, "take_along_axis(x, indices, axis=-1)",
      "Picks one position along `axis` for each element of `indices`. For axis 1,\n"
      "`out[i, j] = x[i, indices[i, j]]`. The other axes broadcast.",
      take_along_axis);
  def(m, "pad(x, pad_width, constant_values=0, mode='constant')",
      "Adds elements before and after each axis. As in NumPy, `pad_width` is one width, one\n"
      "`(before, after)` pair, or one pair for each axis.\n\n"
      "The mode 'constant' adds the number `constant_values`, 'reflect' the mirror image about\n"
      "the end element, and 'edge' copies of that element. A width may exceed its axis.",
      [](const Tensor& x, py::handle pad_width, Scalar value, PadMode mode) {
        const Call call("pad");
        const auto widths = read_pad_widths(pad_width);
        const GilRelease no_gil(is_expensive(x));
        return pad(x, widths, value, mode);
      });
}

const Bindings bindings([](py::module_& m) {
  add_reductions(m);
  add_movement(m);
});

}  // namespace
}  // namespace pullback::python
