// Results that fit their dtype, although a step on the way to them might not.
#include "tests/cpp/support.h"

namespace pullback::test {
namespace {

constexpr DType float32 = DType::float32, float64 = DType::float64;

Tensor filled(const Shape& shape, double value, DType dtype = float32) {
  return full(shape, value, dtype, test_device());
}

Tensor gradient_of_sum(const std::function<Tensor(const Tensor&)>& f, const Tensor& x) {
  return grad([&](const Tensor& at) { return sum(f(at)); })(x);
}

TEST(RangeFaults, NormsOfEveryOrderAtEveryScale) {
  for (const DType dtype : {float32, float64}) {
    const double far = dtype == float32 ? 1e35 : 1e305;
    for (const double ord : {2.0, 1.5, 3.0, 20.0, 300.0, 1.0, 0.5, -0.25, -1.0, -2.0, -40.0}) {
      const double norm = 120 * std::pow(std::pow(0.75, ord) + 1, 1 / ord);
      for (const double scale : {1.0, far, 1 / far}) {
        SCOPED_TRACE(text(dtype, " of order ", ord, " at scale ", scale));
        const Tensor x = make({-90 * scale, 120 * scale}, {2}, dtype);
        const auto f = [&](const Tensor& at) { return vector_norm(at, {}, false, ord); };
        EXPECT_TRUE(near(f(x), {norm * scale}, 0, 1e-5));
        const Numbers slopes{-std::pow(90 / norm, ord - 1), std::pow(120 / norm, ord - 1)};
        EXPECT_TRUE(near(gradient_of_sum(f, x), slopes, 1e-30, 1e-4));
      }
    }
  }
  EXPECT_TRUE(near(vector_norm(make({5, 12}, {2}, float64)), {13}));
  const Tensor odd = make({0, 0, inf, 1, nan, 1, 0, 2}, {4, 2}, float64);
  EXPECT_TRUE(near(vector_norm(odd, 1, false, 3), {0, inf, nan, 2}));
  EXPECT_TRUE(near(vector_norm(odd, 1, false, -3), {0, 1, nan, 0}));
}

TEST(RangeFaults, StdMeanAndNormalize) {
  for (const double size : {3e38, 1e25, 1e-25}) {
    const Tensor x = make({size, -size, size, -size}, {1, 4});
    EXPECT_TRUE(near(stddev(x), {size}, 0, 1e-6));
    EXPECT_TRUE(near(mean(abs(x)), {size}, 0, 1e-6));
    EXPECT_TRUE(near(avg_pool2d(reshape(abs(x), {1, 2, 2}), 2), {size}, 0, 1e-6));
    EXPECT_TRUE(near(normalize(x, {.eps = 0}), {0.5, -0.5, 0.5, -0.5}, 0, 1e-6));
    EXPECT_TRUE(near(normalize(x, {.p = 1, .eps = 0}), {0.25, -0.25, 0.25, -0.25}, 0, 1e-6));
  }
  EXPECT_TRUE(near(stddev(make({1e200, -1e200}, {2}, float64)), {1e200}, 0, 1e-15));
}

TEST(RangeFaults, AnIgnoredRowHasNoGradientWhateverItHolds) {
  const Tensor target = make({1, -100}, {2}, DType::int64);
  for (const double junk : {nan, inf, -inf}) {
    for (const Reduction reduction : {Reduction::mean, Reduction::sum, Reduction::none}) {
      const auto f = [&](const Tensor& x) {
        return cross_entropy(x, target, {.reduction = reduction});
      };
      const Tensor scores = make({0, 0, junk, junk}, {2, 2});
      EXPECT_TRUE(near(gradient_of_sum(f, scores), {0.5, -0.5, 0, 0}));
      const auto squared_slope = [&](const Tensor& x) { return pow(gradient_of_sum(f, x), 2); };
      EXPECT_TRUE(near(gradient_of_sum(squared_slope, scores), {0.5, -0.5, 0, 0}));
    }
  }
}

TEST(ResizeFaults, TheSameSizeGivesTheSameBits) {
  const Tensor image = make({1, nan, -0.0, inf, 5, 6}, {1, 1, 2, 3});
  for (const Mode mode : {Mode::bilinear, Mode::bicubic}) {
    for (const bool aligned : {false, true}) {
      EXPECT_TRUE(same_bits(interpolate(image, {2, 3}, {mode, aligned}), image));
      // Aligned, every other row is one of the image's own, and no NaN reaches it from another.
      const Tensor taller = interpolate(image, {3, 3}, {mode, true});
      EXPECT_TRUE(near(slice(taller, 2, 0, 3, 2), image));
    }
  }
}

TEST(ResizeFaults, SamplesLieExactlyOnALongAxis) {
  for (const int64_t width : {960, 20'001}) {
    const Tensor row = Random(0).uniform({1, 1, 1, width}, 0, 1, float32, test_device());
    const Numbers x = numbers(row);
    Numbers expected;
    for (int64_t i = 0; i < width; ++i) {
      expected.push_back(0.75 * x[i] + 0.25 * x[std::max<int64_t>(i - 1, 0)]);
      expected.push_back(0.75 * x[i] + 0.25 * x[std::min(i + 1, width - 1)]);
    }
    EXPECT_TRUE(near(interpolate(row, {1, 2 * width}), expected, 2e-7));
    EXPECT_TRUE(near(interpolate(reshape(row, {1, 1, -1, 1}), {2 * width, 1}), expected, 2e-7));
  }
}

// A million equal terms, added one by one in float32, are off by a part in a hundred.
constexpr int64_t many = 1 << 20;

TEST(LongSums, RepeatedIndices) {
  const auto total = [](const Shape& table, const Shape& ids, bool along) {
    const Tensor zeros = full(ids, 0, {}, test_device());
    const auto f = [&](const Tensor& x) {
      return 0.1 * (along ? take_along_axis(x, zeros, 0) : take(x, zeros, 0));
    };
    return max(gradient_of_sum(f, filled(table, 1)));
  };
  EXPECT_TRUE(near(total({2}, {many}, false), {0.1 * many}, 0, 1e-6));
  EXPECT_TRUE(near(total({2, 3}, {many / 4}, false), {0.1 * many / 4}, 0, 1e-6));
  EXPECT_TRUE(near(total({2, 40}, {9000, 40}, true), {900}, 0, 1e-6));
  EXPECT_TRUE(near(total({20'000, 40}, {9000}, false), {900}, 0, 1e-6));
}

TEST(LongSums, MatrixProducts) {
  if (!test_device().is_cpu()) GTEST_SKIP() << "cuBLAS chooses its own order";
  for (const auto& [m, n] : {std::pair(1, 1), {2, 1}, {1, 2}, {2, 2}}) {
    const Tensor y = matmul(filled({m, many}, 0.1), filled({many, n}, 1));
    EXPECT_TRUE(near(y, Numbers(y.size(), 0.1 * many), 0, 5e-5));
  }
}

TEST(LongSums, LargeWindows) {
  for (const Shape& plane : {Shape{512, 512}, Shape{2, 100'000}, Shape{100'000, 2}}) {
    const Tensor x = filled(Shape{1} + plane, 0.1);
    const Pair halves(plane[0] / 2, plane[1] / 2);
    EXPECT_TRUE(near(avg_pool2d(x, halves), Numbers(4, 0.1), 0, 1e-6));
    const Tensor slopes =
        gradient_of_sum([&](const Tensor& at) { return avg_pool2d(at, halves); }, x);
    EXPECT_TRUE(near(slopes, Numbers(x.size(), 4.0 / x.size()), 0, 1e-6));
  }
}

TEST(LongSums, AHalfThatIsUsedOftenGetsItsWholeGradient) {
  const Parameter w(filled({}, 1, DType::bfloat16));
  const std::vector<Tensor> uses(1024, w);
  sum(stack(uses)).backward();
  EXPECT_EQ(w.grad().item(), 1024);
}

}  // namespace
}  // namespace pullback::test
