#include "ops/common/window.h"

namespace pullback {

std::string to_text(Pair pair) { return text("(", pair.h, ", ", pair.w, ")"); }

void check_pair(const char* name, Pair value, int64_t low) {
  check_option(name, value.h, low);
  check_option(name, value.w, low);
}

Windows::Windows(Pair image, Pair kernel_size, Pair stride, Pair padding, Pair dilation) {
  check_pair("kernel_size", kernel_size, 1);
  check_pair("stride", stride, 1);
  check_pair("padding", padding, 0);
  check_pair("dilation", dilation, 1);
  const auto window_along = [&](int64_t Pair::*axis) {
    const int64_t span = (kernel_size.*axis - 1) * dilation.*axis + 1;
    const int64_t slack = image.*axis + 2 * padding.*axis - span;
    if (slack < 0) {
      throw ValueError("kernel_size ", kernel_size, " at dilation ", dilation,
                       " does not fit an image of ", image, " with padding ", padding, ".");
    }
    return kernel::Window{.in = image.*axis,
                          .out = slack / stride.*axis + 1,
                          .taps = kernel_size.*axis,
                          .stride = stride.*axis,
                          .padding = padding.*axis,
                          .dilation = dilation.*axis};
  };
  y = window_along(&Pair::h);
  x = window_along(&Pair::w);
}

Tensor box_sum(const Tensor& x, kernel::BoxSum box, const Shape& out_shape) {
  Array out = compute(out_shape, x.dtype(), {&x.array()}, [&](void* data) {
    box.dtype = x.dtype();
    box.in = x.array().data();
    box.out = data;
    return box;
  });

  box.transposed = !box.transposed;  // The pullback of a linear map is its transpose.
  return record("box_sum", std::move(out), {x},
                [box, x_shape = x.shape()](const Tensor& g, Needed) {
                  return Gradients{box_sum(g, box, x_shape)};
                });
}

}  // namespace pullback
