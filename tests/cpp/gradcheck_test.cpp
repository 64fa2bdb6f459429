// The gradient checker from C++. The gauntlet in tests/python tries it on many more functions.
#include "tests/cpp/support.h"

namespace pullback::test {
namespace {

using Unary = std::function<Tensor(const Tensor&)>;
using Rule = std::function<Tensor(const Tensor& g, const Tensor& x)>;

Function op(const std::string& name, const Unary& forward, const Rule& rule) {
  return custom_op(name, forward,
                   [rule](const Tensor& g, const Tensor& x) { return Gradients{rule(g, x)}; });
}

Tensor normal(const Shape& shape, DType dtype = DType::float64) {
  return Random(1).normal(shape, dtype, test_device());
}

Report check(const FunctionOf<Outputs>& f, Tensors xs, int order = 1) {
  return gradcheck(f, xs, {.order = order, .raise_exception = false});
}

AssertionResult passes(const Report& report) {
  return (report ? ::testing::AssertionSuccess() : ::testing::AssertionFailure()) << report.message;
}

AssertionResult fails(const Report& report, std::string_view words) {
  const bool as_expected = !report && report.message.find(words) != std::string::npos;
  return (as_expected ? ::testing::AssertionSuccess() : ::testing::AssertionFailure())
         << report.message;
}

Tensor sample_row(const Tensor& x) {
  const Tensor rows = make({10, 13, 19, 10, 13, 19}, {1, 2, 3, 1}, x.dtype());
  return resampler(rows, reshape(concat({x, make({0.5}, {1}, x.dtype())}), {1, 2}));
}

TEST(Gradcheck, ReportsBothSidesOfAKink) {
  const Report report = check(sample_row, {make({1}, {1})});
  EXPECT_TRUE(passes(report));
  ASSERT_EQ(report.kinks.size(), 1);
  EXPECT_NEAR(report.kinks[0].left, 3, 1e-8);
  EXPECT_NEAR(report.kinks[0].right, 6, 1e-8);
  EXPECT_EQ(report.kinks[0].analytic, 6);
}

TEST(Gradcheck, AcceptsOnlyAValueBetweenTheSidesOfAKink) {
  const auto with_slope = [](double slope) {
    const auto rule = [=](const Tensor& g, const Tensor& x) {
      return reshape(g, {1}) * (x.item() < 1 ? 3 : x.item() > 1 ? 6 : slope);
    };
    return check(op("sample", sample_row, rule), {make({1}, {1})});
  };
  EXPECT_TRUE(fails(with_slope(9), "analytic 9 is not between the two sides of a kink, left 3"));
  EXPECT_TRUE(fails(with_slope(2.999), "not between"));
  EXPECT_TRUE(passes(with_slope(4)));
}

TEST(Gradcheck, FailsAValueThatIsRightOnlyOnTheKink) {
  const auto always_4 = [](const Tensor& g, const Tensor&) { return 4 * reshape(g, {1}); };
  EXPECT_TRUE(fails(check(op("sample", sample_row, always_4), {make({1}, {1})}), "off a kink"));
}

TEST(Gradcheck, CountsWhatItCouldNotCheck) {
  const Report partly = check([](const Tensor& x) { return exp(x); }, {make({0, -inf}, {2})});
  EXPECT_TRUE(passes(partly));
  EXPECT_EQ(partly.unchecked, 1);
  const auto only_at_1 = [](const Tensor& x) {
    if (x.item() != 1) throw ValueError("x must be 1.");
    return x;
  };
  EXPECT_TRUE(fails(check(only_at_1, {scalar(1)}), "nothing was checked"));
}

TEST(Gradcheck, TellsAKinkNearbyFromOneAtThePoint) {
  const Report right = check(sample_row, {make({1 - 1e-8}, {1}, DType::float64)});
  EXPECT_TRUE(passes(right));
  EXPECT_TRUE(right.kinks.empty());
  const auto far_side = [](const Tensor& g, const Tensor&) { return 6 * reshape(g, {1}); };
  EXPECT_TRUE(
      fails(check(op("sample", sample_row, far_side), {make({1 - 1e-8}, {1}, DType::float64)}),
            "analytic 6, numeric 3"));
}

TEST(Gradcheck, PassesALossThatSumsManyKinks) {
  const Tensor image = normal({1, 2, 5, 7});
  const auto loss = [&](const Tensor& theta) {
    return sum(sin(grid_sample(image, affine_grid(theta, image.shape()))));
  };
  const Report report = check(loss, {make({1, 0, 0, 0, 1, 0}, {1, 2, 3}, DType::float64)});
  EXPECT_TRUE(passes(report));
  EXPECT_EQ(report.kinks.size(), 6);
}

TEST(Gradcheck, PassesRightGradientsInEveryDtypeAndAtEveryScale) {
  for (const DType dtype : float_dtypes) {
    EXPECT_TRUE(passes(check([](const Tensor& x) { return x * sin(x); }, {normal({7}, dtype)}, 3)));
    const auto inside = [=](const Tensor& x) { return tanh(astype(x, dtype)); };
    EXPECT_TRUE(passes(check(inside, {normal({7})}, 2))) << to_text(dtype);
  }
  EXPECT_TRUE(passes(check([](const Tensor& x) { return 2 * x; }, {scalar(1e12)})));
  EXPECT_TRUE(passes(check([](const Tensor& x) { return log(x); }, {scalar(1e-9)})));
}

TEST(Gradcheck, FailsASmallGradientAndNamesTheDetach) {
  const Report report = check([](const Tensor& x) { return 1e-6 * x * x.detach(); }, {scalar(2)});
  EXPECT_TRUE(fails(report, "0.5 times the true value"));
  EXPECT_TRUE(fails(report, "Argument 1 of multiply (step 2 of 2)"));
}

Function doubling_that_is_wrong_at(int64_t element, int64_t count, double factor) {
  Numbers slopes(count, 2);
  slopes[element] *= factor;
  return op(
      "twice", [](const Tensor& x) { return 2 * x; },
      [slopes = make(slopes, {count}, DType::float64)](const Tensor& g, const Tensor&) {
        return g * slopes;
      });
}

TEST(Gradcheck, NamesTheOneWrongElement) {
  const Report report = check(doubling_that_is_wrong_at(25, 50, 3), {normal({50})});
  EXPECT_TRUE(fails(report, "1 of 50"));
  ASSERT_EQ(report.failures.size(), 1);
  EXPECT_EQ(report.failures[0].input, 0);
  EXPECT_EQ(report.failures[0].index, Shape{25});
  EXPECT_EQ(report.failures[0].analytic, 6);
  EXPECT_NEAR(report.failures[0].numeric, 2, 1e-9);
}

TEST(Gradcheck, BisectsALargeInput) {
  const Function f = doubling_that_is_wrong_at(4321, 10000, 1 + 1e-5);
  const Report report = check([&](const Tensor& x) { return sum(f(x)); }, {normal({10000})});
  ASSERT_EQ(report.failures.size(), 1) << report.message;
  EXPECT_EQ(report.failures[0].index, Shape{4321});
  EXPECT_EQ(report.culprit, "twice");
  EXPECT_LT(report.evaluations, 200);
}

TEST(Gradcheck, TakesOneTensorTwiceAndLeavesParametersAlone) {
  const Parameter x(normal({3})), w(normal({3}));
  const auto f = [&](const Tensor& a, const Tensor& b) { return a * a * b * w; };
  EXPECT_TRUE(passes(check(f, {x, x})));
  EXPECT_TRUE(same_bits(x, normal({3})));
  EXPECT_FALSE(x.grad());
  EXPECT_FALSE(w.grad());
}

TEST(Gradcheck, PassesIntegersThroughAndHonoursWrt) {
  const auto f = [](const Tensor& x, const Tensor& ids, const Tensor& z) {
    return std::vector{take(x, ids) * z.detach(), argmax(x)};
  };
  const std::vector xs{normal({4}), make({3, 0}, {2}, DType::int64), normal({2})};
  EXPECT_TRUE(passes(gradcheck(f, xs, {.wrt = std::vector{0}})));
  EXPECT_ERROR(GradcheckError, "the gradient of input 2", gradcheck(f, xs));
  EXPECT_ERROR(TypeError, "only floats", gradcheck(f, xs, {.wrt = std::vector{1}}));
  EXPECT_ERROR(ValueError, "holds 3", gradcheck(f, xs, {.wrt = std::vector{3}}));
  EXPECT_ERROR(ValueError, "order must be", gradcheck(f, xs, {.order = 0}));
}

TEST(Gradcheck, CatchesAPullbackThatIsRightOnlyToFirstOrder) {
  const Function cube = op(
      "cube", [](const Tensor& x) { return x * x * x; },
      [](const Tensor& g, const Tensor& x) { return g * 3 * x * x.detach(); });
  EXPECT_TRUE(passes(check(cube, {normal({3})})));
  const Report report = check(cube, {normal({3})}, 2);
  EXPECT_TRUE(fails(report, "in the pullback of cube"));
  EXPECT_EQ(report.failures.at(0).order, 2);
}

TEST(Gradcheck, StaysInFloat32ForAnOpThatTakesNothingElse) {
  const auto square = [](double factor) {
    return [=](const Tensor& x) {
      if (x.dtype() != DType::float32) throw TypeError("square: needs float32.");
      return record("square", (x * x).array(), {x},
                    [=](const Tensor& g, Needed) { return Gradients{factor * g * x}; });
    };
  };
  EXPECT_TRUE(passes(check(square(2), {normal({9}, DType::float32)})));
  EXPECT_TRUE(fails(check(square(2.02), {normal({9}, DType::float32)}), "1.01 times"));
}

TEST(Gradcheck, ReportsAFunctionThatIsNotRepeatable) {
  Random random(0);
  const auto noisy = [&](const Tensor& x) {
    return x * random.uniform({}, 1, 2, x.dtype(), x.device());
  };
  const Report report = check(noisy, {normal({3})});
  EXPECT_TRUE(fails(report, "not repeatable"));
  EXPECT_FALSE(report.repeatable);
}

TEST(Testing, ComputeGradientGivesBothJacobiansInTheInputsDtype) {
  const auto f = [](const Tensor& x, const Tensor& s) { return x * x * s; };
  const auto jacobians = testing::compute_gradient(f, {make({1, 2}, {2}), make({3}, {})});
  for (const auto& matrices : {jacobians.theoretical, jacobians.numerical}) {
    EXPECT_TRUE(same_bits(matrices.at(0), tensor({6.0F, 0.0F, 0.0F, 12.0F}, {2, 2})));
    EXPECT_TRUE(same_bits(matrices.at(1), tensor({1.0F, 4.0F}, {2, 1})));
  }
}

TEST(Testing, TolerancesRiseWithTheDtype) {
  const auto compare = [](double a, double b, DType dtype) {
    testing::assert_allclose_by_dtype(scalar(a, dtype), scalar(b));
  };
  EXPECT_NO_THROW(compare(1, 1.0015, DType::float16));
  EXPECT_NO_THROW(compare(1, 1.015, DType::bfloat16));
  EXPECT_NO_THROW(compare(nan, nan, DType::float32));
  EXPECT_NO_THROW(compare(inf, inf, DType::float32));
  EXPECT_ERROR(AssertionError, "1 of 1", compare(1, 1.0015, DType::float32));
  EXPECT_ERROR(AssertionError, "1 of 1", compare(1, 1.003, DType::float16));
  EXPECT_ERROR(AssertionError, "1 of 1", compare(1, inf, DType::float32));
  EXPECT_ERROR(AssertionError, "shapes",
               testing::assert_allclose_by_dtype(scalar(1), make({1}, {1})));
}

TEST(Testing, CheckGradIsAbsoluteBelowAThousandth) {
  const auto half_right = [](double scale) {
    const auto f = [=](const testing::NamedTensors& in) {
      return scale * in.at("x") * in.at("x").detach();
    };
    testing::check_grad(f, {{"x", make({1, 2}, {2})}}, {"x"});
  };
  EXPECT_NO_THROW(half_right(1e-4));
  EXPECT_ERROR(AssertionError, "the gradient of x at (0,)", half_right(1e-2));
}

}  // namespace
}  // namespace pullback::test
