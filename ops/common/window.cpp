#include "ops/common/window.h"

namespace pullback {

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

}  // namespace pullback
