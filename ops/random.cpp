// A counter-based generator: draw n is a hash of the seed and n, so any thread can compute it.
#include "pullback/random.h"

#include <cmath>
#include <numbers>
#include <numeric>

#include "autograd/journal.h"
#include "core/elements.h"
#include "core/parallel.h"
#include "ops/common/support.h"

namespace pullback {
namespace {

using Bits = std::uint64_t;

/// SplitMix64's output function.
Bits mix(Bits z) {
  z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9U;
  z = (z ^ (z >> 27)) * 0x94d049bb133111ebU;
  return z ^ (z >> 31);
}

/// The 64 random bits of draw `n`. The multiplier is SplitMix64's increment, 2^64 / golden ratio.
Bits draw(Bits seed, Bits n) { return mix(mix(seed) + (n + 1) * 0x9e3779b97f4a7c15U); }

/// A double in [0, 1), from the top 53 bits.
double unit_interval(Bits bits) { return static_cast<double>(bits >> 11) * 0x1p-53; }
/// An integer in [0, bound): the high half of a 128-bit product.
Bits integer_below(Bits bound, Bits bits) {
  return (static_cast<unsigned __int128>(bits) * bound) >> 64;
}

/// A host array in which each element is `transform` of the next draw. It advances `drawn`.
template <class Transform>
Array draw_array(const Shape& shape, Bits seed, Bits& drawn, const Transform& transform) {
  using T = decltype(transform(0));
  Array out = Array::empty(shape, dtype_of<T>);
  T* data = static_cast<T*>(out.mutable_data());
  const RandomPosition start = journaled_draw(seed, drawn, out.size());
  parallel_each(out.size(), /*nanoseconds=*/10,
                [&](int64_t i) { data[i] = transform(draw(start.seed, start.drawn + i)); });
  return out;
}

void check_float(DType dtype) {
  if (!is_float(dtype)) throw TypeError("the dtype must be a float, but is ", dtype, ".");
}

/// `value` rounded to `dtype`, and then moved up by `ulps` representable numbers, or down if that
/// is negative.
double round_to(double value, DType dtype, int ulps = 0) {
  kernel::with_dtype(dtype, [&]<class T>(T) {
    // Without the sign, a float's bits are an integer that counts up with its magnitude.
    constexpr Bits sign = Bits{1} << (8 * sizeof(T) - 1);
    T element = kernel::convert<T>(value);
    Bits bits = 0;
    memcpy(&bits, &element, sizeof element);
    const auto magnitude = static_cast<int64_t>(bits & ~sign);
    const int64_t ordinal = ((bits & sign) != 0 ? -magnitude : magnitude) + ulps;
    bits = ordinal < 0 ? sign | -ordinal : ordinal;
    memcpy(&element, &bits, sizeof element);
    value = kernel::convert<double>(element);
  });
  return value;
}

}  // namespace

Tensor Random::normal(const Shape& shape, DType dtype, Device device) {
  const Call call("Random.normal");
  check_float(dtype);
  const Array values = draw_array(shape, seed_, drawn_, [](Bits bits) {
    // The Box-Muller transform, whose second uniform number comes from mixing the bits again.
    const double radius = std::sqrt(-2 * std::log(1 - unit_interval(bits)));
    return radius * std::cos(2 * std::numbers::pi * unit_interval(mix(bits)));
  });
  return Tensor(values.astype(dtype).to(device));
}

Tensor Random::uniform(const Shape& shape, double low, double high, DType dtype, Device device) {
  const Call call("Random.uniform");
  check_float(dtype);
  check_finite("high - low", high - low);
  if (low > high) {
    throw ValueError("low must not exceed high, but they are ", low, " and ", high, ".");
  }
  if (!std::isfinite(round_to(low, dtype)) || !std::isfinite(round_to(high, dtype))) {
    throw ValueError("[", low, ", ", high, ") does not fit ", dtype, ". Use a wider dtype.");
  }
  // Draws are clamped to the dtype's first and last number in [low, high), so none rounds out of
  // it.
  double lowest = low, highest = high;
  if (low < high) {
    lowest = round_to(low, dtype, round_to(low, dtype) < low ? 1 : 0);
    highest = round_to(high, dtype, round_to(high, dtype) < high ? 0 : -1);
  }
  if (lowest > highest) {
    throw ValueError("", dtype, " has no number in [", low, ", ", high, "). Use a wider dtype.");
  }
  const Array values = draw_array(shape, seed_, drawn_, [&](Bits bits) {
    return std::clamp(low + (high - low) * unit_interval(bits), lowest, highest);
  });
  return Tensor(values.astype(dtype).to(device));
}

Tensor Random::integers(const Shape& shape, int64_t low, int64_t high, DType dtype, Device device) {
  const Call call("Random.integers");
  if (!is_integer(dtype)) throw TypeError("the dtype must be int32 or int64, but is ", dtype, ".");
  if (low >= high) {
    throw ValueError("low must be below high, but they are ", low, " and ", high, ".");
  }
  if (dtype == DType::int32) {
    check_option("low", low, INT32_MIN);
    check_option("high", high, low, int64_t{INT32_MAX} + 1);
  }
  const Bits first = low, span = high - first;
  const Array values = draw_array(shape, seed_, drawn_, [&](Bits bits) {
    return static_cast<int64_t>(first + integer_below(span, bits));
  });
  return Tensor(values.astype(dtype).to(device));
}

Tensor Random::permutation(int64_t n, Device device) {
  const Call call("Random.permutation");
  Array out = Array::empty({n}, DType::int64);
  auto* order = static_cast<int64_t*>(out.mutable_data());
  std::iota(order, order + n, int64_t{0});
  // The Fisher-Yates shuffle.
  RandomPosition next = journaled_draw(seed_, drawn_, std::max<int64_t>(n - 1, 0));
  for (int64_t i = 1; i < n; ++i)
    std::swap(order[i], order[integer_below(i + 1, draw(next.seed, next.drawn++))]);
  return Tensor(out.to(device));
}

Tensor Random::state() const {
  return tensor({static_cast<int64_t>(seed_), static_cast<int64_t>(drawn_)}, {2});
}

void Random::set_state(const Tensor& state) {
  if (state.dtype() != DType::int64 || !(state.shape() == Shape{2})) {
    throw ValueError("Random.set_state: the state must be int64[2], as state() gives it, but is ",
                     state, ".");
  }
  const std::vector<int64_t> words = state.to_vector<int64_t>();
  seed_ = words[0];
  drawn_ = words[1];
}

}  // namespace pullback
