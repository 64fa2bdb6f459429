// Running out of GPU memory, large uploads, the precision of products, and having no GPU.
#include <cstdlib>
#include <numeric>

#include "tests/cpp/support.h"

namespace pullback::test {
namespace {

/// Runs `body` in a new process, where CUDA has not started, and expects it to pass.
void expect_in_fresh_process(void (*body)()) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT((body(), std::exit(::testing::Test::HasFailure())), ::testing::ExitedWithCode(0), "");
}

/// Allocates until less than 2 MB of the device's memory is left.
std::vector<Array> fill_memory() {
  std::vector<Array> arrays;
  for (int64_t bytes = int64_t{1} << 34; bytes >= 2 << 20;) {
    try {
      arrays.push_back(Array::empty({bytes}, DType::boolean, "cuda"));
    } catch (const MemoryError&) {
      bytes /= 2;
    }
  }
  return arrays;
}

TEST(Memory, RunningOutLeavesTheLibraryUsable) {
  const Tensor x = make({1, 2, 3}, {3});
  const int64_t before = live_bytes();
  std::vector<Array> filler = fill_memory();
  EXPECT_ERROR(MemoryError, "takes 50331648 bytes", broadcast_to(x, {1 << 22, 3}));
  filler.clear();
  EXPECT_EQ(live_bytes(), before);
  EXPECT_EQ(sum(x * x).item(), 14);
}

TEST(Memory, CacheIsEmptiedForANewSize) {
  std::vector<Array> filler = fill_memory();
  const int64_t freed = filler[0].bytes();
  filler[0] = Array();
  EXPECT_NO_THROW(Array::empty({freed / 2}, DType::boolean, "cuda"));
  filler.clear();
  empty_cache();
}

TEST(Memory, RunningOutInsideAKernelLeaksNothing) {
  const Tensor values = make({1}, {1, 1, 1}), warp = make({1, 1}, {1, 1, 2});
  const auto splatted = [&] { return splat(values, warp, {2048, 1024}); };
  empty_cache();
  // Once freed, this is enough for the 8 MB result, but not for the scatter's 16 MB of sums.
  Array reserved = Array::empty({12 << 20}, DType::boolean, "cuda");
  std::vector<Array> filler = fill_memory();
  reserved = Array();
  const int64_t before = live_bytes();
  EXPECT_ERROR(MemoryError, "splat: there is no room", splatted());
  EXPECT_EQ(live_bytes(), before);
  filler.clear();
  EXPECT_EQ(sum(splatted()).item(), 1);
  empty_cache();
}

TEST(MemoryDeathTest, CacheIsEmptiedForCublas) {
  expect_in_fresh_process([] {
    const Tensor x = make({1, 2, 3, 4}, {2, 2}), doubled = x + x;
    std::vector<Array> filler = fill_memory();
    filler[0] = Array();
    EXPECT_TRUE(near(matmul(x, doubled), {14, 20, 30, 44}));
  });
}

TEST(Transfers, HostMemoryMayChangeAtOnceAfterALargeUpload) {
  std::vector<int32_t> values(17'000'001);  // more than the pinned buffers hold together
  std::iota(values.begin(), values.end(), 0);
  const Tensor x = tensor(values, {std::ssize(values)}, "cuda");
  std::reverse(values.begin(), values.end());
  const std::vector<int32_t> back = x.to_vector<int32_t>();
  EXPECT_TRUE(std::equal(back.begin(), back.end(), values.rbegin()));
}

TEST(Products, AreNotRoundedToTf32) {
  const double needs_float32 = 1 + 0x1p-20;
  const Tensor x = full({128, 128}, needs_float32, DType::float32, "cuda");
  const Tensor identity = eye(128, {}, 0, DType::float32, "cuda");
  EXPECT_TRUE(same_bits(matmul(x, identity), x));
  EXPECT_TRUE(same_bits(conv2d(reshape(x, {128, 16, 8}), reshape(identity, {128, 128, 1, 1})),
                        reshape(x, {128, 16, 8})));
}

TEST(NoGpuDeathTest, AskingForCudaSaysWhatIsMissing) {
  expect_in_fresh_process([] {
    unsetenv("PULLBACK_CUDA_BACKEND");
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    EXPECT_EQ(devices(), std::vector<Device>{"cpu"});
    EXPECT_ERROR(RuntimeError, "zeros: cuda is not available", zeros({2}, DType::float32, "cuda"));
    EXPECT_ERROR(RuntimeError, "driver", zeros({2}, DType::float32, "cuda"));
    EXPECT_EQ(sum(ones({2})).item(), 2);
  });
}

}  // namespace
}  // namespace pullback::test
