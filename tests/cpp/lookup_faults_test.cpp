// The rules of sampling at NaN, inf, far points and edges, for the lookups. Each is compared with
// the same sum written with `resampler`, whose own values sampling_faults_test.cpp pins.
#include "tests/cpp/support.h"

namespace pullback::test {
namespace {

/// One way to read an image [1, C, H, W] at one point (x, y) for each pixel, given as [1, 2, H, W].
/// The result is [H * W], the sum over the channels of `vectors` [1, C, H, W] times what is read.
struct Spelling {
  const char* name;
  Tensor (*read)(const Tensor& image, const Tensor& at, const Tensor& vectors);
};

Tensor channels_last(const Tensor& x) { return permute_dims(x, {0, 2, 3, 1}); }

Tensor by_resampler(const Tensor& image, const Tensor& at, const Tensor& vectors) {
  const Tensor samples = resampler(channels_last(image), channels_last(at));
  return reshape(sum(samples * channels_last(vectors), -1), {-1});
}

/// Point (i, j) of a window of radius 2, whose centre is moved to make up for it.
template <int I, int J>
Tensor by_window(const Tensor& image, const Tensor& at, const Tensor& vectors) {
  const Tensor centres = at - make({I - 2, J - 2}, {2, 1, 1}, at.dtype());
  const Tensor windows = correlation_lookup(vectors, image, centres, {1, 2});
  return reshape(slice(windows, 1, 5 * I + J, 5 * I + J + 1), {-1}) * std::sqrt(image.shape()[1]);
}

Tensor by_attention(const Tensor& image, const Tensor& at, const Tensor& vectors) {
  const int64_t channels = image.shape()[1], height = image.shape()[2], width = image.shape()[3];
  const Tensor size = make({1.0 * width, 1.0 * height}, {2}, at.dtype());
  const Tensor locations = reshape((channels_last(at) + 0.5) / size, {1, -1, 1, 1, 1, 2});
  const Tensor out = deformable_attention(
      reshape(channels_last(image), {1, -1, 1, channels}), {{height, width}}, locations,
      ones(locations.shape().part(0, 5), image.dtype(), image.device()));
  return reshape(sum(out * reshape(channels_last(vectors), out.shape()), -1), {-1});
}

Tensor by_convolution(const Tensor& image, const Tensor& at, const Tensor& vectors) {
  const Tensor pixels = pixel_grid(image.shape().part(2, 4), at.dtype(), at.device());
  const Tensor offset = flip(at - permute_dims(pixels, {2, 0, 1}), 1);
  const Tensor each_alone = ones({image.shape()[1], 1, 1, 1}, image.dtype(), image.device());
  return reshape(sum(deform_conv2d(image, offset, each_alone) * vectors, 1), {-1});
}

constexpr Spelling spellings[] = {{"a window's centre", by_window<2, 2>},
                                  {"a window's corner", by_window<4, 0>},
                                  {"attention", by_attention},
                                  {"convolution", by_convolution}};

/// Random images whose sides are powers of two, so that attention's coordinates are exact.
void for_each_case(const std::function<void(const Spelling&, Tensor, Tensor, Tensor)>& body) {
  Random random(1);
  for (const Spelling& spelling : spellings) {
    for (const DType dtype : {DType::float32, DType::float64}) {
      for (const Shape& shape : {Shape{1, 1, 4, 8}, {1, 19, 4, 8}, {1, 3, 1, 16}, {1, 3, 16, 1}}) {
        SCOPED_TRACE(text(spelling.name, ", ", dtype, shape));
        const Tensor sizes = make({1.0 * shape[3], 1.0 * shape[2]}, {2, 1, 1}, dtype);
        const Tensor at = random.uniform(shape.with(1, 2), 0, 1, dtype, test_device());
        body(spelling, random.normal(shape, dtype, test_device()),
             floor(at * (sizes + 1) * 8) / 8 - 1, random.normal(shape, dtype, test_device()));
        if (::testing::Test::HasFailure()) return;
      }
    }
  }
}

/// Compares the results and their gradients by the first `inputs` of image, points and vectors.
void expect_like_resampler(const Spelling& spelling, const Tensor& image, const Tensor& at,
                           const Tensor& vectors, size_t inputs = 3) {
  const std::vector<Tensor> xs{watch(image), watch(at), watch(vectors)};
  const Tensor got = spelling.read(xs[0], xs[1], xs[2]), wanted = by_resampler(xs[0], xs[1], xs[2]);
  EXPECT_TRUE(near(got, wanted, 1e-4));
  const Gradients ours = gradients(got, xs, ones_like(got));
  const Gradients theirs = gradients(wanted, xs, ones_like(got));
  for (size_t i = 0; i < inputs; ++i) EXPECT_TRUE(near(ours[i], theirs[i], 1e-4)) << "input " << i;
}

Tensor with_element(const Tensor& x, int64_t position, double value) {
  Numbers all = numbers(x);
  all.at(position) = value;
  return make(all, x.shape(), x.dtype());
}

TEST(LookupFaults, NanFarAndEdgeCoordinates) {
  for_each_case([](const Spelling& spelling, const Tensor& image, const Tensor& at,
                   const Tensor& vectors) {
    for (const int64_t axis : {0, 1}) {
      const auto length = static_cast<double>(image.shape()[3 - axis]);
      for (const double odd : {nan, 1e10, -1e10, 2e38, inf, -inf, -1.0, 0.0, length - 1, length}) {
        SCOPED_TRACE(text("axis ", axis, " at ", odd));
        expect_like_resampler(spelling, image, with_element(at, axis * at.size() / 2 + 5, odd),
                              vectors);
      }
    }
  });
}

TEST(LookupFaults, TapOfWeightZeroAddsNothing) {
  for_each_case(
      [](const Spelling& spelling, const Tensor& image, const Tensor&, const Tensor& vectors) {
        // Each pixel reads itself, so the inf is under a weight of 0 for its neighbours.
        const Tensor pixels = pixel_grid(image.shape().part(2, 4), image.dtype(), image.device());
        const Tensor at = expand_dims(permute_dims(pixels, {2, 0, 1}));
        const Tensor spoiled = with_element(image, 10, inf), x = watch(vectors);
        const Tensor y = spelling.read(spoiled, at, x);
        EXPECT_EQ(sum(isfinite(y)).item(), y.size() - 1);
        EXPECT_TRUE(near(gradients(y, {x}, ones_like(y))[0], spoiled, 1e-5));

        const Tensor source = watch(image), loud = with_element(vectors, 10, inf);
        const Tensor z = spelling.read(source, at, loud);
        EXPECT_TRUE(near(gradients(z, {source}, ones_like(z))[0], loud, 1e-5));
      });
}

TEST(LookupFaults, PointOfWeightZeroAddsNothingAndNanWeightShows) {
  const Tensor value = watch(make({inf, 3}, {1, 2, 1, 1}));
  const Tensor locations = watch(make({0.25, 0.5, 0.75, 0.5}, {1, 1, 1, 1, 2, 2}));
  const auto attend = [&](const Numbers& weights) {
    return deformable_attention(value, {{1, 2}}, locations, make(weights, {1, 1, 1, 1, 2}));
  };
  EXPECT_TRUE(near(attend({0, 2}), {6}));
  EXPECT_TRUE(near(gradients(attend({0, 2}), {locations})[0], {0, 0, -12, -6}));
  EXPECT_TRUE(near(gradients(attend({0, nan}), {value})[0], {0, nan}));
  EXPECT_TRUE(near(deform_conv2d(make({inf, 3}, {1, 1, 1, 2}), make({0, 0, 0, 0}, {1, 4, 1, 1}),
                                 make({1, 1}, {1, 1, 1, 2}), none, {}, make({0, 2}, {1, 2, 1, 1})),
                   {6}));
}

TEST(LookupFaults, LevelOfOnePixel) {
  const Tensor map = make({1, 2, 3, 6}, {1, 1, 2, 2});
  const Tensor out =
      correlation_lookup(map, map, full({1, 2, 2, 2}, 1.0, {}, test_device()), {2, 0});
  // Level 1 is the mean, 3, and is read half a cell away along both axes.
  EXPECT_TRUE(near(out, {6, 12, 18, 36, 0.75, 1.5, 2.25, 4.5}));
}

TEST(LookupFaults, HalfValuesTakeFloat32Coordinates) {
  constexpr int64_t width = 4096;  // Past 2048, a float16 cannot name every pixel.
  const Tensor pixels = pixel_grid({1, width}, DType::float32, test_device());
  const Tensor at = expand_dims(permute_dims(pixels, {2, 0, 1}));
  for (const DType dtype : {DType::float16, DType::bfloat16}) {
    const Tensor row =
        reshape(astype(arange(0, width, 1, {}, test_device()) & 1, dtype), {1, 1, 1, width});
    for (const Spelling& spelling : spellings) {
      EXPECT_TRUE(same_bits(spelling.read(row, at, ones_like(row)), reshape(row, {-1})))
          << spelling.name;
    }
  }
}

/// Maps with gradients, and a wavy flow for them.
struct Scene {
  explicit Scene(const Shape& shape, int64_t axes = 2)
      : first(Random(0).normal(shape, DType::float32, test_device())),
        second(Random(1).normal(shape, DType::float32, test_device())) {
    const Tensor pixels = pixel_grid(shape.part(2, 4), DType::float32, test_device());
    coords = slice(expand_dims(permute_dims(pixels + 3 * sin(pixels / 5), {2, 0, 1})), 1, 0, axes);
  }
  Parameter first, second;
  Tensor coords;
};

TEST(Pyramid, IsPreparedOnceAndRecordedAsWhenItWasMade) {
  const Scene scene({1, 3, 8, 9});
  const CorrelationPyramid pyramid(scene.first, scene.second, {2, 1});
  {
    const NoGrad no_grad;
    EXPECT_FALSE(pyramid(scene.coords).requires_grad());
  }
  const Tensor total = pyramid(scene.coords) + pyramid(scene.coords + 1);
  const auto is_pooling = [](const auto& node) { return node->name == "box_sum"; };
  EXPECT_EQ(std::ranges::count_if(steps_behind({total}), is_pooling), 1);

  const auto alone = [&](const Tensor& coords) {
    return correlation_lookup(scene.first, scene.second, coords, {2, 1});
  };
  const Tensor apart = alone(scene.coords) + alone(scene.coords + 1);
  EXPECT_TRUE(near(gradients(sum(total * total), {scene.second})[0],
                   gradients(sum(apart * apart), {scene.second})[0], 1e-4, 1e-5));
  // The same pyramid serves the other form, and another dtype.
  const Tensor along_rows = astype(slice(scene.coords, 1, 0, 1), DType::float64);
  EXPECT_TRUE(same_bits(pyramid(along_rows), alone(along_rows)));
}

TEST(Pyramid, ServesAnotherBackwardPass) {
  const Scene scene({1, 3, 8, 9});
  const CorrelationPyramid pyramid(scene.first, scene.second, {2, 1});
  sum(pyramid(scene.coords)).backward();
  const Tensor once = scene.second.grad();
  sum(pyramid(scene.coords)).backward();
  EXPECT_TRUE(same_bits(scene.second.grad(), 2 * once));
}

TEST(Pyramid, ServesRecomputedFunctions) {
  const Scene scene({1, 3, 8, 9});
  const CorrelationPyramid pyramid(scene.first, scene.second, {2, 1});
  const Tensor saved = recompute([&](Tensors x) { return pyramid(x[0]); }, {scene.coords});
  const Tensor plain = pyramid(scene.coords);
  EXPECT_TRUE(same_bits(gradients(sum(saved * saved), {scene.second})[0],
                        gradients(sum(plain * plain), {scene.second})[0]));
}

/// The most memory that was live after any op.
struct PeakBytes : Observer {
  void computed(std::string_view, Tensors, const Tensor&) override {
    bytes = std::max(bytes, live_bytes());
  }
  bool wants_gradients() const override { return false; }
  int64_t bytes = 0;
};

TEST(Pyramid, TwelveLookupsHoldAFewMaps) {
  if (!test_device().is_cpu()) GTEST_SKIP() << "the op's steps are the same on every device";
  for (const int64_t axes : {2, 1}) {
    const Scene scene({1, 128, 24, 32}, axes);
    const int64_t before = live_bytes(), maps = 2 * Tensor(scene.first).array().bytes();
    PeakBytes peak;
    const CorrelationPyramid pyramid(scene.first, scene.second);
    Tensor loss = sum(pyramid(scene.coords));
    for (int i = 1; i < 12; ++i) loss = loss + sum(pyramid(scene.coords + i));
    loss.backward();
    const int64_t result = pyramid(scene.coords).array().bytes(), gradients = maps;
    EXPECT_LE(peak.bytes - before - gradients, 4 * maps + result);
  }
}

}  // namespace
}  // namespace pullback::test
