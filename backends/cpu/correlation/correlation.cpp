// Correlation in either layout and with any window, around the passes over single pixels.
//
// Those passes take a volume of whole planes, one per shift. Where that needs scratch memory, the
// shifts are taken a few at a time, so that it stays smaller than the op's own arrays.
#include "core/kernels/correlation.h"
#include "backends/cpu/correlation/pixelwise.h"
#include "core/kernels/pooling.h"

namespace pullback::cpu {
namespace {

using namespace correlation;

/// Writes one image's gradient, or adds to it.
template <class T>
void image_gradient(const Correlate& k, const T* volume, const Image<T>& a, const Image<T>& b,
                    bool add, int ways) {
  const bool by_a = k.arrays.missing == 0;
  const auto ys = by_a ? std::vector{plain_axis(k.y)} : reversed_axes(k.y);
  const auto xs = by_a ? std::vector{plain_axis(k.x)} : reversed_axes(k.x);
  const auto covers = [](const std::vector<Axis>& axes, int64_t size) {
    int64_t reached = 0;
    for (const Axis& axis : axes)
      reached += inside(axis.origin, axis.stride, axis.positions, size).size();
    return reached == size;
  };
  const Image<T>& out = by_a ? a : b;
  if (!add && !(covers(ys, k.y.size) && covers(xs, k.x.size)))
    parallel_zero(out.data, k.channels * k.y.size * k.x.size);
  for (const Axis& y : ys) {
    for (const Axis& x : xs) Pass<T>(k, y, x, ways).gradient(volume, by_a ? b : a, out, add);
  }
}

/// `count` shifts from number `first` on, or as many as there are.
Shifts some_of(Shifts all, int64_t first, int64_t count) {
  all.first_shift += first * all.shift_step;
  all.count = std::min(count, all.count - first);
  return all;
}

template <class T>
void correlate(const Correlate& k, int64_t item, int ways) {
  const int64_t image_size = k.channels * k.y.size * k.x.size, shifts = k.y.count * k.x.count;
  const int64_t plane = k.window_y.out * k.window_x.out;
  const int missing = k.arrays.missing;
  const auto array = [&](int i) {
    T* whole = as<T>(i == missing ? k.arrays.out : const_cast<void*>(k.arrays.in[i]));
    return whole + item * (i == 2 ? shifts * plane : image_size);
  };
  const Image<T> a{array(0), k}, b{array(1), k};

  // A piece is some whole rows of shifts, or a part of one row.
  const int64_t planar_size = k.channels_last ? plane : 0;
  const int64_t pixelwise_size = k.has_windows() ? k.y.positions * k.x.positions : 0;
  const int64_t room = (shifts * plane + 2 * image_size) / 4 * 3;
  const int64_t fit =
      std::max<int64_t>(room / std::max<int64_t>(planar_size + pixelwise_size, 1), 1);
  const int64_t columns = std::min(fit, k.x.count);
  const int64_t rows = ceil_div(k.y.count, ceil_div(k.y.count, fit / columns));
  const Scratch<T> planar(rows * columns * planar_size), pixelwise(rows * columns * pixelwise_size);

  for (int64_t u = 0; u < k.y.count; u += rows) {
    for (int64_t v = 0; v < k.x.count; v += columns) {
      Correlate piece = k;
      piece.y = some_of(k.y, u, rows);
      piece.x = some_of(k.x, v, columns);
      const int64_t first = u * k.x.count + v, count = piece.y.count * piece.x.count;
      T* sums = k.channels_last ? planar : array(2) + first * plane;
      T* volume = k.has_windows() ? pixelwise : sums;
      const auto box_sum = [&](const T* in, T* out) {
        launch(Device(),
               BoxSum{k.arrays.dtype, count, 1, k.window_y, k.window_x, 1, missing != 2, in, out});
      };

      if (missing == 2) {
        Pass<T>(piece, plain_axis(piece.y), plain_axis(piece.x), ways).volume(a, b, volume);
        if (k.has_windows()) box_sum(volume, sums);
        if (k.channels_last)
          parallel_transpose(sums, plane, array(2) + first, shifts, count, plane);
      } else {
        if (k.channels_last)
          parallel_transpose(array(2) + first, shifts, sums, plane, plane, count);
        if (k.has_windows()) box_sum(sums, volume);
        image_gradient(piece, volume, a, b, first > 0, ways);
      }
    }
  }
}

}  // namespace

void run(const Correlate& k) {
  const auto volume = static_cast<double>(k.y.count * k.x.count * k.y.positions * k.x.positions);
  parallel_batch(k.batch, 500 + volume * (0.3 + static_cast<double>(k.channels) / 60),
                 [&](int64_t item, int ways) {
                   with_float(k.arrays.dtype, [&]<class T>(T) { correlate<T>(k, item, ways); });
                 });
}

}  // namespace pullback::cpu
