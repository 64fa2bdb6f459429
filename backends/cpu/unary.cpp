// Elementwise functions of one array. Most are plain loops that the compiler vectorises. It cannot
// vectorise calls to the maths library, so the commonest of those have vector forms in float32.
#include "backends/cpu/common/vector_math.h"
#include "core/kernels/elementwise.h"

namespace pullback::cpu {
namespace {

using Floats = Vec<float>;

/// Near 0, the formula 1 - 2 / (e^2x + 1) would cancel, so the Taylor series is used up to x^11.
Floats vector_form(op::tanh, Floats x) {
  constexpr float max_square_for_series = 0.16F;  // Below this, later terms are under an ulp.
  const Floats s = x * x;
  const Floats tail = 2.F / 15 + s * (-17.F / 315 + s * (62.F / 2835 - s * (1382.F / 155925)));
  const Floats series = x + x * s * (-1.F / 3 + s * tail);
  return s < max_square_for_series ? series : 1 - 2 / (vector_exp(2 * x) + 1);
}
PULLBACK_INLINE Floats vector_form(op::exp, Floats x) { return vector_exp(x); }
PULLBACK_INLINE Floats vector_form(op::log, Floats x) { return vector_log(x); }
PULLBACK_INLINE Floats vector_form(op::sigmoid, Floats x) { return 1 / (1 + vector_exp(-x)); }

template <class Op, class T>
concept HasVectorForm = std::is_same_v<T, float> && requires {
  vector_form(Op{}, Floats{});
};

template <class Op, class T, class Result>
void unary_row(const T* __restrict in, Result* __restrict out, int64_t size) {
  if constexpr (HasVectorForm<Op, T>) {
    for (int64_t i = 0; i < size; i += lanes<T>)
      store(out + i, vector_form(Op{}, load(in + i, size - i)), size - i);
  } else {
    for (int64_t i = 0; i < size; ++i) out[i] = Op{}(in[i]);
  }
}

/// A function that is not listed as taking an instruction or two counts as a maths library call.
double ns_per_element(UnaryOp op) {
  constexpr double ns_per_simple_op = 0.2, ns_per_library_call = 2;
  using enum UnaryOp;
  for (const UnaryOp simple : {negative, abs, sign, relu, invert, floor, round, isfinite}) {
    if (op == simple) return ns_per_simple_op;
  }
  return ns_per_library_call;
}

}  // namespace

void run(const Unary& k) {
  parallel_for(k.size, ns_per_element(k.op), [&](int64_t begin, int64_t end) {
    with_op(k.op, k.dtype, [&]<class Op, class T>(Op f, T zero) {
      unary_row<Op>(as<T>(k.in) + begin, as<decltype(f(zero))>(k.out) + begin, end - begin);
    });
  });
}

}  // namespace pullback::cpu
