// The reductions that give bools.
#include "tests/catalogue/catalogue.h"

namespace pullback::test {
namespace {

/// One element whose truth is `decisive` makes that the result, which is otherwise its opposite.
Sampler truth(Tensor (*op)(const Tensor&, const Axes&, bool), bool decisive) {
  return [=](Draw& d) -> Sample {
    const Shape shape = d.any_shape(1);
    const int at = d.integer(0, shape.rank() - 1);
    const int64_t axis = d.axis(at, shape.rank());
    const bool keepdims = d.coin();
    // Decisive elements are rare enough for both results to occur.
    Table input(shape, d.every({real, DType::int32, DType::boolean}));
    const double nonzero = input.dtype == real ? -0.25 : 1;
    for (double& x : input.data) x = (d.integer(0, shape[at]) == 0) == decisive ? nonzero : 0;
    return {{input},
            [=](Tensors x) { return op(x[0], axis, keepdims); },
            [=](Tables x) {
              Table out(shape.with(at, 1), DType::boolean);
              std::ranges::fill(out.data, !decisive);
              for_each(shape, [&](const Index& i) {
                if ((x[0][i] != 0) == decisive) out[i] = decisive;
              });
              return keepdims ? out : out.as(without(shape, at));
            }};
  };
}

const Family family{
    Op{"any", truth(any, true), {REFUSES(ValueError, "from -1 to 0", any(floats({2}), 1))}},
    Op{"all", truth(all, false), {REFUSES(ValueError, "twice", all(floats({2}), {0, -1}))}},
};

}  // namespace
}  // namespace pullback::test
