// Deformable convolution: a lookup, in which each tap of each output pixel is a query with one
// point, followed by a matrix product with the filter. The lookup's vectors are the columns of an
// unfolded convolution. They are many times the input's size, so they exist only a band at a time.
#include "core/elements.h"
#include "core/kernels/matmul.h"
#include "core/kernels/movement.h"
#include "core/loop.h"
#include "ops/common/lookup_sum.h"
#include "ops/common/strided_slice.h"
#include "ops/common/window.h"
#include "pullback/creation.h"
#include "pullback/elementwise.h"
#include "pullback/lookup.h"
#include "pullback/movement.h"

namespace pullback {
namespace {

using kernel::ceil_div, kernel::Range;
using enum LookupSum::Role;
template <class T>
using PerRole = LookupSum::PerRole<T>;

/// The products of matching matrices [groups, rows, columns], after any transposing.
Array multiply_groups(const Array& a, bool transpose_a, const Array& b, bool transpose_b) {
  const int64_t groups = a.shape()[0], m = a.shape()[transpose_a ? 2 : 1],
                k = a.shape()[transpose_a ? 1 : 2], n = b.shape()[transpose_b ? 1 : 2];
  return compute({groups, m, n}, a.dtype(), {&a, &b}, [&](void* out) {
    return kernel::Matmul{a.dtype(),   groups, m,     n,        k,        transpose_a,
                          transpose_b, m * k,  k * n, a.data(), b.data(), out};
  });
}

/// From [first, second, third] to [second, first, third].
Array swap_axes(const Array& x, int64_t first, int64_t second, int64_t third) {
  if (first == 1 || second == 1) return x;
  return strided_copy(x, {second, first, third}, {third, second * third, 1});
}

/// Launches the kernels of every derivative. In the lookup, the offset groups are the heads.
///
///   points   [batch, pixels, taps, heads, 2], and the weights likewise, which are the mask
///   image    [batch, heads, cells, channels of a head]
///   vectors  [batch, outputs, pixels], which is the convolution's result or its cotangent
///   filter   [groups, outputs of a group, taps * channels of a group]
struct BandedConvolution {
  /// Some whole items, or some pixels of one item.
  struct Band {
    int64_t rows() const { return items.size() * pixels.size(); }
    Range items, pixels;
  };

  void operator()(LookupSum::Order order, const PerRole<Tensor>& given,
                  PerRole<Array>& results) const {
    const Device device = given[points].device();
    for (const auto role : {image, filter}) {
      if (!results[role]) continue;
      launch(device,
             kernel::Fill{item_size(dtype), results[role].size(), 0, results[role].mutable_data()});
    }
    kernel::PointLookup whole{
        {dtype, batch, pixels * taps, channels / heads, level.height * level.width, {&level, 1}},
        heads,
        /*points_per_level=*/1,
        kernel::CoordinateSystem::pixels,
        /*add_to_image=*/true};
    set_arrays(whole, order, given, results);

    const int64_t rows = band_rows(device), items = std::max<int64_t>(rows / pixels, 1);
    const int64_t step = ceil_div(pixels, ceil_div(pixels, rows));
    for (int64_t n = 0; n < batch; n += items) {
      for (int64_t first = 0; first < pixels; first += step) {
        const Band band{{n, std::min(n + items, batch)}, {first, std::min(first + step, pixels)}};
        run_band(band, lookup_in(band, whole), given, results);
      }
    }
  }

  int64_t band_rows(Device device) const {
    // On the CPU the columns should stay in the cache. A GPU needs more of them to keep busy, and
    // its scatter makes passes over the whole image for each band.
    constexpr int64_t cpu_elements = 1 << 19, gpu_elements = 1 << 24;
    // With fewer rows, the products would spend their time on moving the filter.
    constexpr int64_t min_rows = 256;
    const int64_t image_elements = level.height * level.width * channels;
    const int64_t elements =
        device.is_cpu() ? cpu_elements : std::max(gpu_elements, image_elements);
    return std::max(elements / (taps * channels), min_rows);
  }

