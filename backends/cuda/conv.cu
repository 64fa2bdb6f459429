// Convolution and its gradients, as cuBLAS products with the windows unfolded into columns.
#include "backends/cuda/common/window.cuh"
#include "core/kernels/conv.h"
#include "core/kernels/movement.h"

namespace pullback::cuda {
namespace {

/// Some whole images, or some rows of one image's result: as much as is unfolded at once. Its
/// columns hold each tap of each channel at each position.
struct Piece {
  Window y, x;
  int64_t channels, first_row, rows;
  int64_t image_stride, tap_stride;  // within the columns
};

template <class T>
__global__ void unfold(Piece p, Box<4> windows, const T* __restrict__ image,
                       T* __restrict__ columns) {
  for (const int64_t item : thread_items(windows.size)) {
    const auto [n, c, i, j] = windows.split(item).at;
    const T* plane = image + (n * p.channels + c) * p.y.in * p.x.in;
    int64_t at = n * p.image_stride + c * p.y.taps * p.x.taps * p.tap_stride + i * p.x.out + j;
    for (int64_t ty = 0; ty < p.y.taps; ++ty) {
      const int64_t y = (p.first_row + i) * p.y.stride - p.y.padding + ty * p.y.dilation;
      for (int64_t tx = 0; tx < p.x.taps; ++tx, at += p.tap_stride) {
        const int64_t x = j * p.x.stride - p.x.padding + tx * p.x.dilation;
        columns[at] = y >= 0 && y < p.y.in && x >= 0 && x < p.x.in ? plane[y * p.x.in + x] : 0;
      }
    }
  }
}

/// The transpose of `unfold`. The first rows set every pixel, and later ones add to it.
template <class T>
__global__ void fold(Piece p, Box<4> pixels, const T* __restrict__ columns, T* __restrict__ image) {
  Window rows = p.y;
  rows.out = p.rows;
  rows.padding -= p.first_row * rows.stride;
  for (const int64_t item : thread_items(pixels.size)) {
    const auto [n, c, y, x] = pixels.split(item).at;
    const T* taps = columns + n * p.image_stride + c * p.y.taps * p.x.taps * p.tap_stride;
    const int64_t column = x;
    T sum = p.first_row == 0 ? 0 : image[item];
    for_each_output(rows, y, [&](int64_t i, int64_t ty) {
      for_each_output(p.x, column, [&](int64_t j, int64_t tx) {
        sum += taps[(ty * p.x.taps + tx) * p.tap_stride + i * p.x.out + j];
      });
    });
    image[item] = sum;
  }
}

template <class T>
void run_piece(const Conv& k, int64_t first_image, int64_t images, int64_t first_row,
               int64_t rows) {
  const ProductArrays& arrays = k.arrays;
  const int64_t outs = k.out_channels, taps = k.in_channels * k.y.taps * k.x.taps;
  const int64_t plane = k.y.out * k.x.out, positions = rows * k.x.out;
  const int64_t in_image = first_image * k.in_channels * k.y.in * k.x.in;
  const int64_t in_result = first_image * outs * plane + first_row * k.x.out;

  // The weight's gradient sums over the images too, so there they lie side by side in one matrix.
  const bool joined = arrays.missing == 1;
  const int64_t all = images * positions;
  const Piece piece{k.y,
                    k.x,
                    k.in_channels,
                    first_row,
                    rows,
                    joined ? positions : taps * positions,
                    joined ? all : positions};
  Scratch<T> columns(taps * all);

  if (arrays.missing == 0) {
    multiply({arrays.dtype, images, taps, positions, outs, Matrices{arrays.in[1], taps, 0, true},
              Matrices{as<T>(arrays.in[2]) + in_result, plane, outs * plane}, columns.data(),
              positions, piece.image_stride});
    const Box<4> pixels(images, k.in_channels, k.y.in, k.x.in);
    return start(fold<T>, threads_for(pixels.size), piece, pixels, columns.data(),
                 as<T>(arrays.out) + in_image);
  }

  const Box<4> windows(images, k.in_channels, rows, k.x.out);
  start(unfold<T>, threads_for(windows.size), piece, windows, as<T>(arrays.in[0]) + in_image,
        columns.data());
  if (!joined) {
    return multiply({arrays.dtype, images, outs, positions, taps, Matrices{arrays.in[1], taps},
                     Matrices{columns.data(), positions, piece.image_stride},
                     as<T>(arrays.out) + in_result, plane, outs * plane});
  }

  Scratch<T> result(outs * all);
  const Loop<2> join{
      3, outs * all, {outs, images, positions}, {{plane, outs * plane, 1}, {all, positions, 1}}};
  launch(current_device(), Copy{sizeof(T), join, as<T>(arrays.in[2]) + in_result, result.data()});
  multiply({arrays.dtype, 1, outs, taps, all, Matrices{result.data(), all},
            Matrices{columns.data(), all, 0, true}, arrays.out, taps, outs * taps,
            first_image > 0 || first_row > 0});
}

}  // namespace

void run(const Conv& k) {
  // Columns are many times the size of the image, so they get a small share of the GPU's memory.
  const int64_t room = current_gpu().bytes / 256 / item_size(k.arrays.dtype);
  const int64_t per_position = k.in_channels * k.y.taps * k.x.taps + k.out_channels;
  const int64_t fitting_rows = std::max<int64_t>(room / per_position / k.x.out, 1);
  const int64_t rows = smaller(fitting_rows, k.y.out), images = fitting_rows / rows;

  with_float(k.arrays.dtype, [&]<class T>(T) {
    for (int64_t n = 0; n < k.batch; n += images) {
      for (int64_t i = 0; i < k.y.out; i += rows) {
        run_piece<T>(k, n, smaller(images, k.batch - n), i, smaller(rows, k.y.out - i));
      }
    }
  });
}

}  // namespace pullback::cuda
