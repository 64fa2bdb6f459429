#include <map>

#include "tests/catalogue/catalogue.h"

namespace pullback::test {
namespace {

/// The number of the group, or of the weight, that an element belongs to.
using Numbering = std::function<int64_t(const Index&)>;
using Norm = std::function<Tensor(const Tensor& input, const Tensor& weight, const Tensor& bias)>;

/// The position in row-major order, counting only the axes from `first` to before `last`.
int64_t position(const Index& at, const Shape& shape, int first, int last) {
  int64_t flat = 0;
  for (int axis = first; axis < last; ++axis) flat = flat * shape[axis] + at[axis];
  return flat;
}

Table standardised(const Table& x, const Numbering& group, double eps) {
  struct Totals {
    double count = 0, sum = 0, squares = 0;
  };
  std::map<int64_t, Totals> groups;
  std::vector<Totals*> owners;
  for_each(x.shape, [&](const Index& at) { owners.push_back(&groups[group(at)]); });
  Table out = x;
  for (size_t i = 0; i < owners.size(); ++i) {
    owners[i]->count += 1;
    owners[i]->sum += x.data[i];
  }
  for (size_t i = 0; i < owners.size(); ++i) {
    out.data[i] -= owners[i]->sum / owners[i]->count;
    owners[i]->squares += out.data[i] * out.data[i];
  }
  for (size_t i = 0; i < owners.size(); ++i) {
    out.data[i] /= std::sqrt(owners[i]->squares / owners[i]->count + eps);
  }
  return out;
}

/// A call with a weight and a bias, with one of them, or with neither. They have the lengths of the
/// axes from `first` to before `last`. `standardise` is the reference without them.
Sample affine_sample(Draw& d, const Shape& shape, int first, int last, const Norm& norm,
                     const std::function<Table(const Table&)>& standardise) {
  const bool is_affine = d.every({true, false}), has_weight = is_affine || d.coin();
  const bool has_bias = is_affine || (!has_weight && d.coin());
  std::vector<Table> inputs{d.values(shape, -1, 3)};
  if (has_weight) inputs.push_back(d.values(shape.part(first, last)));
  if (has_bias) inputs.push_back(d.values(shape.part(first, last)));
  return {
      inputs,
      [=](Tensors x) { return norm(x[0], has_weight ? x[1] : none, has_bias ? x.back() : none); },
      [=](Tables x) {
        const Table z = standardise(x[0]);
        return tabulate(shape, real, [&](const Index& at) {
          const int64_t i = position(at, shape, first, last);
          return z[at] * (has_weight ? x[1].data[i] : 1) + (has_bias ? x.back().data[i] : 0);
        });
      }};
}

/// [N, C] and up to three more axes.
Shape any_batch(Draw& d, int rank) {
  const Shape most[] = {{300, 300}, {20, 40, 200}, {8, 40, 12, 12}, {2, 6, 9, 20, 30}};
  return d.shape(most[rank - 2]);
}

/// A large one, so that finite differences can follow a group of two close elements.
double any_eps(Draw& d) { return d.option("eps", d.number(0.05, 0.5)); }

Sample batch_norm_sample(Draw& d) {
  const bool training = d.every({true, false});
  Shape shape = any_batch(d, d.every({2, 3, d.any({4, 5})}));
  if (shape[0] == 1 && shape.elements() == shape[1]) shape[0] = 2;  // one value has no variance
  const BatchNormOptions options{training, d.option("momentum", d.number(0, 1)), any_eps(d)};
  // These are exact in every float type.
  const Table mean = d.integers({shape[1]}, -2, 2, real),
              variance = d.integers({shape[1]}, 1, 4, real);
  const auto norm = [=](const Tensor& x, const Tensor& weight, const Tensor& bias) {
    const auto buffer = [&](const Table& table) {
      return Parameter::buffer(astype(tensor(table.data, table.shape, x.device()), x.dtype()));
    };
    return batch_norm(x, buffer(mean), buffer(variance), weight, bias, options);
  };
  return affine_sample(d, shape, 1, 2, norm, [=](const Table& x) {
    if (training)
      return standardised(
          x, [](const Index& at) { return at[1]; }, options.eps);
    return tabulate(shape, real, [&](const Index& at) {
      return (x[at] - mean(at[1])) / std::sqrt(variance(at[1]) + options.eps);
    });
  });
}

Sample instance_norm_sample(Draw& d) {
  Shape shape = any_batch(d, d.every({3, d.any({4, 5})}));
  if (shape.part(2, shape.rank()).elements() == 1) shape[2] = 2;
  const double eps = any_eps(d);
  const auto norm = [=](const Tensor& x, const Tensor& weight, const Tensor& bias) {
    return instance_norm(x, weight, bias, eps);
  };
  return affine_sample(d, shape, 1, 2, norm, [=](const Table& x) {
    return standardised(
        x, [&](const Index& at) { return position(at, shape, 0, 2); }, eps);
  });
}

Sample group_norm_sample(Draw& d) {
  const Shape shape = any_batch(d, d.every({2, 3, d.any({4, 5})}));
  int64_t groups = d.integer(1, 4);
  while (shape[1] % groups != 0) --groups;
  const int64_t per_group = shape[1] / groups, given = d.option("num_groups", groups);
  const double eps = any_eps(d);
  const auto norm = [=](const Tensor& x, const Tensor& weight, const Tensor& bias) {
    return group_norm(x, given, weight, bias, eps);
  };
  return affine_sample(d, shape, 1, 2, norm, [=](const Table& x) {
    return standardised(
        x, [&](const Index& at) { return at[0] * groups + at[1] / per_group; }, eps);
  });
}

Sample layer_norm_sample(Draw& d) {
  const Shape shape = d.any_shape(1);
  const int rank = shape.rank(), first = d.every<int64_t>({rank - 1, d.integer(0, rank - 1)});
  const Shape normalized_shape = d.option("normalized_shape", shape.part(first, rank));
  const double eps = any_eps(d);
  const auto norm = [=](const Tensor& x, const Tensor& weight, const Tensor& bias) {
    return layer_norm(x, normalized_shape, weight, bias, eps);
  };
  return affine_sample(d, shape, first, rank, norm, [=](const Table& x) {
    return standardised(
        x, [&](const Index& at) { return position(at, shape, 0, first); }, eps);
  });
}

Tensor trained(const Tensor& x, const Tensor& statistic, double momentum = 0.1) {
  return batch_norm(x, statistic, statistic, none, none, {.training = true, .momentum = momentum});
}

const Family family{
    Op{"batch_norm",
       batch_norm_sample,
       {REFUSES(ValueError, "input must be [N, C, ...]", trained(floats({3}), none)),
        REFUSES(ValueError, "more than one value per channel", trained(floats({1, 3, 1}), none)),
        REFUSES(ValueError, "momentum must be finite", trained(floats({2, 3}), none, NAN)),
        REFUSES(RuntimeError, "Parameter::buffer", trained(floats({2, 3}), floats({3}))),
        REFUSES(ValueError, "running_mean is missing", batch_norm(floats({2, 3}), none, none)),
        REFUSES(ValueError, "running_var must be [C]",
                batch_norm(floats({2, 3}), floats({3}), floats({2}))),
        REFUSES(TypeError, "running_mean must hold floats",
                batch_norm(floats({2, 3}), ints({3}), floats({3})))}},
    Op{"instance_norm",
       instance_norm_sample,
       {REFUSES(ValueError, "more than one value per channel", instance_norm(floats({2, 3}))),
        REFUSES(ValueError, "weight must be [C]", instance_norm(floats({2, 3, 4}), floats({1}))),
        REFUSES(TypeError, "needs floats", instance_norm(ints({2, 3, 4})))}},
    Op{"group_norm",
       group_norm_sample,
       {REFUSES(ValueError, "must divide the 3 channels", group_norm(floats({2, 3}), 2)),
        REFUSES(ValueError, "num_groups must be at least 1", group_norm(floats({2, 3}), 0)),
        REFUSES(ValueError, "eps must be at least 0",
                group_norm(floats({2, 3}), 1, none, none, -1))}},
    Op{"layer_norm",
       layer_norm_sample,
       {REFUSES(ValueError, "normalized_shape must be", layer_norm(floats({2, 3}), {2})),
        REFUSES(ValueError, "one or more last axes", layer_norm(floats({2, 3}), {})),
        REFUSES(ValueError, "one or more last axes", layer_norm(floats({3}), {1, 3})),
        REFUSES(ValueError, "bias must be",
                layer_norm(floats({2, 3}), {2, 3}, none, floats({6})))}},
};

}  // namespace
}  // namespace pullback::test