  kernel::PointLookup lookup_in(const Band& band, kernel::PointLookup k) const {
    const int64_t first_point = (band.items.begin * pixels + band.pixels.begin) * taps * heads;
    const auto move_to_band = [&]<class Pointer>(kernel::LookupArrays<Pointer>& arrays) {
      using Byte = std::conditional_t<std::is_same_v<Pointer, void*>, std::byte, const std::byte>;
      const auto skip = [&](Pointer data, int64_t elements) -> Pointer {
        return data == nullptr ? data : static_cast<Byte*>(data) + elements * item_size(dtype);
      };
      arrays = {skip(arrays.points, 2 * first_point), skip(arrays.weights, first_point),
                skip(arrays.image, band.items.begin * k.cells * channels), nullptr};
    };
    move_to_band(k.given);
    move_to_band(k.results);
    k.batch = band.items.size();
    k.queries = band.pixels.size() * taps;
    return k;
  }

  void run_band(const Band& band, const kernel::PointLookup& lookup, const PerRole<Tensor>& given,
                PerRole<Array>& results) const {
    const Device device = given[points].device();
    const int64_t rows = band.rows(), group_channels = channels / groups;
    StridedSlice part({batch, outputs, pixels});
    part.narrow(0, band.items.begin, band.items.size());
    part.narrow(2, band.pixels.begin, band.pixels.size());
    Array cotangent;  // [groups, outputs of a group, rows]
    if (given[vectors]) {
      cotangent = strided_copy(given[vectors].array(), {outputs, part.shape[0], part.shape[2]},
                               {pixels, outputs * pixels, 1}, part.offset)
                      .reshape({groups, outputs / groups, rows});
    }

    if (results[vectors] || results[filter]) {
      Array columns = Array::empty({rows, taps, channels}, dtype, device);
      kernel::PointLookup unfold = lookup;
      unfold.results = {.vectors = columns.mutable_data()};
      launch(device, unfold);
      columns = swap_axes(columns, rows * taps, groups, group_channels)
                    .reshape({groups, rows, taps * group_channels});
      if (results[vectors]) {
        const Array product = multiply_groups(columns, false, given[filter].array(), true);
        const int64_t width = outputs / groups;
        part.copy_into(results[vectors],
                       strided_copy(product, {part.shape[0], groups, width, part.shape[2]},
                                    {part.shape[2] * width, rows * width, 1, width}));
      }
      if (results[filter]) {
        const Array term = multiply_groups(cotangent, false, columns, false);
        launch(device, kernel::AddInto{dtype, plan_loop<1>({term.size()}, {Shape{1}}), term.data(),
                                       results[filter].mutable_data()});
      }
    }

    if (results[points] || results[weights] || results[image]) {
      const Array columns =
          swap_axes(multiply_groups(cotangent, true, given[filter].array(), false), groups,
                    rows * taps, group_channels);
      kernel::PointLookup fold = lookup;
      fold.given.vectors = columns.data();
      launch(device, fold);
    }
  }

