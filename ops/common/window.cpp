#include "ops/common/window.h"

namespace pullback {

std::string to_text(Pair pair) { return to_text(PerAxis(pair)); }

std::string to_text(const PerAxis& sizes) {
  std::string listed;
  for (const int64_t size : sizes) listed += text(listed.empty() ? "(" : ", ", size);
  return listed + ")";
}

void check_sizes(const char* name, const PerAxis& sizes, int64_t low) {
  for (const int64_t size : sizes) check_option(name, size, low);
}

ImageShape::ImageShape(const Tensor& input, int axes)
    : shape(input.shape()), channel_axis(shape.rank() - axes - 1) {
  if (channel_axis == 0 || channel_axis == 1) return;
  const char* image = axes == 2 ? "C, H, W" : "C, D, H, W";
  throw ValueError("input must be [N, ", image, "] or [", image, "], but is ", input, ".");
}

Windows::Windows(const PerAxis& image, const PerAxis& kernel_size, const PerAxis& stride,
                 const PerAxis& padding, const PerAxis& dilation, bool same) {
  check_sizes("kernel_size", kernel_size, 1);
  check_sizes("stride", stride, 1);
  check_sizes("padding", padding, 0);
  check_sizes("dilation", dilation, 1);
  for (int axis = 0; axis < image.rank(); ++axis) {
    if (same && stride[axis] != 1) {
      throw ValueError("padding 'same' needs a stride of 1, but stride is ", stride,
                       ". Give the padding as numbers.");
    }
    const int64_t span = (kernel_size[axis] - 1) * dilation[axis] + 1;
    const int64_t zeros = same ? span - 1 : 2 * padding[axis];  // on both sides together
    check_option("padding", zeros / 2, 0);
    const int64_t slack = image[axis] + zeros - span;
    if (slack < 0) {
      throw ValueError("kernel_size ", kernel_size, " at dilation ", dilation,
                       " does not fit an image of ", image, " with padding ",
                       same ? "'same'" : to_text(padding), ".");
    }
    push_back({.in = image[axis],
               .out = slack / stride[axis] + 1,
               .taps = kernel_size[axis],
               .stride = stride[axis],
               .padding = zeros / 2,
               .dilation = dilation[axis]});
  }
}

void Windows::push_back(const kernel::Window& window) {
  z = y;
  y = x;
  x = window;
  in_size.push_back(window.in);
  out_size.push_back(window.out);
}

Tensor box_sum(const Tensor& x, kernel::BoxSum box, const Shape& out_shape) {
  Array out = compute(out_shape, x.dtype(), {&x.array()}, [&](void* data) {
    box.dtype = x.dtype();
    box.in = x.array().data();
    box.out = data;
    return box;
  });

  kernel::BoxSum transpose = box;  // The pullback of a linear map is its transpose.
  transpose.transposed = !box.transposed;
  const auto rule = [transpose, x_shape = x.shape()](const Tensor& g, Needed) {
    return Gradients{box_sum(g, transpose, x_shape)};
  };
  return written_as(record("box_sum", std::move(out), {x}, rule), [&] {
    return text(box.transposed ? "box_sum_grad($0)" : "box_sum($0)",
                box.scale == 1 ? "" : text(" * ", box.scale));
  });
}

}  // namespace pullback
