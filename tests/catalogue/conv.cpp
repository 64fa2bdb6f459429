// Convolution and pooling, of images (2 axes) and of volumes (3).
#include "tests/catalogue/catalogue.h"

namespace pullback::test {
namespace {

/// The list of `element(axis)` for each axis.
template <class Element>
Shape per_axis(int axes, const Element& element) {
  Shape list;
  for (int axis = 0; axis < axes; ++axis) list.push_back(element(axis));
  return list;
}
Shape drawn(Draw& d, int axes, int64_t low, int64_t high) {
  return per_axis(axes, [&](int) { return d.integer(low, high); });
}
Pair pair(const Shape& list) { return {list[0], list[1]}; }
Triple triple(const Shape& list) { return {list[0], list[1], list[2]}; }

/// A window that slides over the last axes of [N, C, ...].
struct Sliding {
  Shape kernel, stride, dilation;
  Shape before, after;  // the padding

  /// With no padding.
  static Sliding draw(Draw& d, const Shape& kernel, bool strided, bool dilated) {
    const int axes = kernel.rank();
    return {kernel, drawn(d, axes, 1, strided ? 3 : 1),
            drawn(d, axes, 1, dilated ? d.by_size(2, 3) : 1), drawn(d, axes, 0, 0),
            drawn(d, axes, 0, 0)};
  }
  Sliding as_options(Draw& d) const {
    return {d.option("kernel_size", kernel), d.option("stride", stride),
            d.option("dilation", dilation), d.option("padding", before), after};
  }

  int axes() const { return kernel.rank(); }
  /// How many fewer places than pixels the window has at stride 1.
  int64_t margin(int axis) const {
    return (kernel[axis] - 1) * dilation[axis] - before[axis] - after[axis];
  }
  /// The size, enlarged until the window fits.
  Shape around(const Shape& size) const {
    return per_axis(axes(), [&](int a) { return size[a] + std::max<int64_t>(margin(a), 0); });
  }
  Shape places(const Shape& size) const {
    return per_axis(axes(), [&](int a) {
      require(size[a] > margin(a));
      return (size[a] - margin(a) - 1) / stride[a] + 1;
    });
  }

  /// One tap of one window that is inside the image. Each number is a row-major offset.
  struct Read {
    int64_t place, tap, pixel;
  };
  std::vector<Read> reads(const Shape& size, const Shape& places) const {
    std::vector<Read> all{{0, 0, 0}};
    for (int a = 0; a < axes(); ++a) {
      std::vector<Read> longer;
      for (const Read& outer : all) {
        for (int64_t place = 0; place < places[a]; ++place) {
          for (int64_t tap = 0; tap < kernel[a]; ++tap) {
            const int64_t pixel = place * stride[a] - before[a] + tap * dilation[a];
            if (pixel < 0 || pixel >= size[a]) continue;
            longer.push_back({outer.place * places[a] + place, outer.tap * kernel[a] + tap,
                              outer.pixel * size[a] + pixel});
          }
        }
      }
      all = std::move(longer);
    }
    return all;
  }
};

/// The shape of a sample's input or output, which may lack the batch axis.
struct Images {
  int64_t batch, channels;
  Shape size;
  bool batched;

  Shape shape() const { return (batched ? Shape{batch, channels} : Shape{channels}) + size; }
  Images with(int64_t other_channels, const Shape& other_size) const {
    return {batch, other_channels, other_size, batched};
  }
  /// The offset of a plane's first element.
  int64_t plane(int64_t n, int64_t c) const { return (n * channels + c) * size.elements(); }
};

Images draw_images(Draw& d, int axes, int64_t most_channels, int64_t cost) {
  const Shape most = axes == 2 ? Shape{30, 80} : Shape{10, 14, 40};
  const Shape s = d.shape(Shape{4, most_channels} + most, cost);
  return {s[0], s[1], s.part(2, s.rank()), s[0] != 1 || d.coin()};
}

// ---- Convolution ----

enum class Form { plain, strided, dilated, grouped, depthwise };

/// What a convolution and a transposed one draw alike.
struct Convolution {
  Convolution(Draw& d, int axes) {
    const int64_t usual = d.by_size(2, 3), most = axes == 2 ? d.by_size(3, 5) : usual;
    const Shape kernel =
        d.every({drawn(d, axes, 1, 1), drawn(d, axes, usual, usual), drawn(d, axes, 1, most)});
    form = d.every({Form::plain, Form::strided, Form::dilated, Form::grouped, Form::depthwise});
    const auto has = [&](Form feature) { return form == feature || (form > feature && d.coin()); };
    const bool strided = has(Form::strided), dilated = has(Form::dilated);
    window = Sliding::draw(d, kernel, strided, dilated);
    // The padding is often wider than the kernel, so that some windows hold no pixel.
    window.before = window.after = drawn(d, axes, 0, d.any<int64_t>({0, 1, 1, d.by_size(1, 4)}));

    const bool depthwise = form == Form::depthwise;
    groups = form < Form::grouped ? 1 : d.integer(2, d.by_size(2, depthwise ? 20 : 4));
    outputs = groups * d.shape({depthwise ? 2 : d.by_size(2, 40 / groups)})[0];
    const int64_t cost = (outputs + groups) * (kernel.elements() + 2) * (axes - 1);
    input = draw_images(d, axes, depthwise ? 1 : 40, cost * d.by_size(1, groups > 1 ? 2 : 1));
    if (depthwise) input.channels = std::min<int64_t>(input.channels, 1);
    input.channels *= groups;
    biased = d.integer(0, 3) > 0;
  }

