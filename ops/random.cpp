#include "pullback/random.h"

#include <cmath>
#include <numbers>
#include <numeric>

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

/// Draw number `count` depends on the seed and the count alone, so any thread can make it.
Bits draw(Bits seed, Bits count) { return mix(mix(seed) + (count + 1) * 0x9e3779b97f4a7c15U); }

double fraction(Bits bits) { return static_cast<double>(bits >> 11) * 0x1p-53; }
Bits below(Bits bound, Bits bits) { return (static_cast<unsigned __int128>(bits) * bound) >> 64; }

/// Each element is `shape_draw` of one draw.
template <class ShapeDraw>
Array draws(const Shape& shape, Bits seed, Bits& drawn, const ShapeDraw& shape_draw) {
  using T = decltype(shape_draw(0));
  Array out = Array::empty(shape, dtype_of<T>);
  T* data = static_cast<T*>(out.mutable_data());
  parallel_each(out.size(), 10, [&](int64_t i) { data[i] = shape_draw(draw(seed, drawn + i)); });
  drawn += out.size();
  return out;
}

void check_float(DType dtype) {
  if (!is_float(dtype)) throw TypeError("the dtype must be a float, but is ", dtype, ".");
}

/// The dtype's nearest number to `value`, then moved by `steps` of the dtype's numbers.
double rounded(double value, DType dtype, int steps = 0) {
  kernel::with_dtype(dtype, [&]<class T>(T) {
    // Apart from the sign, the bits of a float count up with its size.
    constexpr Bits sign = Bits{1} << (8 * sizeof(T) - 1);
    T element = kernel::convert<T>(value);
    Bits bits = 0;
    memcpy(&bits, &element, sizeof element);
    const auto size = static_cast<int64_t>(bits & ~sign);
    const int64_t place = ((bits & sign) != 0 ? -size : size) + steps;
    bits = place < 0 ? sign | -place : place;
    memcpy(&element, &bits, sizeof element);
    value = kernel::convert<double>(element);
  });
  return value;
}

}  // namespace

Tensor Random::normal(const Shape& shape, DType dtype, Device device) {
  const Call call("Random.normal");
  check_float(dtype);
  const Array values = draws(shape, seed_, drawn_, [](Bits bits) {
    const double radius = std::sqrt(-2 * std::log(1 - fraction(bits)));
    return radius * std::cos(2 * std::numbers::pi * fraction(mix(bits)));
  });
  return Tensor(values.astype(dtype).to(device));
}

Tensor Random::uniform(const Shape& shape, double low, double high, DType dtype, Device device) {
  const Call call("Random.uniform");
  check_float(dtype);
  check_finite("high - low", high - low);
  if (low > high)
    throw ValueError("low must not exceed high, but they are ", low, " and ", high, ".");
  if (!std::isfinite(rounded(low, dtype)) || !std::isfinite(rounded(high, dtype))) {
    throw ValueError("[", low, ", ", high, ") does not fit ", dtype, ". Use a wider dtype.");
  }
  // The ends of what the dtype has in the range. No number between them can round out of it.
  double least = low, most = high;
  if (low < high) {
    least = rounded(low, dtype, rounded(low, dtype) < low ? 1 : 0);
    most = rounded(high, dtype, rounded(high, dtype) < high ? 0 : -1);
  }
  if (least > most) {
    throw ValueError("", dtype, " has no number in [", low, ", ", high, "). Use a wider dtype.");
  }
  const Array values = draws(shape, seed_, drawn_, [&](Bits bits) {
    return std::clamp(low + (high - low) * fraction(bits), least, most);
  });
  return Tensor(values.astype(dtype).to(device));
}

Tensor Random::integers(const Shape& shape, int64_t low, int64_t high, DType dtype, Device device) {
  const Call call("Random.integers");
  if (!is_integer(dtype)) throw TypeError("the dtype must be int32 or int64, but is ", dtype, ".");
  if (low >= high)
    throw ValueError("low must be below high, but they are ", low, " and ", high, ".");
  if (dtype == DType::int32) {
    check_option("low", low, INT32_MIN);
    check_option("high", high, low, int64_t{INT32_MAX} + 1);
  }
  const Bits first = low, span = high - first;
  const Array values = draws(shape, seed_, drawn_, [&](Bits bits) {
    return static_cast<int64_t>(first + below(span, bits));
  });
  return Tensor(values.astype(dtype).to(device));
}

Tensor Random::permutation(int64_t n, Device device) {
  const Call call("Random.permutation");
  Array out = Array::empty({n}, DType::int64);
  auto* order = static_cast<int64_t*>(out.mutable_data());
  std::iota(order, order + n, int64_t{0});
  for (int64_t i = 1; i < n; ++i) std::swap(order[i], order[below(i + 1, draw(seed_, drawn_++))]);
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
