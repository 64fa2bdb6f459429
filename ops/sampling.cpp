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

/// Three steps that hold all derivatives of sampling: the sample, its transpose (the splat), and
/// the slope by the coordinates. Differentiating by a coordinate only raises that axis's order.
class Sampler {
 public:
  /// The shapes are checked.
  Sampler(const Shape& image, const Shape& warp, bool channels_last, Filter filter,
          OutOfBounds outside, CoordinateSystem frame)
      : image_(image), warp_(warp) {
    const Shape points = warp.part(1, warp.rank() - 1), channels{image[channels_last ? -1 : 1]};
    values_ = Shape{image[0]} + (channels_last ? points + channels : channels + points);
    sampling_ = {.rank = image.rank() - 2,
                 .batch = image[0],
                 .channels = channels[0],
                 .points = points.elements(),
                 .size = {1, 1, 1},
                 .channels_last = channels_last,
                 .filter = filter,
                 .outside = outside,
                 .frame = frame};
    for (int axis = 0; axis < sampling_.rank; ++axis) {
      sampling_.size[axis] = image[(channels_last ? -2 : -1) - axis];
      check_option("the length of an image's axis", sampling_.size[axis], 0);
    }
    const bool needs_pixels = outside == OutOfBounds::border || outside == OutOfBounds::reflection;
    if (needs_pixels && image.elements() == 0 && values_.elements() > 0) {
      throw ValueError("an image of shape ", image, " has no pixel to repeat beyond its border.");
    }
  }

  const Shape& values_shape() const { return values_; }

  /// Positions need float32 at least, and float64 on an axis too long for float32 to count.
  Precision precision(Tensors values, const Tensor& warp) {
    std::vector<Tensor> all(values.begin(), values.end());
    all.push_back(warp);
    Precision precision(all);
    const auto like_first = [&](const Tensor& x) { return x.dtype() == values[0].dtype(); };
    if (is_half(values[0].dtype()) && warp.dtype() == DType::float32 &&
        std::all_of(values.begin(), values.end(), like_first)) {
      precision.result = values[0].dtype();
    }
    if (*std::max_element(sampling_.size, sampling_.size + 3) >= 1 << 23) {
      precision.compute = DType::float64;
    }
    sampling_.dtype = precision.compute;
    return precision;
  }

  Tensor sample(const char* name, const Tensor& image, const Tensor& warp) const {
    Array out = compute(values_, sampling_.dtype, {&image.array()}, [&](void* data) {
      return kernel::Sample{sampling_, image.array().data(), warp.array().data(), data};
    });
    return record(name, std::move(out), {image, warp},
                  [*this, image = saved_for(warp, image), warp](const Tensor& g, Needed needed) {
                    return adjoint(image, warp, g, needed[0], needed[1]);
                  });
  }

  /// The splat of `values` and the slope that they weigh, as far as they are wanted.
  Gradients adjoint(const Tensor& image, const Tensor& warp, const Tensor& values, bool want_splat,
                    bool want_slope) const {
    const bool empty = image_.elements() == 0 || values.size() == 0;
    const auto make = [&](bool wanted, const Shape& shape) {
      if (!wanted) return Array();
      return empty ? Array::full(shape, 0, values.dtype(), values.device())
                   : Array::empty(shape, values.dtype(), values.device());
    };
    Array splat = make(want_splat, image_), slope = make(want_slope, warp_);
    if (!empty && (splat || slope)) {
      launch(values.device(),
             kernel::SampleAdjoint{sampling_, data_or_null(image), warp.array().data(),
                                   values.array().data(), splat ? splat.mutable_data() : nullptr,
                                   slope ? slope.mutable_data() : nullptr});
    }
    return {splat ? record_splat(splat, warp, values) : none,
            slope ? record_slope(slope, image, warp, values) : none};
  }

 private:
  Tensor record_splat(const Array& out, const Tensor& warp, const Tensor& values) const {
    return record("splat", out, {values, warp},
                  [*this, warp, values = saved_for(warp, values)](const Tensor& g, Needed needed) {
                    return Gradients{needed[0] ? sample("sample", g, warp) : none,
                                     needed[1] ? adjoint(g, warp, values, false, true)[1] : none};
                  });
  }

  Tensor record_slope(const Array& out, const Tensor& image, const Tensor& warp,
                      const Tensor& values) const {
    const auto rule = [*this, image, warp, values](const Tensor& g, Needed needed) {
      Gradients sums(3);
      for (int axis = 0; axis < sampling_.rank; ++axis) {
        Sampler raised = *this;
        ++raised.sampling_.order[axis];
        const Tensor weight = reshape(slice(g, -1, axis, axis + 1),
                                      values_.with(sampling_.channels_last ? -1 : 1, 1));
        Gradients terms = raised.adjoint(image, warp, values * weight, needed[0], needed[1]);
        terms.push_back(needed[2] ? raised.sample("sample", image, warp) * weight : none);
        for (size_t i = 0; i < 3; ++i) sums[i] = sums[i] ? sums[i] + terms[i] : terms[i];
      }
      return sums;
    };
    return record("sample_slope", out, {image, warp, values}, rule);
  }

