// What the catalogue cannot see of the norms and softmax: hard values, and the running statistics.
#include "tests/cpp/support.h"

namespace pullback::test {
namespace {

constexpr BatchNormOptions training{.training = true};

Tensor normal(const Shape& shape, int seed, DType dtype = DType::float32) {
  return to(astype(Random(seed).normal(shape), dtype), test_device());
}

struct Standardised {
  Numbers values, gradient;
};

/// For one group and an eps of 0, in long double.
Standardised standardised(const Numbers& x, const Numbers& g) {
  const auto mean_of = [&](const auto& term) {
    long double sum = 0;
    for (size_t i = 0; i < x.size(); ++i) sum += term(i);
    return sum / x.size();
  };
  const long double origin = x.back(), shift = mean_of([&](size_t i) { return x[i] - origin; });
  const auto centred = [&](size_t i) { return x[i] - origin - shift; };
  const long double deviation =
      std::sqrt(mean_of([&](size_t i) { return centred(i) * centred(i); }));
  const long double mean_g = mean_of([&](size_t i) { return g[i]; });
  const long double mean_gz = mean_of([&](size_t i) { return g[i] * centred(i) / deviation; });
  Standardised result;
  for (size_t i = 0; i < x.size(); ++i) {
    result.values.push_back(static_cast<double>(centred(i) / deviation));
    result.gradient.push_back(
        static_cast<double>((g[i] - mean_g - result.values[i] * mean_gz) / deviation));
  }
  return result;
}

/// Every norm, on a shape that makes the whole of the vector x one group.
std::vector<Tensor> every_norm(const Tensor& x) {
  const BatchNormOptions options{.training = true, .eps = 0};
  return {batch_norm(reshape(x, {-1, 1}), none, none, none, none, options),
          batch_norm(reshape(x, {-1, 1, 50}), none, none, none, none, options),
          instance_norm(reshape(x, {1, 1, -1}), none, none, 0),
          group_norm(reshape(x, {1, 10, -1}), 1, none, none, 0),
          layer_norm(x, x.shape(), none, none, 0)};
}

void expect_standardised(const Tensor& values, double tolerance, double gradient_unit = 1) {
  const Tensor x = watch(values), g = normal(x.shape(), 1, x.dtype());
  const Standardised expected = standardised(numbers(x), numbers(g));
  for (const Tensor& y : every_norm(x)) {
    EXPECT_TRUE(near(y, expected.values, tolerance, tolerance)) << to_text(y);
    EXPECT_TRUE(near(gradients(y, {x}, reshape(g, y.shape()))[0], expected.gradient,
                     tolerance * gradient_unit, tolerance))
        << to_text(y);
  }
}

TEST(Norms, StayRightFarFromZero) {
  expect_standardised(normal({1000}, 0) + 1e4, 2e-6);
  expect_standardised(normal({1000}, 0) - 1e6, 2e-6);
  expect_standardised(normal({1000}, 0, DType::float64) + 1e4, 1e-11);
}

TEST(Norms, StayRightInVeryLongGroups) { expect_standardised(normal({400'000}, 0) + 1e4, 2e-6); }

TEST(Norms, StayRightWhenTheFirstElementIsAnOutlier) {
  const auto outlier_first = [](DType dtype) {
    return concat({make({1e4}, {1}, dtype), normal({19'999}, 0, dtype)});
  };
  expect_standardised(outlier_first(DType::float32), 2e-5, 1e-2);
  expect_standardised(outlier_first(DType::float64), 1e-13, 1e-2);
}

TEST(Norms, SquaresThatOverflowFloat32AreRightOnTheCpuAndNanOnAGpu) {
  const Tensor x = normal({100}, 0) * 1e30;
  if (test_device().is_cpu()) return expect_standardised(x, 2e-6, 1e-30);
  for (const Tensor& y : every_norm(x)) EXPECT_TRUE(near(y, Numbers(100, nan)));
}

TEST(Norms, EqualElementsGiveExactlyTheBias) {
  const Tensor x = make(Numbers(222, 12345.678), {2, 3, 37}), bias = make({1, 2, 3}, {3});
  const Tensor expected = broadcast_to(reshape(bias, {3, 1}), x.shape());
  EXPECT_TRUE(near(batch_norm(x, none, none, none, bias, training), expected));
  EXPECT_TRUE(near(group_norm(x, 1, none, bias), expected));
}

TEST(Norms, AnInfinitySpoilsOnlyItsGroup) {
  const Tensor x = make({1, inf, 3, 5}, {2, 2});
  EXPECT_TRUE(near(layer_norm(x, {2}, none, none, 0), {nan, nan, -1, 1}));
  EXPECT_TRUE(near(batch_norm(x, none, none, none, none, {true, 0.1, 0}), {-1, nan, 1, nan}));

  const Tensor tracked = watch(x), mean = make({1, 1}, {2}), variance = make({4, 4}, {2});
  const Tensor y = batch_norm(tracked, mean, variance, none, none, {.eps = 0});
  EXPECT_TRUE(near(y, {0, inf, 1, 2}));
  EXPECT_TRUE(near(gradients(sum(y), {tracked})[0], Numbers(4, 0.5)));
}

TEST(Norms, EachGradientAloneIsAsItIsWithTheOthers) {
  for (const Shape& shape : {Shape{5, 6}, Shape{5, 6, 40}}) {
    const Tensor x = watch(normal(shape, 0)), g = normal(shape, 1);
    const Tensor weight = watch(normal({6}, 2)), bias = watch(normal({6}, 3));
    const std::vector<Tensor> inputs{x, weight, bias};
    for (const Tensor& y : {batch_norm(x, none, none, weight, bias, training),
                            batch_norm(x, bias.detach(), exp(bias.detach()), weight, bias),
                            group_norm(x, 2, weight, bias)}) {
      const Gradients together = gradients(y, inputs, g);
      for (size_t i = 0; i < inputs.size(); ++i) {
        EXPECT_TRUE(same_bits(gradients(y, {inputs[i]}, g)[0], together[i]));
      }
    }
  }
}

TEST(Norms, TheTapeKeepsOnlyTheInputAndTheStatistics) {
  const Tensor x = watch(normal({4, 8, 1024}, 0));
  const int64_t before = live_bytes();
  const Tensor loss = sum(instance_norm(x));
  EXPECT_LT(live_bytes() - before, x.array().bytes() / 64);
}

TEST(Norms, AHalfInputWithFloat32WeightsGivesAHalf) {
  const Tensor x = normal({3, 5}, 0, DType::float16), weight = normal({5}, 1);
  const Tensor wide = layer_norm(astype(x, DType::float32), {5}, weight);
  EXPECT_TRUE(same_bits(layer_norm(x, {5}, weight), astype(wide, DType::float16)));
}

TEST(BatchNorm, MovesTheRunningStatisticsOnceInEveryDtypeAndMode) {
  for (const DType dtype : float_dtypes) {
    for (const bool records : {true, false}) {
      // The channels have the means 2 and 12, and the unbiased variances 2 and 8.
      const Tensor x = watch(make({1, 10, 3, 14}, {2, 2}, dtype));
      const Parameter mean = Parameter::buffer(make({4, 0}, {2}, dtype));
      const Parameter variance(make({1, 4}, {2}));
      const Recording recording(records);
      const Tensor y = batch_norm(x, mean, variance, none, none, {true, /*momentum=*/0.25});
      if (records) sum(y).backward();
      EXPECT_EQ(y.dtype(), dtype);
      EXPECT_TRUE(same_bits(mean, make({3.5, 3}, {2}, dtype)));
      EXPECT_TRUE(same_bits(variance, make({1.25, 5}, {2})));
      EXPECT_FALSE(variance.grad());
    }
  }
}

TEST(BatchNorm, KeepsTheRunningStatisticsInEvaluationOnAnErrorAndForAnEmptyBatch) {
  const Parameter mean = Parameter::buffer(make({1}, {1}));
  const Parameter variance = Parameter::buffer(make({4}, {1}));
  const Tensor x = make({3, 7}, {2, 1});
  EXPECT_TRUE(near(batch_norm(x, mean, variance, none, none, {.eps = 0}), {1, 3}));
  EXPECT_ERROR(ValueError, "weight must be", batch_norm(x, mean, variance, x, none, training));
  EXPECT_ERROR(ValueError, "one tensor", batch_norm(x, mean, mean, none, none, training));
  EXPECT_ERROR(ValueError, "running_var is missing",
               batch_norm(x, mean, Parameter(), none, none, training));
  EXPECT_EQ(batch_norm(make({}, {0, 1}), mean, variance, none, none, training).size(), 0);
  EXPECT_TRUE(near(mean, Numbers{1}));
  EXPECT_TRUE(near(variance, Numbers{4}));
}

TEST(Softmax, NonFiniteValuesStayInTheirSlice) {
  const Tensor x = make({0, nan, 0, 0, inf, 0, -inf, -inf, -inf, -inf, 7, 7}, {4, 3});
  Numbers expected(9, nan), logarithms(9, nan);
  expected.insert(expected.end(), {0, 0.5, 0.5});
  logarithms.insert(logarithms.end(), {-inf, std::log(0.5), std::log(0.5)});
  const Tensor columns = permute_dims(x, {1, 0});
  EXPECT_TRUE(near(softmax(x), expected));
  EXPECT_TRUE(near(permute_dims(softmax(columns, 0), {1, 0}), expected));
  EXPECT_TRUE(near(log_softmax(x), logarithms, 0, 1e-6));
  EXPECT_TRUE(near(permute_dims(log_softmax(columns, 0), {1, 0}), logarithms, 0, 1e-6));
}

TEST(Softmax, LongAxesLoseNothingToTheSum) {
  constexpr int64_t length = 200'001;
  const double term = std::exp(-0.25), total = 1 + (length - 1) * term;
  for (const int64_t inner : {1, 2}) {
    Numbers x((length - 1) * inner, -0.25), expected(x.size(), term / total);
    x.resize(length * inner, 0);
    expected.resize(length * inner, 1 / total);
    EXPECT_TRUE(near(softmax(make(x, {length, inner}), 0), expected, 0, 1e-6));
  }
}

}  // namespace
}  // namespace pullback::test
