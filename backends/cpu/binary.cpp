// Elementwise functions of two arrays, and `where`, with broadcasting. They run row by row. Each
// common pattern of strides along a row has a loop of its own, which the compiler vectorises.
#include "backends/cpu/common/strided_loop.h"
#include "core/kernels/elementwise.h"
#include "core/kernels/movement.h"

namespace pullback::cpu {
namespace {

constexpr double ns_per_simple_op = 0.25, ns_per_pow = 4, ns_per_select = 0.4;

/// Each stride is 1, or 0 for an operand that is broadcast along the row.
template <class Op, class T>
void binary_row(const void* first, int64_t stride_a, const void* second, int64_t stride_b,
                void* result, int64_t size) {
  const T* __restrict a = as<T>(first);
  const T* __restrict b = as<T>(second);
  auto* __restrict out = as<decltype(Op{}(*a, *b))>(result);
  constexpr bool is_pow = std::is_same_v<Op, op::pow>;
  if constexpr (is_pow) {
    if (stride_b == 0 && *b == T(2))
      return binary_row<op::multiply, T>(a, stride_a, a, stride_a, out, size);
  }
  if (is_pow || !is_real<T> || stride_a + stride_b == 0) {
    for (int64_t i = 0; i < size; ++i) out[i] = Op{}(a[i * stride_a], b[i * stride_b]);
  } else if (stride_b == 0) {
    for (int64_t i = 0; i < size; ++i) out[i] = Op{}(a[i], *b);
  } else if (stride_a == 0) {
    for (int64_t i = 0; i < size; ++i) out[i] = Op{}(*a, b[i]);
  } else {
    for (int64_t i = 0; i < size; ++i) out[i] = Op{}(a[i], b[i]);
  }
}

template <class T>
void select(const Select& k) {
  const int last = k.loop.rank - 1;
  const int64_t stride_c = k.loop.strides[0][last], stride_a = k.loop.strides[1][last],
                stride_b = k.loop.strides[2][last];
  parallel_rows(k.loop, ns_per_select, [&](int64_t flat, const int64_t* offsets, int64_t count) {
    const auto* condition = as<std::uint8_t>(k.condition) + offsets[0];
    const T *a = as<T>(k.a) + offsets[1], *b = as<T>(k.b) + offsets[2];
    T* __restrict out = as<T>(k.out) + flat;
    const auto row = [&](auto step_c, auto step_a, auto step_b) {
      for (int64_t i = 0; i < count; ++i) {
        const T if_true = a[i * step_a], if_false = b[i * step_b];
        out[i] = condition[i * step_c] != 0 ? if_true : if_false;
      }
    };
    if (stride_c == 1 && stride_a == 1 && stride_b == 1) return row(Int<1>{}, Int<1>{}, Int<1>{});
    if (stride_c == 1 && stride_a == 1 && stride_b == 0) return row(Int<1>{}, Int<1>{}, Int<0>{});
    if (stride_c == 1 && stride_a == 0 && stride_b == 1) return row(Int<1>{}, Int<0>{}, Int<1>{});
    row(stride_c, stride_a, stride_b);
  });
}

}  // namespace

void run(const Binary& k) {
  // Through a function pointer, all ops and dtypes share one copy of the outer loop.
  decltype(&binary_row<op::add, float>) row = nullptr;
  int64_t out_bytes = 0;
  with_op(k.op, k.dtype, [&]<class Op, class T>(Op f, T zero) {
    row = binary_row<Op, T>;
    out_bytes = sizeof f(zero, zero);
  });
  const int64_t in_bytes = item_size(k.dtype);
  const int last = k.loop.rank - 1;
  const double ns_per_element = k.op == BinaryOp::pow ? ns_per_pow : ns_per_simple_op;
  parallel_rows(k.loop, ns_per_element, [&](int64_t flat, const int64_t* offsets, int64_t count) {
    row(as<char>(k.a) + offsets[0] * in_bytes, k.loop.strides[0][last],
        as<char>(k.b) + offsets[1] * in_bytes, k.loop.strides[1][last],
        as<char>(k.out) + flat * out_bytes, count);
  });
}

void run(const Select& k) {
  with_unsigned_of_size(k.item_size, [&]<class T>(T) { select<T>(k); });
}

}  // namespace pullback::cpu
