// The checks that the geometric ops are required to pass, to stand in for the originals. They come
// from the test suites of TensorFlow Addons, TensorFlow XLA, Flex-Convolution and Paddle.
#include "tests/catalogue/draw.h"
#include "tests/catalogue/references.h"
#include "tests/cpp/support.h"

namespace pullback::test {
namespace {

using testing::assert_allclose_by_dtype;
using testing::compute_gradient;
constexpr DType float16 = DType::float16, float32 = DType::float32, float64 = DType::float64;

Table to_table(const Tensor& x) {
  Table table(x.shape());
  table.data = numbers(x);
  return table;
}
Tensor to_tensor(const Table& x) { return make(x.data, x.shape, float64); }

// ---- Correlation ----

class RequiredCorrelation : public ::testing::TestWithParam<DataFormat> {
 protected:
  static bool channels_last() { return GetParam() == DataFormat::channels_last; }
  static CorrelationOptions options() { return {1, 2, 1, 2, 4, GetParam()}; }
  static Tensor in_format(const Tensor& x) {
    return channels_last() ? permute_dims(x, {0, 2, 3, 1}) : x;
  }
  static Tensor normal(std::uint64_t seed) {
    return in_format(Random(seed).normal({2, 3, 5, 6}, float32, test_device()));
  }
};
INSTANTIATE_TEST_SUITE_P(, RequiredCorrelation,
                         ::testing::Values(DataFormat::channels_first, DataFormat::channels_last));

TEST_P(RequiredCorrelation, Zeros) {
  const Tensor a = make({0, -6, 9,  5,   1,  -5, 10, 3,   2,  -4, 11, 1,    //
                         3, -3, 12, -1,  4,  -2, 13, -3,  5,  -1, 14, -5,   //
                         6, 0,  15, -7,  7,  1,  16, -9,  8,  2,  17, -11,  //
                         9, 3,  18, -13, 10, 4,  19, -15, 11, 5,  20, -17},
                        {2, 2, 3, 4});
  const Tensor b = reshape(permute_dims(a, {2, 3, 0, 1}), a.shape());
  Tensor cost = correlation_cost(in_format(a), in_format(b), options());
  if (channels_last()) cost = permute_dims(cost, {0, 3, 1, 2});
  ASSERT_EQ(cost.shape(), (Shape{2, 9, 7, 8}));
  EXPECT_TRUE(near(sum(cost == 0, {1, 2, 3}), {464, 464}));
  const Tensor per_channel = make({54, 52, 54, 50, 44, 50, 54, 52, 54}, {9});
  EXPECT_TRUE(near(sum(cost == 0, {2, 3}), broadcast_to(per_channel, {2, 9})));
}

TEST_P(RequiredCorrelation, Gradient) {
  const testing::Jacobians jacobians = compute_gradient(
      [](const Tensor& a, const Tensor& b) { return correlation_cost(a, b, options()); },
      {normal(0), normal(1)});
  for (const int i : {0, 1}) {
    EXPECT_TRUE(near(jacobians.theoretical[i], jacobians.numerical[i], 1e-3));
  }
}

TEST_P(RequiredCorrelation, Layer) {
  const nn::CorrelationCost layer(options());
  const Tensor cost = layer(normal(0), normal(1));
  const Shape shape = normal(0).shape(), unknown = shape.with(0, -1);
  EXPECT_EQ(cost.dtype(), float32);
  EXPECT_EQ(layer.compute_output_shape(shape, shape), cost.shape());
  EXPECT_EQ(layer.compute_output_shape(unknown, unknown), cost.shape().with(0, -1));
}

// ---- Resampler ----

/// The identity plus noise. No coordinate is within the finite difference's step of a kink.
Tensor noisy_warp(const Shape& points, DType dtype, Random& random) {
  const Tensor warp = random.normal(points + Shape{2}, float64) + pixel_grid(points.part(1, 3));
  const Tensor clear = where(abs(warp - round(warp)) < 0.02, warp + 0.05, warp);
  return to(astype(clear, dtype), test_device());
}
Tensor plain_resampler(const Tensor& data, const Tensor& warp) { return resampler(data, warp); }

TEST(RequiredResampler, Forward) {
  Random random(0);
  for (const DType dtype : {float16, float32, float64}) {
    const Tensor data = random.uniform({10, 9, 7, 5}, 0, 1, dtype, test_device());
    const Tensor warp = noisy_warp({10, 8, 4}, dtype, random);
    const Table expected = resampler_reference(to_table(data), to_table(warp));
    EXPECT_NO_THROW(assert_allclose_by_dtype(resampler(data, warp), to_tensor(expected),
                                             {.half_rtol = 5e-3, .half_atol = 5e-3}));
  }
}

// Rounding alone fails the comparison within float32 for about one seed in ten, so the seed is
// fixed. Within float16 that comparison would be all rounding.
TEST(RequiredResampler, Backward) {
  const testing::Tolerances tolerances{.float_rtol = 5e-5, .float_atol = 5e-5};
  for (const DType dtype : {float16, float32, float64}) {
    Random random(0);
    const Tensor data = random.uniform({3, 4, 5, 3}, 0, 1, dtype, test_device());
    const Tensor warp = noisy_warp({3, 6, 2}, dtype, random);
    const testing::Jacobians own = compute_gradient(plain_resampler, {data, warp});
    const testing::Jacobians wide =
        compute_gradient(plain_resampler, {astype(data, float64), astype(warp, float64)});
    for (const int i : {0, 1}) {
      EXPECT_NO_THROW(assert_allclose_by_dtype(own.theoretical[i], wide.numerical[i], tolerances));
      if (dtype == float16) continue;
      EXPECT_NO_THROW(assert_allclose_by_dtype(own.theoretical[i], own.numerical[i], tolerances));
    }
  }
}

struct FixedCase {
  Shape data_shape, warp_shape;
  Numbers data, warp, interior, forward, grad_data_per_channel, grad_warp;
};

std::vector<FixedCase> fixed_cases() {
  const Numbers small{10, 5, 13, 54}, weights{.12, .28, .18, .42};
  const Numbers colours{0, 5, 13, 54, 135, 226, 37, 8, 234, 90, 255, 1};
  Numbers batch;
  for (int item = 0; item < 2; ++item) {
    batch.insert(batch.end(), colours.begin(), colours.end());
    batch.insert(batch.end(), {30, 105, 2, 40, 115, 3, 50, 125, 4, 60, 135, 5, 70, 145, 6});
  }
  const Numbers blend{59.58, 146.94, 107.38};
  const Numbers blends{43.92, 128.4, 65.86, 37.2, 114, 69.2, 40.6, 122.8, 2.5, 51, 126, 4.1};
  const Shape grey{1, 2, 2, 1}, two{1, 2, 2};
  // clang-format off
  return {
      {grey, {1, 2}, {0, 5, 13, 54}, {.7, .6}, {26.42}, {26.42}, weights, {26.6, 38.2}},
      {{1, 2, 2, 3}, {1, 2}, colours, {.7, .6}, blend, blend, weights, {199, 30}},
      {{2, 3, 3, 3}, {2, 2, 2}, batch, {.7, .6, 1, .7, .9, 1.2, 1.3, 1.6}, blends, blends,
       {.12, .58, 0, .18, 1.12, 0, 0, 0, 0, 0, 0, 0, .08, 1, .12, .02, .6, .18},
       {33.4, -96.2, -26.1, -278, -163, 40, 21, 63}},
      {grey, two, small, {-1, -1, .7, .6}, {0, 27.62}, {0, 27.62}, weights, {0, 0, 22.6, 35.2}},
      {grey, two, small, {-1, .1, .7, .6}, {0, 27.62}, {0, 27.62}, weights, {0, 0, 22.6, 35.2}},
      {grey, two, small, {-.1, .1, 1.2, 2.1}, {0, 0}, {9.27, 0}, {.81, 0, .09, 0},
       {10.3, 2.7, 0, 0}},
      {grey, two, small, {.1, -.1, 1.2, .1}, {0, 0}, {8.55, 7.92}, {.81, .81, 0, .08},
       {-4.5, 9.5, -9.9, 39.2}}};
  // clang-format on
}

TEST(RequiredResampler, FixedValues) {
  const testing::Tolerances forward{.rtol = 5e-3, .half_rtol = 1e-2, .bfloat16_rtol = 3e-2};
  const testing::Tolerances backward{.half_rtol = 1e-2, .bfloat16_rtol = 3e-2};
  for (const DType dtype : float_dtypes) {
    for (const FixedCase& c : fixed_cases()) {
      SCOPED_TRACE(text(dtype, " at ", c.warp[0], ", ", c.warp[1], " in ", c.data_shape));
      const Tensor data = make(c.data, c.data_shape, dtype),
                   warp = make(c.warp, c.warp_shape, dtype);
      const Tensor out = resampler(data, warp);
      const ResamplerGradients both = resampler_grad(data, warp, ones_like(out));
      const Tensor per_channel = make(c.grad_data_per_channel, c.data_shape.with(3, 1), float64);
      EXPECT_NO_THROW({
        assert_allclose_by_dtype(out, make(c.forward, out.shape(), float64), forward);
        assert_allclose_by_dtype(resampler(data, warp, {Boundary::interior}),
                                 make(c.interior, out.shape(), float64), forward);
        assert_allclose_by_dtype(both.data, broadcast_to(per_channel, c.data_shape), backward);
        assert_allclose_by_dtype(both.warp, make(c.grad_warp, c.warp_shape, float64), backward);
      });
    }
  }
}

// ---- Flex pooling ----

std::vector<Tensor> pooled_with_gradient(const Tensor& features, const Tensor& neighborhood) {
  const Tensor x = watch(features);
  const Pooled pooled = flex_pooling(x, neighborhood);
  return {pooled.output, pooled.winner, gradients(sum(pooled.output), {x})[0]};
}

TEST(RequiredFlexPooling, AgreesWithTheCpu) {
  Random random(0);
  for (const DType dtype : {float32, float64}) {
    const Tensor features = random.normal({2, 2, 32}, dtype);
    const Tensor ids = knn(random.normal({2, 3, 32}, dtype), 4).neighborhood;
    const auto here = pooled_with_gradient(to(features, test_device()), to(ids, test_device()));
    const auto on_cpu = pooled_with_gradient(features, ids);
    for (const int i : {0, 1, 2}) EXPECT_TRUE(near(here[i], on_cpu[i], 1e-6));
    EXPECT_TRUE(near(here[0], take_along_axis(features, on_cpu[1])));
  }
}

TEST(RequiredFlexPooling, GradientGoesToTheWinner) {
  const Tensor ids =
      make({0, 1, 2, 3, 1, 2, 3, 0, 2, 3, 0, 1, 3, 0, 1, 2}, {1, 4, 4}, DType::int32);
  EXPECT_TRUE(near(pooled_with_gradient(make({1, 2, 5, 3}, {1, 1, 4}), ids)[2], {0, 0, 4, 0}));
}

// ---- Affine grid ----

void check_affine_grid(const Shape& size, bool aligned, bool size_in_tensor) {
  SCOPED_TRACE(text(size, aligned ? " aligned" : "", size_in_tensor ? " in a tensor" : ""));
  const int rank = size.rank() - 2;
  const Tensor whole =
      Random(0).integers({size[0], rank, rank + 1}, 1, 3, DType::int32, test_device());
  const testing::NamedTensors inputs{
      {"theta", astype(whole, float32)},
      {"size", make(Numbers(size.begin(), size.end()), {size.rank()}, DType::int32)}};
  const auto grid = [&](const testing::NamedTensors& x) {
    return size_in_tensor ? affine_grid(x.at("theta"), x.at("size"), aligned)
                          : affine_grid(x.at("theta"), size, aligned);
  };
  EXPECT_TRUE(
      near(grid(inputs), to_tensor(affine_grid_reference(to_table(whole), size, aligned)), 1e-5));
  EXPECT_NO_THROW(testing::check_grad(grid, inputs, {"theta"}, {.no_grad_set = {"size"}}));
  // The mean's gradient is 0 for the whole linear part of theta, so check_grad proves little.
  const auto by_theta = [&](const Tensor& theta) {
    return grid({{"theta", theta}, {"size", inputs.at("size")}});
  };
  EXPECT_NO_THROW(gradcheck(by_theta, {inputs.at("theta")}));
}

TEST(RequiredAffineGrid, ValuesAndGradient) {
  for (const Shape& size : {Shape{17, 2, 5, 7}, Shape{20, 2, 5, 7}, Shape{25, 2, 5, 6},
                            Shape{20, 1, 2, 5, 7}, Shape{25, 1, 2, 5, 6}}) {
    for (const bool aligned : {false, true}) {
      for (const bool size_in_tensor : {false, true}) {
        check_affine_grid(size, aligned, size_in_tensor);
      }
    }
  }
}

TEST(RequiredAffineGrid, EmptySize) {
  const Tensor theta = make({1, 0, 0, 0, 1, 0}, {1, 2, 3});
  EXPECT_ERROR(ValueError, "size must be", affine_grid(theta, make({}, {0}, DType::int32)));
}

// ---- LRN ----

TEST(RequiredLrn, Forward) {
  Draw d(Size::small, 0);
  Random random(0);
  for (const DType dtype : {float32, float16, DType::bfloat16}) {
    for (int round = 0; round < 5; ++round) {
      const Shape shape{d.integer(1, 15), d.integer(1, 15), d.integer(1, 15), d.integer(2, 16)};
      const LrnOptions o{d.integer(1, shape[3] - 1), d.number(1, 2), d.number(0, 2),
                         d.number(0, 2)};
      const Tensor x = random.uniform(shape, 0, 1, dtype, test_device());
      EXPECT_TRUE(
          near(lrn(x, o), lrn_reference(to_table(x), o).data, dtype == float32 ? 1e-4 : 1e-2));
    }
  }
}

TEST(RequiredLrn, Gradient) {
  Draw d(Size::small, 0);
  for (const DType dtype : {float32, float16}) {
    const double rtol = dtype == float32 ? 1e-3 : 1e-2, atol = dtype == float32 ? 1e-6 : 2e-3;
    const Tensor x = reshape(arange(1, 25, 1, dtype), {1, 2, 3, 4}), here = to(x, test_device());
    const Table table = to_table(x);
    for (const int64_t radius : {1, 2, 3}) {
      const LrnOptions o{radius, d.number(1, 2), d.number(0, 1), d.number(0, 1)};
      const Tensor on_cpu = lrn_grad(x, x, x, o);
      EXPECT_TRUE(near(on_cpu, lrn_grad_reference(table, table, table, o).data, atol, rtol));
      EXPECT_TRUE(near(lrn_grad(here, here, here, o), on_cpu, atol, rtol));
    }
  }
}

}  // namespace
}  // namespace pullback::test
