// Streams, lent memory, graph capture and a second device. The emulation runs queued work as late
// as it may, so a missing order gives a wrong number here.
#include "core/streams.h"

#include <cuda_runtime.h>

#include <thread>

#include "tests/cpp/support.h"
#include "tests/cuda/emulation/controls.h"

namespace pullback::test {
namespace {

/// Lends one stream, and memory that it never reuses, as a graph's own pool would.
class Pool final : public Lender {
 public:
  explicit Pool(Stream stream) : stream_(stream) {
    // Each loan is a buffer of its own, allocated now because nothing may be during a capture.
    for (void*& buffer : buffers_) EXPECT_EQ(cudaMalloc(&buffer, loan_bytes), cudaSuccess);
  }

  Stream stream(Device) override { return stream_; }
  Loan lend(Device, int64_t bytes) override {
    EXPECT_LE(bytes, loan_bytes);
    return {buffers_.at(loans++), std::make_shared<int>()};
  }

  size_t loans = 0;

 private:
  static constexpr int64_t loan_bytes = 4 << 20;  // cuBLAS's workspace
  Stream stream_;
  std::array<void*, 32> buffers_{};
};

class Streams : public ::testing::Test {
 protected:
  void SetUp() override { synchronize("cuda"); }
  void TearDown() override { set_stream(default_stream); }

