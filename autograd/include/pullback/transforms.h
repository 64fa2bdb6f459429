// Derivatives of functions. They nest to any order, as in `grad(grad(f))`.
//
// Each records the function's call, even under NoGrad, and changes no parameter's `grad`. Its
// results are tracked only if recording is on and they depend on a tensor that was tracked outside
// the call, such as a parameter.
#pragma once

#include "pullback/tape.h"

namespace pullback {

/// A function of tensors. It is made from a callable that takes `Tensors`, or one to six tensors,
/// and is called with either.
template <class Result>
class FunctionOf {
 public:
  template <class F>
  requires(!std::same_as<F, FunctionOf>) FunctionOf(F f) : body_(adapt(std::move(f))) {}

  Result operator()(Tensors xs) const { return body_(xs); }
  template <std::convertible_to<Tensor>... Xs>
  Result operator()(const Xs&... xs) const {
    return body_(Tensors{Tensor(xs)...});
  }

 private:
  /// Finds how many tensors `f` takes, by trying one more at each level of recursion.
  template <class F, size_t... I>
  static std::function<Result(Tensors)> adapt(F f, std::index_sequence<I...> = {}) {
    if constexpr (sizeof...(I) == 0 && std::is_invocable_v<F, Tensors>) {
      return f;
    } else if constexpr (std::is_invocable_v<F, decltype(void(I), none)...>) {
      return [f = std::move(f)](Tensors xs) -> Result {
        if (xs.size() != sizeof...(I)) {
          throw ValueError("the function takes ", sizeof...(I), " tensors, not ", xs.size(), ".");
        }
        return f(xs[I]...);
      };
    } else {
      static_assert(sizeof...(I) < 6, "a function takes Tensors, or up to six tensors");
      return adapt(std::move(f), std::make_index_sequence<sizeof...(I) + 1>());
    }
  }

  std::function<Result(Tensors)> body_;
};
using Function = FunctionOf<Tensor>;

struct Vjp {
  Tensor value;
  /// From a cotangent of the value (`none` for a single number) to one gradient per argument.
  std::function<Gradients(const Tensor& cotangent)> pull;
};
/// Reverse mode: the value of `f(xs)`, and the function that gives vector-Jacobian products there.
Vjp vjp(const Function& f, Tensors xs);

struct Jvp {
  Tensor value, tangent;
};
/// Forward mode: the value of `f(xs)`, and the Jacobian-vector product, which is the rate at which
/// that value changes as each x moves along its tangent.
Jvp jvp(const Function& f, Tensors xs, Tensors tangents);

struct ValueAndGrad {
  Tensor value;
  Gradients gradients;
};
/// For an `f` that gives one number: its value, and its gradient by each argument in `argnums`.
FunctionOf<ValueAndGrad> value_and_grad(Function f, std::vector<int> argnums = {0});
/// The same without the value, for one argument.
Function grad(Function f, int argnum = 0);

/// Every derivative of `f(x)`, with the result's axes and then those of `x`.
Tensor jacobian(const Function& f, const Tensor& x);

/// An op that is recorded as one step. `forward` gets constants. `pullback` gets the cotangent and
/// then the inputs, and gives one gradient per input, with `none` for zero.
Function custom_op(std::string name, Function forward, FunctionOf<Gradients> pullback);

}  // namespace pullback
