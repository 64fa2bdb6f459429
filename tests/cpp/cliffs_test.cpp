// Calls that could do far more work than they need, judged by the bytes that their ops write.
// `./dev bench cliffs` times them.
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "core/cores.h"
#include "tests/cpp/support.h"

namespace pullback::test {
namespace {

/// The bytes of the results of all ops, forward and backward. A reshape counts too.
int64_t bytes_written(const std::function<void()>& work) {
  struct Counter : Observer {
    void computed(std::string_view, Tensors, const Tensor& y) override {
      bytes += y.array().bytes();
    }
    bool wants_gradients() const override { return false; }
    int64_t bytes = 0;
  } counter;
  work();
  return counter.bytes;
}

Tensor normal(const Shape& shape, DType dtype = DType::float32) {
  return Random(shape.elements()).normal(shape, dtype, test_device());
}

using Reader = std::function<Tensor(const Tensor& x, int64_t i)>;
Tensor index(int64_t i, const Shape& shape) { return full(shape, i, {}, test_device()); }
const Reader row_readers[] = {[](const Tensor& x, int64_t i) { return slice(x, 0, i, i + 1); },
                              [](const Tensor& x, int64_t i) { return take(x, index(i, {1}), 0); },
                              [](const Tensor& x, int64_t i) {
                                return take_along_axis(x, index(i, {1, 8}), 0);
                              },
                              [](const Tensor& x, int64_t i) { return row_readers[i % 3](x, i); }};

Tensor sum_of_squared_rows(const Tensor& x, const Reader& read) {
  std::vector<Tensor> rows;
  for (int64_t i = 0; i < x.shape()[0]; ++i) rows.push_back(read(x, i));
  return sum(pow(concat(rows), 2));
}

TEST(Cliffs, ALoopOverRowsIsLinearAtEveryOrder) {
  const Tensor x = normal({200, 8});
  for (const Reader& read : row_readers) {
    const Function f = [&](const Tensor& at) { return sum_of_squared_rows(at, read); };
    const Function slope_sum = [&](const Tensor& at) { return sum(grad(f)(at)); };
    EXPECT_LT(bytes_written([&] { EXPECT_TRUE(near(grad(f)(x), 2 * x)); }), 50 * x.array().bytes());
    EXPECT_LT(bytes_written([&] { EXPECT_TRUE(near(grad(slope_sum)(x), 0 * x + 2)); }),
              80 * x.array().bytes());
  }
}

TEST(Cliffs, SmallSelectionsThatOverlapAddUpToThirdOrder) {
  const auto f = [](const Tensor& x) {
    const Tensor ids = make({3, -1, 3}, {3}, DType::int32);
    return sin(slice(x, 0, 2, 5)) * slice(x, 0, 5, 2, -1) * take(x, ids) * take(x, ids + 1) +
           sum(x * x);
  };
  EXPECT_TRUE(gradcheck(f, {normal({30}, DType::float64)}, {.order = 3}));
}

TEST(Cliffs, ABroadcastMatrixGetsOneGradient) {
  const std::pair<Shape, Shape> shapes[] = {{{60, 70}, {50, 70, 2}},
                                            {{50, 2, 60}, {1, 60, 70}},
                                            {{3, 1, 60, 70}, {40, 70, 1}},
                                            {{1, 40, 1, 60}, {3, 1, 60, 70}}};
  for (const auto& [left, right] : shapes) {
    const Parameter a(normal(left, DType::float64)), b(normal(right, DType::float64));
    Tensor y;
    const int64_t bytes = bytes_written([&] { (y = matmul(a, b)).backward(normal(y.shape())); });
    EXPECT_LT(bytes,
              10 * item_size(DType::float64) * (left.elements() + right.elements() + y.size()))
        << to_text(left);

    const Tensor terms = expand_dims(a, -1) * expand_dims(b, -3), plain = sum(terms, -2);
    const Gradients expected = gradients(plain, {a, b}, normal(y.shape()));
    EXPECT_TRUE(near(y, plain, 1e-11));
    EXPECT_TRUE(near(a.grad(), expected[0], 1e-11));
    EXPECT_TRUE(near(b.grad(), expected[1], 1e-11));
  }
}

TEST(Cliffs, TakeAlongAxisDoesNotCopyWhatItBroadcasts) {
  const Parameter x(normal({1, 1000}));
  const int64_t bytes = bytes_written([&] {
    sum(take_along_axis(x, index(-1, {500, 1}))).backward();
  });
  EXPECT_LT(bytes, 100 * 1000);
  EXPECT_EQ(slice(x.grad(), 1, -1).item(), 500);
}

TEST(Cliffs, TheDefaultThreadCountReadsTheCpuQuota) {
  namespace fs = std::filesystem;
  const fs::path root = fs::path(::testing::TempDir()) / text("pullback-quota-", getpid());
  const auto quota = [&](const std::map<std::string, std::string>& files) {
    for (const auto& [name, contents] : files) {
      fs::create_directories((root / name).parent_path());
      std::ofstream(root / name) << contents << '\n';
    }
    const std::optional<int> cores = cpu_quota(root);
    fs::remove_all(root);
    return cores.value_or(-1);
  };
  const std::string self = "proc/self/cgroup", top = "sys/fs/cgroup/";
  EXPECT_EQ(quota({}), -1);
  EXPECT_EQ(quota({{self, "0::/"}, {top + "cpu.max", "max 100000"}}), -1);
  EXPECT_EQ(quota({{self, "0::/"}, {top + "cpu.max", "150000 100000"}}), 2);
  EXPECT_EQ(quota({{self, "0::/pod/task"},
                   {top + "pod/cpu.max", "300000 100000"},
                   {top + "pod/task/cpu.max", "800000 100000"}}),
            3);
  EXPECT_EQ(quota({{self, "5:cpuset:/a\n4:cpu,cpuacct:/docker/unseen"},
                   {top + "cpu/cpu.cfs_quota_us", "20000"},
                   {top + "cpu/cpu.cfs_period_us", "100000"}}),
            1);
  EXPECT_EQ(quota({{self, "4:cpu:/"}, {top + "cpu/cpu.cfs_quota_us", "-1"}}), -1);
}

}  // namespace
}  // namespace pullback::test
