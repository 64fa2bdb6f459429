#include "tests/catalogue/catalogue.h"
#include "tests/catalogue/references.h"

namespace pullback::test {
namespace {

// ---- The taps of one axis ----

struct Tap {
  int64_t pixel;
  double weight, slope;
};
using Taps = std::vector<Tap>;
/// From a coordinate and the length of its axis.
using Rule = std::function<Taps(double, int64_t)>;

Taps linear_taps(double x) {
  const auto left = static_cast<int64_t>(std::floor(x));
  return {{left, left + 1 - x, -1}, {left + 1, x - left, 1}};
}

Rule resampler_rule(Boundary boundary) {
  return [=](double x, int64_t n) {
    if (boundary == Boundary::zeros) return x > -1 && x < n ? linear_taps(x) : Taps();
    if (boundary == Boundary::interior) return x >= 0 && x < n - 1 ? linear_taps(x) : Taps();
    require(n > 0);
    return linear_taps(std::clamp<double>(x, 0, n - 1));
  };
}

double padded(double x, int64_t n, const GridSampleOptions& o) {
  if (o.padding_mode == Padding::zeros) return x;
  require(n > 0);
  const double low = o.align_corners ? 0 : -0.5, high = n - 1 - low;
  while (o.padding_mode == Padding::reflection && n > 1 && (x < low || x > high)) {
    x = x < low ? 2 * low - x : 2 * high - x;
  }
  return std::clamp<double>(x, 0, n - 1);
}

/// Keys' cubic convolution.
double cubic(double t) {
  constexpr double a = -0.75;
  return t <= 1 ? (a + 2) * t * t * t - (a + 3) * t * t + 1
                : a * (t * t * t - 5 * t * t + 8 * t - 4);
}

Taps grid_taps(double x, int64_t n, const GridSampleOptions& o) {
  if (o.mode == Mode::bilinear) return linear_taps(padded(x, n, o));
  if (o.mode == Mode::nearest) return {{std::lrint(padded(x, n, o)), 1}};
  Taps taps;
  for (const int step : {-1, 0, 1, 2}) {
    const double pixel = std::floor(x) + step;
    taps.push_back({std::lrint(padded(pixel, n, o)), cubic(std::abs(x - pixel))});
  }
  return taps;
}

// ---- Whole images, with channels last ----

/// Calls visit(point, pixel, weight, slopes) for each tap inside the image. Points and pixels are
/// numbered through the whole batch.
void for_each_tap(const Shape& image, const Table& warp, const Rule& rule,
                  const std::function<void(int64_t, int64_t, double, const double*)>& visit) {
  if (image[-1] == 0) return;
  const int rank = image.rank() - 2;
  const int64_t width = image[-2], height = image[-3], depth = rank == 3 ? image[1] : 1;
  const int64_t points = warp.shape.part(1, warp.rank() - 1).elements();
  for (int64_t point = 0; point < image[0] * points; ++point) {
    Taps axes[3] = {{}, {}, {{0, 1, 0}}};
    for (int axis = 0; axis < rank; ++axis) {
      const int64_t n = image[-2 - axis];
      axes[axis] = rule(warp.data[point * rank + axis], n);
      std::erase_if(axes[axis], [=](const Tap& tap) { return tap.pixel < 0 || tap.pixel >= n; });
    }
    for (const Tap& z : axes[2]) {
      for (const Tap& y : axes[1]) {
        for (const Tap& x : axes[0]) {
          const double slopes[] = {x.slope * y.weight * z.weight, x.weight * y.slope * z.weight,
                                   x.weight * y.weight * z.slope};
          visit(point, ((point / points * depth + z.pixel) * height + y.pixel) * width + x.pixel,
                x.weight * y.weight * z.weight, slopes);
        }
      }
    }
  }
}

Table sampled(const Table& image, const Table& warp, const Rule& rule) {
  const int64_t channels = image.shape[-1];
  Table out(warp.shape.with(-1, channels));
  for_each_tap(image.shape, warp, rule, [&](int64_t point, int64_t pixel, double weight, auto) {
    for (int64_t c = 0; c < channels; ++c) {
      out.data[point * channels + c] += weight * image.data[pixel * channels + c];
    }
  });
  return out;
}

Table splatted(const Table& values, const Table& warp, const Shape& image) {
  const int64_t channels = image[-1];
  Table out(image);
  for_each_tap(image, warp, resampler_rule(Boundary::zeros),
               [&](int64_t point, int64_t pixel, double weight, auto) {
                 for (int64_t c = 0; c < channels; ++c) {
                   out.data[pixel * channels + c] += weight * values.data[point * channels + c];
                 }
               });
  return out;
}

// ---- Samples ----

/// A float32 coordinate from -1 to 1 finds its place only to about 1e-7 of the axis. On a longer
/// axis than this, that alone would exceed the suites' tolerance.
Shape resolvable(Shape size) {
  for (int axis = 0; axis < size.rank(); ++axis) size[axis] = std::min<int64_t>(size[axis], 83);
  return size;
}

/// An image's shape, and pixel coordinates in and around it that keep clear of every kink.
struct Scene {
  /// Points that are meant for a grid have the image's rank. Others may have any.
  Scene(Draw& d, bool for_grid, int64_t taps_per_axis = 2) : rank(d.every({2, 3})) {
    const Shape most = Shape{12, 40, 150}.part(3 - rank, 3);
    const bool crowded = d.by_size(false, d.integer(0, 3) == 0);  // many points, few channels
    const Shape ends = d.shape({crowded ? 1 : 2, d.by_size(2, crowded ? 3 : 140)});
    const int64_t cost = (ends.elements() + 8) * taps_per_axis * taps_per_axis * (rank - 1) * 4;
    size = d.shape(most, ends.elements() * 40 + 1);
    if (for_grid) size = resolvable(size);
    image = Shape{ends[0]} + size + Shape{ends[1]};
    Shape points = d.shape(d.by_size(true, false) ? Shape{2, 2, 3}.part(3 - rank, 3) : most, cost);
    if (crowded) points = Shape{1, d.integer(60, 150), d.integer(100, 250)}.part(3 - rank, 3);
    if (!for_grid) points = d.any({points, points, Shape{points.elements()}, Shape()});

    const bool scattered = d.coin();
    warp = tabulate(Shape{ends[0]} + points + Shape{rank}, real, [&](const Index& i) {
      const int axis = -1 - static_cast<int>(i[-1]);
      const int64_t n = size[axis];
      int64_t whole = d.integer(0, 7) == 0 ? d.integer(-2 * n - 2, 3 * n) : d.integer(-1, n - 1);
      if (!scattered && points.rank() == rank) {
        whole = i[axis - 1] * n / points[axis] - d.integer(0, 1);
      }
      return whole + d.any({0.0, 0.5}) + d.number(0.1, 0.4);
    });
  }
  Shape values() const { return warp.shape.with(-1, image[-1]); }

