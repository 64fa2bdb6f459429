#include "tests/catalogue/catalogue.h"

namespace pullback::test {
namespace {

/// These ops move elements of 1, 2, 4 and 8 bytes alike.
Table any_input(Draw& d, const Shape& shape) {
  return d.of(d.every({real, real, real, real, DType::int32, DType::boolean}), shape);
}

Sample reshaped(const Table& input, const Shape& shape, const Function& op) {
  return {{input}, [=](Tensors x) { return op(x); }, [=](Tables x) { return x[0].as(shape); }};
}

/// Element i of the result is element `source(i)` of the input.
Sample moved(const Table& input, const Shape& shape, const Function& op,
             const std::function<Index(Index)>& source) {
  return {{input},
          [=](Tensors x) { return op(x); },
          [=](Tables x) {
            return tabulate(shape, x[0].dtype, [&](const Index& i) { return x[0][source(i)]; });
          }};
}

Sample reshape_sample(Draw& d) {
  const Shape from = d.shape({30, 30, 30}), to{from[2], from[0] * from[1]};
  const Shape given = d.option("shape", from[2] > 0 && d.coin() ? to.with(1, -1) : to);
  return reshaped(any_input(d, from), to, [=](Tensors x) { return reshape(x[0], given); });
}

Sample expand_dims_sample(Draw& d) {
  const Shape shape = d.any_shape();
  const int at = d.integer(0, shape.rank());
  const int64_t axis = d.axis(at, shape.rank() + 1);
  return reshaped(any_input(d, shape), inserted(shape, at, 1),
                  [=](Tensors x) { return expand_dims(x[0], axis); });
}

Sample squeeze_sample(Draw& d) {
  const Shape shape = d.any_shape();
  const int at = d.integer(0, shape.rank());
  const int64_t axis = d.axis(at, shape.rank() + 1);
  return reshaped(any_input(d, inserted(shape, at, 1)), shape,
                  [=](Tensors x) { return squeeze(x[0], axis); });
}

Sample permute_dims_sample(Draw& d) {
  const Shape shape = d.any_shape(d.every({0, 2, 3}));
  Shape order;
  for (int i = 0; i < shape.rank(); ++i) order = inserted(order, d.integer(0, i), i);
  const Shape axes = d.option("axes", order);
  return {{any_input(d, shape)},
          [=](Tensors x) { return permute_dims(x[0], axes); },
          [=](Tables x) { return permuted(x[0], order); }};
}

Sample matrix_transpose_sample(Draw& d) {
  const Shape shape = d.any_shape(2);
  const auto swapped = [](const Shape& s) { return s.with(-1, s[-2]).with(-2, s[-1]); };
  return moved(any_input(d, shape), swapped(shape), matrix_transpose, swapped);
}

Sample broadcast_to_sample(Draw& d) {
  const Shape shape = d.any_shape(), given = d.option("shape", shape);
  return moved(
      any_input(d, d.shrunk(shape)), shape, [=](Tensors x) { return broadcast_to(x[0], given); },
      [](Index i) { return i; });
}

Sample flip_sample(Draw& d) {
  const Shape shape = d.any_shape();
  Shape axes;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if (d.coin()) axes.push_back(d.axis(axis, shape.rank()));
  }
  return moved(
      any_input(d, shape), shape, [=](Tensors x) { return flip(x[0], axes); },
      [=](Index i) {
        for (const int64_t axis : axes) i[axis] = shape[axis] - 1 - i[axis];
        return i;
      });
}

Sample slice_sample(Draw& d) {
  const Shape shape = d.any_shape(1);
  const int at = d.integer(0, shape.rank() - 1);
  const int64_t n = shape[at], gap = d.every({1, 2, -1, -3}), low = d.integer(0, n / 3);
  const int64_t first = gap > 0 ? low : std::max<int64_t>(n - 1 - low, 0);
  int64_t count = 0;
  for (int64_t i = first; i >= 0 && i < n; i += gap) ++count;
  const int64_t axis = d.axis(at, shape.rank()), step = d.option("step", gap);
  const int64_t start = d.option("start", d.coin() ? first : first - n);
  const int64_t stop = d.option("stop", gap > 0 ? n + 2 : -n - 2);
  return moved(
      any_input(d, shape), shape.with(at, count),
      [=](Tensors x) { return slice(x[0], axis, start, stop, step); },
      [=](const Index& i) { return i.with(at, first + i[at] * gap); });
}

/// The position in an axis of length n that position i, which may be outside it, repeats.
int64_t repeated_position(int64_t i, int64_t n, PadMode mode) {
  if (mode == PadMode::edge || n == 1) return i < 0 ? 0 : std::min(i, n - 1);
  while (i < 0 || i >= n) i = i < 0 ? -i : 2 * (n - 1) - i;
  return i;
}

Sample pad_sample(Draw& d) {
  const Shape shape = d.any_shape(1);
  const PadMode mode = d.every({PadMode::constant, PadMode::reflect, PadMode::edge});
  std::vector<std::array<int64_t, 2>> widths;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    const Pair width = d.option("pad_width", d.pair(0, d.by_size(1, 3)));
    widths.push_back({width.h, width.w});
  }
  const int value = mode == PadMode::constant ? d.integer(0, 1) : 0;
  return {{any_input(d, shape)},
          [=](Tensors x) { return pad(x[0], widths, value, mode); },
          [=](Tables x) {
            Shape whole = shape;
            for (int a = 0; a < shape.rank(); ++a) {
              whole[a] += widths[a][0] + widths[a][1];
              require(mode == PadMode::constant || shape[a] > 0 || whole[a] == 0);
            }
            return tabulate(whole, x[0].dtype, [&](Index i) -> double {
              for (int a = 0; a < shape.rank(); ++a) {
                i[a] -= widths[a][0];
                if (mode != PadMode::constant) i[a] = repeated_position(i[a], shape[a], mode);
                if (i[a] < 0 || i[a] >= shape[a]) return value;
              }
              return x[0][i];
            });
          }};
}

