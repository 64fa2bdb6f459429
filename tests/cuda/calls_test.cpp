// Which runtime calls the back end makes. Only the emulation can count them.
#include "tests/cpp/support.h"
#include "tests/cuda/emulation/controls.h"

namespace pullback::test {
namespace {

EmulatedCounts call_counts() {
  EmulatedCounts counts{};
  emulated_counts(&counts);
  return counts;
}

/// What `work` adds to one of the counts.
int64_t count_of(int64_t EmulatedCounts::*count, const std::function<void()>& work) {
  synchronize("cuda");
  const EmulatedCounts before = call_counts();
  work();
  emulated_advance(default_stream);
  return call_counts().*count - before.*count;
}
int64_t launches(const std::function<void()>& f) { return count_of(&EmulatedCounts::launches, f); }
int64_t waits(const std::function<void()>& f) { return count_of(&EmulatedCounts::waits, f); }
int64_t atomics(const std::function<void()>& f) { return count_of(&EmulatedCounts::atomics, f); }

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

  const EmulatedCounts before = call_counts();
  step();
  const Tensor loss = step();
  EXPECT_GT(call_counts().launches, before.launches + 100);
  EXPECT_EQ(call_counts().mallocs, before.mallocs);
  EXPECT_EQ(call_counts().waits, before.waits);
  EXPECT_LT(loss.item(), 0);
  EXPECT_EQ(call_counts().waits, before.waits + 1);
}

TEST_F(Calls, IndicesAreCheckedOnce) {
  const Tensor logits = make({1, 2, 3, 4}, {2, 2}), target = make({1, -100}, {2}, DType::int64);
  EXPECT_EQ(waits([&] { cross_entropy(logits, target); }), 1);
  EXPECT_EQ(waits([&] { cross_entropy(logits, target); }), 0);
  // That check says nothing of other ranges, or of the label that it ignored.
  EXPECT_ERROR(IndexError, "target[0] is 1", cross_entropy(make({1, 2}, {2, 1}), target));
  EXPECT_ERROR(IndexError, "target[1] is -100", cross_entropy(logits, target, {.ignore_index = 5}));
  EXPECT_ERROR(IndexError, "indices[1] is -100", take(logits, target, 0));

  const Tensor features = make({1, 2}, {1, 1, 2}), ids = make({1, 0}, {1, 2}, DType::int32);
  EXPECT_EQ(waits([&] { flex_pooling(features, expand_dims(ids, 0)); }), 1);
  EXPECT_EQ(waits([&] { flex_pooling(features, expand_dims(ids, 0)); }), 0);
}

TEST_F(Calls, BorrowedIndicesAreCheckedEachTime) {
  const Tensor features = make({1, 2}, {1, 1, 2}), owner = make({1, 0}, {1, 1, 2}, DType::int32);
  const Tensor ids(Array::borrow(owner.array().data(), {1, 1, 2}, DType::int32, "cuda", nullptr));
  for (int call = 0; call < 2; ++call) EXPECT_EQ(waits([&] { flex_pooling(features, ids); }), 1);
}

TEST_F(Calls, PlainNumbersTakeNoLaunch) {
  const Tensor x = make({1, 2}, {2}), mask = x > 1, ids = make({7, 8}, {2}, DType::int32);
  EXPECT_EQ(launches([&] { x * 2; }), 1);
  EXPECT_EQ(launches([&] { 2 / x; }), 1);
  EXPECT_EQ(launches([&] { less(x, 0); }), 1);
  EXPECT_EQ(launches([&] { where(mask, 1.5, 0); }), 1);
  EXPECT_EQ(launches([&] { remainder(ids, 3); }), 1);
  EXPECT_EQ(waits([&] { remainder(ids, 3); }), 0);
  const Vjp scaled = vjp([](const Tensor& a) { return 3 * a / 2 + 1; }, {x});
  EXPECT_EQ(launches([&] { scaled.pull(x); }), 2);
}

TEST_F(Calls, OneProductIsNotBatched) {
  const auto batched = [](const Tensor& x) {
    return count_of(&EmulatedCounts::batched_products, [&] { matmul(x, x); });
  };
  EXPECT_EQ(batched(make({1, 2, 3, 4}, {2, 2})), 0);
  EXPECT_EQ(batched(make({1, 2}, {2, 1, 1})), 1);
}

TEST_F(Calls, SmoothWarpTakesFewerAtomicsThanOneFloatPass) {
  Random random(0);
  for (const Shape& size : {Shape{48, 70}, Shape{12, 17, 24}}) {
    for (const DType dtype : {DType::float32, DType::float64}) {
      const Tensor pixels = expand_dims(pixel_grid(size, dtype, "cuda"), 0);
      const Tensor warp = pixels + 2 * sin(flip(pixels, -1) / 9);
      const Tensor values = random.normal(Shape{1} + size + Shape{3}, dtype, "cuda");
      const int64_t terms = values.size() << size.rank();
      EXPECT_LE(atomics([&] { splat(values, warp, size); }), terms) << to_text(values);
    }
  }
}

TEST_F(Calls, GradientsOfPoolingTakeNoGlobalAtomics) {
  Random random(0);
  const Tensor x = random.normal({2, 3, 100}, DType::float32, "cuda"), ids = knn(x, 4).neighborhood;
  const auto windows = [](const Tensor& a) { return sum(max_pool2d(a, 3, {Pair(1), 1})); };
  const auto neighbors = [&](const Tensor& a) { return sum(flex_pooling(a, ids).output); };
  EXPECT_EQ(atomics([&] { grad(windows)(x); }), 0);
  EXPECT_EQ(atomics([&] { grad(neighbors)(x); }), 0);
}

TEST_F(Calls, GradientOfLrnIsOneLaunch) {
  const Tensor x = ones({2, 3, 4, 5}, DType::float32, "cuda");
  const Vjp recorded = vjp([](const Tensor& a) { return lrn(a); }, {x});
  EXPECT_EQ(launches([&] { recorded.pull(x); }), 1);
}

TEST_F(Calls, EmulationIsNotListedAsAGpu) { EXPECT_EQ(devices(), std::vector<Device>{"cpu"}); }

}  // namespace
}  // namespace pullback::test
