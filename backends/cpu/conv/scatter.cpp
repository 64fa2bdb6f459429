// The image's gradient as a matrix product and a scatter, which is also called col2im:
//
//   windows[position, channel, tap] = the sum over o of cotangent[o, position] * weight[o, channel,
//   tap]
//
// and each window is then added to the pixels that it covers. That does no more multiplications
// than the formula, however the window and the image compare in size.
#include "backends/cpu/conv/pass.h"
#include "core/kernels/matmul.h"

namespace pullback::cpu {
namespace {

/// Adds one channel of the window at `position` to that channel's pixels.
template <class T>
void add_window(const Conv& k, int64_t position, const T* window, T* plane) {
  const auto start = [](const Window& w, int64_t output) { return output * w.stride - w.padding; };
  const int64_t front = start(k.z, position / k.x.out / k.y.out);
  const int64_t top = start(k.y, position / k.x.out % k.y.out);
  const int64_t left = start(k.x, position % k.x.out), step = k.x.dilation;
  const Range zs = inside(front, k.z.dilation, k.z.taps, k.z.in);
  const Range ys = inside(top, k.y.dilation, k.y.taps, k.y.in);
  const Range xs = inside(left, step, k.x.taps, k.x.in);
  for (int64_t z = zs.begin; z < zs.end; ++z) {
    for (int64_t y = ys.begin; y < ys.end; ++y) {
      const int64_t row = (front + z * k.z.dilation) * k.y.in + top + y * k.y.dilation;
      const T* taps = window + (z * k.y.taps + y) * k.x.taps;
      for (int64_t x = xs.begin; x < xs.end; ++x) plane[row * k.x.in + left + x * step] += taps[x];
    }
  }
}

}  // namespace

template <class T>
void scatter_windows(const Conv& k, const T* weight, const T* cotangent, T* gradient) {
  // A chunk's windows stay in the last cache, but it has enough of them to reuse each weight.
  constexpr int64_t chunk_elements = 1 << 19, min_chunk = 12;
  constexpr double ns_per_window = 20, ns_per_tap = 0.5;
  const int64_t taps = k.z.taps * k.y.taps * k.x.taps, size = k.in_channels * taps;
  const int64_t positions = k.z.out * k.y.out * k.x.out, pixels = k.z.in * k.y.in * k.x.in;
  const int64_t outputs = k.out_channels, all = k.batch * positions;
  const int64_t chunk = std::min(std::max(chunk_elements / (size + outputs), min_chunk), all);
  const Scratch<T> transposed(chunk * outputs), windows(chunk * size);

  for (int64_t group = 0; group < k.groups; ++group) {
    // Windows are numbered on from one image to the next.
    for (int64_t first = 0; first < all; first += chunk) {
      const int64_t count = std::min(chunk, all - first), first_image = first / positions;
      const int64_t images = (first + count - 1) / positions + 1 - first_image;
      const auto windows_of = [&](int64_t n) {
        return Range{std::max(n * positions, first), std::min((n + 1) * positions, first + count)};
      };
      for (int64_t n = first_image; n < first_image + images; ++n) {
        const Range own = windows_of(n);
        const T* from = cotangent + (n * k.groups + group) * outputs * positions;
        parallel_transpose<T>(from + own.begin % positions, positions,
                              transposed + (own.begin - first) * outputs, outputs, outputs,
                              own.size());
      }
      launch(Device(), Matmul{.dtype = dtype_of<T>,
                              .batch = 1,
                              .m = count,
                              .n = size,
                              .k = outputs,
                              .a = transposed,
                              .b = weight + group * outputs * size,
                              .out = windows});
      const double ns_per_plane = (ns_per_window + ns_per_tap * static_cast<double>(taps)) *
                                  static_cast<double>(std::min(count, positions));
      parallel_each(images * k.in_channels, ns_per_plane, [&](int64_t i) {
        const int64_t n = first_image + i / k.in_channels, c = i % k.in_channels;
        T* plane = gradient + ((n * k.groups + group) * k.in_channels + c) * pixels;
        const Range own = windows_of(n);
        for (int64_t w = own.begin; w < own.end; ++w)
          add_window<T>(k, w - n * positions, windows + (w - first) * size + c * taps, plane);
      });
    }
  }
}

template void scatter_windows(const Conv&, const float*, const float*, float*);
template void scatter_windows(const Conv&, const double*, const double*, double*);

}  // namespace pullback::cpu