Sample concat_sample(Draw& d) {
  const Shape shape = d.any_shape(1);
  const int at = d.integer(0, shape.rank() - 1);
  const int64_t axis = d.axis(at, shape.rank());
  const Table first = any_input(d, shape);
  return {{first, d.of(first.dtype, shape.with(at, d.shape({3})[0]))},
          [=](Tensors x) { return concat(x, axis); },
          [=](Tables x) {
            const int64_t n = shape[at];
            return tabulate(shape.with(at, n + x[1].shape[at]), x[0].dtype, [&](const Index& i) {
              return i[at] < n ? x[0][i] : x[1][i.with(at, i[at] - n)];
            });
          }};
}

Sample stack_sample(Draw& d) {
  const Shape shape = d.any_shape();
  const int at = d.integer(0, shape.rank());
  const int64_t axis = d.axis(at, shape.rank() + 1);
  const Table first = any_input(d, shape);
  return {{first, d.of(first.dtype, shape)},
          [=](Tensors x) { return stack(x, axis); },
          [=](Tables x) {
            return tabulate(inserted(shape, at, 2), x[0].dtype,
                            [&](const Index& i) { return x[i[at]][without(i, at)]; });
          }};
}

/// The positions of an axis from `first` up to `last`.
Table part_of(const Table& x, int at, int64_t first, int64_t last) {
  return tabulate(x.shape.with(at, std::max<int64_t>(last - first, 0)), x.dtype,
                  [&](const Index& i) { return x[i.with(at, first + i[at])]; });
}

Sample split_sample(Draw& d) {
  const Shape part = d.any_shape(1);
  const int at = d.integer(0, part.rank() - 1);
  const int64_t axis = d.axis(at, part.rank()), n = 2 * part[at];
  const bool is_even = d.every({true, false});
  const int64_t sections = d.option("sections", int64_t{2});
  // Cuts that are out of order make parts that overlap.
  const int64_t a = d.integer(0, n), b = d.integer(0, n);
  const std::vector<int64_t> cuts{d.option("index", a < n && d.coin() ? a - n : a), b};
  return {
      {any_input(d, part.with(at, n))},
      [=](Tensors x) { return is_even ? split(x[0], sections, axis) : split(x[0], cuts, axis); },
      [=](Tables x) -> Several<Table> {
        if (is_even) return {part_of(x[0], at, 0, n / 2), part_of(x[0], at, n / 2, n)};
        return {part_of(x[0], at, 0, a), part_of(x[0], at, a, b), part_of(x[0], at, b, n)};
      }};
}

