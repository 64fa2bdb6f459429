// Matrix products and correlation.
#include "tests/catalogue/catalogue.h"

namespace pullback::test {
namespace {

Sample matmul_sample(Draw& d) {
  const Shape s = d.shape({3, 2, 150, 150}, 40);
  const int64_t m = s[2], k = s[3], n = d.shape({70})[0];
  const std::pair<Shape, Shape> forms[] = {{{m, k}, {k, n}},
                                           {{k}, {k, n}},
                                           {{m, k}, {k}},
                                           {{k}, {k}},
                                           {{s[0], m, k}, {k, n}},
                                           {{m, k}, {s[0], k, n}},
                                           {{k}, {s[0], k, n}},
                                           {{s[0], m, k}, {s[0], k, n}},
                                           {{s[0], 1, m, k}, {s[1], k, n}}};
  const auto& form = forms[d.every({0, 1, 2, 3, 4, 5, 6, 7, 8})];
  return {{d.values(form.first), d.values(form.second)},
          [](Tensors x) { return matmul(x[0], x[1]); },
          [=](Tables x) {
            const bool row = x[0].rank() == 1, column = x[1].rank() == 1;
            const Table a = row ? x[0].as({1, k}) : x[0], b = column ? x[1].as({k, 1}) : x[1];
            const Shape batch =
                broadcast(a.shape.part(0, a.rank() - 2), b.shape.part(0, b.rank() - 2));
            const Table out =
                tabulate(batch + Shape{a.shape[-2], b.shape[-1]}, real, [&](const Index& i) {
                  Index left = i, right = i;
                  double sum = 0;
                  for (int64_t p = 0; p < k; ++p) {
                    left[-1] = right[-2] = p;
                    sum += a[left] * b[right];
                  }
                  return sum;
                });
            return out.as(batch + (row ? Shape() : Shape{m}) + (column ? Shape() : Shape{n}));
          }};
}

Sample linear_sample(Draw& d) {
  const Shape s = d.shape({3, 70, 300}, 40);
  const int64_t outputs = d.shape({70})[0];
  const Shape input = s.part(d.every({0, 1, 2}), 3);
  const bool biased = d.every({true, false});
  return {{d.values(input), d.values({outputs, s[2]}), d.values({outputs})},
          [=](Tensors x) { return linear(x[0], x[1], biased ? x[2] : none); },
          [=](Tables x) {
            return tabulate(input.with(-1, outputs), real, [&](Index i) {
              const int64_t o = i[-1];
              double sum = biased ? x[2](o) : 0;
              for (i[-1] = 0; i[-1] < s[2]; ++i[-1]) sum += x[0][i] * x[1](o, i[-1]);
              return sum;
            });
          }};
}

/// A window that slides over an image [N, C, H, W].
struct Sliding {
  Pair kernel = 1, stride = 1, padding = 0, dilation = 1;

  /// Stride and dilation are each 1, as is usual, or drawn per axis.
  static Sliding draw(Draw& d, Pair kernel) {
    const bool strided = d.every({false, true}), dilated = d.every({false, true});
    return {kernel, strided ? d.pair(1, 3) : 1, d.pair(0, d.by_size(1, 3)),
            dilated ? d.pair(1, d.by_size(2, 3)) : 1};
  }
  Sliding as_options(Draw& d) const {
    return {d.option("kernel_size", kernel), d.option("stride", stride),
            d.option("padding", padding), d.option("dilation", dilation)};
  }

