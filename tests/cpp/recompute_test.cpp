// `recompute` through its C++ forms. tests/python/test_recompute.py has the many special cases.
#include "tests/cpp/support.h"

namespace pullback::test {
namespace {

TEST(Recompute, HasDerivativesByArgumentsAndCapturedTensors) {
  const auto f = [](const Tensor& x, const Tensor& w) {
    const Tensor scale = exp(w);
    return recompute([=](const Tensor& y) { return sin(y * w) * scale; }, x * x);
  };
  const Tensor x = make({0.5, -1}, {2}, DType::float64), w = make({0.3, 0.7}, {2}, DType::float64);
  EXPECT_TRUE(gradcheck(f, {x, w}, {.order = 3}).ok);
}

TEST(Recompute, SeveralResultsShareOneSecondRun) {
  const Parameter w(make({2, 3}, {2}));
  int runs = 0;
  const auto f = [&](const Tensor& x) {
    ++runs;
    return std::vector{x * w, none, sum(x * w * w)};
  };
  const std::vector<Tensor> ys = recompute_several(f, {make({5, 7}, {2})});
  (sum(ys[0]) + ys[2]).backward();
  EXPECT_FALSE(ys[1]);
  EXPECT_EQ(runs, 2);
  EXPECT_TRUE(near(w.grad(), {5 + 2 * 5 * 2, 7 + 2 * 7 * 3}));
}

TEST(Recompute, RefusesAFunctionThatChanges) {
  const Parameter w(make({2, 3}, {2}));
  double factor = 1;
  const Tensor y = recompute([&](const Tensor& x) { return x * factor; }, {w});
  factor = 2;
  EXPECT_ERROR(RuntimeError, "recompute: the function did something else", sum(y).backward());
}

}  // namespace
}  // namespace pullback::test
