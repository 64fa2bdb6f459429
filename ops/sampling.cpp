// `resampler`, `grid_sample` and `splat`, which differ only in the options of one pair of kernels.
#include "pullback/sampling.h"

#include "core/kernels/sampling.h"
#include "ops/common/support.h"
#include "pullback/elementwise.h"
#include "pullback/movement.h"

namespace pullback {
namespace {

using kernel::CoordinateSystem;
using kernel::Filter;
using kernel::OutOfBounds;

/// Which gradients of a sample to compute.
struct Wanted {
  bool image = false, warp = false;
};

/// Three recorded ops whose pullbacks are written with each other, and so give every derivative:
/// the sample, its gradient by the image (the splat), and its gradient by the warp. Differentiating
/// by a coordinate only replaces that axis's tap weights by their next derivative.
class Sampler {
 public:
  /// The caller has checked that the shapes of the image and the warp fit each other.
  Sampler(const Shape& image, const Shape& warp, DataFormat format, Filter filter,
          OutOfBounds out_of_bounds, CoordinateSystem coordinates)
      : image_shape_(image), warp_shape_(warp) {
    const bool channels_last = format == DataFormat::channels_last;
    const Shape points = warp.part(1, warp.rank() - 1), channels{image[channels_last ? -1 : 1]};
    values_shape_ = Shape{image[0]} + (channels_last ? points + channels : channels + points);
    sampling_ = {.rank = image.rank() - 2,
                 .batch = image[0],
                 .channels = channels[0],
                 .points = points.elements(),
                 .size = {1, 1, 1},
                 .channels_last = channels_last,
                 .filter = filter,
                 .out_of_bounds = out_of_bounds,
                 .coordinates = coordinates};
    for (int axis = 0; axis < sampling_.rank; ++axis) {
      sampling_.size[axis] = image[(channels_last ? -2 : -1) - axis];
    }
    const int axes = std::min(points.rank(), sampling_.rank);
    for (int axis = 0; axis < 3; ++axis) {
      sampling_.lattice[axis] = axis < axes ? points[-1 - axis] : 1;
    }
    // Any further axes of points are stacked along the slowest one.
    if (axes > 0) sampling_.lattice[axes - 1] *= points.part(0, points.rank() - axes).elements();
    const bool needs_pixels =
        out_of_bounds == OutOfBounds::border || out_of_bounds == OutOfBounds::reflection;
    if (needs_pixels && image.elements() == 0 && values_shape_.elements() > 0) {
      throw ValueError("an image of shape ", image, " has no pixel to repeat beyond its border.");
    }
  }

  const Shape& values_shape() const { return values_shape_; }

  /// Chooses the dtypes for these operands, and sets the kernels' dtype. Call it before the rest.
  Precision choose_precision(Tensors values, const Tensor& warp) {
    const Precision precision =
        sampling_precision(values, warp, {sampling_.size[0], sampling_.size[1], sampling_.size[2]});
    sampling_.dtype = precision.compute;
    return precision;
  }

  Tensor sample(const char* name, const Tensor& image, const Tensor& warp) const {
    Array out = compute(values_shape_, sampling_.dtype, {&image.array()}, [&](void* data) {
      return kernel::Sample{sampling_, image.array().data(), warp.array().data(), data};
    });
    auto rule = [*this, image = saved_for(warp, image), warp](const Tensor& g, Needed needed) {
      return adjoint(image, warp, g, {.image = needed[0] != 0, .warp = needed[1] != 0});
    };
    return written_as(record(name, std::move(out), {image, warp}, std::move(rule)), [&] {
      const bool aligns_corners = sampling_.coordinates == CoordinateSystem::centres;
      return text(name, "($0, $1", aligns_corners ? ", align_corners=True)" : ")");
    });
  }

