// Reductions, and the network ops that work along one axis.
#include "tests/catalogue/catalogue.h"

namespace pullback::test {
namespace {

using Lane = const std::vector<double>&;
using Formula = std::function<double(Lane)>;

/// `formula` of each set of elements that differ only along `axes`.
Table reduced(const Table& x, const Shape& axes, bool keepdims, DType dtype,
              const Formula& formula) {
  Shape kept = x.shape, dropped;
  for (const int64_t axis : axes) kept[axis] = -1;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (kept[axis] >= 0) dropped.push_back(kept[axis]);
    kept[axis] = std::abs(kept[axis]);
  }
  Table out(kept, dtype);
  std::vector<std::vector<double>> groups(out.data.size());
  for_each(x.shape, [&](const Index& i) { groups[&out[i] - out.data.data()].push_back(x[i]); });
  std::transform(groups.begin(), groups.end(), out.data.begin(), formula);
  return keepdims ? out : out.as(dropped);
}

double total(Lane lane, const std::function<double(double)>& term) {
  long double sum = 0;
  for (const double a : lane) sum += term(a);
  return static_cast<double>(sum);
}
double sum_of(Lane lane) {
  return total(lane, [](double a) { return a; });
}
double mean_of(Lane lane) {
  require(!lane.empty());
  return sum_of(lane) / lane.size();
}
double first_largest(Lane lane) {
  require(!lane.empty());
  return std::max_element(lane.begin(), lane.end()) - lane.begin();
}
double first_least(Lane lane) {
  require(!lane.empty());
  return std::min_element(lane.begin(), lane.end()) - lane.begin();
}
double norm_of(Lane lane, double ord) {
  if (!std::isinf(ord)) {
    return std::pow(total(lane, [=](double a) { return std::pow(std::abs(a), ord); }), 1 / ord);
  }
  require(!lane.empty());
  double largest = 0;
  for (const double a : lane) largest = std::max(largest, std::abs(a));
  return largest;
}

Sample reduction(Draw& d, DType from, DType to,
                 const std::function<Tensor(const Tensor&, const Axes&, bool)>& op,
                 const Formula& formula) {
  const Shape shape = d.any_shape(1);
  const int form = d.every({0, 1, 2});  // every axis, one, or some
  const int one = d.integer(0, shape.rank() - 1);
  Shape axes;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if (form == 0 || axis == one || (form == 2 && d.coin())) {
      axes.push_back(d.axis(axis, shape.rank()));
    }
  }
  const bool keepdims = d.coin();
  return {{d.of(from, shape)},
          [=](Tensors x) { return op(x[0], form == 0 ? Axes() : Axes(axes), keepdims); },
          [=](Tables x) { return reduced(x[0], axes, keepdims, to, formula); }};
}

Sample sum_sample(Draw& d) {
  const DType dtype = d.every({real, real, real, DType::int32, DType::int64, DType::boolean});
  return reduction(d, dtype, dtype == real ? real : DType::int64, sum, sum_of);
}

Sample mean_sample(Draw& d) {
  const bool whole = d.every({false, true});
  return reduction(d, whole ? DType::int32 : real, whole ? DType::float32 : real, mean, mean_of);
}

Sample std_sample(Draw& d) {
  const double correction = d.option("correction", d.every({0.0, 0.5}));
  return reduction(
      d, real, real,
      [=](const Tensor& x, const Axes& axes, bool keep) {
        return stddev(x, axes, keep, correction);
      },
      [=](Lane lane) {
        const double centre = mean_of(lane);
        return std::sqrt(total(lane, [=](double a) { return (a - centre) * (a - centre); }) /
                         (lane.size() - correction));
      });
}

Sample vector_norm_sample(Draw& d) {
  const double ord = d.option("ord", d.every<double>({2, 1, 3, INFINITY}));
  return reduction(
      d, real, real,
      [=](const Tensor& x, const Axes& axes, bool keep) { return vector_norm(x, axes, keep, ord); },
      [=](Lane lane) { return norm_of(lane, ord); });
}

Sampler extreme(Tensor (*op)(const Tensor&, const Axes&, bool), double (*winner)(Lane)) {
  return [=](Draw& d) {
    const DType dtype = d.every({real, real, d.any({DType::int32, DType::int64, DType::boolean})});
    return reduction(d, dtype, dtype, op, [=](Lane lane) { return lane[winner(lane)]; });
  };
}

Sampler arg_extreme(Tensor (*op)(const Tensor&, std::optional<int64_t>, bool),
                    double (*winner)(Lane)) {
  return [=](Draw& d) -> Sample {
    const Shape shape = d.any_shape(1);
    const bool all = d.every({false, false, true}), keepdims = d.coin(), ties = d.every({0, 1});
    const int64_t axis = d.axis(d.integer(0, shape.rank() - 1), shape.rank());
    const Shape axes = all ? Shape{0, 1, 2, 3}.part(0, shape.rank()) : Shape{axis};
    return {{ties ? d.integers(shape, -9, 9, d.any({real, DType::int32})) : d.values(shape)},
            [=](Tensors x) { return op(x[0], all ? std::nullopt : std::optional(axis), keepdims); },
            [=](Tables x) { return reduced(x[0], axes, keepdims, DType::int64, winner); }};
  };
}

