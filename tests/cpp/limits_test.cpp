// Sizes at and past the limits, and memory over a long run.
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <fstream>

#include "tests/catalogue/corrupt.h"
#include "tests/cpp/support.h"

namespace pullback::test {
namespace {

struct Memory {
  Memory() {
    std::ifstream("/proc/self/statm") >> mapped >> resident;
    mapped *= getpagesize();
    resident *= getpagesize();
  }
  int64_t mapped = 0, resident = 0;
};

/// While one of these tests runs, the process can map only 1 GB more.
class MemoryCap : public ::testing::Test {
 protected:
  void SetUp() override {
    getrlimit(RLIMIT_AS, &before_);
    if (!test_device().is_cpu()) GTEST_SKIP() << "the cap does not hold a GPU's memory";
    empty_cache();
    constexpr size_t room = size_t{1} << 30;
    const rlimit capped{Memory().mapped + room, before_.rlim_max};
    setrlimit(RLIMIT_AS, &capped);
    void* beyond = mmap(nullptr, 2 * room, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (beyond == MAP_FAILED) return;
    munmap(beyond, 2 * room);
    GTEST_SKIP() << "this system ignores the cap, as qemu does";
  }
  void TearDown() override { setrlimit(RLIMIT_AS, &before_); }

 private:
  Threads threads_{1};  // a new thread's stack and heap would count against the cap
  rlimit before_{};
};

TEST_F(MemoryCap, SizesPastItAreRefusedBeforeAnyWork) {
  const Tensor image = floats({1, 1, 4, 4}), column = floats({100'000, 1});
  const Tensor points = floats({1, 1, 100'000});
  const int64_t bytes = live_bytes(), resident = Memory().resident;
  const Shape size{100'000, 100'000};
  const std::function<void()> calls[] = {
      [&] { zeros(size); },
      [&] { eye(100'000); },
      [&] { arange(size.elements()); },
      [&] { Random().normal(size); },
      [&] { pixel_grid(size); },
      [&] { column + reshape(column, {-1}); },
      [&] {
        matmul(column, reshape(column, {1, -1}));
      },
      [&] {
        pad(column, {{0, 100'000}});
      },
      [&] {
        affine_grid(floats({1, 2, 3}), Shape{1, 1} + size);
      },
      [&] { interpolate(image, size); },
      [&] {
        splat(floats({1, 1}), floats({1, 2}), size);
      },
      [&] { correlation_cost(image, image, {.max_displacement = 50'000, .pad = 50'000}); },
      [&] { correlation_cost(image, image, {.kernel_size = 3, .pad = 50'000}); },
      [&] { spatial_correlation_sample(image, image, {.patch_size = 100'001}); },
      [&] { conv2d(image, image, none, {.padding = 50'000}); },
      [&] {
        correlation_lookup(image, image, floats({1, 2, 4, 4}), {1, 50'000});
      },
      [&] { knn(points, 100'000); },
      [&] { jacobian([](const Tensor& x) { return x; }, column); },
  };
  for (const auto& call : calls) {
    EXPECT_TRUE(throws<MemoryError>(call, "bytes")) << "call " << &call - calls;
  }
  EXPECT_EQ(live_bytes(), bytes);
  EXPECT_LT(Memory().resident - resident, 50 << 20);
  EXPECT_EQ(sum(image + 1).item(), 16);
}

TEST_F(MemoryCap, CachedBuffersMakeWayForANewSize) {
  for (int64_t megabytes = 100; megabytes < 900; megabytes += 70) {
    EXPECT_NO_THROW(Array::empty({megabytes << 20}, DType::boolean));
  }
}

TEST_F(MemoryCap, CorruptedArgumentsGiveAResultOrAClearError) {
  for (const Op& op : catalogue()) {
    for (int variant = 0; variant < 100; ++variant) {
      Draw d(Size::small, ~variant);
      EXPECT_EQ(run_corrupted(op, variant, [&](int count) { return d.integer(0, count - 1); }), "");
    }
  }
}

TEST(Limits, RankAndElementCount) {
  const Shape widest{1, 2, 1, 2, 1, 2, 1, 2, 1, 2, 1, 2};
  EXPECT_EQ(sum(flip(ones(widest, DType::float32, test_device())) + 1).item(), 128);
  EXPECT_ERROR(ValueError, "at most 12 axes", widest + Shape{1});
  EXPECT_ERROR(MemoryError, "2^56", zeros({0, 1 << 28, (1 << 28) + 1}));
  EXPECT_ERROR(MemoryError, "bytes", zeros({1 << 28, 1 << 28}, DType::float64, test_device()));
  EXPECT_ERROR(ValueError, "from 1 to 1024", set_num_threads(0));
}

// The suite Heavy is slow under sanitizers and emulators: leave it out with --gtest_filter=-Heavy.*

TEST(Heavy, OffsetsPast32Bits) {
  // Pages that are never written take no memory, so the CPU's copy of this image costs nothing.
  const Shape shape{1, 1, 32'769, 65'536};
  const size_t bytes = shape.elements() * sizeof(float);
  auto* pixels = static_cast<float*>(mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  ASSERT_NE(pixels, MAP_FAILED);
  const std::shared_ptr<void> owner(pixels, [=](void* start) { munmap(start, bytes); });
  pixels[shape.elements() - 1] = 7;
  const Tensor image(Array::borrow(pixels, shape, DType::float32, {}, owner).to(test_device()));

  const Tensor corner = make({65'535, 32'768}, {1, 2});
  EXPECT_TRUE(near(resampler(image, corner, {.data_format = DataFormat::channels_first}), {7}));
  EXPECT_TRUE(near(resampler(reshape(image, {1, 32'769, 65'536, 1}), corner), {7}));
  const Tensor pixel =
      resampler(reshape(image, {1, 32'769, 2048, 32}), make({2047, 32'768}, {1, 2}));
  EXPECT_TRUE(near(slice(pixel, 1, -2), {0, 7}));
  for (const Mode mode : {Mode::bilinear, Mode::nearest, Mode::bicubic}) {
    EXPECT_TRUE(near(grid_sample(image, make({1, 1}, {1, 1, 1, 2}), {mode, {}, true}), {7}));
  }
  // With one head, attention reads the values where they are.
  const Tensor attended = deformable_attention(
      reshape(image, {1, -1, 1, 32}), {{32'768, 2048}, {1, 2048}},
      make({0, 0, 1 - 0.5 / 2048, 0.5}, {1, 1, 1, 2, 1, 2}), make({1, 1}, {1, 1, 1, 2, 1}));
  EXPECT_TRUE(near(slice(attended, -1, -2), {0, 7}));
  EXPECT_TRUE(near(deform_conv2d(image, make({32'768, 65'535}, {1, 2, 1, 1}),
                                 make({1}, {1, 1, 1, 1}), none, {.stride = 65'536}),
                   {7}));
  const Tensor flat = reshape(image, {-1});
  EXPECT_TRUE(near(slice(flat, 0, -2), {0, 7}));
  EXPECT_TRUE(near(take(flat, ints({1}, flat.size() - 1)), {7}));
  EXPECT_TRUE(near(slice(max_pool2d(reshape(image, {32'769, 1, 65'536}), 1, {Pair(65'535)}), 0, -1),
                   {0, 7}));
  EXPECT_TRUE(near(slice(flat > 0, 0, -2), {0, 1}));
  empty_cache();
}

TEST(Heavy, ResidentMemoryLevelsOff) {
  Random random(0);
  Draw d(Size::small, 0);
  const nn::Conv2d flow(1, 2, 3, random, {.padding = 1});
  flow.to(test_device());
  optim::Adam adam(flow.parameters());
  const auto train = [&](int steps) {
    for (int step = 0; step < steps; ++step) {
      const Shape size{d.integer(1, 40), d.integer(1, 40)};
      const Tensor images =
          random.uniform(Shape{d.integer(1, 3), 1} + size, 0, 1, DType::float32, test_device());
      const Tensor warp = permute_dims(flow(images), {0, 2, 3, 1}) +
                          pixel_grid(size, DType::float32, test_device());
      adam.zero_grad();
      mean(abs(resampler(images, warp, {.data_format = DataFormat::channels_first}) - images))
          .backward();
      adam.step();
    }
  };
  train(3000);
  const int64_t bytes = live_bytes(), resident = Memory().resident;
  train(7000);
  EXPECT_EQ(live_bytes(), bytes);
  EXPECT_LT(Memory().resident - resident, 1 << 20);  // 150 bytes a step
}

}  // namespace
}  // namespace pullback::test
