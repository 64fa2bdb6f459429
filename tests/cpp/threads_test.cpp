// The library among other threads and processes.
#include <sys/wait.h>
#include <unistd.h>

#include <cfenv>
#include <filesystem>
#include <thread>

#include "tests/cpp/support.h"

namespace pullback::test {
namespace {

/// The weights after a few steps, with kernels that are large enough to use the pool.
Tensor trained(std::uint64_t seed, Device device) {
  Random random(seed);
  const nn::Conv2d layer(3, 8, 3, random);
  layer.to(device);
  optim::Adam adam(layer.parameters());
  for (int step = 0; step < 3; ++step) {
    adam.zero_grad();
    const Tensor images = random.normal({4, 3, 40, 40}, DType::float32, device);
    const Tensor grid = random.uniform({4, 40, 40, 2}, -1, 1, DType::float32, device);
    mean(abs(grid_sample(layer(images), grid))).backward();
    adam.step();
  }
  return layer.weight.value().detach();
}

void on_threads(int count, const std::function<void(int)>& body) {
  std::vector<std::jthread> threads(count);
  for (int i = 0; i < count; ++i) threads[i] = std::jthread(body, i);
}

TEST(Concurrency, EachThreadTrainsAsIfAlone) {
  const Threads pool(3);
  Tensor results[4];
  on_threads(4, [&](int i) { results[i] = trained(i, test_device()); });
  for (int i = 0; i < 4; ++i) EXPECT_TRUE(same_bits(results[i], trained(i, test_device())));
}

TEST(Concurrency, ThreadsAddIntoOneParameter) {
  const Parameter w(scalar(1));
  const Tensor shared = 2 * w;
  on_threads(4, [&](int) {
    for (int i = 0; i < 200; ++i) (shared + w).backward(none, true);
  });
  EXPECT_EQ(w.grad().item(), 4 * 200 * 3);
}

TEST(Concurrency, NoGradIsPerThread) {
  const NoGrad no_grad;
  on_threads(1, [](int) { EXPECT_TRUE(is_recording()); });
  EXPECT_FALSE(is_recording());
}

TEST(Concurrency, PoolAndCacheMayChangeUnderARunningKernel) {
  const Threads pool(2);
  const Tensor expected = trained(0, Device());
  const std::jthread meddler([](const std::stop_token& stop) {
    for (int i = 0; !stop.stop_requested(); ++i) {
      set_num_threads(1 + i % 3);
      empty_cache();
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
  });
  EXPECT_TRUE(same_bits(trained(0, Device()), expected));
}

TEST(Concurrency, SamplingThroughRingsHasOneResult) {
  Random random(0);
  const Tensor image = random.normal({1, 9, 701, 45}), cotangent = random.normal({1, 9, 650, 50});
  const Tensor turn = tensor({1.F, 0.1F, 0.F, -0.005F, 1.05F, 0.F}, {1, 2, 3});
  const auto results = [&](int threads) {
    const Threads pool(threads);
    const Parameter x(image), grid(affine_grid(turn, cotangent.shape()));
    const Tensor y = grid_sample(x, grid);
    y.backward(cotangent);
    return concat({reshape(y, {-1}), reshape(x.grad(), {-1}), reshape(grid.grad(), {-1})}).detach();
  };
  const Tensor expected = results(1);
  // With 32 threads the rings would outgrow the image, which is transposed whole instead.
  for (const int threads : {2, 3, 32}) EXPECT_TRUE(same_bits(results(threads), expected));
}

/// Whether a change to this thread's floating-point mode, made once the pool runs, reaches all of a
/// large result.
void expect_workers_to_follow(const std::function<void()>& change_mode, double a, double b) {
  const Threads pool(3);
  const Tensor x = full({1 << 20}, a), before = x * b;
  std::fenv_t mode;
  std::fegetenv(&mode);
  change_mode();
  const Tensor alone = slice(x, 0, 0, 1) * b;
  std::vector<Tensor> runs(10);
  for (Tensor& run : runs) run = x * b;
  std::fesetenv(&mode);
  ASSERT_NE(alone.item(), max(before).item());
  for (const Tensor& run : runs) EXPECT_EQ(sum(run != alone).item(), 0);
  EXPECT_TRUE(same_bits(x * b, before));
}

TEST(Concurrency, WorkersTakeTheCallersFloatingPointMode) {
  expect_workers_to_follow([] { std::fesetround(FE_DOWNWARD); }, 1 + 0x1p-23, 1.75);
#ifdef __x86_64__
  constexpr unsigned flush_to_zero = 0x8000;
  expect_workers_to_follow([] { __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | flush_to_zero); },
                           1e-30, 1e-10);
#endif
}

TEST(Fork, ChildFindsNoLockHeldByAnotherThread) {
  const Parameter w(ones({300}));
  const std::jthread trainer([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) sum(named(w * w, "square")).backward();
  });
  for (int i = 0; i < 60; ++i) {
    const pid_t child = fork();
    if (child == 0) {
      alarm(20);
      w.set_grad(none);
      sum(named(w, "w")).backward();
      _exit(sum(w.grad()).item() == 300 ? 0 : 1);
    }
    int status = -1;
    waitpid(child, &status, 0);
    ASSERT_EQ(status, 0);
  }
}

TEST(Fork, ChildComputesWithThreads) {
  const Threads pool(3);
  const Tensor expected = trained(0, Device());
  const pid_t child = fork();
  if (child == 0) {
    alarm(120);  // a child that hangs must fail the test, not hold it
    const bool right = same_bits(trained(0, Device()), expected);
    const auto threads = std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
    _exit(!right ? 1 : threads < 3 ? 2 : 0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace pullback::test
