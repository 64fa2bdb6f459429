// The ordinary ops, under the names of the Python array API standard.
#include "bindings/define.h"
#include "pullback/indexing.h"
#include "pullback/matmul.h"
#include "pullback/reduce.h"

namespace pullback::python {
namespace {

/// An op that is also a method.
template <class Function>
void def_with_method(py::module_& m, const char* name, const char* rest, const char* doc,
                     Function function) {
  def(m, text(name, "(x, ", rest, ")"), doc, function);
  def(tensor_class(), text(name, "(self, ", rest, ")"), doc, function);
}

/// NumPy's forms: one width, one (before, after) pair, or a pair or width for each axis.
std::vector<std::array<int64_t, 2>> read_widths(py::handle pad_width) {
  const py::object given = as_plain(pad_width);
  const bool nested =
      py::isinstance(given, py::module_::import("collections.abc").attr("Sequence")) &&
      (py::len(given) == 0 || PySequence_Check(given[py::int_(0)].ptr()) != 0);
  std::vector<std::array<int64_t, 2>> widths;
  for (const py::handle each :
       items_of({nested ? given : py::object(py::make_tuple(given)), "pad_width"})) {
    const auto pair = read<Shape>({each, "pad_width"});
    if (pair.rank() != 1 && pair.rank() != 2) {
      throw ValueError("pad_width must hold (before, after) pairs, but holds ", pair, ".");
    }
    widths.push_back({pair[0], pair[-1]});
  }
  return widths;
}

void add_elementwise(py::module_& m) {
  def(m, "astype(x, dtype)", "x in a dtype. Between floats, its gradient is converted back.",
      astype);
  def(m, "negative(x)", "-x.", negative);
  def(m, "abs(x)", "|x|. The slope at 0 is 0.", abs);
  def(m, "exp(x)", "e to the power x.", exp);
  def(m, "log(x)", "The natural logarithm.", log);
  def(m, "log1p(x)", "log(1 + x), accurate for small x.", log1p);
  def(m, "sqrt(x)", "The square root.", sqrt);
  def(m, "sin(x)", "The sine of x radians.", sin);
  def(m, "cos(x)", "The cosine of x radians.", cos);
  def(m, "tanh(x)", "The hyperbolic tangent.", tanh);
  def(m, "floor(x)", "The largest whole number that is at most x. The slope is 0.", floor);
  def(m, "round(x)", "The nearest whole number; halves go to the even one. The slope is 0.", round);
  def(m, "isfinite(x)", "True where x is neither infinite nor NaN.", isfinite);
  def(m, "bitwise_invert(x)", "~x, of bools or integers.", bitwise_invert);

  def(m, "add(x1, x2)", "x1 + x2.", add);
  def(m, "subtract(x1, x2)", "x1 - x2.", subtract);
  def(m, "multiply(x1, x2)", "x1 * x2.", multiply);
  def(m, "divide(x1, x2)", "x1 / x2. Integers give float32.", divide);
  def(m, "pow(x1, x2)", "x1 ** x2.", pow);
  def(m, "maximum(x1, x2)", "The larger. NaN wins, and on a tie x1 gets the gradient.", maximum);
  def(m, "minimum(x1, x2)", "The smaller. NaN wins, and on a tie x1 gets the gradient.", minimum);
  def(m, "equal(x1, x2)", "x1 == x2.", equal);
  def(m, "not_equal(x1, x2)", "x1 != x2.", not_equal);
  def(m, "less(x1, x2)", "x1 < x2.", less);
  def(m, "less_equal(x1, x2)", "x1 <= x2.", less_equal);
  def(m, "greater(x1, x2)", "x1 > x2.", greater);
  def(m, "greater_equal(x1, x2)", "x1 >= x2.", greater_equal);
  def(m, "bitwise_and(x1, x2)", "x1 & x2, of bools or integers.", bitwise_and);
  def(m, "bitwise_or(x1, x2)", "x1 | x2, of bools or integers.", bitwise_or);
  def(m, "clip(x, min=None, max=None)",
      "x, kept within the bounds. On a bound, x gets the gradient.", clip);
  def(m, "where(condition, x1, x2)", "x1 where the bool condition holds, and x2 elsewhere.", where);
}

void add_reductions(py::module_& m) {
  const char* axes = "axis=None, keepdims=False";
  def_with_method(m, "sum", axes, "The sum over some axes, or all. Bools and integers give int64.",
                  sum);
  def_with_method(m, "mean", axes, "The mean over some axes, or all.", mean);
  def_with_method(m, "std", "axis=None, keepdims=False, correction=0",
                  "The root of the squared deviations' sum over (n - correction).", stddev);
  def_with_method(m, "max", axes,
                  "The largest element. NaN wins, and the first winner gets the gradient.", max);
  def_with_method(m, "min", axes,
                  "The smallest element. NaN wins, and the first winner gets the gradient.", min);
  def_with_method(m, "argmax", axes,
                  "Where the first largest element is, along an axis or in row-major order.",
                  argmax);
  def_with_method(m, "argmin", axes,
                  "Where the first smallest element is, along an axis or in row-major order.",
                  argmin);
  def(m, "vector_norm(x, axis=None, keepdims=False, ord=2)",
      "The sum of |x|**ord, to the power 1/ord. The gradient at 0 is 0.", vector_norm);
  def(m, "matmul(x1, x2)", "x1 @ x2: the product over the last two axes. The others broadcast.",
      matmul);
}

void add_movement(py::module_& m) {
  def(m, "reshape(x, shape)", "The same elements in another shape. One length may be -1.", reshape);
  def(m, "permute_dims(x, axes)", "Axis i of the result is axis axes[i] of x.", permute_dims);
  def(m, "broadcast_to(x, shape)", "x, repeated along new axes and those of length 1.",
      broadcast_to);
  def(m, "expand_dims(x, axis=0)", "x with a new axis of length 1.", expand_dims);
  def(m, "squeeze(x, axis)", "x without the listed axes, which must have length 1.", squeeze);
  def(m, "flip(x, axis=None)", "x in reverse order along some axes, or all.", flip);
  def(m, "concat(arrays, axis=0)", "Joins tensors along an axis; with None, end to end and flat.",
      [](std::vector<Tensor> arrays, std::optional<int64_t> axis) {
        if (axis) return concat(arrays, *axis);
        for (Tensor& x : arrays) x = reshape(x, {x.size()});
        return concat(arrays);
      });
  def(m, "stack(arrays, axis=0)", "Joins tensors of one shape along a new axis.",
      [](const std::vector<Tensor>& arrays, int64_t axis) { return stack(arrays, axis); });
  def(m, "take(x, indices, axis=None)",
      "Replaces an axis of x by the axes of indices. Only a vector may leave the axis out.", take);
  def(m, "take_along_axis(x, indices, axis=-1)",
      "out[i, j] = x[i, indices[i, j]] for axis 1. The other axes broadcast.", take_along_axis);
  def(m, "pad(x, pad_width, *, constant_values=0)",
      "Adds elements before and after each axis. pad_width is as in numpy.pad.",
      [](const Tensor& x, py::handle pad_width, Scalar value) {
        const Call call("pad");
        const auto widths = read_widths(pad_width);
        const Unlocked unlocked(is_heavy(x));
        return pad(x, widths, value);
      });
}

const Bindings bindings([](py::module_& m) {
  add_elementwise(m);
  add_reductions(m);
  add_movement(m);
});

}  // namespace
}  // namespace pullback::python
