#include "backends/cpu/common/strided_loop.h"
#include "backends/cpu/common/vector_math.h"
#include "core/kernels/elementwise.h"

namespace pullback::cpu {
namespace {

using Floats = Vec<float>;

Floats vector_tanh(Floats x) {
  // Near 0 the quotient would cancel, and the series is short.
  const Floats s = x * x;
  const Floats series =
      x + x * s *
              (-1.F / 3 +
               s * (2.F / 15 + s * (-17.F / 315 + s * (62.F / 2835 - s * (1382.F / 155925)))));
  return s < 0.16F ? series : 1 - 2 / (vector_exp(2 * x) + 1);
}

/// The compiler vectorises the plain ops by itself, but not calls to the maths library.
template <class Op, class T, class Result>
void unary_row(const T* __restrict in, Result* __restrict out, int64_t size) {
  constexpr bool is_exp = std::is_same_v<Op, op::exp>, is_log = std::is_same_v<Op, op::log>;
  constexpr bool is_tanh = std::is_same_v<Op, op::tanh>;
  if constexpr (std::is_same_v<T, float> &&
                (is_exp || is_log || is_tanh || std::is_same_v<Op, op::sigmoid>)) {
    for (int64_t i = 0; i < size; i += lanes<T>) {
      const Floats x = load(in + i, size - i);
      const Floats y = is_exp    ? vector_exp(x)
                       : is_log  ? vector_log(x)
                       : is_tanh ? vector_tanh(x)
                                 : 1 / (1 + vector_exp(-x));
      store(out + i, y, size - i);
    }
  } else {
    for (int64_t i = 0; i < size; ++i) out[i] = Op{}(in[i]);
  }
}

template <class Op, class T>
void binary_row(const void* first, int64_t step_a, const void* second, int64_t step_b, void* result,
                int64_t size) {
  const T* __restrict a = as<T>(first), * __restrict b = as<T>(second);
  auto* __restrict out = as<decltype(Op{}(*a, *b))>(result);
  constexpr bool is_pow = std::is_same_v<Op, op::pow>;
  if (is_pow && step_b == 0 && *b == T(2)) {
    return binary_row<std::conditional_t<is_pow, op::multiply, Op>, T>(a, step_a, a, step_a, out,
                                                                       size);
  }
  if (is_pow || !is_real<T> || step_a + step_b == 0) {
    for (int64_t i = 0; i < size; ++i) out[i] = Op{}(a[i * step_a], b[i * step_b]);
  } else if (step_b == 0) {
    for (int64_t i = 0; i < size; ++i) out[i] = Op{}(a[i], *b);
  } else if (step_a == 0) {
    for (int64_t i = 0; i < size; ++i) out[i] = Op{}(*a, b[i]);
  } else {
    for (int64_t i = 0; i < size; ++i) out[i] = Op{}(a[i], b[i]);
  }
}

}  // namespace

void run(const Unary& k) {
  const bool costly = k.op >= UnaryOp::exp && k.op <= UnaryOp::sigmoid;
  parallel_for(k.size, costly ? 2 : 0.2, [&](int64_t begin, int64_t end) {
    with_op(k.op, k.dtype, [&]<class Op, class T>(Op f, T zero) {
      unary_row<Op>(as<T>(k.in) + begin, as<decltype(f(zero))>(k.out) + begin, end - begin);
    });
  });
}

void run(const Binary& k) {
  decltype(&binary_row<op::add, float>) row = nullptr;
  int64_t out_size = 0;
  with_op(k.op, k.dtype, [&]<class Op, class T>(Op f, T zero) {
    row = binary_row<Op, T>;
    out_size = sizeof f(zero, zero);
  });
  const int64_t in_size = item_size(k.dtype);
  const int last = k.loop.rank - 1;
  each_row(k.loop, k.op == BinaryOp::pow ? 4 : 0.25,
           [&](int64_t flat, const int64_t* at, int64_t count) {
             row(as<char>(k.a) + at[0] * in_size, k.loop.strides[0][last],
                 as<char>(k.b) + at[1] * in_size, k.loop.strides[1][last],
                 as<char>(k.out) + flat * out_size, count);
           });
}

}  // namespace pullback::cpu