  /// The gradients {by the image, by the warp} of a sample whose cotangent is `values`. Only that
  /// by the warp reads `image`, which may otherwise be `none`.
  Gradients adjoint(const Tensor& image, const Tensor& warp, const Tensor& values,
                    Wanted wanted) const {
    const bool empty = image_shape_.elements() == 0 || values.size() == 0;
    const auto allocate = [&](const Shape& shape) {
      return empty ? Array::full(shape, 0, values.dtype(), values.device())
                   : Array::empty(shape, values.dtype(), values.device());
    };
    Array image_grad = wanted.image ? allocate(image_shape_) : Array();
    Array warp_grad = wanted.warp ? allocate(warp_shape_) : Array();
    if (!empty && (image_grad || warp_grad)) {
      launch(values.device(),
             kernel::SampleAdjoint{sampling_, data_or_null(image), warp.array().data(),
                                   values.array().data(),
                                   image_grad ? image_grad.mutable_data() : nullptr,
                                   warp_grad ? warp_grad.mutable_data() : nullptr});
    }
    return {image_grad ? record_splat(image_grad, warp, values) : none,
            warp_grad ? record_warp_grad(warp_grad, image, warp, values) : none};
  }

 private:
  Tensor record_splat(const Array& out, const Tensor& warp, const Tensor& values) const {
    return record("splat", out, {values, warp},
                  [*this, warp, values = saved_for(warp, values)](const Tensor& g, Needed needed) {
                    return Gradients{
                        needed[0] ? sample("sample", g, warp) : none,
                        needed[1] ? adjoint(g, warp, values, {.warp = true})[1] : none};
                  });
  }

  /// Coordinate `axis` of the warp's gradient is the sum over channels of `values` times a sample
  /// whose weights are differentiated along that axis. So its pullback is that of such a sample.
  Tensor record_warp_grad(const Array& out, const Tensor& image, const Tensor& warp,
                          const Tensor& values) const {
    const auto rule = [*this, image, warp, values](const Tensor& g, Needed needed) {
      Gradients sums(3);  // by image, warp and values
      const Wanted wanted{.image = needed[0] != 0, .warp = needed[1] != 0};
      for (int axis = 0; axis < sampling_.rank; ++axis) {
        Sampler derivative = *this;
        ++derivative.sampling_.order[axis];
        const Tensor weight = reshape(slice(g, -1, axis, axis + 1),
                                      values_shape_.with(sampling_.channels_last ? -1 : 1, 1));
        Gradients terms = derivative.adjoint(image, warp, values * weight, wanted);
        terms.push_back(needed[2] ? derivative.sample("sample", image, warp) * weight : none);
        for (size_t i = 0; i < sums.size(); ++i) sums[i] = sums[i] ? sums[i] + terms[i] : terms[i];
      }
      return sums;
    };
    return record("sample_slope", out, {image, warp, values}, rule);
  }

