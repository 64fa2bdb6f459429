// Elementwise ops over the whole range of floats and integers, and at their special values.
#include <bit>
#include <limits>
#include <numbers>
#include <random>

#include "tests/cpp/support.h"

namespace pullback::test {
namespace {

constexpr DType float32 = DType::float32, float64 = DType::float64;
using Function = std::function<Tensor(const Tensor&)>;
using Formula = std::function<double(double)>;

Tensor row(const Numbers& values, DType dtype = float32) {
  return make(values, {static_cast<int64_t>(values.size())}, dtype);
}

Tensor slopes(const Function& f, const Tensor& x) {
  return grad([&](const Tensor& at) { return sum(f(at)); })(x);
}

const Numbers special{0.0, -0.0, inf, -inf, nan, 1, -1, 2, -2, 3, -3, 0.5, -0.5, 0x1p-149, 0x1p127};

/// float32 values: the special ones, random bit patterns, and some between `-span` and `span`.
Numbers whole_range(float span, unsigned seed = 0) {
  std::mt19937 random(seed);
  Numbers values = special;
  for (int i = 0; i < 3001; ++i) {
    values.push_back(std::bit_cast<float>(static_cast<uint32_t>(random())));
    values.push_back(std::uniform_real_distribution<float>(-span, span)(random));
  }
  return values;
}

/// Whether each float32 is within `ulps` units in the last place of `exact(i)`. Where that rounds
/// to 0, inf or NaN, the sign must be right too.
AssertionResult within_ulps(const Tensor& actual, double ulps,
                            const std::function<double(size_t)>& exact) {
  const Numbers got = numbers(actual);
  for (size_t i = 0; i < got.size(); ++i) {
    const double wanted = exact(i);
    const auto rounded = static_cast<float>(wanted);
    const double ulp = std::ldexp(1.0, std::max(std::ilogb(rounded), -126) - 23);
    const bool is_close =
        std::isfinite(rounded) ? std::abs(got[i] - wanted) <= ulps * ulp : got[i] == rounded;
    if (std::isnan(wanted) ? std::isnan(got[i])
                           : is_close && std::signbit(got[i]) == std::signbit(wanted)) {
      continue;
    }
    return ::testing::AssertionFailure()
           << "element " << i << " is " << got[i] << ", not " << wanted;
  }
  return ::testing::AssertionSuccess();
}

/// The CPU rounds sin, cos and pow from float64. CUDA's library promises 4 ulps at worst.
double allowed_ulps() { return test_device().is_cpu() ? 1 : 4; }

TEST(Ulps, SineCosineAndLogarithm) {
  Numbers x = whole_range(100);
  // Near a multiple of pi / 2, the reduction of the angle cancels nearly all digits.
  for (int64_t multiple = 1; multiple < 100'000'000; multiple += 1 + multiple / 100)
    x.push_back(static_cast<float>(static_cast<double>(multiple) * std::numbers::pi / 2));
  const Tensor at = row(x);
  const auto sine = [&](size_t i) { return std::sin(x[i]); };
  const auto cosine = [&](size_t i) { return std::cos(x[i]); };
  EXPECT_TRUE(within_ulps(sin(at), allowed_ulps(), sine));
  EXPECT_TRUE(within_ulps(cos(at), allowed_ulps(), cosine));
  EXPECT_TRUE(within_ulps(slopes(sin, at), allowed_ulps(), cosine));
  EXPECT_TRUE(within_ulps(-slopes(cos, at), allowed_ulps(), sine));
  EXPECT_TRUE(within_ulps(log(at), 2, [&](size_t i) { return std::log(x[i]); }));
}

TEST(Ulps, PowersWithOneExponent) {
  const Numbers x = whole_range(4);
  Numbers exponents = special;
  exponents.insert(exponents.end(), {0.4375, -0.75, 1.5, 7, -40.25, 251, 0x1p24 - 1});
  for (const double y : exponents) {
    SCOPED_TRACE(y);
    const auto power = [&](size_t i) { return std::pow(x[i], y); };
    EXPECT_TRUE(within_ulps(pow(row(x), y), allowed_ulps(), power));
  }
  for (const double y : {2.0, 3.0, 0.5, 1.5, -1.0, 0.4375}) {
    SCOPED_TRACE(y);
    const auto slope = [&](size_t i) { return y * static_cast<float>(std::pow(x[i], y - 1)); };
    const auto f = [&](const Tensor& at) { return pow(at, y); };
    EXPECT_TRUE(within_ulps(slopes(f, row(x)), 2 * allowed_ulps() + 1, slope));
  }
}

TEST(Ulps, PowersWithManyExponents) {
  Numbers x = whole_range(3), y = whole_range(100, /*seed=*/1);
  for (const double base : special) {
    x.insert(x.end(), special.size(), base);
    y.insert(y.end(), special.begin(), special.end());
  }
  // Bases near 1 take large exponents, which magnify the logarithm's error most.
  for (int step = -300; step < 300; ++step) {
    x.push_back(1 + std::ldexp(step, step % 2 == 0 ? -10 : -22));
    y.push_back(static_cast<float>(85 / std::log(x.back())));
  }
  const auto power = [&](size_t i) { return std::pow(x[i], y[i]); };
  EXPECT_TRUE(within_ulps(pow(row(x), row(y)), allowed_ulps(), power));
}

TEST(Ulps, PowersThatFitAreExact) {
  if (!test_device().is_cpu()) GTEST_SKIP() << "CUDA's library does not promise this";
  EXPECT_TRUE(near(pow(row({3, 10, -7, 9, 2, 5}), row({3, 7, 5, 2.5, -149, 1})),
                   {27, 1e7, -16807, 243, 0x1p-149, 5}));
}

struct Activation {
  const char* name;
  Function f;
  Formula value, slope;
};

double logistic(double x) { return 1 / (1 + std::exp(-x)); }
double normal_cdf(double x) { return std::erfc(-x / std::numbers::sqrt2) / 2; }
double gelu_logit(double x) { return std::sqrt(8 / std::numbers::pi) * (x + 0.044715 * x * x * x); }

std::vector<Activation> smooth_activations() {
  const double root_two_pi = std::sqrt(2 * std::numbers::pi);
  return {
      {"gelu", [](const Tensor& x) { return gelu(x); }, [](double x) { return x * normal_cdf(x); },
       [=](double x) { return normal_cdf(x) + x * std::exp(-x * x / 2) / root_two_pi; }},
      {"gelu with tanh", [](const Tensor& x) { return gelu(x, Approximate::tanh); },
       [](double x) { return x * logistic(gelu_logit(x)); },
       [=](double x) {
         const double u = gelu_logit(x), du = 4 / root_two_pi * (1 + 3 * 0.044715 * x * x);
         return logistic(u) * (1 + x * du * logistic(-u));
       }},
      {"silu", silu, [](double x) { return x * logistic(x); },
       [](double x) { return logistic(x) * (1 + x * logistic(-x)); }},
      {"softplus", [](const Tensor& x) { return softplus(x, {.threshold = inf}); },
       [](double x) { return x > 100 ? x : std::log1p(std::exp(x)); }, logistic}};
}

TEST(Activations, KeepTheirTailsAndNeverOverflow) {
  Numbers x = whole_range(12);
  std::erase_if(x, [](double a) { return std::isinf(a); });
  for (const auto& [name, f, value, slope] : smooth_activations()) {
    SCOPED_TRACE(name);
    Numbers values, expected_slopes;
    for (const double a : x) {
      values.push_back(value(a));
      expected_slopes.push_back(slope(a));
    }
    // A tail is an exponential of up to -88, which multiplies its argument's relative error by 88.
    EXPECT_TRUE(near(f(row(x)), values, 1e-36, 2e-5));
    EXPECT_TRUE(near(slopes(f, row(x)), expected_slopes, 3e-6));
    const Numbers central{-1.5, -0.75, -0x1p-30, 0x1p-9, 0.25, 1, 2.5, 5};
    EXPECT_TRUE(within_ulps(f(row(central)), 8,
                            [&, value = value](size_t i) { return value(central[i]); }));
  }
}

TEST(Elementwise, SameBitsWhereverAnElementLies) {
  std::vector<Function> functions{sin, cos, log, tanh, sigmoid};
  for (const Activation& activation : smooth_activations()) functions.push_back(activation.f);
  for (const double y : {0.45, 0.5, 3.0})
    functions.emplace_back([y](const Tensor& x) { return pow(x, y); });
  // Which NaN an instruction passes on may depend on the order of its operands.
  const auto one_nan = [](const Tensor& y) { return where(isnan(y), nan, y); };
  const Tensor x = row(whole_range(6));
  for (const Function& f : functions) {
    const Tensor values = one_nan(f(x)), gradient = one_nan(slopes(f, x));
    for (const auto& [first, count] : {std::pair(1, 1500), {16, 1}, {18, 1}, {21, 7}, {40, 131}}) {
      const auto part = [first = first, count = count](const Tensor& whole) {
        return slice(whole, 0, first, first + count);
      };
      EXPECT_TRUE(same_bits(one_nan(f(part(x))), part(values)));
      EXPECT_TRUE(same_bits(one_nan(slopes(f, part(x))), part(gradient)));
    }
  }
}

TEST(Elementwise, AShortRowBroadcastsOverManyRows) {
  // The largest shape is shared among threads, at places that are not the start of a row.
  for (const Shape& shape : {Shape{3, 16, 2}, Shape{1, 700, 31}, Shape{5, 20'011, 3}}) {
    for (const DType dtype : {float32, float64}) {
      const Shape one_row{shape[0], 1, shape[2]};
      const Tensor a = Random(0).uniform(shape, 0, 1, dtype, test_device());
      const Tensor b = Random(1).uniform(one_row, 0, 1, dtype, test_device());
      const Tensor copied = broadcast_to(b, shape);
      EXPECT_TRUE(same_bits(a - b, a - copied));
      EXPECT_TRUE(same_bits(pow(b, a), pow(copied, a)));
      EXPECT_TRUE(same_bits(b < a, copied < a));
    }
  }
}

TEST(LeakyRelu, TheSlopeFollowsTheInputsSign) {
  const Tensor x = row({2, -2, 0, 0x1p-149, -0x1p-149, inf, -inf, nan});
  for (const double s : {0.25, 0.0, -0.25, 4.0}) {
    const auto f = [s](const Tensor& at) { return leaky_relu(at, s); };
    EXPECT_TRUE(near(f(x), {2, -2 * s, 0, 0x1p-149, s == 4 ? -0x1p-147 : 0, inf, -inf * s, nan}));
    EXPECT_TRUE(near(slopes(f, x), {1, s, s, 1, s, 1, s, s}));
  }
}

TEST(LeakyRelu, KeepsOnlyItsOutput) {
  const Parameter x(full({1000}, 1, float32, test_device()));
  const int64_t before = live_bytes();
  const Tensor y = leaky_relu(-x, 0.1);
  EXPECT_LT(live_bytes() - before, 2 * y.array().bytes());
}

TEST(FlooredDivision, SpecialFloats) {
  for (const DType dtype : {float32, float64}) {
    const Tensor a = row({1, -1, 0, inf, inf, 1, 1, -1, 6, -0.0, 1, -1e-30}, dtype);
    const Tensor b = row({0, 0, 0, 2, inf, inf, -inf, inf, -3, 2, 0.1, 0x1p100}, dtype);
    EXPECT_TRUE(near(floor_divide(a, b), {inf, -inf, nan, inf, nan, 0, 0, 0, -2, 0, 9, -1}));
    EXPECT_TRUE(near(a % b, {nan, nan, nan, nan, nan, 1, -inf, inf, 0, 0, 0.1, 0x1p100}, 0, 1e-6));
    EXPECT_TRUE(same_bits(slice(a % b, 0, 8, 10), row({-0.0, 0.0}, dtype)));
  }
}

TEST(FlooredDivision, TheSmallestIntegerWrapsAround) {
  for (const auto& [dtype, smallest] :
       {std::pair(DType::int32, -0x1p31), {DType::int64, -0x1p63}}) {
    const Tensor a = row({smallest, smallest, 7}, dtype), b = row({-1, smallest, -2}, dtype);
    EXPECT_TRUE(near(floor_divide(a, b), {smallest, 1, -4}));
    EXPECT_TRUE(near(a % b, {0, 0, -1}));
  }
}

TEST(Atan2, SlopesAtEveryScaleAndAtTheOrigin) {
  for (const double scale : {1.0, 0x1p100, 0x1p-100}) {
    const Tensor y = row({3 * scale, 0}), x = row({-4 * scale, 0});
    const Tensor by_y = slopes([&](const Tensor& at) { return atan2(at, x); }, y);
    const Tensor by_x = slopes([&](const Tensor& at) { return atan2(y, at); }, x);
    EXPECT_TRUE(near(by_y, {-0.16 / scale, 0}, 0, 1e-6));
    EXPECT_TRUE(near(by_x, {-0.12 / scale, 0}, 0, 1e-6));
  }
}

}  // namespace
}  // namespace pullback::test
