// Random numbers, layers and optimisers.
#include "tests/cpp/support.h"

namespace pullback::test {
namespace {

TEST(Random, DistributionsHaveTheirMoments) {
  Random random(1);
  const Tensor normal = random.normal({40'000}, DType::float64, test_device());
  EXPECT_NEAR(mean(normal).item(), 0, 0.02);
  EXPECT_NEAR(stddev(normal).item(), 1, 0.02);
  EXPECT_NEAR(mean(abs(normal) < 1).item(), 0.6827, 0.01);

  const Tensor uniform = random.uniform({40'000}, 1, 2, DType::bfloat16, test_device());
  EXPECT_NEAR(mean(uniform).item(), 1.5, 0.02);
  EXPECT_EQ(min(uniform).item(), 1);
  EXPECT_LT(max(uniform).item(), 2);

  const Tensor dice = random.integers({40'000}, -2, 2);
  for (const int face : {-2, -1, 0, 1}) EXPECT_NEAR(mean(dice == face).item(), 0.25, 0.01);

  Numbers order = numbers(random.permutation(100));
  EXPECT_FALSE(std::is_sorted(order.begin(), order.end()));
  std::sort(order.begin(), order.end());
  EXPECT_TRUE(near(arange(100), order));
}

TEST(Random, UniformStaysInItsRangeInEveryDtype) {
  for (const DType dtype : float_dtypes) {
    for (const auto& [low, high] :
         {std::pair(0.9, 1.1), {-1.1, -0.9}, {-1e-7, 1e-7}, {0.7, 0.71}}) {
      const Tensor draws = Random(0).uniform({20'000}, low, high, dtype, test_device());
      EXPECT_GE(min(draws).item(), low) << to_text(dtype);
      EXPECT_LT(max(draws).item(), high) << to_text(dtype);
      EXPECT_NEAR(mean(astype(draws, DType::float64)).item(), (low + high) / 2, (high - low) / 50);
    }
  }
  EXPECT_ERROR(ValueError, "no number", Random().uniform({1}, 1.001, 1.002, DType::bfloat16));
  EXPECT_ERROR(ValueError, "does not fit", Random().uniform({1}, 0, 1e5, DType::float16));
}

TEST(Random, StreamDependsOnlyOnItsState) {
  Random random(7), restored(8);
  const Tensor first = random.normal({50'000});
  restored.set_state(random.state());
  const Threads threads(3);
  EXPECT_TRUE(same_bits(first, Random(7).normal({50'000}, DType::float32, test_device())));
  EXPECT_FALSE(same_bits(first, Random(8).normal({50'000})));
  EXPECT_TRUE(same_bits(random.uniform({9}), restored.uniform({9})));
  EXPECT_ERROR(ValueError, "low must be below high", random.integers({1}, 2, 2));
  EXPECT_ERROR(TypeError, "must be a float", random.normal({1}, DType::int32));
}

struct Net : nn::Module {
  explicit Net(std::uint64_t seed) : random(seed) { to(test_device()); }
  Members members() const override {
    return {{"hidden", hidden}, {"head", head}, {"tied", head.weight}};
  }
  Tensor operator()(const Tensor& x) const { return head(tanh(hidden(x))); }

  Random random;
  nn::Linear hidden{2, 8, random}, head{8, 2, random, false};
};

TEST(Module, NamesChildrenAndListsSharedParametersOnce) {
  const Net net(0);
  std::vector<std::string> names;
  for (const auto& named : net.named_parameters()) names.push_back(named.first);
  EXPECT_EQ(names,
            (std::vector<std::string>{"hidden.weight", "hidden.bias", "head.weight", "tied"}));
  EXPECT_EQ(net.parameters().size(), 3U);
  for (const Parameter& p : net.parameters()) EXPECT_EQ(p.value().device(), test_device());
}

TEST(Module, LoadsAllOfAStateOrNothing) {
  const Net net(0), other(1);
  const Tensor x = make({1, 2}, {1, 2}), before = net(x);
  StateDict missing = other.state_dict(), extra = missing, misshapen = missing;
  missing.erase("hidden.weight");
  extra["spare"] = x;
  misshapen["tied"] = x;
  EXPECT_ERROR(ValueError, "'hidden.weight' is missing", net.load_state_dict(missing));
  EXPECT_ERROR(ValueError, "'spare'", net.load_state_dict(extra));
  EXPECT_ERROR(ValueError, "'tied' must be", net.load_state_dict(misshapen));
  EXPECT_TRUE(same_bits(net(x), before));
  net.load_state_dict(other.state_dict());
  EXPECT_TRUE(same_bits(net(x), other(x)));
}

TEST(Module, ASharedParameterNeedsOneNameOrTwoThatAgree) {
  const Net net(0), other(1);
  const Tensor x = make({1, 2}, {1, 2}), before = net(x);
  StateDict state = other.state_dict();
  state["tied"] = state["tied"] + 1;
  EXPECT_ERROR(ValueError, "'tied' name one shared parameter", net.load_state_dict(state));
  EXPECT_TRUE(same_bits(net(x), before));
  state.erase("tied");
  net.load_state_dict(state);
  EXPECT_TRUE(same_bits(net(x), other(x)));
}

void expect_uniform(const Tensor& x, const Shape& shape, double bound) {
  EXPECT_EQ(x.shape(), shape);
  EXPECT_NEAR(max(x).item(), bound, bound / 10);
  EXPECT_NEAR(min(x).item(), -bound, bound / 10);
}

TEST(Module, LayersStartAtTheirScaleAndApplyTheirOps) {
  Random random(0);
  const nn::Linear dense(16, 90, random);
  expect_uniform(dense.weight, {90, 16}, 0.25);
  expect_uniform(dense.bias, {90}, 0.25);

  const nn::Conv2d conv(6, 20, {2, 3}, random, {.stride = 2});
  expect_uniform(conv.weight, {20, 6, 2, 3}, 1.0 / 6);
  const Tensor image = random.normal({1, 6, 6, 7});
  EXPECT_TRUE(same_bits(conv(image), conv2d(image, conv.weight, conv.bias, {.stride = 2})));

  const nn::FlexConvolution flex(9, 20, 4, random);
  expect_uniform(flex.theta, {3, 9, 20}, 1.0 / 12);
  expect_uniform(flex.bias, {9, 20}, 1.0 / 12);
  const Tensor position = random.normal({1, 3, 10}), features = random.normal({1, 9, 10});
  const Tensor ids = knn(position, 4).neighborhood;
  EXPECT_TRUE(same_bits(flex(features, position, ids),
                        flex_convolution(features, position, ids, flex.theta, flex.bias)));

  EXPECT_ERROR(ValueError, "Linear: n_in", nn::Linear(0, 1, random));
  EXPECT_ERROR(ValueError, "Conv2d: kernel_size", nn::Conv2d(1, 1, 0, random));
}

/// Minimises w^3 from 1, beside a formula that maps (w, gradient, step) to the next w.
void expect_follows(const Parameter& w, optim::Optimizer& optimizer,
                    const std::function<double(double, double, int)>& formula) {
  double expected = 1;
  for (int step = 1; step <= 5; ++step) {
    optimizer.zero_grad();
    pow(w, 3).backward();
    optimizer.step();
    expected = formula(expected, 3 * expected * expected, step);
    EXPECT_NEAR(w.value().item(), expected, 1e-14) << "step " << step;
  }
}

TEST(Optimizer, SgdFollowsItsRule) {
  const Parameter w(scalar(1)), unused(scalar(1));
  optim::SGD sgd({w, unused}, {.lr = 0.05, .momentum = 0.9, .weight_decay = 0.1});
  double velocity = 0;
  expect_follows(w, sgd, [&](double value, double gradient, int) {
    velocity = 0.9 * velocity + gradient + 0.1 * value;
    return value - 0.05 * velocity;
  });
  EXPECT_EQ(unused.value().item(), 1);
}

TEST(Optimizer, AdamFollowsItsRule) {
  const Parameter w(scalar(1));
  optim::Adam adam({w}, {.lr = 0.1, .beta1 = 0.8, .beta2 = 0.9, .eps = 0.01, .weight_decay = 0.1});
  double m = 0, v = 0;
  expect_follows(w, adam, [&](double value, double gradient, int step) {
    gradient += 0.1 * value;
    m = 0.8 * m + 0.2 * gradient;
    v = 0.9 * v + 0.1 * gradient * gradient;
    return value -
           0.1 * m / (1 - std::pow(0.8, step)) / (std::sqrt(v / (1 - std::pow(0.9, step))) + 0.01);
  });
}

TEST(Optimizer, AdamWDecaysTheParameterItself) {
  const Parameter w(scalar(1));
  optim::AdamW adamw({w}, {.lr = 0.1, .beta1 = 0, .beta2 = 0, .eps = 1, .weight_decay = 0.5});
  expect_follows(w, adamw, [](double value, double gradient, int) {
    return 0.95 * value - 0.1 * gradient / (gradient + 1);
  });
}

/// An optimiser of the user's own, made from any of ours.
template <class Base>
struct Halving : Base {
  using Base::Base;
  Tensor change(const Tensor& gradient, std::span<Tensor>, int64_t step) const override {
    return this->lr * gradient / std::pow(2, step);
  }
};

TEST(Optimizer, ASubclassDecidesTheChange) {
  const auto halving = [](double value, double gradient, int step) {
    return value - 0.1 * (gradient + 0.5 * value) / std::pow(2, step);
  };
  const Parameter a(scalar(1)), b(scalar(1));
  Halving<optim::SGD> sgd({a}, {.lr = 0.1, .weight_decay = 0.5});
  Halving<optim::Adam> adam({b}, {.lr = 0.1, .weight_decay = 0.5});
  expect_follows(a, sgd, halving);
  expect_follows(b, adam, halving);
}

/// A long parameter after two steps.
template <class Kind, class Options>
Tensor stepped(const Options& options) {
  Random random(0);
  const auto draw = [&] { return random.normal({70'001}, DType::float32, test_device()); };
  const Parameter w(draw());
  Kind optimizer({w}, options);
  for (int step = 0; step < 2; ++step) {
    w.set_grad(draw());
    optimizer.step();
  }
  return w;
}

template <class Kind, class Options>
void expect_steps_alike(const Options& options) {
  struct Subclass : Kind {
    using Kind::Kind;
  };
  const Threads one(1);
  const Tensor expected = stepped<Kind>(options);
  const Threads three(3);
  EXPECT_TRUE(same_bits(stepped<Kind>(options), expected));
  EXPECT_TRUE(near(stepped<Subclass>(options), expected, 1e-6, 1e-6));
}

TEST(Optimizer, ThreadsAndPlainSubclassesChangeNothing) {
  expect_steps_alike<optim::SGD>(
      optim::SGDOptions{.lr = 0.1, .momentum = 0.9, .weight_decay = 0.5});
  expect_steps_alike<optim::Adam>(optim::AdamOptions{.lr = 0.1, .eps = 0.1, .weight_decay = 0.5});
}

TEST(Optimizer, ClippingScalesGradientsOfAllDtypesTogether) {
  const Parameter a(scalar(0, DType::float16)), b(scalar(0)), unused(scalar(0));
  a.set_grad(scalar(3));
  b.set_grad(scalar(-4));
  EXPECT_EQ(optim::clip_grad_norm({a, b, unused}, 6).item(), 5);
  EXPECT_EQ(b.grad().item(), -4);
  optim::clip_grad_norm({a, b, unused}, 2.5);
  EXPECT_EQ(a.grad().item(), 1.5);
  EXPECT_NEAR(b.grad().item(), -4 * 2.5 / (5 + 1e-6), 1e-15);
  EXPECT_FALSE(unused.grad());
}

TEST(Optimizer, HalfParameterSurvivesAGradientWhoseSquareUnderflows) {
  const Parameter w(scalar(1, DType::float16));
  optim::Adam adam({w}, {.lr = 0.125});
  w.set_grad(scalar(1e-4));
  adam.step();
  EXPECT_TRUE(same_bits(w, scalar(0.875, DType::float16)));
}

double train_on_xor(const Net& net, optim::Optimizer& optimizer, int steps) {
  const Tensor x = make({0, 0, 0, 1, 1, 0, 1, 1}, {4, 2}),
               y = make({0, 1, 1, 0}, {4}, DType::int64);
  for (int step = 0; step < steps; ++step) {
    optimizer.zero_grad();
    cross_entropy(net(x), y).backward();
    optimizer.step();
  }
  return cross_entropy(net(x), y).item();
}

TEST(Optimizer, LearnsXorAndResumesToTheSameBits) {
  const Net net(0), resumed(1);
  optim::Adam adam(net.parameters(), {.lr = 0.1}), fresh(resumed.parameters());
  train_on_xor(net, adam, 30);
  resumed.load_state_dict(net.state_dict());
  fresh.load_state_dict(adam.state_dict());
  const double loss = train_on_xor(net, adam, 30);
  EXPECT_LT(loss, 0.01);
  EXPECT_EQ(train_on_xor(resumed, fresh, 30), loss);
}

TEST(Optimizer, MisuseIsNamed) {
  const Parameter w(scalar(1));
  EXPECT_ERROR(ValueError, "Adam: needs at least one parameter", optim::Adam({}));
  EXPECT_ERROR(ValueError, "twice", optim::Adam({w, w}));
  EXPECT_ERROR(ValueError, "SGD: lr", optim::SGD({w}, {.lr = nan}));
  EXPECT_ERROR(ValueError, "Adam: beta2", optim::Adam({w}, {.beta2 = 1}));
  EXPECT_ERROR(ValueError, "'0.exp_avg', '0.exp_avg_sq' are missing",
               optim::Adam({w}).load_state_dict(optim::SGD({w}, {.lr = 1}).state_dict()));
}

}  // namespace
}  // namespace pullback::test
