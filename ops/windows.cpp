#include "pullback/windows.h"

#include "core/elements.h"
#include "core/kernels/conv.h"
#include "core/kernels/windows.h"
#include "ops/picks.h"
#include "ops/products.h"
#include "ops/sliding.h"
#include "pullback/elementwise.h"
#include "pullback/movement.h"
#include "pullback/reduce.h"

namespace pullback {
namespace {

/// Images with or without a batch axis.
struct Images {
  explicit Images(const Tensor& input) : shape(input.shape()) {
    if (shape.rank() != 3 && shape.rank() != 4) {
      throw ValueError("input must be [N, C, H, W] or [C, H, W], but is ", input, ".");
    }
  }
  int64_t batch() const { return shape.rank() == 4 ? shape[0] : 1; }
  int64_t channels() const { return shape[-3]; }
  Pair size() const { return {shape[-2], shape[-1]}; }
  Shape with(int64_t channels, Pair size) const {
    return shape.part(0, shape.rank() - 3) + Shape{channels, size.h, size.w};
  }

  Shape shape;
};

Tensor plus_bias(const Tensor& out, const Tensor& bias) {
  return bias ? out + reshape(bias, {bias.size(), 1, 1}) : out;
}

Windows pooling_windows(const Images& images, Pair kernel_size, std::optional<Pair> stride,
                        Pair padding, Pair dilation) {
  const Windows windows(images.size(), kernel_size, stride.value_or(kernel_size), padding,
                        dilation);
  if (padding.h > kernel_size.h / 2 || padding.w > kernel_size.w / 2) {
    throw ValueError("padding must be at most half of kernel_size ", kernel_size, ", but is ",
                     padding, ".");
  }
  return windows;
}

/// Whether there is one window, which is the whole plane. Pooling is then a plain reduction, whose
/// kernels share a plane among threads.
bool is_global(const Windows& windows) {
  const auto covers = [](const kernel::Window& w) { return w.taps == w.in && w.padding == 0; };
  return covers(windows.y) && covers(windows.x);
}

}  // namespace

std::string to_text(Pair pair) { return text("(", pair.h, ", ", pair.w, ")"); }

void check_pair(const char* name, Pair value, int64_t least) {
  check_option(name, value.h, least);
  check_option(name, value.w, least);
}

Windows::Windows(Pair image, Pair kernel_size, Pair stride, Pair padding, Pair dilation) {
  check_pair("kernel_size", kernel_size, 1);
  check_pair("stride", stride, 1);
  check_pair("padding", padding, 0);
  check_pair("dilation", dilation, 1);
  const auto along = [&](int64_t Pair::*axis) {
    const int64_t room = image.*axis + 2 * padding.*axis - (kernel_size.*axis - 1) * dilation.*axis;
    if (room < 1) {
      throw ValueError("kernel_size ", kernel_size, " at dilation ", dilation,
                       " does not fit an image of ", image, " with padding ", padding, ".");
    }
    return kernel::Window{image.*axis,       (room - 1) / stride.*axis + 1,
                          kernel_size.*axis, stride.*axis,
                          padding.*axis,     dilation.*axis};
  };
  y = along(&Pair::h);
  x = along(&Pair::w);
}

Tensor box_sum(const Tensor& x, kernel::BoxSum box, const Shape& shape) {
  Array out = compute(shape, x.dtype(), {&x.array()}, [&](void* data) {
    box.dtype = x.dtype();
    box.in = x.array().data();
    box.out = data;
    return box;
  });
  box.transposed = !box.transposed;
  return record("box_sum", std::move(out), {x}, [box, before = x.shape()](const Tensor& g, Needed) {
    return Gradients{box_sum(g, box, before)};
  });
}

Tensor conv2d(const Tensor& input, const Tensor& weight, const Tensor& bias,
              const ConvOptions& options) {
  const Call call("conv2d");
  const Precision precision({input, weight, bias});
  const Images images(input);
  check_shape("weight", weight, {-1, images.channels(), -1, -1},
              text("[out, in, kh, kw] for input ", input));
  const Shape& w = weight.shape();
  if (bias) check_shape("bias", bias, {w[0]}, "[out]");
  const Windows windows(images.size(), {w[2], w[3]}, options.stride, options.padding,
                        options.dilation);

  const Form<kernel::Conv> form{
      "conv2d",
      {{}, images.batch(), w[1], w[0], windows.y, windows.x},
      {images.shape, w, images.with(w[0], {windows.y.out, windows.x.out})}};
  const Tensor out = form.without(2, precision.in(input), precision.in(weight));
  return precision.out(plus_bias(out, precision.in(bias)));
}

Tensor conv_transpose2d(const Tensor& input, const Tensor& weight, const Tensor& bias,
                        const ConvTransposeOptions& options) {
  const Call call("conv_transpose2d");
  const Precision precision({input, weight, bias});
  const Images images(input);
  check_shape("weight", weight, {images.channels(), -1, -1, -1},
              text("[in, out, kh, kw] for input ", input));
  const Shape& w = weight.shape();
  if (bias) check_shape("bias", bias, {w[1]}, "[out]");
  const Pair taps(w[2], w[3]);
  check_pair("the image's size", images.size(), 1);
  check_pair("kernel_size", taps, 1);
  check_pair("stride", options.stride, 1);
  check_pair("padding", options.padding, 0);
  check_pair("dilation", options.dilation, 1);
  const auto along = [&](int64_t Pair::*axis) {
    const int64_t count = images.size().*axis, stride = options.stride.*axis;
    const int64_t padding = options.padding.*axis, dilation = options.dilation.*axis;
    const int64_t extra = options.output_padding.*axis;
    check_option("output_padding", extra, 0, std::max(stride, dilation) - 1);
    const int64_t size =
        (count - 1) * stride - 2 * padding + (taps.*axis - 1) * dilation + extra + 1;
    if (size < 1) throw ValueError("padding ", options.padding, " leaves no pixel of the result.");
    return kernel::Window{size, count, taps.*axis, stride, padding, dilation};
  };
  const kernel::Window y = along(&Pair::h), x = along(&Pair::w);

  const Form<kernel::Conv> form{"conv2d",
                                {{}, images.batch(), w[1], w[0], y, x},
                                {images.with(w[1], {y.in, x.in}), w, images.shape}};
  const Tensor out = form.without(0, precision.in(weight), precision.in(input));
  return precision.out(plus_bias(out, precision.in(bias)));
}

Tensor max_pool2d(const Tensor& input, Pair kernel_size, const MaxPoolOptions& options) {
  const Call call("max_pool2d");
  const Precision precision({input});
  const Images images(input);
  const Windows windows =
      pooling_windows(images, kernel_size, options.stride, options.padding, options.dilation);
  const kernel::Window &y = windows.y, &x = windows.x;
  check_option("the pixels of one image", y.in * x.in, 0);
  if (is_global(windows)) return max(input, {-2, -1}, true);
  const Shape shape = images.with(images.channels(), {y.out, x.out});
  Array winner = Array::empty(shape, DType::int32, input.device());
  for (const kernel::Window& w : {y, x}) {
    for (int64_t i = 0; i < w.out && i * w.stride <= w.padding && winner.size() > 0; ++i) {
      if (kernel::inside(i * w.stride - w.padding, w.dilation, w.taps, w.in).size() > 0) continue;
      throw ValueError("a window holds no pixel of ", input, ". Use less padding or dilation.");
    }
  }

  const Tensor wide = precision.in(input);
  const int64_t planes = images.batch() * images.channels();
  Array out = compute(shape, wide.dtype(), {&wide.array()}, [&](void* data) {
    return kernel::WindowMax{wide.dtype(),
                             planes,
                             y,
                             x,
                             wide.array().data(),
                             data,
                             static_cast<int32_t*>(winner.mutable_data())};
  });

  Picks picks(images.shape, shape, {planes, y.in * x.in, 1}, y.out * x.out, winner);
  picks.most_repeats = std::min(y.taps * x.taps, picks.most_repeats);
  return precision.out(record_gather("max_pool2d", std::move(out), wide, picks));
}

Tensor avg_pool2d(const Tensor& input, Pair kernel_size, const AvgPoolOptions& options) {
  const Call call("avg_pool2d");
  const Precision precision({input});
  const Images images(input);
  const Windows windows = pooling_windows(images, kernel_size, options.stride, options.padding, 1);
  if (is_global(windows)) return mean(input, {-2, -1}, true);

  const kernel::BoxSum box{.outer = images.batch() * images.channels(),
                           .inner = 1,
                           .y = windows.y,
                           .x = windows.x,
                           .scale = 1 / static_cast<double>(kernel_size.h * kernel_size.w)};
  const Shape shape = images.with(images.channels(), {windows.y.out, windows.x.out});
  return precision.out(box_sum(precision.in(input), box, shape));
}

}  // namespace pullback
