// Correlation in either layout and with any window. pixelwise.h correlates single pixels, into a
// cost volume with one plane per shift. A box sum then adds up the windows, and a transpose gives
// the channels-last layout. The gradients take the same steps in reverse.
#include "core/kernels/correlation.h"
#include "backends/cpu/correlation/pixelwise.h"
#include "core/kernels/pooling.h"

namespace pullback::cpu {
namespace {

using namespace correlation;

/// Whether the positions of `axes`, which never coincide, are all `size` pixels.
bool covers(const std::vector<Axis>& axes, int64_t size) {
  int64_t covered = 0;
  for (const Axis& axis : axes)
    covered += inside(axis.origin, axis.stride, axis.positions, size).size();
  return covered == size;
}

/// The gradient of whichever of `a` and `b` is missing, from the cotangent of the pixelwise volume.
template <class T>
void image_gradient(const Correlate& k, const T* cotangent, const Image<T>& a, const Image<T>& b,
                    WriteMode mode, int threads) {
  const bool is_of_a = k.arrays.missing == Missing::first;
  const Image<T>& gradient = is_of_a ? a : b;
  const Image<T>& other = is_of_a ? b : a;
  const auto ys = is_of_a ? std::vector{forward_axis(k.y)} : swapped_axes(k.y);
  const auto xs = is_of_a ? std::vector{forward_axis(k.x)} : swapped_axes(k.x);
  if (mode == WriteMode::overwrite && !(covers(ys, k.y.size) && covers(xs, k.x.size)))
    parallel_zero(gradient.data, k.channels * k.y.size * k.x.size);
  for (const Axis& y : ys) {
    for (const Axis& x : xs)
      Pixelwise<T>(k, y, x, threads).gradient(cotangent, other, gradient, mode);
  }
}

/// At most `count` shifts, from number `first` on.
Shifts slice(Shifts all, int64_t first, int64_t count) {
  all.first_shift += first * all.shift_step;
  all.count = std::min(count, all.count - first);
  return all;
}

template <class T>
void correlate(const Correlate& k, int64_t item, int threads) {
  const int64_t image_size = k.channels * k.y.size * k.x.size, shifts = k.y.count * k.x.count;
  const int64_t plane = k.window_y.out * k.window_x.out;
  const auto item_of = [&](Missing which, const void* given, int64_t size) {
    return as<T>(which == k.arrays.missing ? k.arrays.result : const_cast<void*>(given)) +
           item * size;
  };
  const Image<T> a{item_of(Missing::first, k.arrays.first, image_size), k};
  const Image<T> b{item_of(Missing::second, k.arrays.second, image_size), k};
  T* volume = item_of(Missing::output, k.arrays.output, shifts * plane);
  const bool is_gradient = k.arrays.missing != Missing::output;

  // Scratch memory is held to three quarters of the op's own arrays. To that end the shifts are
  // taken in blocks, each of which is some whole rows of shifts or a part of one row.
  const int64_t planar_size = k.channels_last ? plane : 0;
  const int64_t pixelwise_size = k.has_windows() ? k.y.positions * k.x.positions : 0;
  const int64_t budget = (shifts * plane + 2 * image_size) / 4 * 3;
  const int64_t scratch_per_shift = std::max<int64_t>(planar_size + pixelwise_size, 1);
  const int64_t max_shifts = std::max<int64_t>(budget / scratch_per_shift, 1);
  const int64_t columns = std::min(max_shifts, k.x.count);
  const int64_t rows = ceil_div(k.y.count, ceil_div(k.y.count, max_shifts / columns));
  const Scratch<T> planar_buffer(rows * columns * planar_size);
  const Scratch<T> pixelwise_buffer(rows * columns * pixelwise_size);

  for (int64_t u = 0; u < k.y.count; u += rows) {
    for (int64_t v = 0; v < k.x.count; v += columns) {
      Correlate block = k;
      block.y = slice(k.y, u, rows);
      block.x = slice(k.x, v, columns);
      const int64_t first = u * k.x.count + v, count = block.y.count * block.x.count;
      T* planar = k.channels_last ? planar_buffer : volume + first * plane;
      T* pixelwise = k.has_windows() ? pixelwise_buffer : planar;
      const auto box_sum = [&](const T* in, T* out) {
        launch(Device(), BoxSum{k.arrays.dtype, count, /*inner=*/1, k.window_y, k.window_x,
                                /*scale=*/1, /*transposed=*/is_gradient, in, out});
      };
      if (is_gradient) {
        if (k.channels_last)
          parallel_transpose(volume + first, shifts, planar, plane, plane, count);
        if (k.has_windows()) box_sum(planar, pixelwise);
        const WriteMode mode = first > 0 ? WriteMode::add : WriteMode::overwrite;
        image_gradient(block, pixelwise, a, b, mode, threads);
      } else {
        Pixelwise<T>(block, forward_axis(block.y), forward_axis(block.x), threads)
            .forward(a, b, pixelwise);
        if (k.has_windows()) box_sum(pixelwise, planar);
        if (k.channels_last)
          parallel_transpose(planar, plane, volume + first, shifts, count, plane);
      }
    }
  }
}

}  // namespace

void run(const Correlate& k) {
  constexpr double ns_per_call = 500;
  const auto entries = static_cast<double>(k.y.count * k.x.count * k.y.positions * k.x.positions);
  const double ns_per_entry =
      ns_per_copied_element + static_cast<double>(k.channels) / multiply_adds_per_ns;
  parallel_batch(k.batch, ns_per_call + entries * ns_per_entry, [&](int64_t item, int threads) {
    with_float(k.arrays.dtype, [&]<class T>(T) { correlate<T>(k, item, threads); });
  });
}

}  // namespace pullback::cpu