  Stream side = emulated_stream(0);
  Tensor x = make({1, 2, 3, 4}, {2, 2});
};

TEST_F(Streams, AllWorkGoesToTheStreamThatWasSet) {
  matmul(x, x).to_vector<float>();
  set_stream(side);
  EXPECT_EQ(get_stream(), side);
  EXPECT_EQ(get_stream("cuda:1"), default_stream);
  // An upload, a kernel, a product, and a scatter with its memsets.
  const Tensor y = matmul(x, x + make({1}, {1}));
  const Tensor z = splat(reshape(y, {1, 4, 1}), zeros({1, 4, 2}, DType::float32, "cuda"), {1, 1});
  EXPECT_EQ(emulated_queue_length(default_stream), 0);
  EXPECT_GT(emulated_queue_length(side), 5);
  EXPECT_EQ(z.item(), 74);
}

TEST_F(Streams, NewStreamFollowsTheOldOne) {
  const Tensor doubled = x * 2;
  set_stream(side);
  const Tensor tripled = doubled + x;
  set_stream(0);
  EXPECT_EQ(get_stream(), default_stream);
  EXPECT_TRUE(near(tripled + x, {4, 8, 12, 16}));
}

TEST_F(Streams, FreedBufferIsNotReusedOnAnotherStream) {
  empty_cache();
  set_stream(side);
  // A thread on the default stream frees a buffer that its kernel has yet to write.
  std::thread([&] { x * 2; }).join();
  const Tensor y = x * 100;
  emulated_advance(side);
  emulated_advance(default_stream);
  EXPECT_TRUE(near(y, {100, 200, 300, 400}));
}

TEST_F(Streams, BadStreamsAreRefused) {
  EXPECT_ERROR(ValueError, "set_stream: the CPU has no streams", set_stream(side, "cpu"));
  EXPECT_ERROR(ValueError, "get_stream: the CPU has no streams", get_stream("cpu"));
  for (const Stream stream : {-1, 2, 7}) {
    EXPECT_ERROR(ValueError, "must be the handle of a CUDA stream", set_stream(stream));
  }
  EXPECT_ERROR(RuntimeError, "another device", set_stream(emulated_stream(1), "cuda:0"));
  EXPECT_EQ(get_stream(), default_stream);
}

TEST_F(Streams, OwnerOutlastsTheWorkThatReadsItsMemory) {
  auto owner = std::make_shared<int>();
  const std::weak_ptr<int> watched = owner;
  const Tensor y = Tensor(Array::borrow(x.array().data(), x.shape(), x.dtype(), "cuda",
                                        outlasting_queued_work(std::move(owner), "cuda"))) *
                   2;
  x + 1;
  EXPECT_FALSE(watched.expired());
  emulated_advance(default_stream);
  x + 1;
  EXPECT_TRUE(watched.expired());
}

TEST_F(Streams, LenderGivesTheStreamAndAllTheMemory) {
  const auto work = [&] { return softmax(matmul(x, x), 1); };
  const Tensor expected = work();
  empty_cache();
  Pool pool(side);
  EmulatedCounts before{}, after{};
  emulated_counts(&before);
  const Borrowing borrowing(pool, /*joins_own_stream=*/false);
  const Tensor y = work();
  emulated_counts(&after);
  EXPECT_EQ(after.mallocs, before.mallocs);
  EXPECT_EQ(pool.loans, 4) << "two results, the workspace and the rows' sums";
  EXPECT_EQ(emulated_queue_length(default_stream), 0);
  EXPECT_TRUE(same_bits(y, expected));
  EXPECT_ERROR(RuntimeError, "PyTorch chooses the stream", set_stream(side));
}

TEST_F(Streams, BorrowedStreamCanJoinTheThreadsOwn) {
  Pool pool(side);
  const Tensor before = x * 2;
  Tensor inside;
  {
    const Borrowing borrowing(pool, /*joins_own_stream=*/true);
    inside = before + x;
  }
  EXPECT_TRUE(near(inside + x, {4, 8, 12, 16}));
}

TEST_F(Streams, GraphReplaysKernelsProductsAndUploads) {
  const auto work = [&] { return interpolate(reshape(matmul(x, x) * 2, {1, 1, 2, 2}), {3, 5}); };
  const Tensor expected = work();
  synchronize("cuda");
  Pool pool(side);
  const Borrowing borrowing(pool, /*joins_own_stream=*/true);
  emulated_begin_capture(side);
  const Tensor y = work();
  ASSERT_TRUE(emulated_end_capture(side));
  EXPECT_EQ(emulated_queue_length(side), 0);
  emulated_replay(side);
  EXPECT_TRUE(same_bits(y, expected));
}

TEST_F(Streams, OpThatWaitsRefusesCaptureByName) {
  const Tensor ids = make({1, 0}, {2}, DType::int64);
  Pool pool(side);
  const Borrowing borrowing(pool, /*joins_own_stream=*/false);
  emulated_begin_capture(side);
  EXPECT_ERROR(RuntimeError, "take: a CUDA graph cannot capture", take(x, ids, 0));
  EXPECT_ERROR(RuntimeError, "knn: a CUDA graph cannot capture", knn(expand_dims(x, 0), 1));
  EXPECT_ERROR(RuntimeError, "synchronize: a CUDA graph cannot capture", synchronize("cuda"));
  EXPECT_ERROR(RuntimeError, "more than 1 MB", to(zeros({1 << 19}), "cuda"));
  EXPECT_TRUE(emulated_end_capture(side));
}

TEST_F(Streams, OwnMemoryRefusesCapture) {
  set_stream(side);
  emulated_begin_capture(side);
  EXPECT_ERROR(RuntimeError, "add: a CUDA graph cannot hold pullback's own memory", x + x);
  EXPECT_TRUE(emulated_end_capture(side));
}

TEST_F(Streams, SecondDeviceLeavesTheCurrentOneAsItWas) {
  ASSERT_EQ(cudaSetDevice(0), cudaSuccess);
  const Tensor y = to(x, "cuda:1");
  EXPECT_TRUE(near(take(matmul(y, y), argmax(y, 1), 0), {15, 22, 15, 22}));
  empty_cache();
  int current = -1;
  ASSERT_EQ(cudaGetDevice(&current), cudaSuccess);
  EXPECT_EQ(current, 0);
  EXPECT_ERROR(RuntimeError, "the last is cuda:1", to(y, "cuda:2"));
}

TEST(SecondDeviceDeathTest, DoesNotStartTheFirst) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // which starts a fresh process
  const auto use_second = [] {
    const Tensor y = ones({2, 2}, DType::float32, "cuda:1");
    sum(matmul(y, y)).item();
    empty_cache();
    std::exit(emulated_has_context(1) && !emulated_has_context(0) ? 0 : 1);
  };
  EXPECT_EXIT(use_second(), ::testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace pullback::test