/// Each element becomes `combine(element, formula(its lane))`.
Sample along_axis(Draw& d, const std::function<Tensor(const Tensor&, int64_t)>& op,
                  const Formula& formula, double (*combine)(double, double)) {
  const Shape shape = d.any_shape(1);
  const int64_t axis = d.axis(d.integer(0, shape.rank() - 1), shape.rank());
  return {{d.values(shape)},
          [=](Tensors x) { return op(x[0], axis); },
          [=](Tables x) {
            const Table groups = reduced(x[0], {axis}, true, real, formula);
            return tabulate(shape, real,
                            [&](const Index& i) { return combine(x[0][i], groups[i]); });
          }};
}

double log_sum_exp(Lane lane) {
  return std::log(total(lane, [](double a) { return std::exp(a); }));
}

Sample softmax_sample(Draw& d) {
  return along_axis(d, softmax, log_sum_exp, [](double a, double b) { return std::exp(a - b); });
}

Sample log_softmax_sample(Draw& d) {
  return along_axis(d, log_softmax, log_sum_exp, [](double a, double b) { return a - b; });
}

Sample normalize_sample(Draw& d) {
  const double p = d.option("p", d.every({2.0, 1.0})), eps = d.option("eps", d.every({0.1, 1.5}));
  return along_axis(
      d,
      [=](const Tensor& x, int64_t dim) {
        return normalize(x, {p, dim, eps});
      },
      [=](Lane lane) { return std::max(norm_of(lane, p), eps); },
      [](double a, double b) { return a / b; });
}

Sample cross_entropy_sample(Draw& d) {
  const Shape shape = d.shape(Shape{300, 70, 9, 9}.part(0, d.every({2, 4})));
  const Reduction reduction = d.every({Reduction::mean, Reduction::sum, Reduction::none});
  const int64_t ignored = d.option("ignore_index", int64_t{-1});
  Table target = d.integers(without(shape, 1), -1, shape[1] - 1);
  if (shape.elements() > 0) target.data[0] = 0;  // so that the mean has a term
  return {{d.values(shape), target},
          [=](Tensors x) {
            return cross_entropy(x[0], x[1], {ignored, reduction});
          },
          [=](Tables x) {
            require(shape[1] > 0 || x[1].data.empty());
            const Table normalisers = reduced(x[0], {1}, false, real, log_sum_exp);
            int64_t counted = 0;
            Table losses = tabulate(x[1].shape, real, [&](const Index& i) {
              if (x[1][i] == ignored) return 0.0;
              ++counted;
              return normalisers[i] - x[0][inserted(i, 1, x[1][i])];
            });
            if (reduction == Reduction::none) return losses;
            require(reduction == Reduction::sum || !losses.data.empty());
            Table loss({});
            loss() = sum_of(losses.data) / (reduction == Reduction::mean ? counted : 1);
            return loss;
          }};
}

#define NO_AXIS(op) REFUSES(ValueError, "from -2 to 1", op(floats({2, 3}), 2))
#define NO_ELEMENTS(op) REFUSES(ValueError, "empty axis", op(floats({2, 0}), 1))

const Family family{
    Op{"sum", sum_sample, {NO_AXIS(sum), REFUSES(ValueError, "twice", sum(floats({2}), {0, -1}))}},
    Op{"mean", mean_sample, {NO_AXIS(mean), NO_ELEMENTS(mean)}},
    Op{"std",
       std_sample,
       {NO_ELEMENTS(stddev), REFUSES(ValueError, "correction", stddev(floats({1}), {}, false, 1))}},
    Op{"vector_norm",
       vector_norm_sample,
       {NO_AXIS(vector_norm),
        REFUSES(ValueError, "ord", vector_norm(floats({1}), {}, false, NAN))}},
    Op{"max", extreme(max, first_largest), {NO_AXIS(max), NO_ELEMENTS(max)}},
    Op{"min", extreme(min, first_least), {NO_AXIS(min), NO_ELEMENTS(min)}},
    Op{"argmax", arg_extreme(argmax, first_largest), {NO_AXIS(argmax), NO_ELEMENTS(argmax)}},
    Op{"argmin", arg_extreme(argmin, first_least), {NO_AXIS(argmin), NO_ELEMENTS(argmin)}},
    Op{"softmax", softmax_sample, {NO_AXIS(softmax)}},
    Op{"log_softmax", log_softmax_sample, {NO_AXIS(log_softmax)}},
    Op{"normalize", normalize_sample, {REFUSES(ValueError, "axis", normalize(floats({2})))}},
    Op{"cross_entropy",
       cross_entropy_sample,
       {REFUSES(IndexError, "target[0] is 3", cross_entropy(floats({2, 3}), ints({2}, 3))),
        REFUSES(TypeError, "class numbers", cross_entropy(floats({2, 3}), floats({2}))),
        REFUSES(ValueError, "target must be", cross_entropy(floats({2, 3}), ints({3})))}},
};

}  // namespace
}  // namespace pullback::test
