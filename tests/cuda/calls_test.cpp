// Which runtime calls the back end makes. Only the emulation can count them.
#include "core/backend.h"
#include "tests/cpp/support.h"
#include "tests/cuda/emulation/machine.h"

namespace pullback::test {
namespace {

using emulation::call_counts;

class Calls : public ::testing::Test {
 protected:
  void SetUp() override { ASSERT_EQ(device_name("cuda"), "an emulation on the CPU"); }
};

TEST_F(Calls, WarmTrainingStepNeitherAllocatesNorWaits) {
  Random random(0);
  const nn::Conv2d features(1, 4, 3, random, {.padding = 1});
  const nn::Linear head(144, 6, random);
  features.to("cuda");
  head.to("cuda");
  optim::Adam adam({features.weight, features.bias, head.weight, head.bias});
  const auto step = [&] {
    const Tensor images = random.uniform({4, 1, 12, 12}, 0, 1, DType::float32, "cuda");
    const Tensor maps = local_response_norm(relu(max_pool2d(features(images), 2)), 3);
    const Tensor theta = reshape(head(reshape(maps, {4, -1})), {4, 2, 3});
    const Tensor warped = grid_sample(maps, affine_grid(theta, maps.shape()));
    const Tensor cost = correlation_cost(maps, warped, {.max_displacement = 1, .pad = 1});
    adam.zero_grad();
    Tensor loss = mean(log_softmax(cost, 1));
    loss.backward();
    adam.step();
    return loss;
  };
  step();
  step().item();

  const emulation::CallCounts before = call_counts();
  step();
  const Tensor loss = step();
  EXPECT_GT(call_counts().launches, before.launches + 100);
  EXPECT_EQ(call_counts().mallocs, before.mallocs);
  EXPECT_EQ(call_counts().waits, before.waits);
  EXPECT_LT(loss.item(), 0);
  EXPECT_EQ(call_counts().waits, before.waits + 1);
}

TEST_F(Calls, CheckingIndicesWaitsOnce) {
  const Tensor logits = make({1, 2, 3, 4}, {2, 2}), target = make({1, 0}, {2}, DType::int64);
  const int64_t waits = call_counts().waits;
  cross_entropy(logits, target);
  EXPECT_EQ(call_counts().waits, waits + 1);
}

TEST_F(Calls, HandOverOrdersOtherStreamsWithoutWaiting) {
  const int64_t waits = call_counts().waits;
  const auto waiting_after_hand_over = [](std::intptr_t stream) {
    backend_for("cuda").make_stream_wait(0, stream);
    return reinterpret_cast<std::intptr_t>(call_counts().waiting_stream);
  };
  EXPECT_EQ(waiting_after_hand_over(2), 2);
  EXPECT_EQ(waiting_after_hand_over(0x5000), 0x5000);
  EXPECT_EQ(waiting_after_hand_over(-1), 0x5000);
  EXPECT_EQ(waiting_after_hand_over(1), 0x5000);
  EXPECT_EQ(call_counts().waits, waits);
}

TEST_F(Calls, SecondDeviceLeavesTheCurrentOneAsItWas) {
  const Tensor x = to(make({1, 2, 3, 4}, {2, 2}), "cuda:1");
  EXPECT_TRUE(near(take(matmul(x, x), argmax(x, 1), 0), {15, 22, 15, 22}));
  empty_cache();
  int current = -1;
  ASSERT_EQ(cudaGetDevice(&current), cudaSuccess);
  EXPECT_EQ(current, 0);
  EXPECT_ERROR(RuntimeError, "the last is cuda:1", to(x, "cuda:2"));
}

TEST_F(Calls, EmulationIsNotListedAsAGpu) { EXPECT_EQ(devices(), std::vector<Device>{"cpu"}); }

}  // namespace
}  // namespace pullback::test