Sample unstack_sample(Draw& d) {
  const Shape shape = d.any_shape();
  const int at = d.integer(0, shape.rank());
  const int64_t axis = d.axis(at, shape.rank() + 1), n = d.shape({3})[0];
  return {{any_input(d, inserted(shape, at, n))},
          [=](Tensors x) { return unstack(x[0], axis); },
          [=](Tables x) {
            std::vector<Table> parts;
            for (int64_t i = 0; i < n; ++i) parts.push_back(part_of(x[0], at, i, i + 1).as(shape));
            return parts;
          }};
}

Sample asarray_sample(Draw& d) {
  const Shape shape = d.any_shape();
  const bool converts = d.every({false, true});
  const auto dtype = converts ? std::optional(DType::int64) : std::nullopt;
  return {{d.of(converts ? DType::int32 : real, shape)},
          [=](Tensors x) { return asarray(x[0], dtype); },
          [=](Tables x) {
            return tabulate(shape, dtype.value_or(real), [&](const Index& i) { return x[0][i]; });
          }};
}

/// Positions from either end of an axis of length n. An empty axis has none to pick.
Table positions(Draw& d, const Shape& shape, int at, int64_t n) {
  return d.integers(n == 0 ? shape.with(at, 0) : shape, -n, n - 1);
}
int64_t wrapped(double position, int64_t n) { return position < 0 ? position + n : position; }

Sample take_sample(Draw& d) {
  const Shape shape = d.any_shape(1);
  const int at = d.integer(0, shape.rank() - 1);
  const int64_t axis = d.axis(at, shape.rank()), n = shape[at];
  const Shape index_shape = d.shape({2, n + 1});
  return {{any_input(d, shape), positions(d, index_shape, 0, n)},
          [=](Tensors x) { return take(x[0], x[1], axis); },
          [=](Tables x) {
            const Shape out = shape.part(0, at) + x[1].shape + shape.part(at + 1, shape.rank());
            return tabulate(out, x[0].dtype, [&](const Index& i) {
              return x[0][without(i, at).with(at, wrapped(x[1](i[at], i[at + 1]), n))];
            });
          }};
}

Sample take_along_axis_sample(Draw& d) {
  const Shape shape = d.any_shape(1);
  const int at = d.integer(0, shape.rank() - 1), other = (at + 1) % shape.rank();
  const int64_t axis = d.axis(at, shape.rank()), n = shape[at];
  const int stretched = d.every({-1, 0, 1});
  const Shape from = stretched == 0 ? shape.with(other, 1).with(at, n) : shape;
  const Shape index_shape =
      (stretched == 1 ? shape.with(other, 1) : shape).with(at, d.integer(1, n + 1));
  return {{any_input(d, from), positions(d, index_shape, at, n)},
          [=](Tensors x) { return take_along_axis(x[0], x[1], axis); },
          [=](Tables x) {
            return tabulate(shape.with(at, x[1].shape[at]), x[0].dtype,
                            [&](const Index& i) { return x[0][i.with(at, wrapped(x[1][i], n))]; });
          }};
}

Sample take_where_sample(Draw& d) {
  const Shape shape = d.any_shape(1);
  const int first = d.integer(0, shape.rank() - 1), last = d.integer(first + 1, shape.rank());
  const int64_t axis = d.axis(first, shape.rank());
  return {{any_input(d, shape), d.of(DType::boolean, shape.part(first, last))},
          [=](Tensors x) { return take_where(x[0], x[1], axis); },
          [=](Tables x) {
            const auto count = std::count(x[1].data.begin(), x[1].data.end(), 1.0);
            Table out(shape.part(0, first) + Shape{count} + shape.part(last, shape.rank()),
                      x[0].dtype);
            double* next = out.data.data();
            for_each(shape, [&](const Index& i) {
              if (x[1][i.part(first, last)] != 0) *next++ = x[0][i];
            });
            return out;
          }};
}

