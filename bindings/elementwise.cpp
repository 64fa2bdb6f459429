// Binds the elementwise ops and the activations.
#include "bindings/define.h"
#include "pullback/activations.h"

namespace pullback::python {

PULLBACK_CHOICES(Approximate, "'none', 'tanh'");

namespace {

const Bindings bindings([](py::module_& m) {
  def(m, "astype(x, dtype)",
      "Converts `x` to `dtype`. A conversion between floats is differentiable. Floats become\n"
      "integers by rounding towards 0 and saturating, and NaN becomes 0.",
      astype);
  def(m, "negative(x)", "`-x`, for each element.", negative);
  def(m, "abs(x)", "The absolute value of each element. The derivative at 0 is taken to be 0.",
      abs);
  def(m, "exp(x)", "e to the power of each element.", exp);
  def(m, "log(x)", "The natural logarithm of each element.", log);
  def(m, "log1p(x)", "`log(1 + x)` for each element, accurate also where `x` is tiny.", log1p);
  def(m, "sqrt(x)", "The square root of each element.", sqrt);
  def(m, "sin(x)", "The sine of each element, which is in radians.", sin);
  def(m, "cos(x)", "The cosine of each element, which is in radians.", cos);
  def(m, "acos(x)", "The arc cosine of each element, from 0 to pi, or NaN where `abs(x) > 1`.",
      acos);
  def(m, "tanh(x)", "The hyperbolic tangent of each element.", tanh);
  def(m, "floor(x)", "Rounds each element down to a whole number. The derivative is 0.", floor);
  def(m, "round(x)",
      "Rounds each element to the nearest whole number, and halves to the even one. The\n"
      "derivative is 0.",
      round);
  def(m, "isfinite(x)", "A bool tensor that is true where `x` is neither infinite nor NaN.",
      isfinite);
  def(m, "isnan(x)", "A bool tensor that is true where `x` is NaN.", isnan);
  def(m, "bitwise_invert(x)", "`~x`, for bools or integers.", bitwise_invert);

  def(m, "add(x1, x2)", "`x1 + x2`, with broadcasting.", add);
  def(m, "subtract(x1, x2)", "`x1 - x2`, with broadcasting.", subtract);
  def(m, "multiply(x1, x2)", "`x1 * x2`, with broadcasting.", multiply);
  def(m, "divide(x1, x2)", "`x1 / x2`, with broadcasting. Integers give float32.", divide);
  def(m, "floor_divide(x1, x2)",
      "`x1 // x2`, with broadcasting: the quotient, rounded down. The derivatives are 0. An\n"
      "integer divisor of 0 raises `ValueError`.",
      floor_divide);
  def(m, "remainder(x1, x2)",
      "`x1 % x2`, with broadcasting. The result has the sign of `x2`. An integer divisor of 0\n"
      "raises `ValueError`.",
      remainder);
  def(m, "atan2(x1, x2)",
      "The angle from -pi to pi of the point whose y is `x1` and whose x is `x2`, with\n"
      "broadcasting. The derivatives at the origin are taken to be 0.",
      atan2);
  def(m, "pow(x1, x2)", "`x1 ** x2`, with broadcasting. Integers have no negative powers.", pow);
  def(m, "maximum(x1, x2)",
      "The larger of each pair of elements, with broadcasting, or NaN if either is NaN. Where\n"
      "they are equal, `x1` gets the gradient.",
      maximum);
  def(m, "minimum(x1, x2)",
      "The smaller of each pair of elements, with broadcasting, or NaN if either is NaN. Where\n"
      "they are equal, `x1` gets the gradient.",
      minimum);
  def(m, "equal(x1, x2)", "`x1 == x2` as a bool tensor, with broadcasting.", equal);
  def(m, "not_equal(x1, x2)", "`x1 != x2` as a bool tensor, with broadcasting.", not_equal);
  def(m, "less(x1, x2)", "`x1 < x2` as a bool tensor, with broadcasting.", less);
  def(m, "less_equal(x1, x2)", "`x1 <= x2` as a bool tensor, with broadcasting.", less_equal);
  def(m, "greater(x1, x2)", "`x1 > x2` as a bool tensor, with broadcasting.", greater);
  def(m, "greater_equal(x1, x2)", "`x1 >= x2` as a bool tensor, with broadcasting.", greater_equal);
  def(m, "bitwise_and(x1, x2)", "`x1 & x2`, for bools or integers, with broadcasting.",
      bitwise_and);
  def(m, "bitwise_or(x1, x2)", "`x1 | x2`, for bools or integers, with broadcasting.", bitwise_or);
  def(m, "clip(x, min=None, max=None)",
      "Limits each element to the range from `min` to `max`, which are numbers, tensors, or\n"
      "None for no bound. Where an element equals a bound, `x` gets the gradient.",
      clip);
  def(m, "where(condition, x1, x2)",
      "`x1` where the bool tensor `condition` is true and `x2` elsewhere, with broadcasting.",
      where);

  def(m, "relu(input)", "`max(input, 0)` for each element. The derivative at 0 is taken to be 0.",
      relu);
  def(m, "leaky_relu(input, negative_slope=0.01)",
      "`input` where it is positive, and `negative_slope * input` elsewhere.", leaky_relu);
  def(m, "sigmoid(input)", "`1 / (1 + exp(-input))` for each element.", sigmoid);
  def(m, "gelu(input, approximate='none')",
      "Each element, times the probability that a standard normal variable is below it.\n\n"
      "With `approximate='tanh'`, that probability is replaced by\n"
      "`(1 + tanh(sqrt(2 / pi) * (input + 0.044715 * input**3))) / 2`.",
      gelu);
  def(m, "silu(input)", "`input * sigmoid(input)` for each element.", silu);
  def(m, "softplus(input, beta=1.0, threshold=20.0)",
      "`log(1 + exp(beta * input)) / beta` for each element, or `input` itself where\n"
      "`beta * input > threshold`.",
      [](const Tensor& input, double beta, double threshold) {
        return softplus(input, {beta, threshold});
      });
});

}  // namespace
}  // namespace pullback::python
