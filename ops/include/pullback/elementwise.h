// Ops on single elements. Operands broadcast.
//
// Floats promote to the wider one (float16 with bfloat16 to float32). A bool, an integer or a plain
// number takes its float partner's dtype. Float functions of integers give float32.
#pragma once

#include <optional>

#include "pullback/tape.h"

namespace pullback {

/// A tensor or a plain number.
class Operand {
 public:
  Operand(Tensor tensor) : tensor_(std::move(tensor)) {}
  Operand(const Parameter& parameter) : tensor_(parameter) {}
  Operand(Scalar number) : number_(number) {}
  template <class T>
  requires std::is_arithmetic_v<T> Operand(T number) : number_(number) {}

  const Tensor& tensor() const { return tensor_; }
  const std::optional<Scalar>& number() const { return number_; }

 private:
  Tensor tensor_;
  std::optional<Scalar> number_;
};

/// The gradient of a cast between floats is cast back.
Tensor astype(const Tensor& x, DType dtype);
Tensor to(const Tensor& x, Device device);

Tensor negative(const Tensor& x);
/// The slope at 0 is 0.
Tensor abs(const Tensor& x);
Tensor exp(const Tensor& x);
Tensor log(const Tensor& x);
Tensor log1p(const Tensor& x);
Tensor sqrt(const Tensor& x);
Tensor sin(const Tensor& x);
Tensor cos(const Tensor& x);
/// In [0, pi], and NaN where |x| > 1.
Tensor acos(const Tensor& x);
Tensor tanh(const Tensor& x);
Tensor sigmoid(const Tensor& x);
/// The slope at 0 is 0.
Tensor relu(const Tensor& x);
/// The slope is 0 everywhere. `round` takes a tie such as 2.5 to the even neighbour.
Tensor floor(const Tensor& x);
Tensor round(const Tensor& x);
Tensor isfinite(const Tensor& x);
Tensor isnan(const Tensor& x);

Tensor add(const Operand& a, const Operand& b);
Tensor subtract(const Operand& a, const Operand& b);
Tensor multiply(const Operand& a, const Operand& b);
Tensor divide(const Operand& a, const Operand& b);
/// a / b rounded down, and what that leaves, which has the sign of b: Python's `//` and `%`. The
/// slopes of `floor_divide` are 0. An integer divisor of 0 is a ValueError.
Tensor floor_divide(const Operand& a, const Operand& b);
Tensor remainder(const Operand& a, const Operand& b);
/// The angle of the point (x, y), in [-pi, pi]. Both slopes at the origin are 0.
Tensor atan2(const Operand& y, const Operand& x);
/// a^b. The derivative by a is 0 where b is 0, and the derivative by b is 0 where a is 0.
Tensor pow(const Operand& a, const Operand& b);
/// NaN if either operand is. On a tie, the gradient goes to `a`.
Tensor maximum(const Operand& a, const Operand& b);
Tensor minimum(const Operand& a, const Operand& b);
/// minimum(maximum(x, min), max). Where x equals a bound, the gradient goes to x.
Tensor clip(const Tensor& x, const std::optional<Operand>& min = {},
            const std::optional<Operand>& max = {});
/// a where the bool `condition` is true, and b elsewhere.
Tensor where(const Tensor& condition, const Operand& a, const Operand& b);

Tensor equal(const Operand& a, const Operand& b);
Tensor not_equal(const Operand& a, const Operand& b);
Tensor less(const Operand& a, const Operand& b);
Tensor less_equal(const Operand& a, const Operand& b);
Tensor greater(const Operand& a, const Operand& b);
Tensor greater_equal(const Operand& a, const Operand& b);

/// Of bools or integers.
Tensor bitwise_and(const Operand& a, const Operand& b);
Tensor bitwise_or(const Operand& a, const Operand& b);
Tensor bitwise_invert(const Tensor& x);

inline Tensor operator-(const Tensor& x) { return negative(x); }
inline Tensor operator~(const Tensor& x) { return bitwise_invert(x); }
inline Tensor operator+(const Operand& a, const Operand& b) { return add(a, b); }
inline Tensor operator-(const Operand& a, const Operand& b) { return subtract(a, b); }
inline Tensor operator*(const Operand& a, const Operand& b) { return multiply(a, b); }
inline Tensor operator/(const Operand& a, const Operand& b) { return divide(a, b); }
inline Tensor operator%(const Operand& a, const Operand& b) { return remainder(a, b); }
inline Tensor operator==(const Operand& a, const Operand& b) { return equal(a, b); }
inline Tensor operator!=(const Operand& a, const Operand& b) { return not_equal(a, b); }
inline Tensor operator<(const Operand& a, const Operand& b) { return less(a, b); }
inline Tensor operator<=(const Operand& a, const Operand& b) { return less_equal(a, b); }
inline Tensor operator>(const Operand& a, const Operand& b) { return greater(a, b); }
inline Tensor operator>=(const Operand& a, const Operand& b) { return greater_equal(a, b); }
inline Tensor operator&(const Operand& a, const Operand& b) { return bitwise_and(a, b); }
inline Tensor operator|(const Operand& a, const Operand& b) { return bitwise_or(a, b); }

}  // namespace pullback
