#include "tests/catalogue/catalogue.h"

namespace pullback::test {
namespace {

/// Calls visit(row, column, weight) for the pixels of an image that the point (x, y) reads.
template <class Visit>
void around(double x, double y, int64_t height, int64_t width, const Visit& visit) {
  for (const double row : {std::floor(y), std::floor(y) + 1}) {
    for (const double column : {std::floor(x), std::floor(x) + 1}) {
      if (row < 0 || row >= height || column < 0 || column >= width) continue;
      visit(std::lrint(row), std::lrint(column),
            (1 - std::abs(y - row)) * (1 - std::abs(x - column)));
    }
  }
}

/// A pixel coordinate that is clear of every kink: near `near` or anywhere, perhaps outside.
double coordinate(Draw& d, int64_t near, int64_t length, bool scattered) {
  int64_t whole = scattered ? d.integer(-1, length - 1) : near + d.integer(-1, 1);
  if (d.integer(0, 9) == 0) whole = d.integer(-2 * length - 6, 3 * length + 6);
  return whole + d.number(0.2, 0.8);
}

/// RAFT's own definition: the all-pairs volume of each pixel is averaged, and then sampled.
Table lookup_reference(Tables x, int64_t levels, int64_t radius) {
  const Shape& shape = x[0].shape;
  const bool stereo = x[2].shape[1] == 1;
  const int64_t channels = shape[1], height = shape[2], width = shape[3];
  const int64_t side = 2 * radius + 1, side_y = stereo ? 1 : side;
  require(width >> (levels - 1) > 0 && height >> (stereo ? 0 : levels - 1) > 0);
  Table out(shape.with(1, levels * side * side_y));
  for_each({shape[0], height, width}, [&](const Index& at) {
    const int64_t n = at[0], y = at[1], x0 = at[2];
    Table volume({stereo ? 1 : height, width});
    for (int64_t c = 0; c < channels; ++c) {
      const double feature = x[0](n, c, y, x0) / std::sqrt(channels);
      const double* other = &x[1].data[((n * channels + c) * height + (stereo ? y : 0)) * width];
      for (size_t i = 0; i < volume.data.size(); ++i) volume.data[i] += feature * other[i];
    }
    for (int64_t l = 0; l < levels; ++l) {
      const double cx = x[2](n, 0, y, x0) / (1 << l);
      const double cy = stereo ? radius : x[2](n, 1, y, x0) / (1 << l);
      for (int64_t k = 0; k < side * side_y; ++k) {
        const int64_t i = k / side_y, j = k % side_y;
        around(cx + i - radius, cy + j - radius, volume.shape[0], volume.shape[1],
               [&](int64_t row, int64_t column, double weight) {
                 out(n, l * side * side_y + k, y, x0) += weight * volume(row, column);
               });
      }
      const int64_t block = stereo ? 1 : 2;
      Table coarser({volume.shape[0] / block, volume.shape[1] / 2});
      for (int64_t row = 0; row < coarser.shape[0] * block; ++row) {
        for (int64_t column = 0; column < coarser.shape[1] * 2; ++column) {
          coarser(row / block, column / 2) += volume(row, column) / (2 * block);
        }
      }
      volume = coarser;
    }
  });
  return out;
}

Sample lookup_sample(Draw& d) {
  const int64_t axes = d.every<int64_t>({2, 2, 1});
  const bool scattered = d.every({false, true});
  const Shape shape = d.shape({2, d.by_size(2, 70), 14, 24}, 300);
  const int64_t shortest = axes == 1 ? shape[3] : std::min(shape[2], shape[3]);
  const int64_t most = shortest < 2 ? 1 : std::min<int64_t>(std::ilogb(shortest) + 1, 4);
  const LookupOptions options{d.option("num_levels", d.any({most, most, d.integer(1, most)})),
                              d.option("radius", d.integer(0, d.by_size(1, 4)))};
  const Table coords = tabulate(shape.with(1, axes), real, [&](const Index& i) {
    return coordinate(d, i[3 - i[1]], shape[3 - i[1]], scattered);
  });
  return {{d.values(shape), d.values(shape), coords},
          [=](Tensors x) { return correlation_lookup(x[0], x[1], x[2], options); },
          [=](Tables x) { return lookup_reference(x, options.num_levels, options.radius); }};
}

Table attention_reference(Tables x, const std::vector<Pair>& shapes) {
  const int64_t channels = x[0].shape[3];
  std::vector<int64_t> starts{0};
  for (const Pair shape : shapes) {
    require(shape.h * shape.w > 0);
    starts.push_back(starts.back() + shape.h * shape.w);
  }
  Table out({x[2].shape[0], x[2].shape[1], x[2].shape[2] * channels});
  for_each(x[2].shape, [&](const Index& i) {
    const int64_t height = shapes[i[3]].h, width = shapes[i[3]].w;
    around(x[1][i + Shape{0}] * width - 0.5, x[1][i + Shape{1}] * height - 0.5, height, width,
           [&](int64_t row, int64_t column, double weight) {
             const double factor = weight * x[2][i];
             for (int64_t c = 0; c < channels; ++c) {
               out(i[0], i[1], i[2] * channels + c) +=
                   factor * x[0](i[0], starts[i[3]] + row * width + column, i[2], c);
             }
           });
  });
  return out;
}

Sample attention_sample(Draw& d) {
  const int64_t levels = d.every<int64_t>({1, 2, 3});
  // The lengths N, Q, M, P and D.
  const Shape lengths =
      d.by_size(true, false) ? d.shape({2, 2, 2, 2, 2}) : d.shape({2, 600, 3, 4, 40}, 60 * levels);
  std::vector<Pair> shapes, given;
  int64_t cells = 0;
  for (int64_t l = 0; l < levels; ++l) {
    const Shape size = d.shape({d.by_size(2, 12), d.by_size(3, 12)});
    shapes.emplace_back(size[0], size[1]);
    given.push_back(d.option("shape", shapes.back()));
    cells += size.elements();
  }
  const Shape points{lengths[0], lengths[1], lengths[2], levels, lengths[3]};
  const Table locations = tabulate(points + Shape{2}, real, [&](const Index& i) {
    const int64_t length = i[5] == 0 ? shapes[i[3]].w : shapes[i[3]].h;
    return (coordinate(d, 0, length, true) + 0.5) / std::max<int64_t>(length, 1);
  });
  return {{d.values({lengths[0], cells, lengths[2], lengths[4]}), locations, d.values(points)},
          [=](Tensors x) { return deformable_attention(x[0], given, x[1], x[2]); },
          [=](Tables x) { return attention_reference(x, shapes); }};
}

/// x is the input, the offsets, the weight and then perhaps the bias and the mask.
Table deform_reference(Tables x, const DeformConvOptions& o) {
  const Shape &input = x[0].shape, &filter = x[2].shape;
  const int64_t taps = filter[2] * filter[3], offset_groups = x[1].shape[1] / (2 * taps);
  Table out(x[1].shape.with(1, filter[0]));
  for_each(out.shape, [&](const Index& at) { out[at] = x.size() > 3 ? x[3](at[1]) : 0; });
  for_each(out.shape.with(1, input[1]), [&](const Index& at) {
    const int64_t n = at[0], c = at[1], y = at[2], x0 = at[3];
    const int64_t group = c / filter[1], group_outputs = filter[0] / (input[1] / filter[1]);
    for (int64_t t = 0; t < taps; ++t) {
      const int64_t i = t / filter[3], j = t % filter[3];
      const int64_t channel = c / (input[1] / offset_groups) * taps + t;
      double read = 0;
      around(x0 * o.stride.w - o.padding.w + j * o.dilation.w + x[1](n, 2 * channel + 1, y, x0),
             y * o.stride.h - o.padding.h + i * o.dilation.h + x[1](n, 2 * channel, y, x0),
             input[2], input[3], [&](int64_t row, int64_t column, double weight) {
               read += weight * x[0](n, c, row, column);
             });
      if (x.size() > 4) read *= x[4](n, channel, y, x0);
      for (int64_t k = group * group_outputs; k < (group + 1) * group_outputs; ++k) {
        out(n, k, y, x0) += x[2](k, c % filter[1], i, j) * read;
      }
    }
  });
  return out;
}

Sample deform_sample(Draw& d) {
  // The groups of the weights and of the offsets.
  const Pair groups = d.every<Pair>({{1, 1}, {1, 2}, {2, 1}, {2, d.by_size(2, 3)}});
  const int64_t extras = d.every<int64_t>({2, 0, 1});  // none, a bias, or a mask too
  const int64_t unit = groups.h == groups.w ? groups.h : groups.h * groups.w;
  const int64_t outputs = groups.h * d.shape({d.by_size(2, 10)})[0];
  Shape input = d.shape({2, d.by_size(2, 20), d.by_size(3, 20), d.by_size(3, 30)}, 300 * unit);
  input[1] *= unit;
  const Pair kernel = d.by_size(true, false) ? d.any<Pair>({{1, 2}, {2, 1}}) : d.pair(2, 3);
  DeformConvOptions o{d.pair(1, 2), 0, d.pair(1, 2)};
  const auto fit = [&](int64_t length, int64_t taps, int64_t dilation) {
    return std::max(d.integer(0, 1), ((taps - 1) * dilation + 2 - length) / 2);
  };
  o.padding = {fit(input[2], kernel.h, o.dilation.h), fit(input[3], kernel.w, o.dilation.w)};
  const Shape per_tap{
      input[0], groups.w * kernel.h * kernel.w,
      (input[2] + 2 * o.padding.h - (kernel.h - 1) * o.dilation.h - 1) / o.stride.h + 1,
      (input[3] + 2 * o.padding.w - (kernel.w - 1) * o.dilation.w - 1) / o.stride.w + 1};
  std::vector<Table> inputs{d.values(input),
                            tabulate(per_tap.with(1, 2 * per_tap[1]), real,
                                     [&](const Index&) { return coordinate(d, 0, 3, false); }),
                            d.values({outputs, input[1] / groups.h, kernel.h, kernel.w})};
  if (extras > 0) inputs.push_back(d.values({outputs}));
  if (extras > 1) inputs.push_back(d.values(per_tap));
  const DeformConvOptions given{d.option("stride", o.stride), d.option("padding", o.padding),
                                d.option("dilation", o.dilation)};
  return {inputs,
          [=](Tensors x) {
            return deform_conv2d(x[0], x[1], x[2], extras > 0 ? x[3] : none, given,
                                 extras > 1 ? x[4] : none);
          },
          [=](Tables x) { return deform_reference(x, o); }};
}

Tensor look_up(const Shape& maps, const Shape& coords, const LookupOptions& options = {1, 1}) {
  return correlation_lookup(floats(maps), floats(maps), floats(coords), options);
}
Tensor attend(const std::vector<Pair>& shapes, const Shape& locations = {1, 5, 2, 1, 3, 2},
              const Shape& weights = {1, 5, 2, 1, 3}) {
  return deformable_attention(floats({1, 6, 2, 4}), shapes, floats(locations), floats(weights));
}
Tensor deform(const Shape& offset, const Shape& weight = {2, 4, 3, 3}, const Tensor& bias = none,
              const DeformConvOptions& options = {}, const Tensor& mask = none) {
  return deform_conv2d(floats({1, 4, 5, 6}), floats(offset), floats(weight), bias, options, mask);
}

const Family family{
    Op{"correlation_lookup",
       lookup_sample,
       {REFUSES(ValueError, "fmap1 must be [N, C, H, W]", look_up({3, 4, 5}, {1, 2, 4, 5})),
        REFUSES(ValueError, "like fmap1",
                correlation_lookup(floats({1, 3, 8, 8}), floats({1, 3, 8, 9}), floats({1}))),
        REFUSES(ValueError, "coords must be [N, 2, H, W]", look_up({1, 3, 4, 5}, {1, 3, 4, 5})),
        REFUSES(ValueError, "(0, 3, 1, 2)", look_up({1, 3, 4, 5}, {1, 4, 5, 2})),
        REFUSES(ValueError, "leaves no pixel on level 2",
                look_up({1, 3, 3, 8}, {1, 2, 3, 8}, {3, 1})),
        REFUSES(ValueError, "width", look_up({1, 3, 8, 3}, {1, 1, 8, 3}, {3, 1})),
        REFUSES(ValueError, "num_levels must be", look_up({1, 3, 4, 5}, {1, 2, 4, 5}, {0, 1})),
        REFUSES(ValueError, "radius must be", look_up({1, 3, 4, 5}, {1, 2, 4, 5}, {1, -1})),
        REFUSES(ValueError, "radius must be", look_up({1, 3, 4, 5}, {1, 2, 4, 5}, {1, huge})),
        REFUSES(TypeError, "needs floats",
                correlation_lookup(ints({1, 1, 8, 8}), ints({1, 1, 8, 8}), ints({1, 2, 8, 8})))}},
    Op{"deformable_attention",
       attention_sample,
       {REFUSES(ValueError, "That sum is 4", attend({{2, 2}})),
        REFUSES(ValueError, "each height in shapes", attend({{-2, -3}})),
        REFUSES(ValueError, "[N, S, M, D]", attend(std::vector<Pair>(9, Pair(INT32_MAX)))),
        REFUSES(ValueError, "locations must be [N, Q, M, L, P, 2]", attend({{1, 3}, {1, 3}})),
        REFUSES(ValueError, "locations must be", attend({{2, 3}}, {1, 5, 3, 1, 3, 2})),
        REFUSES(ValueError, "weights must be [N, Q, M, L, P]",
                attend({{2, 3}}, {1, 5, 2, 1, 3, 2}, {1, 5, 2, 3})),
        REFUSES(ValueError, "value must be",
                deformable_attention(floats({1, 6, 8}), {{2, 3}}, floats({1}), floats({1})))}},
    Op{"deform_conv2d",
       deform_sample,
       {REFUSES(ValueError, "[N, 2 * G * kh * kw, H', W'] = [1, 18 * G, 3, 4]",
                deform({1, 9, 3, 4})),
        REFUSES(ValueError, "offset must be", deform({1, 18, 5, 6})),
        REFUSES(ValueError, "divide the 4 channels", deform({1, 54, 3, 4})),
        REFUSES(ValueError, "weight must be [out, C / groups", deform({1, 18, 3, 4}, {2, 3, 3, 3})),
        REFUSES(ValueError, "groups divides both", deform({1, 18, 3, 4}, {3, 2, 3, 3})),
        REFUSES(ValueError, "bias must be", deform({1, 18, 3, 4}, {2, 4, 3, 3}, floats({3}))),
        REFUSES(ValueError, "stride", deform({1, 18, 3, 4}, {2, 4, 3, 3}, none, {.stride = 0})),
        REFUSES(ValueError, "mask must be [N, G * kh * kw, H', W']",
                deform({1, 18, 3, 4}, {2, 4, 3, 3}, none, {}, floats({1, 18, 3, 4})))}},
};

}  // namespace
}  // namespace pullback::test
