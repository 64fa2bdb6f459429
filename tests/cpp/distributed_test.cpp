// Two threads stand in for two processes, so these need no MPI.
#include <barrier>
#include <thread>

#include "tests/cpp/support.h"

namespace pullback::test {
namespace {

using distributed::Group;

template <class T>
void add_both_ways(void* const (&buffers)[2], int count) {
  T *a = static_cast<T*>(buffers[0]), *b = static_cast<T*>(buffers[1]);
  for (int i = 0; i < count; ++i) a[i] = b[i] = a[i] + b[i];
}

/// Runs `body` as ranks 0 and 1, and gives the number of messages.
int on_two_ranks(const std::function<void(const Group&)>& body) {
  std::barrier both(2);
  void* buffers[2] = {};
  int counts[2] = {}, messages = 0;
  const auto run = [&](int rank) {
    body({rank, 2, [&](void* data, int count, DType dtype) {
            buffers[rank] = data;
            counts[rank] = count;
            both.arrive_and_wait();
            if (rank == 0) {
              ++messages;
              EXPECT_EQ(counts[0], counts[1]);
              if (dtype == DType::int64) add_both_ways<uint64_t>(buffers, count);
              if (dtype == DType::float32) add_both_ways<float>(buffers, count);
              if (dtype == DType::float64) add_both_ways<double>(buffers, count);
            }
            both.arrive_and_wait();
          }});
  };
  std::thread other(run, 1);
  run(0);
  other.join();
  return messages;
}

TEST(Distributed, BroadcastKeepsEveryBit) {
  on_two_ranks([](const Group& group) {
    const Numbers first{-0.0, nan, 0.1}, second{4, 5, 6};
    std::vector<Parameter> parameters{Parameter(make({}, {0}))};
    for (const DType dtype : float_dtypes) {
      parameters.emplace_back(make(group.rank == 0 ? first : second, {3}, dtype));
    }
    broadcast_parameters(parameters, group);
    for (int i = 0; i < 4; ++i) {
      EXPECT_TRUE(same_bits(parameters[i + 1], make(first, {3}, float_dtypes[i])));
    }
  });
}

TEST(Distributed, GradientsTravelInOneBufferPerDtype) {
  const int messages = on_two_ranks([](const Group& group) {
    const double large = 49152;  // twice this overflows float16
    std::vector<Parameter> parameters;
    for (const DType dtype : float_dtypes) {
      parameters.emplace_back(make({0, 0}, {2, 1}, dtype));
      parameters.back().set_grad(make({1.0 + group.rank, large}, {2, 1}, dtype));
    }
    average_gradients(parameters, group);
    for (int i = 0; i < 4; ++i) {
      EXPECT_TRUE(same_bits(parameters[i].grad(), make({1.5, large}, {2, 1}, float_dtypes[i])));
    }
  });
  EXPECT_EQ(messages, 3);  // the agreement, float32 and float64
}

TEST(Distributed, AMissingGradientCountsAsZeros) {
  on_two_ranks([](const Group& group) {
    const Parameter a(scalar(0)), b(scalar(0)), unused(scalar(0));
    const Tensor kept = scalar(6 + 2 * group.rank);
    (group.rank == 0 ? a : b).set_grad(kept);
    average_gradients({a, unused, b}, group);
    EXPECT_EQ(a.grad().item(), 3);
    EXPECT_EQ(b.grad().item(), 4);
    EXPECT_FALSE(unused.grad());
    EXPECT_EQ(kept.item(), 6 + 2 * group.rank);
  });
}

TEST(Distributed, BuffersAndFrozenParametersAreBroadcastButNotAveraged) {
  on_two_ranks([](const Group& group) {
    const Parameter count = Parameter::buffer(scalar(7 + group.rank, DType::int64));
    const Parameter frozen(scalar(1 + group.rank));
    frozen.set_grad(scalar(group.rank));
    frozen.set_requires_grad(false);
    broadcast_parameters({count, frozen}, group);
    average_gradients({count, frozen}, group);
    EXPECT_EQ(count.value().item(), 7);
    EXPECT_EQ(frozen.value().item(), 1);
    EXPECT_EQ(frozen.grad().item(), group.rank);

    frozen.set_requires_grad(group.rank == 0);
    EXPECT_ERROR(ValueError, "freeze the same", average_gradients({frozen}, group));
  });
}

TEST(Distributed, RanksThatDisagreeAllGetAnError) {
  on_two_ranks([](const Group& group) {
    const bool first = group.rank == 0;
    const Parameter w(make({1, 2}, {2, 1}));
    const Parameter turned(reshape(w, {1, 2})), wide(astype(w, DType::float64));
    for (const std::vector<Parameter>& other : {std::vector{turned}, {wide}, {w, turned}, {}}) {
      const std::vector<Parameter> own = first ? std::vector{w} : other;
      EXPECT_ERROR(ValueError, "the same model", average_gradients(own, group));
      EXPECT_ERROR(ValueError, "the same model", broadcast_parameters(own, group));
    }
    EXPECT_ERROR(RuntimeError, "the same calls",
                 first ? average_gradients({w}, group) : broadcast_parameters({w}, group));
    if (first) {
      EXPECT_ERROR(RuntimeError, "rank 1 has ended", average_gradients({w}, group));
    } else {
      EXPECT_FALSE(leave(group));
    }
    EXPECT_TRUE(leave(group));
  });
}

}  // namespace
}  // namespace pullback::test