  int rank;
  Shape size, image;
  Table warp{Shape()};
};

DataFormat any_format(Draw& d) {
  return d.every({DataFormat::channels_last, DataFormat::channels_first});
}
Table to_format(const Table& x, DataFormat format) {
  return format == DataFormat::channels_last ? x : channels_first(x);
}
Table from_format(const Table& x, DataFormat format) {
  return format == DataFormat::channels_last ? x : channels_last(x);
}

Sample resampler_sample(Draw& d) {
  const Scene scene(d, false);
  const DataFormat format = any_format(d);
  const Boundary boundary =
      d.every({Boundary::zeros, Boundary::zeros, Boundary::interior, Boundary::border});
  return {{to_format(d.values(scene.image), format), scene.warp},
          [=](Tensors x) {
            return resampler(x[0], x[1], {boundary, format});
          },
          [=](Tables x) {
            const Table image = from_format(x[0], format);
            return to_format(sampled(image, x[1], resampler_rule(boundary)), format);
          }};
}

Sample resampler_grad_sample(Draw& d) {
  const Scene scene(d, d.every({true, false, false}));
  return {{d.values(scene.image), scene.warp, d.values(scene.values())},
          [](Tensors x) {
            const ResamplerGradients both = resampler_grad(x[0], x[1], x[2]);
            return std::vector{both.data, both.warp};
          },
          [](Tables x) {
            const int64_t channels = x[0].shape[-1], rank = x[1].shape[-1];
            Table by_warp(x[1].shape);
            for_each_tap(x[0].shape, x[1], resampler_rule(Boundary::zeros),
                         [&](int64_t point, int64_t pixel, double, const double* slopes) {
                           double sum = 0;
                           for (int64_t c = 0; c < channels; ++c) {
                             sum +=
                                 x[0].data[pixel * channels + c] * x[2].data[point * channels + c];
                           }
                           for (int a = 0; a < rank; ++a) {
                             by_warp.data[point * rank + a] += slopes[a] * sum;
                           }
                         });
            return std::vector{splatted(x[2], x[1], x[0].shape), by_warp};
          }};
}

Sample splat_sample(Draw& d) {
  const Scene scene(d, d.every({false, true}));
  const DataFormat format = any_format(d);
  const Shape size = d.option("size", scene.size);
  return {{to_format(d.values(scene.values()), format), scene.warp},
          [=](Tensors x) { return splat(x[0], x[1], size, format); },
          [=, image = scene.image](Tables x) {
            return to_format(splatted(from_format(x[0], format), x[1], image), format);
          }};
}

Sample grid_sample_sample(Draw& d) {
  const GridSampleOptions o{d.every({Mode::bilinear, Mode::nearest, Mode::bicubic}),
                            d.every({Padding::zeros, Padding::border, Padding::reflection}),
                            d.every({false, true}), any_format(d)};
  const Scene scene(d, true, o.mode == Mode::bicubic ? 4 : 2);
  const Table grid = tabulate(scene.warp.shape, real, [&](const Index& i) {
    const double n = std::max<int64_t>(scene.size[-1 - i[-1]], 1), x = scene.warp[i];
    return o.align_corners && n > 1 ? 2 * x / (n - 1) - 1 : (2 * x + 1) / n - 1;
  });
  const auto taps = [=](double u, int64_t n) {
    return grid_taps(o.align_corners ? (u + 1) / 2 * (n - 1) : ((u + 1) * n - 1) / 2, n, o);
  };
  return {{to_format(d.values(scene.image), o.data_format), grid},
          [=](Tensors x) { return grid_sample(x[0], x[1], o); },
          [=](Tables x) {
            return to_format(sampled(from_format(x[0], o.data_format), x[1], taps), o.data_format);
          }};
}

/// Where output j lies, on an axis that goes from n pixels to m, with `scale` outputs per pixel.
double resized_position(double j, double n, double m, double scale, const InterpolateOptions& o) {
  if (o.mode == Mode::nearest) {
    return std::floor(static_cast<float>(j) * static_cast<float>(1 / scale));
  }
  if (!o.align_corners) return (j + 0.5) / scale - 0.5;
  return m == 1 ? 0 : j * (n - 1) / (m - 1);
}

Sample interpolate_sample(Draw& d) {
  const int rank = d.every({2, 3});
  InterpolateOptions o{d.every({Mode::bilinear, Mode::bicubic, Mode::nearest})};
  o.align_corners = d.every({false, true}) && o.mode != Mode::nearest;
  const bool by_factor = d.every({false, true});
  const Shape most = Shape{9, 30, 90}.part(3 - rank, 3);
  const Shape from = d.shape(Shape{2, 9} + most, 200);
  Shape to = d.shape(most, 1000);
  std::vector<double> scales;
  for (int i = 0; i < rank; ++i) {
    const double n = from[2 + i];
    if (by_factor && n == 0) to[i] = 0;
    // PyTorch may drop the fraction where an axis keeps or doubles its length, so those have none.
    const bool has_fraction = by_factor && to[i] != n && to[i] != 2 * n;
    scales.push_back(n == 0 ? 1 : (to[i] + (has_fraction ? d.number(0.1, 0.9) : 0)) / n);
    if (by_factor) o.scale_factor.push_back(d.option("scale_factor", scales[i]));
  }
  const Shape size = by_factor ? Shape() : d.option("size", to);
  return {
      {d.values(from)},
      [=](Tensors x) { return interpolate(x[0], size, o); },
      [=](Tables x) {
        const Table warp = tabulate(Shape{from[0]} + to + Shape{rank}, real, [&](const Index& i) {
          const int axis = -1 - static_cast<int>(i[-1]);
          return resized_position(i[axis - 1], from[axis], to[axis], scales[rank + axis], o);
        });
        return channels_first(sampled(channels_last(x[0]), warp, [&](double u, int64_t n) {
          return grid_taps(u, n, {o.mode, Padding::border});
        }));
      }};
}

Sample affine_grid_sample(Draw& d) {
  const int rank = d.every({2, 3});
  const bool aligned = d.every({false, true}), in_tensor = d.every({false, true});
  const Shape places = d.shape(Shape{5} + Shape{20, 90, 150}.part(3 - rank, 3));
  const Shape size = d.option("size", inserted(places, 1, 3));
  return {{d.values({places[0], rank, rank + 1})},
          [=](Tensors x) {
            if (!in_tensor) return affine_grid(x[0], size, aligned);
            const std::span lengths(size.begin(), size.end());
            return affine_grid(x[0], tensor(lengths, {size.rank()}, x[0].device()), aligned);
          },
          [=](Tables x) { return affine_grid_reference(x[0], size, aligned); }};
}

Tensor image() { return floats({1, 4, 4, 3}); }
Tensor theta() { return floats({1, 2, 3}); }

const Family family{
    Op{"resampler",
       resampler_sample,
       {REFUSES(ValueError, "data must be", resampler(floats({4, 4, 3}), floats({4, 2}))),
        REFUSES(ValueError, "warp must be [1, ..., 2]", resampler(image(), floats({1, 3}))),
        REFUSES(ValueError, "warp must be [1, ..., 2]", resampler(image(), floats({2, 2}))),
        REFUSES(ValueError, "permute_dims", resampler(image(), floats({1, 2, 4, 4}))),
        REFUSES(TypeError, "needs floats", resampler(ints({1, 2, 2, 1}), ints({1, 2})))}},
    Op{"resampler_grad",
       resampler_grad_sample,
       {REFUSES(ValueError, "grad_output must be",
                resampler_grad(image(), floats({1, 2}), floats({1, 2})))}},
    Op{"splat",
       splat_sample,
       {REFUSES(ValueError, "size must be", splat(floats({1, 3}), floats({1, 2}), {4})),
        REFUSES(ValueError, "values must be", splat(image(), floats({1, 2}), {4, 4})),
        REFUSES(MemoryError, "too large", splat(floats({1, 3}), floats({1, 2}), {huge, huge}))}},
    Op{"grid_sample",
       grid_sample_sample,
       {REFUSES(ValueError, "permute_dims(grid, (0, 2, 3, 1))",
                grid_sample(image(), floats({1, 2, 4, 4}))),
        REFUSES(ValueError, "batch size", grid_sample(image(), floats({2, 4, 4, 2}))),
        REFUSES(ValueError, "input must be", grid_sample(floats({4, 4}), floats({1, 4, 4, 2})))}},
    Op{"interpolate",
       interpolate_sample,
       {REFUSES(ValueError, "size must be (H, W)", interpolate(image(), {4})),
        REFUSES(ValueError, "align_corners", interpolate(image(), {4, 4}, {Mode::nearest, true})),
        REFUSES(ValueError, "given neither", interpolate(image(), {})),
        REFUSES(ValueError, "given both", interpolate(image(), {4, 4}, {.scale_factor = {2}})),
        REFUSES(ValueError, "but has 3", interpolate(image(), {}, {.scale_factor = {2, 2, 2}})),
        REFUSES(ValueError, "above 0", interpolate(image(), {}, {.scale_factor = {2, 0}})),
        REFUSES(ValueError, "above 0", interpolate(image(), {}, {.scale_factor = {NAN}})),
        REFUSES(ValueError, "at most", interpolate(image(), {}, {.scale_factor = {1e300}})),
        REFUSES(MemoryError, "too large", interpolate(image(), {huge, huge}))}},
    Op{"affine_grid",
       affine_grid_sample,
       {REFUSES(ValueError, "size must be", affine_grid(theta(), Shape{1, 4, 4})),
        REFUSES(ValueError, "size must be", affine_grid(theta(), ints({0}))),
        REFUSES(ValueError, "at least 0", affine_grid(theta(), Shape{1, 1, -4, 4})),
        REFUSES(ValueError, "theta must be [N, 3, 4]", affine_grid(theta(), Shape{1, 1, 4, 4, 4})),
        REFUSES(TypeError, "size must hold integers", affine_grid(theta(), floats({4}))),
        REFUSES(MemoryError, "1099511627776", affine_grid(theta(), Shape{1, 1, huge, huge}))}},
};

}  // namespace

Table resampler_reference(const Table& data, const Table& warp) {
  return sampled(data, warp, resampler_rule(Boundary::zeros));
}

Table affine_grid_reference(const Table& theta, const Shape& size, bool aligned) {
  const int rank = size.rank() - 2;
  const Shape places = without(size, 1);
  return tabulate(places + Shape{rank}, real, [&](const Index& i) {
    double sum = theta(i[0], i[-1], rank);
    for (int axis = 0; axis < rank; ++axis) {
      const double n = places[-1 - axis], j = i[-2 - axis];
      const double u = !aligned ? (2 * j + 1) / n - 1 : n > 1 ? 2 * j / (n - 1) - 1 : 0;
      sum += theta(i[0], i[-1], axis) * u;
    }
    return sum;
  });
}

}  // namespace pullback::test
