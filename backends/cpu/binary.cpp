// Elementwise functions of two arrays, and `where`, with broadcasting. They run row by row. Each
// common pattern of strides along a row has a loop of its own, which the compiler vectorises.
#include "backends/cpu/common/strided_loop.h"
#include "backends/cpu/common/vector_pow.h"
#include "backends/cpu/common/vector_sin.h"
#include "core/kernels/movement.h"

namespace pullback::cpu {
namespace {

constexpr double ns_per_simple_op = 0.25, ns_per_library_call = 3, ns_per_select = 0.4;

template <class Op, class... Others>
constexpr bool is_one_of = (std::is_same_v<Op, Others> || ...);

/// Whether the formula takes a few instructions on floats, and no call of the maths library.
template <class Op>
constexpr bool is_simple = !HasVectorForm<Op, float, Floats, Floats> &&
                           !is_one_of<Op, op::pow, op::pow_grad, op::sin_grad, op::cos_grad,
                                      op::atan2, op::floor_divide, op::remainder>;

/// Each stride on the last axis is 1, or 0 for an operand that is broadcast along the row.
template <class Op, class T>
void binary_row(const Binary& k, const void* first, const void* second, int64_t flat,
                int64_t size) {
  const Op f{k.constants};
  const T* __restrict a = as<T>(first);
  const T* __restrict b = as<T>(second);
  auto* __restrict out = as<decltype(f(*a, *b))>(k.out) + flat;
  const int last = k.loop.rank - 1;
  const int64_t stride_a = k.loop.strides[0][last], stride_b = k.loop.strides[1][last];
  if constexpr (std::is_same_v<Op, op::pow> && std::is_same_v<T, float>) {
    const auto emit = [out](int64_t i, Floats power, int64_t left) { store(out + i, power, left); };
    if (stride_b == 0 || k.loop.size == 1) return pow_row({a, stride_a}, *b, size, emit);
    pow_row({a, stride_a}, FloatRow{b, stride_b}, size, emit);
  } else if constexpr (std::is_same_v<Op, op::pow_grad> && std::is_same_v<T, float>) {
    const FloatRow g{a, stride_a};
    const auto emit = [g, out, exponent = T(f.factor)](int64_t i, Floats power, int64_t left) {
      store(out + i, exponent * power * g.load(i, left), left);
    };
    pow_row({b, stride_b}, T(f.factor - 1), size, emit);
  } else if constexpr (is_one_of<Op, op::sin_grad, op::cos_grad> && std::is_same_v<T, float>) {
    constexpr bool of_sine = std::is_same_v<Op, op::sin_grad>;
    const auto emit = [g = FloatRow{a, stride_a}, out](int64_t i, Floats y, auto count) {
      store(out + i, (of_sine ? y : -y) * g.load(i, count), count);
    };
    wave_row<of_sine ? Wave::cosine : Wave::sine>({b, stride_b}, size, emit);
  } else if constexpr (HasVectorForm<Op, T, Floats, Floats>) {
    const FloatRow g{a, stride_a}, x{b, stride_b};
    for (int64_t i = 0; i < size; i += lanes<T>)
      store(out + i, vector_form(f, g.load(i, size - i), x.load(i, size - i)), size - i);
  } else if (std::is_same_v<Op, op::pow> && stride_a == 1 && stride_b == 0 && *b == T(2)) {
    for (int64_t i = 0; i < size; ++i) out[i] = f(a[i], T(2));
  } else if (!is_simple<Op> || !is_real<T> || stride_a + stride_b == 0) {
    for (int64_t i = 0; i < size; ++i) out[i] = f(a[i * stride_a], b[i * stride_b]);
  } else if (stride_b == 0) {
    for (int64_t i = 0; i < size; ++i) out[i] = f(a[i], *b);
  } else if (stride_a == 0) {
    for (int64_t i = 0; i < size; ++i) out[i] = f(*a, b[i]);
  } else {
    for (int64_t i = 0; i < size; ++i) out[i] = f(a[i], b[i]);
  }
}

/// Through a function pointer, all ops and dtypes share one copy of the outer loops.
using RowFunction = decltype(&binary_row<op::add, float>);

/// A row shorter than this costs more to start than to run.
constexpr int64_t short_row = 32;

/// Whether that operand is one short row for many rows of the other, as in [N, 2] * [2].
bool repeats_short_row(const Loop<2>& loop, int operand) {
  constexpr int64_t many_rows = 16;  // Fewer would not repay the copying.
  const int last = loop.rank - 1;
  if (last == 0 || loop.shape[last] >= short_row || loop.shape[last - 1] < many_rows) return false;
  const int64_t *own = loop.strides[operand], *other = loop.strides[1 - operand];
  return own[last] == 1 && own[last - 1] == 0 && other[last] == 1;
}

/// Lays copies of that row end to end, so that many short rows run as one long one.
void run_tiled(const Binary& k, RowFunction row, double ns_per_element, int operand) {
  constexpr int64_t max_run = 512;  // This hides the cost of a start, and fits the first cache.
  Loop<2> planes = k.loop;
  const int64_t length = planes.shape[--planes.rank], bytes = item_size(k.dtype);
  planes.shape[planes.rank - 1] *= length;
  planes.strides[1 - operand][planes.rank - 1] = 1;
  parallel_rows(planes, ns_per_element, [&](int64_t flat, const int64_t* offsets, int64_t count) {
    const char* data[] = {as<char>(k.a) + offsets[0] * bytes, as<char>(k.b) + offsets[1] * bytes};
    alignas(cache_line_bytes) char tile[(max_run + 2 * short_row) * sizeof(double)];
    const int64_t phase = flat % length, run = std::min(max_run / length * length, count);
    for (int64_t i = 0; i < phase + run; i += length)
      memcpy(tile + i * bytes, data[operand], length * bytes);
    data[operand] = tile + phase * bytes;
    for (int64_t i = 0; i < count; i += run, data[1 - operand] += run * bytes)
      row(k, data[0], data[1], flat + i, std::min(run, count - i));
  });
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
  RowFunction row = nullptr;
  double ns_per_element = 0;
  with_op(k.op, k.dtype, [&]<class Op, class T>(Op, T) {
    row = binary_row<Op, T>;
    ns_per_element = is_simple<Op> ? ns_per_simple_op : ns_per_library_call;
  });
  for (const int operand : {0, 1}) {
    if (repeats_short_row(k.loop, operand)) return run_tiled(k, row, ns_per_element, operand);
  }
  const int64_t bytes = item_size(k.dtype);
  parallel_rows(k.loop, ns_per_element, [&](int64_t flat, const int64_t* offsets, int64_t count) {
    row(k, as<char>(k.a) + offsets[0] * bytes, as<char>(k.b) + offsets[1] * bytes, flat, count);
  });
}

void run(const Select& k) {
  with_unsigned_of_size(k.item_size, [&]<class T>(T) { select<T>(k); });
}

}  // namespace pullback::cpu
