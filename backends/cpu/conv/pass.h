// A convolution in the form that the CPU's two methods take it.
//
// The gradient by the image is itself a few convolutions, of the cotangent with some of the
// weights, each of which gives some of the pixels. So a pass finds its weights and its results by
// strides.
#pragma once

#include "backends/cpu/common/vector.h"
#include "core/kernels/conv.h"
#include "core/kernels/reduce.h"

namespace pullback::cpu {

/// A window, and the element offsets of its taps in the weight and of its outputs in the result.
struct PassAxis : Window {
  int64_t weight_offset(int64_t tap) const { return first_weight + tap * weight_stride; }
  int64_t result_offset(int64_t output) const { return first_result + output * result_stride; }

  int64_t first_weight, weight_stride;
  int64_t first_result, result_stride;
};

/// result[n, g, o, window] = bias[g, o] + the sum of weight[g, o, c, tap] * image[n, g, c, pixel].
/// The image is dense. A slice is one depth of one item's result, so a 2-D image has one slice.
struct Pass {
  int64_t taps() const { return z.taps * y.taps * x.taps; }
  int64_t slices() const { return batch * z.out; }
  int64_t image_channel_stride() const { return z.in * y.in * x.in; }

  /// Where the image's plane starts that depth tap `tap` of a slice reads in a group's first
  /// channel, or -1 if that plane is padding.
  int64_t image_offset(int64_t group, int64_t slice, int64_t tap) const {
    const int64_t item = slice / z.out;
    const int64_t depth = (slice - item * z.out) * z.stride - z.padding + tap * z.dilation;
    if (depth < 0 || depth >= z.in) return -1;
    return ((item * groups + group) * inputs * z.in + depth) * y.in * x.in;
  }
  /// Where a slice starts in a group's first channel of the result.
  int64_t result_offset(int64_t group, int64_t slice) const {
    const int64_t item = slice / z.out;
    return (item * groups + group) * outputs * result_channel_stride +
           z.result_offset(slice - item * z.out);
  }

  int64_t batch, groups, inputs, outputs;  // The channel counts are those of one group.
  PassAxis z, y, x;
  int64_t weight_group_stride, weight_output_stride, weight_input_stride;
  int64_t result_channel_stride;
};

inline constexpr double ns_per_multiply_add = 0.02;
/// Copying a pixel costs about as much as this many multiplications by it.
inline constexpr int64_t copy_cost = 12;

/// Whether taps may share their copies of the image. The weight's gradient then has extra terms,
/// each a pixel times 0, which are harmless only if that pixel is finite.
enum class Sharing { allowed, forbidden };

/// The direct method, which does every multiplication in the formula. The weight must be dense, and
/// `bias` may be null.
template <class T>
void convolve_directly(const Pass& pass, const T* image, const T* weight, const T* bias, T* result);
template <class T>
void weight_gradient_directly(const Pass& pass, const T* image, const T* cotangent, T* gradient,
                              Sharing sharing);

/// Adds the image's gradient to `gradient`, window by window.
template <class T>
void scatter_windows(const Conv& k, const T* weight, const T* cotangent, T* gradient);

/// Winograd's method. These return false, and the result is still to be computed, if the method
/// does not suit the pass or if it met a value that is not finite.
bool convolve_by_winograd(const Pass& pass, const float* image, const float* weight,
                          const float* bias, float* result);
bool weight_gradient_by_winograd(const Pass& pass, const float* image, const float* cotangent,
                                 float* gradient);

/// Calls `fill(partials)` to write `count` arrays of `size` elements, and stores their sum.
template <class T, class Fill>
void sum_partials(int64_t count, int64_t size, T* total, const Fill& fill) {
  if (count == 1) return fill(total);
  const Scratch<T> partials(count * size);
  fill(static_cast<T*>(partials));
  launch(Device(), Sum{dtype_of<T>, {1, count, size}, partials, total});
}

/// Calls `body(first, Int<height>)` on register tiles that cover `rows`. The last two tiles share
/// what remains evenly, since a tile with few rows does little arithmetic per load.
template <int MaxRows, class Body>
PULLBACK_INLINE void each_row_tile(int64_t rows, const Body& body) {
  int64_t first = 0;
  for (; rows - first >= int64_t{2} * MaxRows; first += MaxRows) body(first, Int<MaxRows>{});
  while (first < rows) {
    const int64_t remaining = rows - first;
    const int64_t height = remaining > MaxRows ? (remaining + 1) / 2 : remaining;
    with_count<MaxRows>(height, [&](auto count) { body(first, count); });
    first += height;
  }
}

}  // namespace pullback::cpu