  /// The result before any product is added.
  Table bias_alone(const Images& result, const Table& bias) const {
    Table out(result.shape());
    const int64_t pixels = result.size.elements();
    for (int64_t i = 0; biased && i < std::ssize(out.data); ++i) {
      out.data[i] = bias(i / pixels % outputs);
    }
    return out;
  }

  /// Calls visit(n, o, c, kernel) for each image, channel o of `narrow` and channel c of `wide` in
  /// the same group. `kernel` is the offset of their kernel in a weight [narrow, wide / groups,
  /// ...].
  template <class Visit>
  void pairs(const Images& wide, const Images& narrow, const Visit& visit) const {
    const int64_t per_group = wide.channels / groups;
    for_each({input.batch, narrow.channels, per_group}, [&](const Index& i) {
      const int64_t group = i[1] / (narrow.channels / groups);
      visit(i[0], i[1], group * per_group + i[2],
            (i[1] * per_group + i[2]) * window.kernel.elements());
    });
  }

  Form form;
  Sliding window;
  int64_t groups, outputs;
  Images input;
  bool biased;
};

Sample convolution(Draw& d, int axes) {
  Convolution c(d, axes);
  Sliding& w = c.window;
  const bool same = c.form != Form::plain && w.stride.elements() == 1 && d.coin();
  for (int a = 0; same && a < axes; ++a) {
    const int64_t zeros = (w.kernel[a] - 1) * w.dilation[a];
    w.before[a] = zeros / 2;
    w.after[a] = zeros - zeros / 2;
  }
  const Sliding o = w.as_options(d);
  const int64_t groups = d.option("groups", c.groups);
  const Images in = c.input.with(c.input.channels, w.around(c.input.size));
  const Shape weight = Shape{c.outputs, in.channels / c.groups} + w.kernel;
  return {{d.values(in.shape()), d.values(weight), d.values({c.outputs})},
          [=](Tensors x) {
            const Tensor bias = c.biased ? x[2] : none;
            if (axes == 2) {
              ConvOptions options{pair(o.stride), pair(o.before), pair(o.dilation), groups};
              if (same) options.padding = "same";
              return conv2d(x[0], x[1], bias, options);
            }
            Conv3dOptions options{triple(o.stride), triple(o.before), triple(o.dilation), groups};
            if (same) options.padding = "same";
            return conv3d(x[0], x[1], bias, options);
          },
          [=](Tables x) {
            const Images result = in.with(c.outputs, w.places(in.size));
            Table out = c.bias_alone(result, x[2]);
            const auto reads = w.reads(in.size, result.size);
            c.pairs(in, result, [&](int64_t n, int64_t to, int64_t from, int64_t kernel) {
              const int64_t sums = result.plane(n, to), image = in.plane(n, from);
              for (const auto [place, tap, pixel] : reads) {
                out.data[sums + place] += x[1].data[kernel + tap] * x[0].data[image + pixel];
              }
            });
            return out;
          }};
}

Sample transposed_convolution(Draw& d, int axes) {
  Convolution c(d, axes);
  Sliding& w = c.window;
  const Images in = c.input;
  const Shape extra =
      per_axis(axes, [&](int a) { return d.integer(0, std::max(w.stride[a], w.dilation[a]) - 1); });
  const auto length = [&](int a) {
    return (in.size[a] - 1) * w.stride[a] + w.margin(a) + extra[a] + 1;
  };
  for (int a = 0; a < axes; ++a) {
    while (length(a) < 1 && w.before[a] > 0) w.after[a] = --w.before[a];
  }
  const Images result = in.with(c.outputs, per_axis(axes, length));
  const Sliding o = w.as_options(d);
  const Shape output_padding = d.option("output_padding", extra);
  const int64_t groups = d.option("groups", c.groups);
  const Shape weight = Shape{in.channels, c.outputs / c.groups} + w.kernel;
  return {{d.values(in.shape()), d.values(weight), d.values({c.outputs})},
          [=](Tensors x) {
            const Tensor bias = c.biased ? x[2] : none;
            if (axes == 2) {
              return conv_transpose2d(
                  x[0], x[1], bias,
                  {pair(o.stride), pair(o.before), pair(output_padding), pair(o.dilation), groups});
            }
            return conv_transpose3d(x[0], x[1], bias,
                                    {triple(o.stride), triple(o.before), triple(output_padding),
                                     triple(o.dilation), groups});
          },
          [=](Tables x) {
            require(in.size.elements() > 0);
            Table out = c.bias_alone(result, x[2]);
            const auto reads = w.reads(result.size, in.size);
            c.pairs(result, in, [&](int64_t n, int64_t from, int64_t to, int64_t kernel) {
              const int64_t sums = result.plane(n, to), image = in.plane(n, from);
              for (const auto [place, tap, pixel] : reads) {
                out.data[sums + pixel] += x[1].data[kernel + tap] * x[0].data[image + place];
              }
            });
            return out;
          }};
}

// ---- Pooling ----

enum class Pool { max, average };

Tensor pool(Pool kind, const Tensor& x, const Sliding& o) {
  if (o.axes() == 2 && kind == Pool::max) {
    return max_pool2d(x, pair(o.kernel), {pair(o.stride), pair(o.before), pair(o.dilation)});
  }
  if (o.axes() == 2) return avg_pool2d(x, pair(o.kernel), {pair(o.stride), pair(o.before)});
  if (kind == Pool::max) {
    return max_pool3d(x, triple(o.kernel),
                      {triple(o.stride), triple(o.before), triple(o.dilation)});
  }
  return avg_pool3d(x, triple(o.kernel), {triple(o.stride), triple(o.before)});
}

Sample pooling(Draw& d, int axes, Pool kind) {
  const int64_t most = axes == 2 ? d.by_size(3, 5) : 3;
  const Shape kernel = d.every({drawn(d, axes, 2, 2), drawn(d, axes, 1, most)});
  const bool strided = d.every({false, true}),
             dilated = kind == Pool::max && d.every({false, true});
  Sliding w = Sliding::draw(d, kernel, strided, dilated);
  if (d.coin()) w.stride = kernel;
  // With dilation, more padding than this could leave a window with no pixel.
  w.before = w.after = per_axis(
      axes, [&](int a) { return dilated ? int64_t{kernel[a] > 2} : d.integer(0, kernel[a] / 2); });
  const Sliding o = w.as_options(d);
  Images in = draw_images(d, axes, 20, axes == 2 ? 60 : 120);
  in.size = w.around(in.size);
  return {{d.values(in.shape())},
          [=](Tensors x) { return pool(kind, x[0], o); },
          [=](Tables x) {
            const Images result = in.with(in.channels, w.places(in.size));
            Table out(result.shape());
            if (kind == Pool::max) std::ranges::fill(out.data, -INFINITY);
            const auto reads = w.reads(in.size, result.size);
            const auto taps = static_cast<double>(kernel.elements());
            for_each({in.batch, in.channels}, [&](const Index& i) {
              const int64_t pooled = result.plane(i[0], i[1]), image = in.plane(i[0], i[1]);
              for (const auto [place, tap, pixel] : reads) {
                double& so_far = out.data[pooled + place];
                const double value = x[0].data[image + pixel];
                so_far = kind == Pool::max ? std::max(so_far, value) : so_far + value / taps;
              }
            });
            for (const double value : out.data) require(value > -INFINITY);
            return out;
          }};
}

Tensor image() { return floats({1, 4, 4, 4}); }
Tensor volume() { return floats({1, 4, 4, 4, 4}); }

const Family family{
    Op{"conv2d",
       [](Draw& d) { return convolution(d, 2); },
       {REFUSES(ValueError, "weight must be [out, in, kh", conv2d(image(), floats({1, 3, 1, 1}))),
        REFUSES(ValueError, "in / groups", conv2d(image(), image(), none, {.groups = 2})),
        REFUSES(ValueError, "groups must be at least 1",
                conv2d(image(), image(), none, {.groups = 0})),
        REFUSES(ValueError, "divide the 4 input", conv2d(image(), image(), none, {.groups = 3})),
        REFUSES(ValueError, "divide the 3 output",
                conv2d(image(), floats({3, 2, 1, 1}), none, {.groups = 2})),
        REFUSES(ValueError, "bias must be", conv2d(image(), image(), floats({2}))),
        REFUSES(ValueError, "does not fit", conv2d(image(), floats({1, 4, 5, 5}))),
        REFUSES(ValueError, "'same' needs a stride of 1",
                conv2d(image(), image(), none, {.stride = {1, 2}, .padding = "same"})),
        REFUSES(ValueError, "stride", conv2d(image(), image(), none, {.stride = 0}))}},
    Op{"conv3d",
       [](Draw& d) { return convolution(d, 3); },
       {REFUSES(ValueError, "input must be [N, C, D, H, W]", conv3d(floats({4, 4, 4}), volume())),
        REFUSES(ValueError, "weight must be [out, in, kd", conv3d(volume(), image())),
        REFUSES(ValueError, "kernel_size (5, 1, 1)", conv3d(volume(), floats({1, 4, 5, 1, 1}))),
        REFUSES(ValueError, "padding", conv3d(volume(), volume(), none, {.padding = {-1, 0, 0}})),
        REFUSES(MemoryError, "too large", conv3d(volume(), volume(), none, {.padding = 1 << 30})),
        REFUSES(TypeError, "floats", conv3d(ints({1, 1, 1, 1}), ints({1, 1, 1, 1, 1})))}},
    Op{"conv_transpose2d",
       [](Draw& d) { return transposed_convolution(d, 2); },
       {REFUSES(ValueError, "weight must be [in, out", conv_transpose2d(image(), image())),
        REFUSES(ValueError, "divide the 4 input",
                conv_transpose2d(image(), floats({4, 1, 1, 1}), none, {.groups = 3})),
        REFUSES(ValueError, "bias must be",
                conv_transpose2d(image(), floats({4, 1, 1, 1}), floats({1}), {.groups = 2})),
        REFUSES(ValueError, "output_padding",
                conv_transpose2d(image(), floats({4, 1, 1, 1}), none, {.output_padding = 1}))}},
    Op{"conv_transpose3d",
       [](Draw& d) { return transposed_convolution(d, 3); },
       {REFUSES(ValueError, "weight must be [in, out, kd", conv_transpose3d(volume(), volume())),
        REFUSES(
            ValueError, "leaves no pixel",
            conv_transpose3d(volume(), floats({4, 1, 1, 1, 1}), none, {.padding = {2, 0, 0}}))}},
    Op{"max_pool2d",
       [](Draw& d) { return pooling(d, 2, Pool::max); },
       {REFUSES(ValueError, "at most half", max_pool2d(image(), 2, {.padding = 2})),
        REFUSES(ValueError, "holds no pixel", max_pool2d(floats({1, 1, 1}), 2, {{}, 1, 2})),
        REFUSES(ValueError, "input must be [N, C, H, W]", max_pool2d(floats({4, 4}), 2))}},
    Op{"max_pool3d",
       [](Draw& d) { return pooling(d, 3, Pool::max); },
       {REFUSES(ValueError, "at most half", max_pool3d(volume(), 2, {.padding = {2, 0, 0}})),
        REFUSES(ValueError, "holds no pixel",
                max_pool3d(floats({1, 1, 4, 4}), 2, {{}, {1, 0, 0}, 2})),
        REFUSES(ValueError, "input must be [N, C, D, H, W]", max_pool3d(floats({4, 4, 4}), 2))}},
    Op{"avg_pool2d",
       [](Draw& d) { return pooling(d, 2, Pool::average); },
       {REFUSES(ValueError, "kernel_size", avg_pool2d(image(), 0))}},
    Op{"avg_pool3d",
       [](Draw& d) { return pooling(d, 3, Pool::average); },
       {REFUSES(ValueError, "does not fit", avg_pool3d(volume(), {5, 1, 1})),
        REFUSES(ValueError, "stride", avg_pool3d(volume(), 2, {.stride = Triple(0, 1, 1)}))}},
};

}  // namespace
}  // namespace pullback::test
