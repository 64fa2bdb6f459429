// Convolution and its gradients: turns the kernel into passes, and picks a method for each.
#include <atomic>
#include <numeric>
#include <vector>

#include "backends/cpu/conv/pass.h"

namespace pullback::cpu {
namespace {

using Axes = std::vector<PassAxis>;

/// The convolution itself, whose weight and result are dense.
Pass forward_pass(const Conv& k) {
  const int64_t taps = k.z.taps * k.y.taps * k.x.taps;
  return {.batch = k.batch,
          .groups = k.groups,
          .inputs = k.in_channels,
          .outputs = k.out_channels,
          .z = {k.z, 0, k.y.taps * k.x.taps, 0, k.y.out * k.x.out},
          .y = {k.y, 0, k.x.taps, 0, k.x.out},
          .x = {k.x, 0, 1, 0, 1},
          .weight_group_stride = k.out_channels * k.in_channels * taps,
          .weight_output_stride = k.in_channels * taps,
          .weight_input_stride = taps,
          .result_channel_stride = k.z.out * k.y.out * k.x.out};
}

/// The transpose of one axis. A phase is the pixels whose positions are equal modulo the stride.
/// The same taps read all of them, so their gradient is a convolution of the cotangent at stride 1,
/// with those taps in reverse. Phases that no tap reads are left out.
Axes transposed_phases(const PassAxis& axis, int64_t pixel_stride) {
  const int64_t divisor = std::gcd(axis.stride, axis.dilation), period = axis.stride / divisor;
  Axes phases;
  for (int64_t first_tap = 0; first_tap < std::min(period, axis.taps); ++first_tap) {
    const int64_t taps = ceil_div(axis.taps - first_tap, period);
    const int64_t last_tap = first_tap + (taps - 1) * period;
    const int64_t reach = last_tap * axis.dilation - axis.padding;  // from the first window
    const int64_t first_pixel = (reach % axis.stride + axis.stride) % axis.stride;
    if (first_pixel >= axis.in) continue;
    const Window window{.in = axis.out,
                        .out = ceil_div(axis.in - first_pixel, axis.stride),
                        .taps = taps,
                        .stride = 1,
                        .padding = (reach - first_pixel) / axis.stride,
                        .dilation = axis.dilation / divisor};
    phases.push_back({window, axis.weight_offset(last_tap), -period * axis.weight_stride,
                      first_pixel * pixel_stride, axis.stride * pixel_stride});
  }
  return phases;
}

/// Calls `body` on `pass` with each combination of the axes.
template <class Body>
void each_pass(Pass pass, const Axes& zs, const Axes& ys, const Axes& xs, const Body& body) {
  for (const PassAxis& z : zs) {
    for (const PassAxis& y : ys) {
      for (const PassAxis& x : xs) {
        pass.z = z;
        pass.y = y;
        pass.x = x;
        body(pass);
      }
    }
  }
}

template <class T>
bool done_by_winograd(const Pass& pass, const T* image, const T* weight, const T* bias, T* result) {
  if constexpr (std::is_same_v<T, float>) {
    return convolve_by_winograd(pass, image, weight, bias, result);
  }
  return false;
}

/// The direct method, on a dense copy of the weights that the pass finds by strides.
template <class T>
void pack_and_convolve(Pass pass, const T* image, const T* weight, const T* bias, T* result) {
  std::vector<int64_t> taps;
  for (int64_t z = 0; z < pass.z.taps; ++z) {
    for (int64_t y = 0; y < pass.y.taps; ++y) {
      for (int64_t x = 0; x < pass.x.taps; ++x)
        taps.push_back(pass.z.weight_offset(z) + pass.y.weight_offset(y) + pass.x.weight_offset(x));
    }
  }
  // The copy swaps inputs and outputs, so it goes by squares whose cache lines all stay in use.
  constexpr int64_t side = 16;
  constexpr double ns_per_weight = 1;
  const int64_t row = pass.inputs * pass.taps(), strips = ceil_div(pass.outputs, side);
  const Scratch<T> packed(pass.groups * pass.outputs * row);
  const auto pack_strip = [&](int64_t i) {
    const int64_t group = i / strips, step = pass.weight_input_stride;
    const Range outputs = nth_part(pass.outputs, strips, i % strips);
    for (int64_t first = 0; first < pass.inputs; first += side) {
      const int64_t count = std::min(side, pass.inputs - first), pitch = pass.taps();
      for (int64_t o = outputs.begin; o < outputs.end; ++o) {
        const T* from = weight + group * pass.weight_group_stride + o * pass.weight_output_stride +
                        first * step;
        T* to = packed + (group * pass.outputs + o) * row + first * pitch;
        for (const int64_t tap : taps) {
          for (int64_t c = 0; c < count; ++c) to[c * pitch] = from[c * step + tap];
          ++to;
        }
      }
    }
  };
  parallel_each(pass.groups * strips, ns_per_weight * static_cast<double>(side * row), pack_strip);
  pass.weight_input_stride = pass.taps();
  pass.weight_output_stride = row;
  pass.weight_group_stride = pass.outputs * row;
  convolve_directly<T>(pass, image, packed, bias, result);
}

/// Compares rough costs, in multiplications. The phases waste work on padding if a window is large
/// beside the output, and copy the cotangent many times if the stride is large.
bool scattering_is_cheaper(const Conv& k, const Axes& zs, const Axes& ys, const Axes& xs) {
  constexpr double scattered_tap = 24, scattered_row = 100, scattered_window = 1000;
  constexpr int64_t panel_width = 16;  // A narrower product takes as long as one this wide.
  const auto real = [](int64_t count) { return static_cast<double>(count); };
  double terms = 1, pixels = 1;
  for (const Axes* phases : {&zs, &ys, &xs}) {
    double axis_terms = 0, axis_pixels = 0;
    for (const PassAxis& phase : *phases) {
      axis_terms += real(phase.out * phase.taps);
      axis_pixels += real(phase.out);
    }
    terms *= axis_terms;
    pixels *= axis_pixels;
  }
  const double by_phases =
      real(k.out_channels) * (terms * real(k.in_channels) + pixels * copy_cost);

  const int64_t rows = k.z.taps * k.y.taps, size = k.in_channels * rows * k.x.taps;
  const double multiplying = real(k.out_channels * (round_up(size, panel_width) + copy_cost));
  const double adding = scattered_tap * real(size) +
                        real(k.in_channels) * (scattered_row * real(rows) + scattered_window);
  return real(k.z.out * k.y.out * k.x.out) * (multiplying + adding) < by_phases;
}

template <class T>
void image_gradient(const Conv& k, const T* weight, const T* cotangent, const T* bias, T* result) {
  Pass transposed = forward_pass(k);
  const Axes zs = transposed_phases(transposed.z, k.y.in * k.x.in);
  const Axes ys = transposed_phases(transposed.y, k.x.in), xs = transposed_phases(transposed.x, 1);
  const int64_t pixels = transposed.image_channel_stride(), channels = k.groups * k.in_channels;
  std::swap(transposed.inputs, transposed.outputs);
  std::swap(transposed.weight_input_stride, transposed.weight_output_stride);
  transposed.result_channel_stride = pixels;

  const auto fill_with_bias = [&] {
    const double ns_per_channel = ns_per_filled_byte * sizeof(T) * static_cast<double>(pixels);
    parallel_each(k.batch * channels, ns_per_channel, [&](int64_t i) {
      std::fill_n(result + i * pixels, pixels, bias ? bias[i % channels] : T{});
    });
  };
  const auto scatter = [&] {
    fill_with_bias();
    scatter_windows(k, weight, cotangent, result);
  };
  if (scattering_is_cheaper(k, zs, ys, xs)) return scatter();

  const auto covers = [](const Axes& phases, const Window& window) {
    return std::ssize(phases) == std::min(window.stride, window.in);
  };
  if (!covers(zs, k.z) || !covers(ys, k.y) || !covers(xs, k.x)) fill_with_bias();
  bool ran_directly = false;
  each_pass(transposed, zs, ys, xs, [&](const Pass& pass) {
    if (done_by_winograd(pass, cotangent, weight, bias, result)) return;
    pack_and_convolve(pass, cotangent, weight, bias, result);
    ran_directly = true;
  });
  // A phase's padding stands for windows that do not exist. An inf times its 0 is a false NaN.
  if (ran_directly && !all_finite(weight, k.groups * transposed.weight_group_stride)) scatter();
}

template <class T>
void weight_gradient(const Pass& pass, const T* image, const T* cotangent, T* result) {
  if constexpr (std::is_same_v<T, float>) {
    if (weight_gradient_by_winograd(pass, image, cotangent, result)) return;
  }
  weight_gradient_directly(pass, image, cotangent, result, Sharing::allowed);
  if (all_finite(result, pass.groups * pass.weight_group_stride)) return;
  weight_gradient_directly(pass, image, cotangent, result, Sharing::forbidden);
}

}  // namespace

void run(const Conv& k) {
  with_float(k.arrays.dtype, [&]<class T>(T) {
    const T *image = as<T>(k.arrays.first), *weight = as<T>(k.arrays.second);
    const T *cotangent = as<T>(k.arrays.output), *bias = as<T>(k.bias);
    T* result = as<T>(k.arrays.result);
    const Pass pass = forward_pass(k);
    switch (k.arrays.missing) {
      case Missing::first: return image_gradient(k, weight, cotangent, bias, result);
      case Missing::second: return weight_gradient(pass, image, cotangent, result);
      case Missing::output:
        if (done_by_winograd(pass, image, weight, bias, result)) return;
        return convolve_directly(pass, image, weight, bias, result);
    }
  });
}

}  // namespace pullback::cpu
