#include "tests/catalogue/catalogue.h"
#include "tests/catalogue/references.h"

namespace pullback::test {
namespace {

/// At each element, the sum of `term` over the elements from `below` before it to `above` after it.
Table window_sums(const Shape& shape, int axis, int64_t below, int64_t above,
                  const std::function<double(int64_t)>& term) {
  const int64_t n = shape[axis], stride = shape.part(axis + 1, shape.rank()).elements();
  int64_t offset = 0;
  return tabulate(shape, real, [&](const Index& i) {
    double sum = 0;
    for (int64_t step = -std::min(below, i[axis]); step <= above && i[axis] + step < n; ++step) {
      sum += term(offset + step * stride);
    }
    ++offset;
    return sum;
  });
}

Table scales(const Table& x, int axis, int64_t below, int64_t above, double bias, double alpha) {
  Table s =
      window_sums(x.shape, axis, below, above, [&](int64_t j) { return x.data[j] * x.data[j]; });
  for (double& sum : s.data) sum = bias + alpha * sum;
  return s;
}

Table normalised(Table x, const Table& s, double beta) {
  for (size_t i = 0; i < x.data.size(); ++i) x.data[i] *= std::pow(s.data[i], -beta);
  return x;
}

double any_beta(Draw& d) { return d.option("beta", d.every({0.5, 0.75, 1.0, d.number(0, 2)})); }

LrnOptions any_options(Draw& d) {
  const int64_t radius = d.every<int64_t>({d.integer(0, 2), d.integer(1, 6), d.integer(7, 40)});
  return {d.option("depth_radius", radius), d.option("bias", d.number(1, 2)),
          d.option("alpha", d.number(0, 2)), any_beta(d)};
}

Shape any_rows(Draw& d) { return d.shape(Shape{2, 9, 90, 140}.part(d.any({0, 0, 2, 3}), 4), 80); }

Sample lrn_sample(Draw& d) {
  const LrnOptions options = any_options(d);
  return {{d.values(any_rows(d))},
          [=](Tensors x) { return lrn(x[0], options); },
          [=](Tables x) { return lrn_reference(x[0], options); }};
}

Sample lrn_grad_sample(Draw& d) {
  const LrnOptions options = any_options(d);
  const Shape shape = any_rows(d);
  return {{d.values(shape), d.values(shape), d.values(shape)},
          [=](Tensors x) { return lrn_grad(x[0], x[1], x[2], options); },
          [=](Tables x) { return lrn_grad_reference(x[0], x[1], x[2], options); }};
}

Sample local_response_norm_sample(Draw& d) {
  const Shape shape = d.shape(Shape{2, 70, 20, 70}.part(0, d.every({2, 3, 4})), 60);
  const int64_t size = d.option("size", d.integer(1, 9));
  const bool last = d.every({false, true});
  const LocalResponseNormOptions o{d.option("alpha", d.number(0, 2)), any_beta(d),
                                   d.option("k", d.number(1, 2)),
                                   last ? DataFormat::channels_last : DataFormat::channels_first};
  const int axis = last ? shape.rank() - 1 : 1;
  return {{last ? channels_last(d.values(shape)) : d.values(shape)},
          [=](Tensors x) { return local_response_norm(x[0], size, o); },
          [=](Tables x) {
            const Table s = scales(x[0], axis, size / 2, (size - 1) / 2, o.k, o.alpha / size);
            return normalised(x[0], s, o.beta);
          }};
}

const Family family{
    Op{"lrn",
       lrn_sample,
       {REFUSES(ValueError, "depth_radius", lrn(floats({3}), {.depth_radius = -1})),
        REFUSES(ValueError, "beta must be finite", lrn(floats({3}), {.beta = NAN})),
        REFUSES(ValueError, "input must be [..., C]", lrn(floats({}))),
        REFUSES(TypeError, "needs floats", lrn(ints({3})))}},
    Op{"lrn_grad",
       lrn_grad_sample,
       {REFUSES(ValueError, "output must be", lrn_grad(floats({3}), floats({3}), floats({4}))),
        REFUSES(ValueError, "grads must be", lrn_grad(floats({1}), floats({3}), floats({3})))}},
    Op{"local_response_norm",
       local_response_norm_sample,
       {REFUSES(ValueError, "size must be at least 1", local_response_norm(floats({1, 3}), 0)),
        REFUSES(ValueError, "input must be [N, C, ...]", local_response_norm(floats({3}), 1))}},
};

}  // namespace

Table lrn_reference(const Table& x, const LrnOptions& o) {
  const int64_t r = o.depth_radius;
  return normalised(x, scales(x, x.rank() - 1, r, r, o.bias, o.alpha), o.beta);
}

Table lrn_grad_reference(const Table& g, const Table& x, const Table& y, const LrnOptions& o) {
  const int64_t r = o.depth_radius;
  const Table s = scales(x, x.rank() - 1, r, r, o.bias, o.alpha);
  const Table sums = window_sums(x.shape, x.rank() - 1, r, r,
                                 [&](int64_t j) { return g.data[j] * y.data[j] / s.data[j]; });
  Table out = normalised(g, s, o.beta);
  for (size_t i = 0; i < out.data.size(); ++i) {
    out.data[i] -= 2 * o.alpha * o.beta * x.data[i] * sums.data[i];
  }
  return out;
}

}  // namespace pullback::test
