#include "tests/catalogue/catalogue.h"

namespace pullback::test {
namespace {

/// Any ids will do: they may repeat, crowd onto a few points, and have another centre than their
/// own.
Table any_neighborhood(Draw& d, int64_t batch, int64_t count, int64_t points) {
  Table ids = d.integers({batch, count, points}, 0, d.any({points, points, points / 8 + 1}) - 1);
  if (count > 0 && d.coin()) {
    for_each({batch, 1, points}, [&](const Index& i) { ids[i] = i[2]; });
  }
  return ids;
}

/// [B, D, N]: many channels, or one large cloud.
Shape any_features(Draw& d, int64_t cost) {
  if (d.every({false, false, true}) && d.by_size(false, true)) {
    return {1, d.integer(1, 3), d.integer(10'000, 25'000)};
  }
  return d.shape({3, 70, 1500}, cost);
}

Sample flex_pooling_sample(Draw& d) {
  const int64_t count = d.shape({d.every({3, 8, 20})})[0];
  const Shape shape = any_features(d, count * 4 + 1);
  return {{d.values(shape), any_neighborhood(d, shape[0], count, shape[2])},
          [](Tensors x) {
            const Pooled pooled = flex_pooling(x[0], x[1]);
            return std::vector{pooled.output, pooled.winner};
          },
          [=](Tables x) {
            const Table winner = tabulate(shape, DType::int32, [&](const Index& i) {
              require(count > 0);
              double best = x[1](i[0], 0, i[2]);
              for (int64_t k = 1; k < count; ++k) {
                const double id = x[1](i[0], k, i[2]);
                if (x[0](i[0], i[1], id) > x[0](i[0], i[1], best)) best = id;
              }
              return best;
            });
            const auto won = [&](const Index& i) { return x[0](i[0], i[1], winner[i]); };
            return std::vector{tabulate(shape, real, won), winner};
          }};
}

Table convolved(Tables x, bool transposed) {
  const Table &features = x[0], &position = x[1], &ids = x[2], &theta = x[3], &bias = x[4];
  require(theta.shape[0] > 0);
  Table out(features.shape.with(1, bias.shape[1]));
  for_each(ids.shape, [&](const Index& i) {
    const int64_t b = i[0], n = i[2], j = ids[i], centre = ids(b, 0, n);
    for (int64_t from = 0; from < bias.shape[0]; ++from) {
      for (int64_t to = 0; to < bias.shape[1]; ++to) {
        double weight = bias(from, to);
        for (int64_t p = 0; p < theta.shape[0]; ++p) {
          weight += theta(p, from, to) * (position(b, p, j) - position(b, p, centre));
        }
        out(b, to, transposed ? j : n) += features(b, from, transposed ? centre : j) * weight;
      }
    }
  });
  return out;
}

Sampler convolution(bool transposed) {
  return [=](Draw& d) -> Sample {
    const int64_t dims = d.every<int64_t>({3, 2, d.shape({5})[0]});
    Shape s = d.shape({d.by_size(3, 12), d.by_size(2, transposed ? 70 : 20)});
    const Shape shape = any_features(d, (s.elements() + 1) * (dims + 1));
    if (shape[2] >= 10'000) s = {d.integer(2, 4), d.integer(1, 3)};
    const int64_t count = s[0], outputs = s[1];
    return {{d.values(shape), d.values(shape.with(1, dims)),
             any_neighborhood(d, shape[0], count, shape[2]), d.values({dims, shape[1], outputs}),
             d.values({shape[1], outputs})},
            [=](Tensors x) {
              return (transposed ? flex_convolution_transpose : flex_convolution)(x[0], x[1], x[2],
                                                                                  x[3], x[4]);
            },
            [=](Tables x) { return convolved(x, transposed); }};
  };
}

Sample knn_sample(Draw& d) {
  const int64_t dims = d.every({1, 2, 3, 5}), reach = d.every({3, 100});
  const Shape s = d.shape({2, 900}, 1000);
  // Points of a lattice have exact distances in every float type, and many ties.
  Table position = d.integers({s[0], dims, s[1]}, -reach, reach, real);
  if (d.coin() && s.elements() > 0) position.data[0] = 1 << 15;  // an outlier
  position.has_gradient = false;
  const int64_t k = d.option("k", d.integer(1, std::min(s[1], d.any<int64_t>({4, 20, 70}))));
  std::vector inputs{position};
  const bool has_queries = d.every({false, true});
  if (has_queries) {
    const int64_t query_reach = d.any({reach, 10 * reach});  // inside the cloud, or far outside
    const Shape shape{s[0], dims, d.shape({300}, 1000)[0]};
    inputs.push_back(d.integers(shape, -query_reach, query_reach, real));
    inputs.back().has_gradient = false;
  }
  return {inputs,
          [=](Tensors x) {
            const Nearest nearest = knn(x[0], k, has_queries ? x[1] : none);
            return std::vector{nearest.neighborhood, nearest.distances};
          },
          [=](Tables x) {
            require(k <= s[1]);
            const Table& queries = x[has_queries ? 1 : 0];
            Table ids({s[0], k, queries.shape[2]}, DType::int32), distances(ids.shape);
            for_each({s[0], queries.shape[2]}, [&](const Index& i) {
              std::vector<std::pair<double, int64_t>> all;
              for (int64_t j = 0; j < s[1]; ++j) {
                double square = 0;
                for (int64_t p = 0; p < dims; ++p) {
                  const double gap = x[0](i[0], p, j) - queries(i[0], p, i[1]);
                  square += gap * gap;
                }
                all.emplace_back(!has_queries && j == i[1] ? -1 : square, j);
              }
              std::partial_sort(all.begin(), all.begin() + k, all.end());
              for (int64_t slot = 0; slot < k; ++slot) {
                ids(i[0], slot, i[1]) = all[slot].second;
                distances(i[0], slot, i[1]) = std::sqrt(std::max(all[slot].first, 0.0));
              }
            });
            return std::vector{ids, distances};
          }};
}

Tensor cloud() { return floats({1, 3, 4}); }
Tensor ids(int64_t value = 0) { return ints({1, 2, 4}, value); }

#define BAD_CONVOLUTIONS(op)                                                                      \
  REFUSES(IndexError, "is 4", op(cloud(), cloud(), ids(4), floats({3, 3, 2}), floats({3, 2}))),   \
      REFUSES(ValueError, "position must be",                                                     \
              op(cloud(), floats({1, 4, 3}), ids(), floats({3, 3, 2}), floats({3, 2}))),          \
      REFUSES(ValueError, "theta must be", op(cloud(), cloud(), ids(), cloud(), floats({3, 4}))), \
      REFUSES(ValueError, "bias must be", op(cloud(), cloud(), ids(), floats({3, 3, 2}), cloud()))

const Family family{
    Op{"flex_pooling",
       flex_pooling_sample,
       {REFUSES(IndexError, "neighborhood[0, 0, 0] is -1", flex_pooling(cloud(), ids(-1))),
        REFUSES(IndexError, "is 4, but must be from 0 to 3", flex_pooling(cloud(), ids(4))),
        REFUSES(IndexError, "is 1099511627776", flex_pooling(cloud(), ids(huge))),
        REFUSES(TypeError, "int32 or int64", flex_pooling(cloud(), cloud())),
        REFUSES(ValueError, "neighborhood must be", flex_pooling(cloud(), ints({1, 4, 2})))}},
    Op{"flex_convolution", convolution(false), {BAD_CONVOLUTIONS(flex_convolution)}},
    Op{"flex_convolution_transpose",
       convolution(true),
       {BAD_CONVOLUTIONS(flex_convolution_transpose)}},
    Op{"knn",
       knn_sample,
       {REFUSES(ValueError, "only 4 points", knn(cloud(), 5)),
        REFUSES(ValueError, "k must be at least 1", knn(cloud(), 0)),
        REFUSES(ValueError, "must be finite", knn(cloud() + NAN, 1)),
        REFUSES(ValueError, "must be finite", knn(cloud() - INFINITY, 1)),
        REFUSES(ValueError, "queries must be finite", knn(cloud(), 1, cloud() + NAN)),
        REFUSES(ValueError, "queries must be [B, P, M]", knn(cloud(), 1, floats({1, 4, 3}))),
        REFUSES(ValueError, "queries must be [B, P, M]", knn(cloud(), 1, floats({2, 3, 4}))),
        REFUSES(ValueError, "position must be [B, P, N]", knn(floats({3, 4}), 1))}},
};

}  // namespace
}  // namespace pullback::test
