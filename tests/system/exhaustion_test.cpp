// The system refuses the n-th request for memory or a thread, for every n.
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>

#include "tests/cpp/support.h"
#include "tests/system/refusals.h"

namespace pullback::test {
namespace {

namespace fs = std::filesystem;

/// Runs `attempt` under a refusal, and tells whether it got through.
bool survives(int64_t n, bool and_later, const std::function<void()>& attempt) {
  empty_cache();
  try {
    const Refusal refusal(n, and_later);
    attempt();
    return true;
  } catch (const MemoryError&) {
  } catch (const std::bad_alloc&) {
  }
  return false;
}

/// Calls `trial(n, and_later)` for each n until the trial makes no more than n requests.
void for_every_request(int64_t at_least, const std::function<void(int64_t, bool)>& trial) {
  for (const bool and_later : {false, true}) {
    int64_t n = 0;
    do {
      SCOPED_TRACE(text("request ", n, and_later ? " and all after it" : ""));
      const int64_t bytes = live_bytes();
      trial(n++, and_later);
      ASSERT_EQ(live_bytes(), bytes);
    } while (Refusal::happened() && !::testing::Test::HasFailure());
    EXPECT_GT(n, at_least);
  }
}

struct Trainer : nn::Module {
  Members members() const override { return {{"flow", flow}, {"head", head}}; }

  Tensor loss() const {
    const Tensor shift = permute_dims(tanh(flow(images)), {0, 2, 3, 1});
    const Tensor warped = resampler(images, shift + pixel_grid({24, 24}),
                                    {.data_format = DataFormat::channels_first});
    const Tensor cost = spatial_correlation_sample(lrn(warped), images, {.patch_size = 3});
    const Tensor small = interpolate(max_pool2d(reshape(cost, {2, 9, 24, 24}), 2), {2, 2});
    const Tensor scores = head(normalize(reshape(small, {2, 36})));
    const Tensor corners = slice(cost, -1, 0, 1) * slice(cost, -1, 1, 2);
    return cross_entropy(scores, tensor<int64_t>({1, 2}, {2})) + mean(corners);
  }

  Random random{0};
  Tensor images = random.normal({2, 32, 24, 24});
  nn::Conv2d flow{32, 2, 3, random, {.padding = 1}};
  nn::Linear head{36, 3, random};
  optim::Adam adam{parameters()};
};

void expect_same(const StateDict& actual, const StateDict& expected) {
  ASSERT_EQ(actual.size(), expected.size());
  for (const auto& [name, value] : expected) EXPECT_TRUE(same_bits(actual.at(name), value)) << name;
}

TEST(Exhaustion, ATrainingStepFailsCleanlyAndCanBeFinished) {
  Trainer undisturbed;
  undisturbed.loss().backward();
  undisturbed.adam.step();

  for_every_request(500, [&](int64_t n, bool and_later) {
    const Threads none_yet(1), threads(3);  // so that the pool starts during the step
    Trainer trainer;
    bool has_gradients = false;
    const auto step = [&] {
      if (!has_gradients) trainer.loss().backward();
      has_gradients = true;
      trainer.adam.step();
    };
    if (!survives(n, and_later, step)) step();
    expect_same(trainer.state_dict(), undisturbed.state_dict());
    expect_same(trainer.adam.state_dict(), undisturbed.adam.state_dict());
  });
}

TEST(Exhaustion, BackwardAddsToEveryGradOrToNone) {
  for_every_request(10, [](int64_t n, bool and_later) {
    const Parameter a(ones({9})), b(ones({9}));
    sum(a * b).backward();
    const double expected = survives(n, and_later, [&] { sum(a * b).backward(); }) ? 2 : 1;
    EXPECT_EQ(mean(a.grad()).item(), expected);
    EXPECT_EQ(mean(b.grad()).item(), expected);
  });
}

TEST(Exhaustion, FreeingAllocatesNothingThatItNeeds) {
  const Parameter w(ones({100}));
  const int64_t bytes = live_bytes();
  Tensor h = w;
  for (int i = 0; i < 10'000; ++i) h = tanh(h) + w;
  EXPECT_TRUE(survives(0, true, [&] { h = none; }));
  EXPECT_EQ(live_bytes(), bytes);
}

TEST(Exhaustion, KernelsRunOnTheThreadsThatStart) {
  const Tensor x = Random(0).normal({200'000}), expected = exp(x);
  int fewest = 9;
  for_every_request(8, [&](int64_t n, bool and_later) {
    const Threads none_yet(1), threads(9);
    Tensor y;
    if (!survives(n, and_later, [&] { y = exp(x); })) y = exp(x);
    EXPECT_TRUE(same_bits(y, expected));
    fewest = std::min(fewest, get_num_threads());
  });
  EXPECT_EQ(fewest, 1);
}

class Saving : public ::testing::Test {
 protected:
  void SetUp() override { fs::create_directory(folder); }
  void TearDown() override { fs::remove_all(folder); }

  const fs::path folder = fs::path(::testing::TempDir()) / text("pullback-saving-", getpid());
  const std::string path = folder / "model.safetensors";
  const StateDict before{{"w", ones({3})}};
  const StateDict after{{"a rather long name", zeros({9, 2})}, {"mask", eye(5) > 0}};
};

TEST_F(Saving, WithoutMemoryLeavesOneWholeFile) {
  for_every_request(20, [&](int64_t n, bool and_later) {
    save(before, path);
    const bool saved = survives(n, and_later, [&] { save(after, path); });
    expect_same(load(path), saved || load(path).size() == after.size() ? after : before);
    EXPECT_EQ(std::distance(fs::directory_iterator(folder), {}), 1);
  });
}

TEST_F(Saving, LoadingWithoutMemoryIsAnError) {
  save(after, path);
  for_every_request(10, [&](int64_t n, bool and_later) {
    StateDict loaded;
    if (survives(n, and_later, [&] { loaded = load(path); })) expect_same(loaded, after);
  });
}

TEST_F(Saving, SyncsTheDataBeforeTheRenameAndTheFolderAfter) {
  using Synced = std::tuple<ino_t, off_t, bool>;  // and whether the file had its name by then
  std::vector<Synced> synced;
  struct stat status {};
  on_fsync = [&](int descriptor) {
    fstat(descriptor, &status);
    synced.emplace_back(status.st_ino, status.st_size, fs::exists(path));
  };
  save(after, path);
  on_fsync = nullptr;
  const auto now = [&](const fs::path& name, bool named) {
    stat(name.c_str(), &status);
    return Synced(status.st_ino, status.st_size, named);
  };
  EXPECT_EQ(synced, (std::vector{now(path, false), now(folder, true)}));
}

}  // namespace
}  // namespace pullback::test
