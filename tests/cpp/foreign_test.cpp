// Memory that a C++ program hands to the library.
#include <cstring>

#include "tests/cpp/support.h"

namespace pullback::test {
namespace {

TEST(Foreign, AnyByteButZeroIsTrue) {
  const std::uint8_t bytes[] = {0, 255, 2};
  for (const Array& mask : {Array::from_host(bytes, {3}, DType::boolean),
                            Array::from_strided(bytes, {3}, {1}, DType::boolean),
                            Array::borrow(bytes, {3}, DType::boolean, {}, nullptr)}) {
    const Tensor moved(mask.to(test_device()));
    EXPECT_EQ(sum(moved).item(), 2);
    EXPECT_TRUE(near(take_where(make({1, 2, 3}, {3}), moved), {2, 3}));
  }
}

TEST(Foreign, UnalignedElementsAreCopied) {
  alignas(8) char bytes[17];
  const double values[] = {1.5, -2};
  std::memcpy(bytes + 1, values, sizeof values);
  const Array x = Array::borrow(bytes + 1, {2}, DType::float64, {}, nullptr);
  EXPECT_FALSE(x.is_borrowed());
  EXPECT_TRUE(near(Tensor(x), {1.5, -2}));
}

TEST(Foreign, ImpossibleMemoryIsRefused) {
  const float value = 0;
  EXPECT_ERROR(ValueError, "no memory", Array::from_host(nullptr, {2}, DType::float32));
  EXPECT_ERROR(ValueError, "no memory", Array::borrow(nullptr, {2}, DType::float32, {}, nullptr));
  EXPECT_ERROR(ValueError, "past any",
               Array::from_strided(&value, {3}, {INT64_MAX}, DType::float32));
  EXPECT_ERROR(ValueError, "one stride", Array::from_strided(&value, {1, 1}, {1}, DType::float32));
  EXPECT_EQ(Array::from_host(nullptr, {0}, DType::float32).size(), 0);
}

TEST(Foreign, BorrowedIndicesMayChangeAfterTheyAreChecked) {
  int32_t ids[] = {1, 1};
  const Tensor borrowed(Array::borrow(ids, {1, 1, 2}, DType::int32, {}, nullptr));
  const Parameter x(ones({1, 1, 2}));
  const Tensor y = take_along_axis(x, borrowed) + take(x, reshape(borrowed, {2}), 2) +
                   flex_convolution(x, x.value().detach(), borrowed, ones({1, 1, 1}), ones({1, 1}));
  ids[0] = ids[1] = 1 << 30;
  sum(y).backward();
  EXPECT_TRUE(near(x.grad(), {0, 6}));
}

TEST(Foreign, AChainOfBorrowedArraysIsFreedWithoutRecursion) {
  const int64_t bytes = live_bytes();
  Array x = zeros({9}).array();
  for (int i = 0; i < 200'000; ++i) {
    x = Array::borrow(x.data(), x.shape(), x.dtype(), {}, std::make_shared<Array>(x));
  }
  x = {};
  EXPECT_EQ(live_bytes(), bytes);
}

}  // namespace
}  // namespace pullback::test
