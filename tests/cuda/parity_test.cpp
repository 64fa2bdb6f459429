// Compares values and gradients with the CPU's, on shapes large enough to need several tiles, or
// more blocks than a grid has. The catalogue's plain-loop references are too slow at these sizes.
#include "tests/cpp/support.h"

namespace pullback::test {
namespace {

template <class T>
class Parity : public ::testing::Test {
 protected:
  Tensor normal(const Shape& shape) { return random.normal(shape, dtype_of<T>); }

  /// Coordinates on an axis of `size` pixels, some outside it. They stay 0.1 from whole and half
  /// pixels, where rounding could make the two devices choose different taps.
  Tensor pixels(const Shape& shape, int64_t size) {
    return astype(random.integers(shape, -3, size + 2), dtype_of<T>) +
           random.uniform(shape, 0.1, 0.4, dtype_of<T>);
  }

  void expect_parity(const Function& f, const std::vector<Tensor>& on_cpu) {
    std::vector<Tensor> on_gpu;
    on_gpu.reserve(on_cpu.size());
    for (const Tensor& x : on_cpu) on_gpu.push_back(to(x, "cuda"));
    const Vjp expected = vjp(f, on_cpu), actual = vjp(f, on_gpu);
    expect_close(actual.value, expected.value, "the value");
    const Tensor g = normal(expected.value.shape());
    const Gradients cpu_grads = expected.pull(g), gpu_grads = actual.pull(to(g, "cuda"));
    for (int i = 0; i < std::ssize(cpu_grads); ++i) {
      expect_close(gpu_grads[i], cpu_grads[i], text("the gradient of input ", i));
    }
  }

  void expect_same(const Function& f, const Tensor& x) {
    EXPECT_TRUE(same_bits(f(to(x, "cuda")), f(x))) << to_text(x);
  }

  Random random{7};