  kernel::Sampling sampling_;
  Shape image_, warp_, values_;
};

Sampler pixel_sampler(const Shape& image, const Tensor& warp, const ResamplerOptions& options) {
  const int64_t rank = image.rank() - 2;
  if (warp.rank() < 2 || warp.shape()[0] != image[0] || warp.shape()[-1] != rank) {
    const bool on_axis_1 = warp.rank() > 2 && warp.shape()[1] == rank && warp.shape()[-1] != rank;
    throw ValueError(
        "warp must be [", image[0], ", ..., ", rank, "] for an image of shape ", image, ", but is ",
        warp, ".",
        on_axis_1 ? " If the coordinates are on axis 1, move it last with permute_dims." : "");
  }
  const OutOfBounds outside = options.boundary == Boundary::zeros      ? OutOfBounds::zeros
                              : options.boundary == Boundary::interior ? OutOfBounds::interior
                                                                       : OutOfBounds::border;
  return {image,          warp.shape(), options.data_format == DataFormat::channels_last,
          Filter::linear, outside,      CoordinateSystem::pixels};
}

void check_image(const char* name, const Tensor& image, DataFormat format) {
  if (image.rank() == 4 || image.rank() == 5) return;
  throw ValueError(name, " must be ",
                   format == DataFormat::channels_last ? "[N, H, W, C] or [N, D, H, W, C]"
                                                       : "[N, C, H, W] or [N, C, D, H, W]",
                   ", but is ", image, ". Add a missing axis with expand_dims.");
}

Tensor run(const char* name, Sampler sampler, const Tensor& image, const Tensor& warp) {
  const Precision precision = sampler.precision({image}, warp);
  return precision.out(sampler.sample(name, precision.in(image), precision.in(warp)));
}

}  // namespace

Tensor resampler(const Tensor& data, const Tensor& warp, const ResamplerOptions& options) {
  const Call call("resampler");
  check_image("data", data, options.data_format);
  return run("resampler", pixel_sampler(data.shape(), warp, options), data, warp);
}

ResamplerGradients resampler_grad(const Tensor& data, const Tensor& warp,
                                  const Tensor& grad_output) {
  const Call call("resampler_grad");
  check_image("data", data, DataFormat::channels_last);
  Sampler sampler = pixel_sampler(data.shape(), warp, {});
  check_shape("grad_output", grad_output, sampler.values_shape(),
              "the shape of resampler's result");
  const Precision precision = sampler.precision({data, grad_output}, warp);

  const Gradients both = sampler.adjoint(precision.in(data), precision.in(warp),
                                         precision.in(grad_output), true, true);
  return {precision.out(both[0]), astype(both[1], promote(precision.result, warp.dtype()))};
}

Tensor splat(const Tensor& values, const Tensor& warp, const Shape& size, DataFormat data_format) {
  const Call call("splat");
  if (size.rank() != 2 && size.rank() != 3) {
    throw ValueError("size must be (H, W) or (D, H, W), but is ", size, ".");
  }
  const bool channels_last = data_format == DataFormat::channels_last;
  const char* form = channels_last ? "[N, ..., C]" : "[N, C, ...]";
  if (values.rank() < 2) throw ValueError("values must be ", form, ", but is ", values, ".");
  const Shape batch{values.shape()[0]}, channels{values.shape()[channels_last ? -1 : 1]};
  const Shape image = batch + (channels_last ? size + channels : channels + size);
  image.elements();
  Sampler sampler = pixel_sampler(image, warp, {.data_format = data_format});
  check_shape("values", values, sampler.values_shape(), text(form, " for warp ", warp));
  const Precision precision = sampler.precision({values}, warp);

  return precision.out(
      sampler.adjoint(none, precision.in(warp), precision.in(values), true, false)[0]);
}

Tensor grid_sample(const Tensor& input, const Tensor& grid, const GridSampleOptions& options) {
  const Call call("grid_sample");
  check_image("input", input, DataFormat::channels_first);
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

  const Filter filter = options.mode == Mode::bilinear  ? Filter::linear
                        : options.mode == Mode::nearest ? Filter::nearest
                                                        : Filter::cubic;
  const OutOfBounds outside = options.padding_mode == Padding::zeros    ? OutOfBounds::zeros
                              : options.padding_mode == Padding::border ? OutOfBounds::border
                                                                        : OutOfBounds::reflection;
  const CoordinateSystem frame =
      options.align_corners ? CoordinateSystem::centres : CoordinateSystem::edges;
  return run("grid_sample", {input.shape(), grid.shape(), false, filter, outside, frame}, input,
             grid);
}

}  // namespace pullback
