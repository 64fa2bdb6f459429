// Trains a spatial transformer on distorted Fashion-MNIST, beside the same classifier without one.
// Under mpirun, the ranks share each batch.
#include <pullback/pullback.h>

#include <CLI/CLI.hpp>
#include <numbers>

#include "display.h"
#include "gradient_table.h"
#include "mnist.h"

using namespace pullback;

constexpr int64_t canvas = 40, batch = 64;

Tensor pooled(const Tensor& x) { return relu(max_pool2d(x, 2)); }
Tensor flattened(const Tensor& x) { return reshape(x, {x.shape()[0], -1}); }
Tensor warped(const Tensor& images, const Tensor& theta) {
  const int64_t n = images.shape()[0];
  return grid_sample(images, affine_grid(reshape(theta, {n, 2, 3}), Shape{n, 1, canvas, canvas}));
}

/// Puts each image on the canvas, turned up to 45 degrees, scaled 0.7 to 1.2, and shifted.
Tensor distorted(const Tensor& images, Random& random) {
  const auto draw = [&](double low, double high) {
    return random.uniform({images.shape()[0]}, low, high, DType::float32, images.device());
  };
  const Tensor angle = draw(-1, 1) * std::numbers::pi / 4, zoom = canvas / (28 * draw(0.7, 1.2));
  const Tensor x = draw(-6, 6) * 2 / canvas, y = draw(-6, 6) * 2 / canvas;
  const Tensor c = zoom * cos(angle), s = zoom * sin(angle);
  return warped(images, stack({c, -s, s * y - c * x, s, c, -s * x - c * y}, 1));
}

struct Classifier : nn::Module {
  explicit Classifier(Random random)
      : conv1(1, 8, 5, random, {.stride = 2, .padding = 2}),
        conv2(8, 16, 3, random, {.padding = 1}),
        hidden(400, 64, random),  // 16 maps of 5x5
        head(64, 10, random) {}

  Tensor operator()(const Tensor& images) const {
    const Tensor edges = local_response_norm(pooled(conv1(images)), 5, {.alpha = 1});
    return head(relu(hidden(flattened(pooled(conv2(edges))))));
  }
  Members members() const override {
    return {{"conv1", conv1}, {"conv2", conv2}, {"hidden", hidden}, {"head", head}};
  }

  nn::Conv2d conv1, conv2;
  nn::Linear hidden, head;
};

/// Looks at an image at half size, and chooses the affine map through which to resample it.
struct Transformer : nn::Module {
  explicit Transformer(Random random)
      : conv1(1, 8, 5, random),
        conv2(8, 16, 3, random),
        hidden(144, 32, random),  // 16 maps of 3x3
        head(32, 6, random) {
    head.weight.assign(zeros({6, 32}));
    head.bias.assign(reshape(eye(2, 3), {6}));  // start at the identity
  }

  Tensor operator()(const Tensor& images) const {
    const Tensor features = pooled(conv2(pooled(conv1(avg_pool2d(images, 2)))));
    return warped(images, head(relu(hidden(flattened(features)))));
  }
  Members members() const override {
    return {{"conv1", conv1}, {"conv2", conv2}, {"hidden", hidden}, {"head", head}};
  }

  nn::Conv2d conv1, conv2;
  nn::Linear hidden, head;
};

/// The two classifiers start alike and see the same batches.
struct Models : nn::Module {
  explicit Models(int64_t seed)
      : transformer(Random(seed + 1)), classifier(Random(seed + 2)), baseline(Random(seed + 2)) {}
  Members members() const override {
    return {{"transformer", transformer}, {"classifier", classifier}, {"baseline", baseline}};
  }

  Transformer transformer;
  Classifier classifier, baseline;
};

struct Options {
  std::string device = "cpu", data = "/usr/share/datasets/fashion-mnist", checkpoint;
  std::string picture = "spatial_transformer.png";
  int64_t steps = 2500, save_every = 100, seed = 0;
};