  DType dtype;
  int64_t batch, channels, outputs, pixels, taps;
  int64_t groups, heads;  // of the weights, and of the offsets
  kernel::Level level;
};

int64_t checked_weight_groups(const Tensor& input, const Tensor& weight) {
  const int64_t channels = input.shape()[1];
  const char* layout = "[out, C / groups, kh, kw]";
  check_shape("weight", weight, {any_length, any_length, any_length, any_length}, layout);
  const int64_t per_group = weight.shape()[1];
  if (per_group == channels) return 1;
  const int64_t groups = per_group > 0 ? channels / per_group : 0;
  if (groups == 0 || groups * per_group != channels || weight.shape()[0] % groups != 0) {
    throw ValueError("weight must be ", layout, ", where groups divides both out and the ",
                     channels, " channels of input, but is ", weight, ".");
  }
  return groups;
}

int64_t checked_offset_groups(const Tensor& input, const Tensor& offset, const Shape& kernel_size,
                              const Shape& out_size) {
  const int64_t batch = input.shape()[0], per_group = 2 * kernel_size.elements();
  const int64_t groups = offset.rank() == 4 ? offset.shape()[1] / per_group : 0;
  if (groups == 0 || input.shape()[1] % groups != 0 ||
      offset.shape() != Shape{batch, groups * per_group} + out_size) {
    throw ValueError("offset must be [N, 2 * G * kh * kw, H', W'] = [", batch, ", ", per_group,
                     " * G, ", out_size[0], ", ", out_size[1],
                     "], with (dy, dx) for each tap of G groups that divide the ", input.shape()[1],
                     " channels of input, but is ", offset, ".");
  }
  return groups;
}

/// The (x, y) that each tap of each output pixel reads before it is moved: [kh, kw, 2, H', W'].
Tensor resting_points(const Windows& windows, DType dtype, Device device) {
  const auto along = [&](const kernel::Window& w, const Shape& taps, const Shape& pixels) {
    const auto steps = [&](const Shape& shape, int64_t step) {
      return reshape(arange(0, shape.elements(), 1, DType::int64, device) * step, shape);
    };
    return astype(steps(taps, w.dilation) - w.padding + steps(pixels, w.stride), dtype);
  };
  const kernel::Window &y = windows.y, &x = windows.x;
  const Shape shape{y.taps, x.taps, 1, y.out, x.out};
  return concat({broadcast_to(along(x, {x.taps, 1, 1, 1}, {x.out}), shape),
                 broadcast_to(along(y, {y.taps, 1, 1, 1, 1}, {y.out, 1}), shape)},
                2);
}

}  // namespace

Tensor deform_conv2d(const Tensor& input, const Tensor& offset, const Tensor& weight,
                     const Tensor& bias, const DeformConvOptions& options, const Tensor& mask) {
  const Call call("deform_conv2d");
  check_shape("input", input, {any_length, any_length, any_length, any_length}, "[N, C, H, W]");
  const int64_t groups = checked_weight_groups(input, weight);
  const Shape size = input.shape().part(2, 4), kernel_size = weight.shape().part(2, 4);
  const Windows windows(PerAxis(size), PerAxis(kernel_size), options.stride, options.padding,
                        options.dilation);
  const int64_t heads = checked_offset_groups(input, offset, kernel_size, windows.out_size);
  const int64_t batch = input.shape()[0], channels = input.shape()[1], outputs = weight.shape()[0],
                taps = kernel_size.elements(), pixels = windows.out_size.elements();
  if (mask) {
    check_shape("mask", mask, offset.shape().with(1, heads * taps),
                text("[N, G * kh * kw, H', W'] for offset ", offset));
  }
  if (bias) check_shape("bias", bias, {outputs}, "[out]");
  const Precision precision = sampling_precision({input, weight, bias, mask}, offset, size);

  // From [N, G, taps, any, pixels] to the lookup's [N, pixels, taps, G, any].
  const auto by_query = [&](const Tensor& x, int64_t per_point) {
    return permute_dims(reshape(x, {batch, heads, taps, per_point, pixels}), {0, 4, 2, 1, 3});
  };
  const Tensor moves = reshape(precision.in(offset),
                               Shape{batch, heads} + kernel_size + Shape{2} + windows.out_size);
  PerRole<Tensor> given;
  given[points] =
      by_query(flip(moves, 4) + resting_points(windows, precision.compute, input.device()), 2);
  given[weights] = mask ? by_query(precision.in(mask), 1)
                        : ones({batch, pixels, taps, heads, 1}, precision.compute, input.device());
  given[image] = matrix_transpose(
      reshape(precision.in(input), {batch, heads, channels / heads, size.elements()}));
  given[filter] = reshape(permute_dims(precision.in(weight), {0, 2, 3, 1}),
                          {groups, outputs / groups, taps * (channels / groups)});

  const BandedConvolution bands{
      precision.compute,    batch, channels, outputs, pixels, taps, groups, heads,
      {size[0], size[1], 0}};
  const LookupSum sum("deform_conv2d",
                      {given[points].shape(), given[weights].shape(), given[image].shape(),
                       Shape{batch, outputs} + windows.out_size, given[filter].shape()},
                      /*coordinate_axis=*/-1, bands);
  const Tensor out = sum.derivative(vectors, given);
  return precision.out(bias ? out + reshape(precision.in(bias), {outputs, 1, 1}) : out);
}

}  // namespace pullback
