// Elementwise functions of one array. Those without a vector form are plain loops, which the
// compiler vectorises unless they call the maths library.
#include "backends/cpu/common/vector_sin.h"

namespace pullback::cpu {
namespace {

template <class Op, class T, class Result>
void unary_row(Op f, const T* __restrict in, Result* __restrict out, int64_t size) {
  constexpr bool is_sine = std::is_same_v<Op, op::sin>;
  if constexpr (std::is_same_v<T, float> && (is_sine || std::is_same_v<Op, op::cos>)) {
    const auto emit = [out](int64_t i, Floats y, auto count) { store(out + i, y, count); };
    wave_row<is_sine ? Wave::sine : Wave::cosine>({in, 1}, size, emit);
  } else if constexpr (HasVectorForm<Op, T, Floats>) {
    for (int64_t i = 0; i < size; i += lanes<T>)
      store(out + i, vector_form(f, load(in + i, size - i)), size - i);
  } else {
    for (int64_t i = 0; i < size; ++i) out[i] = f(in[i]);
  }
}

/// A function that is not listed as taking an instruction or two counts as a maths library call.
double ns_per_element(UnaryOp op) {
  constexpr double ns_per_simple_op = 0.2, ns_per_library_call = 2;
  using enum UnaryOp;
  for (const UnaryOp simple :
       {negative, abs, invert, floor, round, isfinite, isnan, relu, leaky_relu}) {
    if (op == simple) return ns_per_simple_op;
  }
  return ns_per_library_call;
}

}  // namespace

void run(const Unary& k) {
  parallel_for(k.size, ns_per_element(k.op), [&](int64_t begin, int64_t end) {
    with_op(k.op, k.dtype, [&]<class Op, class T>(Op f, T zero) {
      auto* out = as<decltype(f(zero))>(k.out);
      unary_row(Op{k.constants}, as<T>(k.in) + begin, out + begin, end - begin);
    });
  });
}

}  // namespace pullback::cpu