const Family family{
    Op{"reshape",
       reshape_sample,
       {REFUSES(ValueError, "has 6 elements", reshape(floats({2, 3}), {4})),
        REFUSES(ValueError, "only one length may be -1", reshape(floats({4}), {-1, -1})),
        REFUSES(ValueError, "for the -1", reshape(floats({0}), {0, -1}))}},
    Op{"expand_dims",
       expand_dims_sample,
       {REFUSES(ValueError, "from -2 to 1", expand_dims(floats({2}), 2)),
        REFUSES(ValueError, "at most 12 axes",
                expand_dims(floats({1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1})))}},
    Op{"squeeze", squeeze_sample, {REFUSES(ValueError, "length 1", squeeze(floats({2}), 0))}},
    Op{"permute_dims",
       permute_dims_sample,
       {REFUSES(ValueError, "twice", permute_dims(floats({2, 3}), {0, -2})),
        REFUSES(ValueError, "each axis", permute_dims(floats({2, 3}), {0}))}},
    Op{"matrix_transpose",
       matrix_transpose_sample,
       {REFUSES(ValueError, "needs matrices", matrix_transpose(floats({2})))}},
    Op{"broadcast_to",
       broadcast_to_sample,
       {REFUSES(ValueError, "only lengths of 1", broadcast_to(floats({2, 3}), {1, 3})),
        REFUSES(MemoryError, "too large", broadcast_to(floats({1}), {huge, huge}))}},
    Op{"flip", flip_sample, {REFUSES(ValueError, "from -1 to 0", flip(floats({2}), 1))}},
    Op{"slice",
       slice_sample,
       {REFUSES(ValueError, "step must not be 0", slice(floats({2}), 0, 0, 1, 0)),
        REFUSES(ValueError, "has no axes", slice(floats({}), 0, 0))}},
    Op{"pad",
       pad_sample,
       {REFUSES(ValueError, "pad_width must be at least 0", pad(floats({2}), {{-1, 0}})),
        REFUSES(ValueError, "one for each axis", pad(floats({2}), {{1, 0}, {0, 1}})),
        REFUSES(ValueError, "axis 0 is empty", pad(floats({0}), {{1, 0}}, 0, PadMode::edge)),
        REFUSES(ValueError, "takes a value", pad(floats({2}), {{1, 0}}, 1, PadMode::reflect))}},
    Op{"concat",
       concat_sample,
       {REFUSES(ValueError, "at least one", concat({})),
        REFUSES(ValueError, "only along axis 0", concat({floats({2, 3}), floats({2, 4})}))}},
    Op{"stack",
       stack_sample,
       {REFUSES(ValueError, "one shape", stack({floats({2}), floats({3})}))}},
    Op{"split",
       split_sample,
       {REFUSES(ValueError, "2 equal sections", split(floats({3}), 2)),
        REFUSES(ValueError, "must be at least 1", split(floats({3}), 0)),
        REFUSES(ValueError, "must be at most", split(floats({0}), huge)),
        REFUSES(ValueError, "from -1 to 0", split(floats({3}), {1}, 1))}},
    Op{"unstack",
       unstack_sample,
       {REFUSES(ValueError, "has no axes", unstack(floats({}))),
        REFUSES(ValueError, "must be at most", unstack(floats({huge, 0})))}},
    Op{"asarray", asarray_sample, {REFUSES(ValueError, "is missing", asarray(none))}},
    Op{"take",
       take_sample,
       {REFUSES(IndexError, "indices[0] is 3", take(floats({3}), ints({1}, 3))),
        REFUSES(IndexError, "is -4", take(floats({3}), ints({1}, -4))),
        REFUSES(IndexError, "is empty", take(floats({0}), ints({1}))),
        REFUSES(TypeError, "int32 or int64", take(floats({3}), floats({1}))),
        REFUSES(ValueError, "give an axis", take(floats({3, 3}), ints({1})))}},
    Op{"take_along_axis",
       take_along_axis_sample,
       {REFUSES(IndexError, "is 3", take_along_axis(floats({2, 3}), ints({2, 1}, 3))),
        REFUSES(ValueError, "as many axes", take_along_axis(floats({2, 3}), ints({2})))}},
    Op{"take_where",
       take_where_sample,
       {REFUSES(IndexError, "must have the shape", take_where(floats({3}), bools({2}))),
        REFUSES(TypeError, "must be bool", take_where(floats({3}), ints({3})))}},
};

}  // namespace
}  // namespace pullback::test
