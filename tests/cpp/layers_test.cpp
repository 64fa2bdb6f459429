// Sequential, the norms and convolutions as layers, buffers, modes and frozen parameters.
#include "tests/cpp/support.h"

namespace pullback::test {
namespace {

using Names = std::vector<std::string>;

Names names_of(const StateDict& state) {
  Names names;
  for (const auto& named : state) names.push_back(named.first);
  return names;
}

TEST(Layers, SequentialNamesItsModulesAndPassesOnItsMode) {
  Random random(0);
  const nn::Conv2d conv(2, 2, 3, random, {.padding = "same", .groups = 2}, false);
  const nn::BatchNorm2d norm(2, {.affine = false});
  const nn::Sequential model(conv, relu, nn::Sequential(norm, nn::LeakyReLU(0.5)), nn::ReLU());
  EXPECT_EQ(names_of(model.state_dict()),
            (Names{"0.weight", "2.0.num_batches_tracked", "2.0.running_mean", "2.0.running_var"}));
  EXPECT_EQ(model.parameters(), std::vector{conv.weight});
  EXPECT_EQ(model.buffers().size(), 3U);

  model.to(test_device());
  model.eval();
  EXPECT_FALSE(norm.training());
  const Tensor x = random.normal({1, 2, 3, 3}, DType::float32, test_device());
  EXPECT_TRUE(near(model(x), relu(conv(x)) / std::sqrt(1 + 1e-5), 1e-6));
  EXPECT_EQ(norm.num_batches_tracked.value().item(), 0);
  model.train();
  model(x);
  EXPECT_TRUE(same_bits(norm.num_batches_tracked, scalar(1, DType::int64)));
}

TEST(Layers, RunningStatisticsFollowPytorchsRules) {
  // The two samples have means 1 and 7, and unbiased variances 2 and 18. Together: 4 and 56 / 3.
  const Tensor x = make({0, 2, 4, 10}, {2, 1, 1, 2});
  const nn::BatchNorm3d batch(1, {.eps = 0, .momentum = std::nullopt});
  const nn::InstanceNorm2d instance(1, {.eps = 0, .momentum = 0.5, .track_running_stats = true});
  batch.to(test_device());
  instance.to(test_device());

  batch(expand_dims(x, 2));
  batch(expand_dims(2 * x, 2));
  EXPECT_TRUE(near(batch.running_mean, {6}, 1e-5));
  EXPECT_TRUE(near(batch.running_var, {(1 + 4) * 56.0 / 3 / 2}, 1e-5));

  EXPECT_TRUE(near(instance(x), {-1, 1, -1, 1}, 1e-6));
  instance.eval();
  EXPECT_TRUE(near(instance(make({2, 3}, {1, 1, 2})), {0, 1 / std::sqrt(5.5)}, 1e-6));
  EXPECT_ERROR(ValueError, "BatchNorm3d: input must be [N, C, D, H, W]", batch(x));
}

TEST(Layers, NormsWithoutStatisticsUseTheInputs) {
  const Tensor x = tensor({0.0F, 2.0F, 4.0F, 10.0F}, {1, 2, 1, 2});
  const nn::BatchNorm2d batch(2, {.eps = 0, .track_running_stats = false});
  batch.eval();
  EXPECT_TRUE(near(batch(x), {-1, 1, -1, 1}, 1e-6));
  EXPECT_TRUE(near(nn::GroupNorm(2, 2, 0)(x), {-1, 1, -1, 1}, 1e-6));
  EXPECT_TRUE(near(nn::LayerNorm({2, 1, 2}, 2)(x), {-1, -0.5, 0, 1.5}, 1e-6));
  EXPECT_EQ(names_of(nn::LayerNorm({2}, 1e-5, true, false).state_dict()), Names{"weight"});
  EXPECT_TRUE(nn::InstanceNorm2d(2).state_dict().empty());
  EXPECT_ERROR(ValueError, "GroupNorm: num_groups", nn::GroupNorm(3, 4));
}

TEST(Layers, ConvolutionsStartAtTheirScale) {
  Random random(0), twin(0);
  const nn::Conv3d volume(4, 6, {1, 2, 4}, random, {.groups = 2}, false);
  EXPECT_TRUE(same_bits(volume.weight, twin.uniform({6, 2, 1, 2, 4}, -0.25, 0.25)));
  const nn::ConvTranspose2d up(6, 8, 2, random, {.stride = 2, .groups = 2});
  EXPECT_TRUE(same_bits(up.weight, twin.uniform({6, 4, 2, 2}, -0.25, 0.25)));
  EXPECT_TRUE(same_bits(up.bias, twin.uniform({8}, -0.25, 0.25)));
  EXPECT_EQ(up(squeeze(volume(ones({1, 4, 1, 3, 6})), 2)).shape(), (Shape{1, 8, 4, 6}));
  EXPECT_ERROR(ValueError, "Conv3d: groups must divide",
               nn::Conv3d(4, 6, 1, random, {.groups = 4}));
}

TEST(Layers, LoadingListsEveryNameThatDoesNotFit) {
  const nn::BatchNorm2d norm(1);
  const StateDict state{{"a", ones({})},
                        {"b", ones({})},
                        {"running_var", zeros({1})},
                        {"num_batches_tracked", ones({})},
                        {"bias", ones({1})}};
  EXPECT_ERROR(ValueError, "'running_mean', 'weight' are missing from the state, and 'a', 'b' are",
               norm.load_state_dict(state));
  EXPECT_EQ(norm.running_var.value().item(), 1);
  const IncompatibleKeys keys = norm.load_state_dict(state, /*strict=*/false);
  EXPECT_EQ(keys.missing_keys, (Names{"running_mean", "weight"}));
  EXPECT_EQ(keys.unexpected_keys, (Names{"a", "b"}));
  EXPECT_EQ(norm.running_var.value().item(), 0);
  EXPECT_EQ(norm.num_batches_tracked.value().dtype(), DType::int64);
}

TEST(Layers, AFrozenParameterIsSavedButNotTrained) {
  const nn::LayerNorm norm({1});
  optim::SGD sgd(norm.parameters(), {.lr = 1});
  (norm.weight.value() + norm.bias.value()).backward();
  norm.weight.set_requires_grad(false);
  sgd.step();
  EXPECT_EQ(norm.state_dict().at("weight").item(), 1);
  EXPECT_EQ(norm.bias.value().item(), -1);
  EXPECT_FALSE(norm.weight.value().requires_grad());
  norm.weight.set_requires_grad(true);
  sgd.step();
  EXPECT_EQ(norm.weight.value().item(), 0);
  EXPECT_ERROR(RuntimeError, "is a buffer", Parameter::buffer(ones({})).set_requires_grad(true));
}

}  // namespace
}  // namespace pullback::test
