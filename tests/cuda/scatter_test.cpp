// The precision and repeatability of the fixed-point scatter
// (backends/cuda/common/fixed_point.cuh).
#include <limits>

#include "tests/cpp/support.h"

namespace pullback::test {
namespace {

/// The sum of each list, as the gradient of ops that scatter in global memory, in a patch and in a
/// row of shared memory.
std::vector<Tensor> scattered(const std::vector<Numbers>& lists, DType dtype) {
  Numbers terms, destinations;
  for (const Numbers& list : lists) {
    terms.insert(terms.end(), list.begin(), list.end());
    destinations.insert(destinations.end(), list.size(), static_cast<double>(&list - lists.data()));
  }
  // Terms of 0 make the list long enough for the kernels that sum a row in shared memory.
  terms.resize(std::max<size_t>(terms.size(), 32));
  destinations.resize(terms.size());
  const int64_t size = std::ssize(lists), count = std::ssize(terms);
  const Tensor g = make(terms, {count}, dtype), ids = make(destinations, {count}, DType::int64);
  const auto pull = [&](const Function& f, const Shape& shape) {
    const Vjp recorded = vjp(f, {zeros(shape, dtype, "cuda")});
    const Tensor sums = recorded.pull(reshape(g, recorded.value.shape()))[0];
    return slice(reshape(sums, {-1}), 0, 0, size);
  };
  const Tensor warp = reshape(astype(stack({ids, ids * 0}, 1), dtype), {1, count, 2});
  const Tensor neighbors = reshape(ids, {1, 1, count});
  return {pull([&](const Tensor& x) { return take(x, ids); }, {1 << 14}),
          pull([&](const Tensor& x) { return resampler(x, warp); }, {1, 1, size, 1}),
          pull([&](const Tensor& x) { return flex_pooling(x, neighbors).output; }, {1, 1, count})};
}

template <class T>
class Scatter : public ::testing::Test {
 protected:
  static void expect_sums(const std::vector<Numbers>& lists, const Numbers& sums, double rtol = 0) {
    for (const Tensor& result : scattered(lists, dtype_of<T>)) {
      EXPECT_TRUE(near(result, sums, 0, rtol));
    }
  }
};
using Floats = ::testing::Types<float, double>;
TYPED_TEST_SUITE(Scatter, Floats);

TYPED_TEST(Scatter, EachDestinationKeepsItsOwnPrecision) {
  using Limits = std::numeric_limits<TypeParam>;
  const double max = Limits::max(), tiny = Limits::denorm_min(), epsilon = Limits::epsilon();
  this->expect_sums({{max / 2, max / 2},
                     {tiny, 2 * tiny},
                     {Limits::min(), -tiny},
                     {1, epsilon},
                     {-(2 - epsilon)},
                     {0x1p100, -0x1p100},
                     {0x1p-100, 0x1p-120},
                     {}},
                    {max, 3 * tiny, Limits::min() - tiny, 1 + epsilon, -(2 - epsilon), 0,
                     0x1p-100 + 0x1p-120, 0});
}

TYPED_TEST(Scatter, SmallTermsSurviveBesideALargeOne) {
  // Added one by one to 1, in the dtype, each of these would be lost.
  const double epsilon = std::numeric_limits<TypeParam>::epsilon();
  Numbers terms(4096, epsilon / 4);
  terms.insert(terms.begin(), 1);
  this->expect_sums({terms, {1, epsilon / 1024, -1}}, {1 + 1024 * epsilon, epsilon / 1024});
}

TYPED_TEST(Scatter, MostTermsOfTheLargestSizeDoNotOverflowTheInteger) {
  const double epsilon = std::numeric_limits<TypeParam>::epsilon();
  for (const double sign : {1, -1}) {
    const double term = sign * (2 - epsilon);
    this->expect_sums({Numbers(8191, term)}, {8191 * term}, epsilon);
  }
}

TYPED_TEST(Scatter, InfAndNanStayAtTheirDestinations) {
  const double max = std::numeric_limits<TypeParam>::max();
  this->expect_sums(
      {{1, inf, 2}, {-inf, max, -inf}, {inf, 1, -inf}, {1, nan}, {nan, inf}, {max, max}, {1, 2}},
      {inf, -inf, nan, nan, nan, inf, 3});
}

TYPED_TEST(Scatter, PatchesAndDirectAdditionGiveTheSameBits) {
  const DType dtype = dtype_of<TypeParam>;
  Random random(1);
  const Tensor warp = reshape(pixel_grid({64, 64}, dtype, "cuda") * 1.1, {1, -1, 2});
  const Tensor values = exp(8 * random.normal({1, 4096, 2}, dtype, "cuda"));
  const Tensor order = random.permutation(4096, "cuda");  // which scatters every tile
  EXPECT_TRUE(same_bits(splat(values, warp, {70, 70}),
                        splat(take(values, order, 1), take(warp, order, 1), {70, 70})));
}

TYPED_TEST(Scatter, OrderOfTermsChangesNoBit) {
  const DType dtype = dtype_of<TypeParam>;
  Random random(1);
  const Tensor values =
      random.normal({1, 5000, 3}, dtype, "cuda") * exp(8 * random.normal({5000, 1}, dtype, "cuda"));
  const Tensor warp = random.uniform({1, 5000, 2}, -1, 4, dtype, "cuda");
  const Tensor order = random.permutation(5000, "cuda");
  EXPECT_TRUE(same_bits(splat(values, warp, {4, 4}),
                        splat(take(values, order, 1), take(warp, order, 1), {4, 4})));
}

}  // namespace
}  // namespace pullback::test
