// Names what a photograph shows, with ResNet-18 and its published weights, and draws the pixels
// that the answer depends on.
#include <pullback/pullback.h>
#include <stb/stb_image.h>

#include <CLI/CLI.hpp>
#include <fstream>
#include <numeric>

#include "display.h"

using namespace pullback;

constexpr int64_t classes = 1000, side = 224;

/// A convolution without a bias, whose padding keeps the size at stride 1.
nn::Conv2d convolution(int64_t c_in, int64_t c_out, int64_t size, int64_t stride, Random& random) {
  return {c_in, c_out, size, random, {.stride = stride, .padding = size / 2}, /*with_bias=*/false};
}

/// Two convolutions, added to their input. The members have the names that timm gives them.
struct Block : nn::Module {
  Block(int64_t c_in, int64_t c_out, int64_t stride, Random& random)
      : conv1(convolution(c_in, c_out, 3, stride, random)),
        conv2(convolution(c_out, c_out, 3, 1, random)),
        bn1(c_out),
        bn2(c_out) {
    if (stride == 1) return;  // An empty Sequential gives its input.
    downsample.layers = {convolution(c_in, c_out, 1, stride, random), nn::BatchNorm2d(c_out)};
  }
  Tensor operator()(const Tensor& x) const {
    return relu(bn2(conv2(relu(bn1(conv1(x))))) + downsample(x));
  }
  Members members() const override {
    return {
        {"conv1", conv1}, {"bn1", bn1}, {"conv2", conv2}, {"bn2", bn2}, {"downsample", downsample}};
  }

  nn::Conv2d conv1, conv2;
  nn::BatchNorm2d bn1, bn2;
  nn::Sequential downsample;
};

nn::Sequential stage(int64_t c_in, int64_t c_out, int64_t stride, Random& random) {
  return nn::Sequential{Block(c_in, c_out, stride, random), Block(c_out, c_out, 1, random)};
}

struct ResNet18 : nn::Module {
  explicit ResNet18(Random& random)
      : conv1(convolution(3, 64, 7, 2, random)),
        bn1(64),
        layer1(stage(64, 64, 1, random)),
        layer2(stage(64, 128, 2, random)),
        layer3(stage(128, 256, 2, random)),
        layer4(stage(256, 512, 2, random)),
        fc(512, classes, random) {}
  /// From images [N, 3, H, W] to logits [N, classes].
  Tensor operator()(const Tensor& images) const {
    const Tensor x = max_pool2d(relu(bn1(conv1(images))), 3, {.stride = 2, .padding = 1});
    return fc(mean(layer4(layer3(layer2(layer1(x)))), {2, 3}));
  }
  Members members() const override {
    return {{"conv1", conv1},   {"bn1", bn1},       {"layer1", layer1}, {"layer2", layer2},
            {"layer3", layer3}, {"layer4", layer4}, {"fc", fc}};
  }

  nn::Conv2d conv1;
  nn::BatchNorm2d bn1;
  nn::Sequential layer1, layer2, layer3, layer4;
  nn::Linear fc;
};

/// The middle square of the photograph, as [1, 3, side, side] from 0 to 1.
Tensor read_photograph(const std::string& path) {
  int width = 0, height = 0;
  unsigned char* bytes = stbi_load(path.c_str(), &width, &height, nullptr, 3);
  if (bytes == nullptr)
    throw RuntimeError("cannot read '", path, "': ", stbi_failure_reason(), ".");
  const std::vector<float> values(bytes, bytes + int64_t{height} * width * 3);
  stbi_image_free(bytes);

  Tensor image = permute_dims(tensor(values, {1, height, width, 3}), {0, 3, 1, 2}) / 255;
  const int64_t shorter = std::min(width, height);
  for (const int axis : {2, 3}) {
    const int64_t first = (image.shape()[axis] - shorter) / 2;
    image = slice(image, axis, first, first + shorter);
  }
  // `interpolate` does not antialias, so a large photograph is first averaged over blocks.
  return interpolate(avg_pool2d(image, std::max<int64_t>(shorter / side, 1)), {side, side});
}

/// The weights were trained on images with ImageNet's means and deviations taken out.
Tensor standardized(const Tensor& images) {
  const Tensor means = tensor({0.485F, 0.456F, 0.406F}, {3, 1, 1}, images.device());
  const Tensor deviations = tensor({0.229F, 0.224F, 0.225F}, {3, 1, 1}, images.device());
  return (images - means) / deviations;
}

std::vector<std::string> read_names(const std::string& path) {
  std::ifstream file(path);
  std::vector<std::string> names;
  for (std::string name; std::getline(file, name);) names.push_back(name);
  if (names.size() != classes) {
    throw RuntimeError("'", path, "' must name ", classes, " classes, one on each line.");
  }
  return names;
}

void print_likeliest(const Tensor& logits, const std::vector<std::string>& names) {
  const std::vector<float> chances = softmax(logits).to_vector<float>();
  std::vector<size_t> order(classes);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](size_t a, size_t b) { return chances[a] > chances[b]; });
  std::printf("The five likeliest of %ld classes, where a guess would give each %.1f%%:\n", classes,
              100.0 / classes);
  for (const size_t i : std::span(order).first(5)) {
    std::printf("  %5.2f%%  %s\n", 100.0 * chances[i], names[i].c_str());
  }
}

/// The length of each pixel's gradient, smoothed, as a grey image [1, 3, H, W] from 0 to 1.
Tensor saliency(const Tensor& gradient) {
  const auto blurred = [](const Tensor& x) {
    return avg_pool2d(x, 7, {.stride = 1, .padding = 3});
  };
  const Tensor smooth = blurred(blurred(vector_norm(gradient, 1, /*keepdims=*/true)));
  return broadcast_to(smooth / max(smooth), gradient.shape());
}

int main(int argc, char** argv) try {
  std::string device = "cpu", data, weights, names, picture = "resnet.png";
  CLI::App app("Classifies a photograph with ResNet-18.");
  // `./dev example` passes the files that it fetched, and the user's own may follow.
  app.option_defaults()->always_capture_default()->take_last();
  app.add_option("--device", device, "cpu, cuda or cuda:N");
  app.add_option("--data", data, "The photograph, as PNG or JPEG")->required();
  app.add_option("--weights", weights, "A safetensors file with timm's names")->required();
  app.add_option("--names", names, "A text file with a line for each class")->required();
  app.add_option("--picture", picture, "The PNG to write");
  CLI11_PARSE(app, argc, argv);

  Random random(0);
  const ResNet18 model(random);
  model.load_state_dict(load(weights));
  model.to(device);
  model.eval();
  for (const Parameter& weight : model.parameters()) weight.set_requires_grad(false);

  const Parameter photograph(to(read_photograph(data), device));
  const Tensor logits = model(standardized(photograph));
  print_likeliest(logits, read_names(names));

  max(logits).backward();
  write_picture(squeeze(concat({photograph, saliency(photograph.grad())}, 3), 0), picture);
  std::printf("Wrote %s: the photograph, and the winning class's gradient.\n", picture.c_str());
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
