// The demo's first steps on "cuda", against the same steps on the CPU.
#include <cstdio>
#include <filesystem>
#include <fstream>

#include "tests/cpp/support.h"

namespace pullback::test {
namespace {

namespace fs = std::filesystem;

/// Writes the IDX format of MNIST: big-endian words for the type and the shape, then the bytes.
void write_idx(const fs::path& file, const Tensor& bytes) {
  std::ofstream out(file, std::ios::binary);
  for (const int64_t word : Shape{0x800 + bytes.rank()} + bytes.shape()) {
    for (int shift = 24; shift >= 0; shift -= 8) out.put(static_cast<char>(word >> shift));
  }
  for (const int32_t byte : bytes.to_vector<int32_t>()) out.put(static_cast<char>(byte));
}

/// A small data set, which keeps the demo quick. Each class is one smooth picture plus noise.
void write_data_set(const fs::path& folder, const std::string& split, int64_t count) {
  Random random(0);
  const Tensor classes = interpolate(random.uniform({10, 1, 4, 4}), {28, 28});
  const Tensor labels = random.integers({count}, 0, 10);
  const Tensor images = 230 * squeeze(take(classes, labels, 0), 1);
  write_idx(folder / (split + "-images-idx3-ubyte"),
            images + random.uniform(images.shape(), 0, 25));
  write_idx(folder / (split + "-labels-idx1-ubyte"), labels);
}

Numbers losses(const fs::path& folder, const char* device) {
  const std::string command = text("'" DEMO "' --steps 4 --device ", device, " --data '",
                                   folder.string(), "' --picture '", folder.string(), "/out.png'");
  FILE* output = popen(command.c_str(), "r");
  Numbers found;
  for (char line[256]; std::fgets(line, sizeof line, output) != nullptr;) {
    double loss = 0, baseline = 0;
    if (std::sscanf(line, "%*[^,], loss %lf, baseline %lf", &loss, &baseline) < 2) continue;
    found.insert(found.end(), {loss, baseline});
  }
  EXPECT_EQ(pclose(output), 0) << command;
  return found;
}

TEST(Demo, LossesMatchTheCpus) {
  std::string folder = fs::temp_directory_path() / "pullback-demo-XXXXXX";
  ASSERT_NE(mkdtemp(folder.data()), nullptr);
  write_data_set(folder, "train", 200);
  write_data_set(folder, "t10k", 12);
  const Numbers on_cpu = losses(folder, "cpu"), on_gpu = losses(folder, "cuda");
  fs::remove_all(folder);

  ASSERT_EQ(on_cpu.size(), 8);
  // Losses are printed to four places, so two that agree may differ by 1 in the last.
  EXPECT_TRUE(near(tensor(on_gpu, {std::ssize(on_gpu)}), on_cpu, 1.5e-4));
}

}  // namespace
}  // namespace pullback::test
