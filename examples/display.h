// A progress bar and pictures.
#pragma once

#include <pullback/pullback.h>
#include <stb/stb_image_write.h>
#include <unistd.h>

#include <cstdio>

/// Redraws one line on a terminal, and prints ten lines in all to anything else.
inline void show_progress(int64_t step, int64_t steps, const pullback::Tensor& loss,
                          const pullback::Tensor& baseline_loss) {
  const bool redraws = isatty(STDOUT_FILENO) != 0 && step < steps;
  if (!redraws && step * 10 / steps == (step - 1) * 10 / steps) return;
  std::printf("[%-30s] step %ld of %ld, loss %.4f, baseline %.4f%c",
              std::string(30 * step / steps, '#').c_str(), step, steps, loss.item(),
              baseline_loss.item(), redraws ? '\r' : '\n');
  std::fflush(stdout);
}

/// Writes an image [C, H, W], from 0 to 1, as a PNG. It has one channel or three.
inline void write_picture(const pullback::Tensor& image, const std::string& path) {
  using namespace pullback;
  const std::vector<float> levels =
      round(255 * permute_dims(clip(image, 0, 1), {1, 2, 0})).to_vector<float>();
  const std::vector<unsigned char> bytes(levels.begin(), levels.end());
  const auto length = [&](int axis) { return static_cast<int>(image.shape()[axis]); };
  if (stbi_write_png(path.c_str(), length(2), length(1), length(0), bytes.data(), 0) == 0) {
    throw RuntimeError("cannot write '", path, "'. Choose another place with --picture.");
  }
}

/// Writes grey images [rows, columns, H, W], from 0 to 1, as one PNG at twice their size.
inline void write_sheet(const pullback::Tensor& images, const std::string& path) {
  using namespace pullback;
  const Tensor doubled = interpolate(images, {2 * images.shape()[2], 2 * images.shape()[3]});
  const Tensor framed = pad(doubled, {{0, 0}, {0, 0}, {1, 1}, {1, 1}}, 1);
  const int64_t width = framed.shape()[1] * framed.shape()[3];
  write_picture(reshape(permute_dims(framed, {0, 2, 1, 3}), {1, -1, width}), path);
}