  kernel::Sampling sampling_;
  Shape image_shape_, warp_shape_, values_shape_;
};

OutOfBounds to_kernel(Boundary boundary) {
  if (boundary == Boundary::zeros) return OutOfBounds::zeros;
  return boundary == Boundary::interior ? OutOfBounds::interior : OutOfBounds::border;
}

OutOfBounds to_kernel(Padding padding) {
  if (padding == Padding::zeros) return OutOfBounds::zeros;
  return padding == Padding::border ? OutOfBounds::border : OutOfBounds::reflection;
}

Filter to_kernel(Mode mode) {
  if (mode == Mode::bilinear) return Filter::linear;
  return mode == Mode::nearest ? Filter::nearest : Filter::cubic;
}

/// Checks the warp, and gives the sampler of `resampler` and `splat`, whose coordinates are pixels.
Sampler pixel_sampler(const Shape& image, const Tensor& warp, const ResamplerOptions& options) {
  const int64_t rank = image.rank() - 2;
  if (warp.rank() < 2 || warp.shape()[0] != image[0] || warp.shape()[-1] != rank) {
    const bool on_axis_1 = warp.rank() > 2 && warp.shape()[1] == rank && warp.shape()[-1] != rank;
    throw ValueError(
        "warp must be [", image[0], ", ..., ", rank, "] for an image of shape ", image, ", but is ",
        warp, ".",
        on_axis_1 ? " If the coordinates are on axis 1, move it last with permute_dims." : "");
  }
  return Sampler(image, warp.shape(), options.data_format, Filter::linear,
                 to_kernel(options.boundary), CoordinateSystem::pixels);
}

void check_image(const char* name, const Tensor& image, DataFormat format) {
  if (image.rank() == 4 || image.rank() == 5) return;
  throw ValueError(name, " must be ",
                   format == DataFormat::channels_last ? "[N, H, W, C] or [N, D, H, W, C]"
                                                       : "[N, C, H, W] or [N, C, D, H, W]",
                   ", but is ", image, ". Add a missing axis with expand_dims.");
}

Tensor sample_op(const char* name, Sampler sampler, const Tensor& image, const Tensor& warp) {
  const Precision precision = sampler.choose_precision({image}, warp);
  return precision.out(sampler.sample(name, precision.in(image), precision.in(warp)));
}

}  // namespace

Tensor resampler(const Tensor& data, const Tensor& warp, const ResamplerOptions& options) {
  const Call call("resampler");
  check_image("data", data, options.data_format);
  return sample_op("resampler", pixel_sampler(data.shape(), warp, options), data, warp);
}

ResamplerGradients resampler_grad(const Tensor& data, const Tensor& warp,
                                  const Tensor& grad_output) {
  const Call call("resampler_grad");
  check_image("data", data, DataFormat::channels_last);
  Sampler sampler = pixel_sampler(data.shape(), warp, {});
  check_shape("grad_output", grad_output, sampler.values_shape(),
              "the shape of resampler's result");
  const Precision precision = sampler.choose_precision({data, grad_output}, warp);

  const Gradients both = sampler.adjoint(precision.in(data), precision.in(warp),
                                         precision.in(grad_output), {.image = true, .warp = true});
  return {precision.out(both[0]), astype(both[1], promote(precision.result, warp.dtype()))};
}

Tensor splat(const Tensor& values, const Tensor& warp, const Shape& size, DataFormat data_format) {
  const Call call("splat");
  if (size.rank() != 2 && size.rank() != 3) {
    throw ValueError("size must be (H, W) or (D, H, W), but is ", size, ".");
  }
  const bool channels_last = data_format == DataFormat::channels_last;
  const char* layout = channels_last ? "[N, ..., C]" : "[N, C, ...]";
  if (values.rank() < 2) throw ValueError("values must be ", layout, ", but is ", values, ".");
  const Shape batch{values.shape()[0]}, channels{values.shape()[channels_last ? -1 : 1]};
  const Shape image = batch + (channels_last ? size + channels : channels + size);
  image.elements();  // throws if a length is negative or the image is too large
  Sampler sampler = pixel_sampler(image, warp, {.data_format = data_format});
  check_shape("values", values, sampler.values_shape(), text(layout, " for warp ", warp));
  const Precision precision = sampler.choose_precision({values}, warp);

  return precision.out(
      sampler.adjoint(none, precision.in(warp), precision.in(values), {.image = true})[0]);
}

Tensor grid_sample(const Tensor& input, const Tensor& grid, const GridSampleOptions& options) {
  const Call call("grid_sample");
  check_image("input", input, options.data_format);
  const int rank = input.rank() - 2;
  if (grid.rank() != input.rank() || grid.shape()[-1] != rank) {
    const bool on_axis_1 = grid.rank() == input.rank() && grid.shape()[1] == rank;
    throw ValueError(
        "grid must be ", rank == 2 ? "[N, H, W, 2]" : "[N, D, H, W, 3]", ", but is ", grid, ".",
        on_axis_1 ? text("\nIf the coordinates are on axis 1, pass permute_dims(grid, (0, 2, 3, ",
                         rank == 2 ? "" : "4, ", "1)).")
                  : "");
  }
  if (grid.shape()[0] != input.shape()[0]) {
    throw ValueError("grid must have the batch size of input ", input, ", but is ", grid,
                     ". To share one grid, use broadcast_to.");
  }

  const CoordinateSystem coordinates =
      options.align_corners ? CoordinateSystem::centres : CoordinateSystem::edges;
  const Sampler sampler(input.shape(), grid.shape(), options.data_format, to_kernel(options.mode),
                        to_kernel(options.padding_mode), coordinates);
  return sample_op("grid_sample", sampler, input, grid);
}

}  // namespace pullback