 private:
  static void expect_close(const Tensor& actual, const Tensor& expected, const std::string& what) {
    const double tolerance = sizeof(T) == 4 ? 2e-5 : 1e-13;
    EXPECT_EQ(actual.device(), Device("cuda"));
    EXPECT_TRUE(near(actual, expected, tolerance * max(abs(expected)).item())) << what;
  }
};
using Floats = ::testing::Types<float, double>;
TYPED_TEST_SUITE(Parity, Floats);

TYPED_TEST(Parity, MoreElementsThanAGridHasThreads) {
  // An H100 gets 2.2 million: 64 blocks of 256 threads on each of 132 multiprocessors. Each takes a
  // pack, of which a row of 5 has at least two.
  const Tensor x = this->normal({3801, 1, 5}), y = this->normal({301, 5});
  const auto f = [&](const Tensor& a) { return abs(a - to(y, a.device())); };
  this->expect_same(f, x);
}

TYPED_TEST(Parity, Transposes) {
  for (const DType dtype : {DType::boolean, DType::float16, dtype_of<TypeParam>}) {
    const Tensor x = astype(relu(this->normal({3, 33, 9, 70})), dtype);
    for (const Shape& axes : {Shape{0, 3, 1, 2}, {0, 2, 3, 1}, {3, 2, 1, 0}, {2, 1, 0, 3}}) {
      this->expect_same([&](const Tensor& a) { return permute_dims(a, axes); }, x);
    }
  }
  this->expect_parity([](const Tensor& a) { return slice(flip(a), 1, 60, 2, -3); },
                      {this->normal({40, 65, 37})});
}

TYPED_TEST(Parity, Reductions) {
  for (const Shape& shape : {Shape{1, 40'000, 1},
                             {3, 1025, 1},
                             {2, 2000, 3},
                             {2, 1100, 33},
                             {3000, 5, 1},
                             {5, 33, 17},
                             {700, 3, 2}}) {
    SCOPED_TRACE(to_text(shape));
    const Tensor x = this->normal(shape), ties = round(x);
    this->expect_parity([](const Tensor& a) { return sum(a, 1); }, {x});
    this->expect_same([](const Tensor& a) { return sum(a > 0, 1); }, x);
    this->expect_same([](const Tensor& a) { return argmin(a, 1); }, ties);
    this->expect_same([](const Tensor& a) { return argmax(a, 1); }, where(x > 2.5, nan, ties));
  }
}

TYPED_TEST(Parity, MasksAndIndexChecks) {
  this->expect_same([](const Tensor& a) { return take_where(a, a > 0.3); }, this->normal({70'001}));
  std::vector<int32_t> ids(50'000);
  ids[41'234] = ids[49'000] = 3;
  EXPECT_ERROR(IndexError, "indices[41234] is 3",
               take(make({1, 2, 3}, {3}), tensor(ids, {50'000}, "cuda")));
}

TYPED_TEST(Parity, CorrelationTiles) {
  const std::pair<Shape, SpatialCorrelationOptions> cases[] = {
      {{2, 70, 7, 37}, {.patch_size = 9}},
      {{1, 9, 11, 70}, {.patch_size = {11, 21}, .dilation_patch = 2}},
      {{1, 3, 35, 40}, {.patch_size = {1, 30}, .offset = {0, -14}}},
      {{1, 5, 38, 9}, {.patch_size = {2, 3}, .padding = 2}},
      {{2, 4, 23, 110}, {.patch_size = {4, 20}, .stride = {2, 3}, .dilation_patch = {3, 2}}},
      {{1, 2, 20, 75}, {.kernel_size = 3, .patch_size = 5, .stride = 2, .dilation_patch = 4}},
      {{1, 2, 5, 5}, {.patch_size = 3, .stride = INT32_MAX - 1, .dilation_patch = INT32_MAX}},
      {{1, 2, 80, 5}, {.patch_size = {71, 1}}},
      {{70, 1, 2, 3}, {.patch_size = 3}}};
  for (const auto& c : cases) {
    SCOPED_TRACE(to_text(c.first));
    this->expect_parity([&](const Tensor& a,
                            const Tensor& b) { return spatial_correlation_sample(a, b, c.second); },
                        {this->normal(c.first), this->normal(c.first)});
  }
  this->expect_parity(
      [](const Tensor& a, const Tensor& b) {
        return correlation_cost(a, b, {.max_displacement = 4, .stride_2 = 2, .pad = 4});
      },
      {this->normal({2, 9, 35, 20}), this->normal({2, 9, 35, 20})});
}

TYPED_TEST(Parity, InfStaysInItsOwnCorrelationPairs) {
  // 3 shifts leave 6 of a tile's 9 unused, and a stride leaves pixels that have no position.
  Numbers values(16, 1);
  values[8] = inf;
  const Tensor one_inf = make(values, {1, 1, 1, 16}, dtype_of<TypeParam>);
  const Tensor no_inf = ones_like(one_inf);
  const auto f = [](const Tensor& a, const Tensor& b) {
    return sum(spatial_correlation_sample(a, b, {.patch_size = {1, 3}, .stride = 2}));
  };
  EXPECT_TRUE(
      near(grad(f, 0)(no_inf, one_inf), {2, 0, 3, 0, 3, 0, 3, 0, inf, 0, 3, 0, 3, 0, 3, 0}));
  EXPECT_TRUE(
      near(grad(f, 1)(one_inf, no_inf), {1, 2, 1, 2, 1, 2, 1, inf, inf, inf, 1, 2, 1, 2, 1, 1}));
}

TYPED_TEST(Parity, CorrelationLookup) {
  // More channels than a warp of the scatter takes, and several runs of queries.
  const Shape maps{2, 133, 7, 11};
  for (const int64_t axes : {2, 1}) {
    this->expect_parity(
        [](Tensors x) {
          return correlation_lookup(x[0], x[1], x[2], {3, 2});
        },
        {this->normal(maps), this->normal(maps), this->pixels(maps.with(1, axes), 11)});
  }
}

TYPED_TEST(Parity, DeformableOps) {
  const Shape points{2, 37, 3, 2, 2};
  this->expect_parity(
      [](Tensors x) {
        return deformable_attention(x[0], {{8, 8}, {4, 4}}, x[1], x[2]);
      },
      {this->normal({2, 80, 3, 35}), this->pixels(points + Shape{2}, 8) / 8, this->normal(points)});
  this->expect_parity(
      [](Tensors x) { return deform_conv2d(x[0], x[1], x[2], x[3], {.padding = 1}, x[4]); },
      {this->normal({2, 36, 7, 9}), this->pixels({2, 54, 7, 9}, 2), this->normal({6, 18, 3, 3}),
       this->normal({6}), this->normal({2, 27, 7, 9})});
}

TYPED_TEST(Parity, SamplingWithAnyNumberOfLanesPerPoint) {
  for (const int64_t channels : {3, 8, 70, 530}) {
    SCOPED_TRACE(channels);
    this->expect_parity([](const Tensor& a, const Tensor& w) { return resampler(a, w); },
                        {this->normal({2, 9, 9, channels}), this->pixels({2, 45, 2}, 9)});
  }
  for (const Mode mode : {Mode::nearest, Mode::bilinear, Mode::bicubic}) {
    const auto f = [&](const Tensor& a, const Tensor& pixels) {
      return grid_sample(a, pixels / 4 - 1, {mode, Padding::reflection, true});
    };
    this->expect_parity(f, {this->normal({2, 35, 9, 9}), this->pixels({2, 7, 11, 2}, 9)});
    this->expect_parity(f, {this->normal({2, 35, 9, 9}), this->pixels({2, 1, 5, 2}, 9)});
    this->expect_parity(f, {this->normal({1, 2, 9, 9, 9}), this->pixels({1, 5, 6, 7, 3}, 9)});
  }
  this->expect_parity([](const Tensor& a, const Tensor& w) { return resampler(a, w); },
                      {this->normal({1, 50, 50, 1}), this->pixels({1, 20'001, 2}, 50)});
}

TYPED_TEST(Parity, SmoothWarpsWithOutliers) {
  // Most tiles add through a patch, and those that hold a far point do not.
  for (const Shape& size : {Shape{70, 81}, Shape{11, 19, 21}}) {
    const Tensor lattice = expand_dims(pixel_grid(size, dtype_of<TypeParam>), 0);
    const Tensor far = this->normal(lattice.shape()) > 3.3;
    const Tensor warp =
        where(far, 60 - lattice, lattice + round(3 * sin(flip(lattice, -1) / 9))) + 0.3;
    for (const int64_t channels : {1, 37}) {
      SCOPED_TRACE(text(size, " with ", channels));
      this->expect_parity([](const Tensor& a, const Tensor& w) { return resampler(a, w); },
                          {this->normal(Shape{1} + size + Shape{channels}), warp});
    }
    const auto cubic = [](const Tensor& a, const Tensor& w) {
      return grid_sample(a, w / 32 - 1, {Mode::bicubic, Padding::border});
    };
    this->expect_parity(cubic, {this->normal(Shape{1, 18} + size), warp});
  }
}

TYPED_TEST(Parity, LrnTiles) {
  // Several tiles along the channels and across them, and a window too wide for shared memory.
  for (const Shape& shape : {Shape{2, 70, 9, 15}, {2, 600, 3}, {3, 2500, 1}}) {
    for (const int64_t size : {1, 4, 9, 301}) {
      SCOPED_TRACE(text(shape, " with ", size));
      this->expect_parity([&](const Tensor& a) { return local_response_norm(a, size, {0.5}); },
                          {this->normal(shape)});
    }
  }
  this->expect_parity(
      [](const Tensor& a) {
        return lrn(a, {2, 2, 0.1, 0.5});
      },
      {this->normal({2, 9, 11, 96})});
}

TYPED_TEST(Parity, ArraysThatAreNotAlignedGiveTheSameBits) {
  const Shape shape{2, 8, 4, 12};
  const Tensor whole = to(this->normal({shape.elements() + 1}), "cuda");
  const Tensor aligned = reshape(slice(whole, 0, 1), shape);
  const Tensor shifted(Array::borrow(static_cast<const TypeParam*>(whole.array().data()) + 1, shape,
                                     whole.dtype(), "cuda", nullptr));
  const std::vector<Function> functions{[](const Tensor& a) { return a * a + 1; },
                                        [](const Tensor& a) { return lrn(a); },
                                        [](const Tensor& a) { return instance_norm(a); },
                                        [](const Tensor& a) { return softmax(a, 1); },
                                        [](const Tensor& a) {
                                          return permute_dims(a, {0, 3, 2, 1});
                                        }};
  for (const Function& f : functions) EXPECT_TRUE(same_bits(f(shifted), f(aligned)));
}

TYPED_TEST(Parity, PlainNumbersOnEitherSide) {
  const Tensor x = abs(this->normal({7})) + 0.5;
  this->expect_parity(
      [](const Tensor& a) {
        return atan2(a, 2) + atan2(-3, a) + pow(2.5, a) + maximum(1, a) + minimum(a, 1) + 2 / a +
               remainder(7.3, a) + where(a > 1, 2, a) + (4 - a) * 0.1;
      },
      {x});
}

TYPED_TEST(Parity, NearestPointsThatFloat32CannotTellApart) {
  // Beside the 1, float32 drops the second coordinate's square. The other scales underflow and
  // overflow it.
  const Tensor cloud =
      stack({ones({1, 200}, dtype_of<TypeParam>), this->normal({1, 200}) * 1e-5}, 1);
  for (const double scale : {1.0, 1e-25, 1e25}) {
    const auto nearest = [](const Tensor& p) { return knn(p, 5, p * 0).neighborhood; };
    this->expect_same(nearest, cloud * scale);
  }
}

TYPED_TEST(Parity, CloudTooLargeForSharedMemory) {
  const Tensor ids = astype(this->random.integers({1, 3, 13'000}, 0, 13'000), DType::int32);
  this->expect_parity([&](const Tensor& x) { return flex_pooling(x, to(ids, x.device())).output; },
                      {this->normal({1, 5, 13'000})});
}

TYPED_TEST(Parity, AffineGrids) {
  this->expect_parity(
      [](const Tensor& t) {
        return affine_grid(t, Shape{1, 1, 3, 2501});
      },
      {this->normal({1, 2, 3})});
  this->expect_parity(
      [](const Tensor& t) {
        return affine_grid(t, Shape{2, 1, 130, 141});
      },
      {this->normal({2, 2, 3})});
  this->expect_parity(
      [](const Tensor& t) {
        return affine_grid(t, Shape{2, 1, 9, 20, 31}, true);
      },
      {this->normal({2, 3, 4})});
}

TYPED_TEST(Parity, ConvolutionInChunks) {
  // These tests run with little PULLBACK_CONV_SCRATCH_MB, so im2col takes a few images or rows at a
  // time.
  for (const Shape& shape : {Shape{7, 3, 40, 41}, {2, 3, 170, 150}}) {
    this->expect_parity(
        [](const Tensor& x, const Tensor& w) {
          return conv2d(x, w, none, {.stride = {2, 1}, .padding = {3, 1}, .dilation = {2, 1}});
        },
        {this->normal(shape), this->normal({2, 3, 4, 5})});
  }
}

TYPED_TEST(Parity, GroupedVolumesInChunks) {
  // A chunk is some rows of a slice, some slices, and some images. Some rows read only padding.
  for (const Shape& shape : {Shape{1, 18, 2, 30, 40}, {2, 18, 13, 8, 9}, {9, 18, 3, 4, 5}}) {
    const std::vector<Tensor> inputs{this->normal(shape), this->normal({18, 9, 2, 3, 3}),
                                     this->normal({18})};
    const Triple stride(1, 2, 1), padding(2, 1, 0);
    this->expect_parity(
        [&](Tensors x) {
          return conv3d(x[0], x[1], x[2], {stride, padding, 1, /*groups=*/2});
        },
        inputs);
    this->expect_parity(
        [&](Tensors x) {
          return conv_transpose3d(x[0], x[1], x[2], {.stride = stride, .groups = 2});
        },
        inputs);
  }
}

TYPED_TEST(Parity, PointwiseAndDepthwiseConvolution) {
  // There are more images than groups, and fewer. With one pixel, im2col copies less.
  for (const Shape& shape : {Shape{5, 27, 6, 7}, {2, 27, 6, 7}, {4, 27, 1, 1}}) {
    const std::vector<Tensor> inputs{this->normal(shape), this->normal({27, 9, 1, 1}),
                                     this->normal({27})};
    this->expect_parity([](Tensors x) { return conv2d(x[0], x[1], x[2], {.groups = 3}); }, inputs);
    this->expect_parity([](Tensors x) { return conv_transpose2d(x[0], x[1], x[2], {.groups = 3}); },
                        inputs);
  }
  this->expect_parity(
      [](Tensors x) { return conv2d(x[0], x[1], x[2], {.padding = "same", .groups = 3}); },
      {this->normal({2, 3, 60, 70}), this->normal({6, 1, 3, 4}), this->normal({6})});
}

TYPED_TEST(Parity, Windows) {
  const Tensor x = this->normal({2, 19, 33, 35});
  this->expect_parity([](const Tensor& a) { return max_pool2d(a, 3, {Pair(2), 1}); }, {x});
  this->expect_parity([](const Tensor& a) { return avg_pool2d(a, 3, {Pair(2), 1}); }, {x});
  this->expect_parity([](const Tensor& a) { return max_pool3d(a, 3, {Triple(2), 1}); }, {x});
  this->expect_parity([](const Tensor& a) { return avg_pool3d(a, 3, {Triple(2), 1}); }, {x});
  this->expect_parity([](const Tensor& a) { return lrn(a, {2, 2, 0.1, 0.6}); }, {x});
  this->expect_parity([](const Tensor& a) { return local_response_norm(a, 4, {0.5}); }, {x});
}

TYPED_TEST(Parity, PointClouds) {
  const Tensor position = this->normal({2, 5, 301}), features = this->normal({2, 11, 301});
  for (const Tensor& cloud : {position, round(position)}) {
    for (const int64_t k : {1, 2, 17, 301}) {
      this->expect_same([&](const Tensor& p) { return knn(p, k).neighborhood; }, cloud);
    }
    this->expect_same([](const Tensor& p) { return knn(p, 9).distances; }, cloud);
  }
  const Tensor ids = knn(position, 6).neighborhood;
  this->expect_parity([&](const Tensor& x) { return flex_pooling(x, to(ids, x.device())).output; },
                      {features});
  for (const auto convolve : {flex_convolution, flex_convolution_transpose}) {
    this->expect_parity(
        [&](Tensors xs) { return convolve(xs[0], xs[1], to(ids, xs[0].device()), xs[2], xs[3]); },
        {features, position, this->normal({5, 11, 9}), this->normal({11, 9})});
  }
}

}  // namespace
}  // namespace pullback::test
