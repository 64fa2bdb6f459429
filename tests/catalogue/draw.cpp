#include "tests/catalogue/draw.h"

namespace pullback::test {

// The standard distributions would draw other samples with another standard library.
std::uint64_t Draw::bits() {
  state_ = state_ * 6364136223846793005U + 1442695040888963407U;
  const std::uint64_t mixed = (state_ ^ (state_ >> 32)) * 0xd6e8feb86659fd93U;
  return mixed ^ (mixed >> 32);
}

int64_t Draw::integer(int64_t low, int64_t high) {
  return high <= low ? low : low + static_cast<int64_t>(bits() % (high - low + 1));
}

double Draw::number(double low, double high) {
  return low + (high - low) * static_cast<double>(bits() >> 11) * 0x1p-53;
}

size_t Draw::next_choice(size_t count) {
  const size_t choice = variant_ / combinations_ % count;
  combinations_ *= count;
  description_ += text(" choice ", choice, ";");
  return choice;
}

int64_t Draw::option(const char* name, int64_t value) {
  if (corrupt_integer) value = corrupt_integer(value);
  description_ += text(" ", name, " ", value, ";");
  return value;
}

double Draw::option(const char* name, double value) {
  if (corrupt_number) value = corrupt_number(value);
  description_ += text(" ", name, " ", value, ";");
  return value;
}

Pair Draw::option(const char* name, Pair value) {
  const Shape both = option(name, Shape{value.h, value.w});
  return {both[0], both[1]};
}

Shape Draw::option(const char* name, const Shape& value) {
  Shape given;
  for (const int64_t length : value)
    given.push_back(corrupt_integer ? corrupt_integer(length) : length);
  description_ += text(" ", name, " ", given, ";");
  return given;
}

int64_t Draw::axis(int position, int rank) {
  return option("axis", int64_t{coin() ? position : position - rank});
}

Shape Draw::shape(const Shape& most, int64_t cost) {
  Shape shape;
  if (!given_shapes.empty()) {
    shape = given_shapes.front();
    given_shapes.pop_front();
    return shape;
  }
  for (const int64_t limit : most) {
    const int64_t top = by_size(std::min<int64_t>(limit, 4), limit);
    // Besides any length: a few, a whole number of vectors, and one more or less than that.
    const int64_t few = integer(1, 4), vectors = 8 * integer(1, top / 8) + any({0, 0, 0, -1, 1});
    const int64_t length = any({integer(1, top), integer(top / 2 + 1, top), few, vectors});
    shape.push_back(size_ == Size::small || length > top ? integer(1, top) : length);
  }
  const int64_t budget = by_size(24, std::clamp<int64_t>(3'000'000 / cost, 1, 70'000));
  // Now and then one axis is far longer, at the expense of the others.
  const bool stretch = size_ == Size::large && shape.rank() > 1 && integer(0, 2) == 0;
  const int longest = stretch ? integer(0, shape.rank() - 1) : -1;
  if (stretch) shape[longest] = std::min(integer(most[longest], 6 * most[longest]), budget);
  while (shape.elements() > budget) {
    const int axis = integer(0, shape.rank() - 1);
    if (axis == longest || shape[axis] == 1) continue;
    shape[axis] = by_size(shape[axis] - 1, (shape[axis] + 1) / 2);
  }
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if (lengths_++ == zero_length) shape[axis] = 0;
  }
  return shape;
}

Shape Draw::any_shape(int least_rank) {
  const Shape most[] = {{}, {70'000}, {400, 400}, {30, 70, 70}, {5, 20, 40, 40}};
  return shape(most[std::max<int64_t>(any({0, 1, 2, 2, 3, 3, 4, 4}), least_rank)]);
}

Shape Draw::shrunk(const Shape& shape) {
  Shape out = shape.part(coin() ? 0 : integer(0, shape.rank()), shape.rank());
  for (int axis = 0; axis < out.rank(); ++axis) {
    if (integer(0, 2) == 0) out[axis] = 1;
  }
  return out;
}

Table Draw::values(const Shape& shape, double low, double high) {
  // With a multiple of 8 slots, the usual kinks (0, halves and whole numbers) lie between two.
  const int64_t slots = (shape.elements() + 7) / 8 * 8;
  Table out({slots});
  for (int64_t i = 0; i < slots; ++i) {
    out.data[i] = low + (high - low) * (i + number(0.25, 0.75)) / slots;
    std::swap(out.data[i], out.data[integer(0, i)]);
  }
  out.shape = shape;
  out.data.resize(shape.elements());
  return out;
}

Table Draw::integers(const Shape& shape, int64_t low, int64_t high, std::optional<DType> dtype) {
  Table out(shape, dtype.value_or(any({DType::int32, DType::int64})));
  for (double& element : out.data) element = integer(low, high);
  return out;
}

Table Draw::of(DType dtype, const Shape& shape) {
  if (dtype == real) return values(shape);
  return dtype == DType::boolean ? integers(shape, 0, 1, dtype) : integers(shape, -5, 5, dtype);
}

}  // namespace pullback::test