  /// How many fewer places than pixels the window has at stride 1.
  Pair margin() const {
    return {(kernel.h - 1) * dilation.h - 2 * padding.h,
            (kernel.w - 1) * dilation.w - 2 * padding.w};
  }
  /// The shape, enlarged until the window fits.
  Shape around(Shape image) const {
    image[2] += std::max<int64_t>(margin().h, 0);
    image[3] += std::max<int64_t>(margin().w, 0);
    return image;
  }
  Shape places(const Shape& image) const {
    require(image[2] > margin().h && image[3] > margin().w);
    return {(image[2] - margin().h - 1) / stride.h + 1, (image[3] - margin().w - 1) / stride.w + 1};
  }
  /// Calls visit(y, x) for each tap of window (i, j) that is inside the image.
  template <class Visit>
  void taps(const Shape& image, int64_t i, int64_t j, const Visit& visit) const {
    for (int64_t dy = 0; dy < kernel.h; ++dy) {
      for (int64_t dx = 0; dx < kernel.w; ++dx) {
        const int64_t y = i * stride.h - padding.h + dy * dilation.h;
        const int64_t x = j * stride.w - padding.w + dx * dilation.w;
        if (y >= 0 && y < image[2] && x >= 0 && x < image[3]) visit(y, x);
      }
    }
  }
};

/// Over window (i, j) of image n and all channels, the sum of a times b at a shift.
double patch_product(const Table& a, const Table& b, const Sliding& w, int64_t n, int64_t i,
                     int64_t j, Pair shift) {
  double sum = 0;
  w.taps(a.shape, i, j, [&](int64_t y, int64_t x) {
    const int64_t row = y + shift.h, column = x + shift.w;
    if (row < 0 || row >= b.shape[2] || column < 0 || column >= b.shape[3]) return;
    for (int64_t c = 0; c < a.shape[1]; ++c) sum += a(n, c, y, x) * b(n, c, row, column);
  });
  return sum;
}

Sample correlation_cost_sample(Draw& d) {
  const bool last = d.every({false, true});
  const int64_t k = d.every({1, 1, 3}), s1 = d.every<int64_t>({1, d.integer(2, 4)});
  const int64_t s2 = d.every<int64_t>({1, d.any({2, 2, 3, 4})});
  const int64_t m = d.integer(0, d.by_size(1, k == 1 ? 6 : 3) * s2 + s2 - 1);
  const int64_t p = d.any({m, m + k / 2, d.integer(m / 2, m + 1)}), r = m / s2, side = 2 * r + 1;
  const CorrelationOptions options{
      d.option("kernel_size", k), d.option("max_displacement", m),
      d.option("stride_1", s1),   d.option("stride_2", s2),
      d.option("pad", p),         last ? DataFormat::channels_last : DataFormat::channels_first};
  const Sliding w{k, s1, p - m, 1};
  const Shape s = d.shape({2, 70, d.by_size(3, 24), 90}, side * side * k * k * 2), in = w.around(s);
  const Shape given = last ? Shape{in[0], in[2], in[3], in[1]} : in;
  return {{d.values(given), d.values(given)},
          [=](Tensors x) { return correlation_cost(x[0], x[1], options); },
          [=](Tables x) {
            const Table a = last ? channels_first(x[0]) : x[0];
            const Table b = last ? channels_first(x[1]) : x[1];
            const Table out =
                tabulate(Shape{in[0], side * side} + w.places(in), real, [&](const Index& i) {
                  require(in[1] > 0);
                  const Pair shift((i[1] / side - r) * s2, (i[1] % side - r) * s2);
                  return patch_product(a, b, w, i[0], i[2], i[3], shift) / (k * k * in[1]);
                });
            return last ? channels_last(out) : out;
          }};
}

Sample spatial_correlation_sample_sample(Draw& d) {
  const Sliding w = Sliding::draw(d, d.every<Pair>({1, d.pair(1, 3)})), o = w.as_options(d);
  const Pair patch =
      d.every<Pair>({d.pair(1, d.by_size(2, 9)), {1, d.integer(2, d.by_size(3, 40))}});
  const Pair step = d.every<Pair>({1, d.pair(1, d.any({3, 3, 20}))}),
             offset = d.coin() ? d.pair(-2, 2) : 0;
  const bool last = d.every({false, true});
  const SpatialCorrelationOptions options{
      o.kernel,
      d.option("patch_size", patch),
      o.stride,
      o.padding,
      o.dilation,
      d.option("dilation_patch", step),
      d.option("offset", offset),
      last ? DataFormat::channels_last : DataFormat::channels_first};
  const Shape in =
      w.around(d.shape({2, 70, 20, 90}, patch.h * patch.w * w.kernel.h * w.kernel.w * 3));
  const Shape given = last ? Shape{in[0], in[2], in[3], in[1]} : in;
  return {{d.values(given), d.values(given)},
          [=](Tensors x) { return spatial_correlation_sample(x[0], x[1], options); },
          [=](Tables x) {
            const Table a = last ? channels_first(x[0]) : x[0];
            const Table b = last ? channels_first(x[1]) : x[1];
            const Table out =
                tabulate(Shape{in[0], patch.h, patch.w} + w.places(in), real, [&](const Index& i) {
                  const Pair shift((i[1] - (patch.h - 1) / 2) * step.h + offset.h,
                                   (i[2] - (patch.w - 1) / 2) * step.w + offset.w);
                  return patch_product(a, b, w, i[0], i[3], i[4], shift);
                });
            return last ? permuted(out, {0, 3, 4, 1, 2}) : out;
          }};
}

Tensor image() { return floats({1, 4, 4, 4}); }
Tensor cost(const CorrelationOptions& options) {
  return correlation_cost(image(), image(), options);
}
Tensor patches(const SpatialCorrelationOptions& options) {
  return spatial_correlation_sample(image(), image(), options);
}

const Family family{
    Op{"matmul",
       matmul_sample,
       {REFUSES(ValueError, "[..., m, k] and [..., k, n]", matmul(floats({2, 3}), floats({2, 3}))),
        REFUSES(ValueError, "do not broadcast", matmul(floats({2, 1, 1}), floats({3, 1, 1}))),
        REFUSES(TypeError, "needs floats", matmul(ints({2, 2}), ints({2, 2})))}},
    Op{"linear",
       linear_sample,
       {REFUSES(ValueError, "weight must be [out, in]", linear(floats({2, 3}), floats({3, 2}))),
        REFUSES(ValueError, "bias must be", linear(floats({3}), floats({2, 3}), floats({3})))}},
    Op{"correlation_cost",
       correlation_cost_sample,
       {REFUSES(ValueError, "stride_1 must be at least 1", cost({.stride_1 = 0})),
        REFUSES(ValueError, "stride_2 must be at least 1", cost({.stride_2 = 0})),
        REFUSES(ValueError, "kernel_size must be odd", cost({.kernel_size = 2})),
        REFUSES(ValueError, "pad must be at least 0", cost({.pad = -1})),
        REFUSES(ValueError, "max_displacement 1000000", cost({.max_displacement = 1'000'000})),
        REFUSES(MemoryError, "4000004000001",
                cost({.max_displacement = 1'000'000, .pad = 1'000'000})),
        REFUSES(ValueError, "input_b must be", correlation_cost(image(), floats({1, 4, 4, 3}), {})),
        REFUSES(ValueError, "input_a must be", correlation_cost(floats({4}), floats({4}), {})),
        REFUSES(TypeError, "floats",
                correlation_cost(ints({1, 1, 1, 1}), ints({1, 1, 1, 1}), {}))}},
    Op{"spatial_correlation_sample",
       spatial_correlation_sample_sample,
       {REFUSES(ValueError, "patch_size", patches({.patch_size = {1, 0}})),
        REFUSES(ValueError, "stride", patches({.stride = 0})),
        REFUSES(ValueError, "padding", patches({.padding = -1})),
        REFUSES(ValueError, "does not fit", patches({.kernel_size = 5})),
        REFUSES(MemoryError, "2000000", patches({.patch_size = 2'000'000})),
        REFUSES(ValueError, "input2 must be", spatial_correlation_sample(image(), floats({4})))}},
};

}  // namespace
}  // namespace pullback::test