void train(const Models& models, const Dataset& data, const Options& options,
           const distributed::Group& group) {
  const std::vector<Parameter> parameters = models.parameters();
  optim::Adam adam(parameters);
  Random random(options.seed);
  int64_t step = 0;
  if (std::filesystem::exists(options.checkpoint)) {
    const Call call("--checkpoint");  // errors begin with this
    const StateDict saved = load(options.checkpoint);
    const StateDict run = state_part(saved, "run");
    check_state({{"random", random.state()}, {"step", full({}, step)}}, run);
    models.load_state_dict(state_part(saved, "models"));
    adam.load_state_dict(state_part(saved, "adam"));
    random.set_state(run.at("random"));
    step = run.at("step").to_vector<int64_t>()[0];
    if (group.rank == 0) std::printf("Resuming after step %ld.\n", step);
  }
  distributed::broadcast_parameters(parameters, group);

  const auto share = [&](const Tensor& x) { return slice(x, 0, group.rank, {}, group.size); };
  while (step < options.steps) {
    const Tensor chosen =
        random.integers({batch}, 0, data.labels.size(), DType::int64, options.device);
    const Tensor images = share(distorted(take(data.images, chosen, 0), random));
    const Tensor labels = share(take(data.labels, chosen));
    const Tensor loss = cross_entropy(models.classifier(models.transformer(images)), labels);
    const Tensor baseline_loss = cross_entropy(models.baseline(images), labels);

    adam.zero_grad();
    // Weighted, so that the ranks' mean is the batch's even if their shares are unequal.
    ((loss + baseline_loss) * (labels.size() * group.size) / batch).backward();
    distributed::average_gradients(parameters, group);
    adam.lr = 3e-3 * (1 - static_cast<double>(step++) / options.steps);
    adam.step();

    if (group.rank != 0) continue;
    show_progress(step, options.steps, loss, baseline_loss);
    if (!options.checkpoint.empty() && (step % options.save_every == 0 || step == options.steps)) {
      save(join_states({{"models", models.state_dict()},
                        {"adam", adam.state_dict()},
                        {"run", {{"random", random.state()}, {"step", full({}, step)}}}}),
           options.checkpoint);
    }
  }
}

void report(const Models& models, const Dataset& test, const std::string& picture) {
  const NoGrad no_grad;
  Random random(1234);
  const Tensor images = distorted(test.images, random), seen = models.transformer(images);
  const auto accuracy = [&](const Tensor& logits) {
    return 100 * mean(argmax(logits, 1) == test.labels).item();
  };
  std::printf("\nTest accuracy: %.1f%% with the transformer, %.1f%% for the classifier alone.\n",
              accuracy(models.classifier(seen)), accuracy(models.baseline(images)));

  write_sheet(permute_dims(slice(concat({images, seen}, 1), 0, 0, 12), {1, 0, 2, 3}), picture);
  std::printf("Wrote %s: inputs above, what the transformer made of them below.\n",
              picture.c_str());
}

int main(int argc, char** argv) try {
  Options options;
  CLI::App app("Checks the geometric ops' gradients, then trains a spatial transformer.");
  app.option_defaults()->always_capture_default();
  app.add_option("--device", options.device, "cpu, cuda or cuda:N");
  app.add_option("--data", options.data, "A folder with four IDX files, named as MNIST's are");
  app.add_option("--steps", options.steps, "Batches to train on")->check(CLI::Range(0, INT_MAX));
  app.add_option("--seed", options.seed, "For the weights and the batches");
  app.add_option("--checkpoint", options.checkpoint, "A file to resume from, and to save to");
  app.add_option("--save-every", options.save_every, "Steps")->check(CLI::Range(1, INT_MAX));
  app.add_option("--picture", options.picture, "The PNG to write");
  CLI11_PARSE(app, argc, argv);
#ifdef WITH_MPI
  const distributed::Group& group = distributed::world();
#else
  const distributed::Group group;
#endif

  if (group.rank == 0 && !print_gradient_table(options.device)) return 1;
  const Dataset test = read_mnist(options.data, "t10k", options.device);
  const Models models(options.seed);
  models.to(options.device);
  train(models, read_mnist(options.data, "train", options.device), options, group);
  if (group.rank == 0) report(models, test, options.picture);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
