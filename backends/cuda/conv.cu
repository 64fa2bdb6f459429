// Convolution and its gradients, as im2col and a matrix product in cuBLAS.
//
// im2col copies the window of each output position into a column of a matrix, which has a row for
// each input channel and tap. That matrix is large, so it is built for a chunk at a time.
#include "core/kernels/conv.h"

#include "backends/cuda/common/window.cuh"
#include "core/kernels/movement.h"

namespace pullback::cuda {
namespace {

/// A chunk's scratch arrays take about 1/256 of the GPU's memory. A larger chunk would make fewer
/// and larger products, but leave less room for the user's tensors.
constexpr int64_t scratch_memory_divisor = 256;

/// Several whole images, or some output rows of one image, and the layout of their im2col matrix.
struct Chunk {
  Chunk(const Conv& k, int64_t first_image, int64_t images, int64_t first_row, int64_t rows)
      : y(k.y),
        x(k.x),
        channels(k.in_channels),
        images(images),
        first_row(first_row),
        rows(rows),
        positions(rows * x.out),
        window_size(channels * y.taps * x.taps),
        image_offset(first_image * channels * y.in * x.in),
        output_offset(first_image * k.out_channels * y.out * x.out + first_row * x.out) {
    // The weight's gradient sums over the images too, so it needs them all in one matrix, as
    // [window_size, images, positions]. Otherwise the layout is [images, window_size, positions].
    const bool one_matrix = k.arrays.missing == Missing::second;
    image_stride = one_matrix ? positions : window_size * positions;
    tap_stride = one_matrix ? images * positions : positions;
  }

  Window y, x;
  int64_t channels, images, first_row, rows;
  int64_t positions, window_size;       // the columns and rows of one image's im2col matrix
  int64_t image_offset, output_offset;  // where the chunk starts in those two arrays
  int64_t image_stride, tap_stride;     // within the im2col matrix
};

template <class T>
__global__ void im2col(Chunk chunk, IndexSpace<4> windows, const T* __restrict__ image,
                       T* __restrict__ columns) {
  const Window &wy = chunk.y, &wx = chunk.x;
  const int64_t channel_stride = wy.taps * wx.taps * chunk.tap_stride;
  for (const int64_t item : grid_stride(windows.size)) {
    const auto [n, c, i, j] = windows.unravel(item).at;
    const T* plane = image + (n * chunk.channels + c) * wy.in * wx.in;
    int64_t offset = n * chunk.image_stride + c * channel_stride + i * wx.out + j;
    for (int64_t tap_y = 0; tap_y < wy.taps; ++tap_y) {
      const int64_t y = (chunk.first_row + i) * wy.stride - wy.padding + tap_y * wy.dilation;
      for (int64_t tap_x = 0; tap_x < wx.taps; ++tap_x, offset += chunk.tap_stride) {
        const int64_t x = j * wx.stride - wx.padding + tap_x * wx.dilation;
        columns[offset] = in_bounds(y, wy.in) && in_bounds(x, wx.in) ? plane[y * wx.in + x] : 0;
      }
    }
  }
}

/// The transpose of `im2col`. An image's first chunk sets every pixel, and later ones add to it.
template <class T>
__global__ void col2im(Chunk chunk, IndexSpace<4> pixels, const T* __restrict__ columns,
                       T* __restrict__ image) {
  Window chunk_rows = chunk.y;
  chunk_rows.out = chunk.rows;
  chunk_rows.padding -= chunk.first_row * chunk_rows.stride;
  const int64_t channel_stride = chunk.y.taps * chunk.x.taps * chunk.tap_stride;
  for (const int64_t item : grid_stride(pixels.size)) {
    const auto [n, c, y, x] = pixels.unravel(item).at;
    const T* taps = columns + n * chunk.image_stride + c * channel_stride;
    const int64_t column = x;  // not every compiler lets a lambda capture a structured binding
    T sum = chunk.first_row == 0 ? 0 : image[item];
    for_each_output(chunk_rows, y, [&](int64_t i, int64_t tap_y) {
      for_each_output(chunk.x, column, [&](int64_t j, int64_t tap_x) {
        sum += taps[(tap_y * chunk.x.taps + tap_x) * chunk.tap_stride + i * chunk.x.out + j];
      });
    });
    image[item] = sum;
  }
}

template <class T>
void fill_columns(const Chunk& chunk, const void* image, T* columns) {
  const IndexSpace<4> windows(chunk.images, chunk.channels, chunk.rows, chunk.x.out);
  launch_kernel(im2col<T>, grid_for(windows.size), chunk, windows,
                as<T>(image) + chunk.image_offset, columns);
}

/// output = weight * im2col(image)
template <class T>
void forward(const Conv& k, const Chunk& chunk, T* columns) {
  fill_columns(chunk, k.arrays.first, columns);
  const int64_t plane = k.y.out * k.x.out;
  gemm(k.arrays.dtype, {chunk.images, k.out_channels, chunk.positions, chunk.window_size},
       {k.arrays.second, chunk.window_size}, {columns, chunk.positions, chunk.image_stride},
       {as<T>(k.arrays.result) + chunk.output_offset, plane, k.out_channels * plane});
}

/// image gradient = col2im(weight' * cotangent)
template <class T>
void image_gradient(const Conv& k, const Chunk& chunk, T* columns) {
  const int64_t plane = k.y.out * k.x.out;
  const GemmInput weight{.data = k.arrays.second, .pitch = chunk.window_size, .transposed = true};
  const GemmInput cotangent{as<T>(k.arrays.output) + chunk.output_offset, plane,
                            k.out_channels * plane};
  gemm(k.arrays.dtype, {chunk.images, chunk.window_size, chunk.positions, k.out_channels}, weight,
       cotangent, {columns, chunk.positions, chunk.image_stride});
  const IndexSpace<4> pixels(chunk.images, k.in_channels, k.y.in, k.x.in);
  launch_kernel(col2im<T>, grid_for(pixels.size), chunk, pixels, columns,
                as<T>(k.arrays.result) + chunk.image_offset);
}

/// weight gradient = the sum over the chunks of cotangent * im2col(image)'
template <class T>
void weight_gradient(const Conv& k, const Chunk& chunk, T* columns) {
  fill_columns(chunk, k.arrays.first, columns);

  // The cotangent is copied to [out_channels, images, positions], to be one matrix as well.
  const int64_t width = chunk.images * chunk.positions, plane = k.y.out * k.x.out;
  Scratch<T> cotangent(k.out_channels * width);
  const Loop<2> loop{.rank = 3,
                     .size = k.out_channels * width,
                     .shape = {k.out_channels, chunk.images, chunk.positions},
                     .strides = {{plane, k.out_channels * plane, 1}, {width, chunk.positions, 1}}};
  launch(current_device(),
         Copy{sizeof(T), loop, as<T>(k.arrays.output) + chunk.output_offset, cotangent.data()});

  const bool accumulate = chunk.output_offset > 0;  // in every chunk but the first
  gemm(k.arrays.dtype, {1, k.out_channels, chunk.window_size, width}, {cotangent.data(), width},
       {.data = columns, .pitch = width, .transposed = true},
       {k.arrays.result, chunk.window_size, k.out_channels * chunk.window_size, accumulate});
}

template <class T>
void run_chunk(const Conv& k, const Chunk& chunk) {
  Scratch<T> columns(chunk.images * chunk.window_size * chunk.positions);
  switch (k.arrays.missing) {
    case Missing::output: return forward(k, chunk, columns.data());
    case Missing::first: return image_gradient(k, chunk, columns.data());
    case Missing::second: return weight_gradient(k, chunk, columns.data());
  }
}

}  // namespace

void run(const Conv& k) {
  const int64_t budget = current_gpu().bytes / scratch_memory_divisor / item_size(k.arrays.dtype);
  const int64_t per_position = k.in_channels * k.y.taps * k.x.taps + k.out_channels;
  const int64_t rows_in_budget = std::max<int64_t>(budget / per_position / k.x.out, 1);
  const int64_t rows = smaller(rows_in_budget, k.y.out), images = rows_in_budget / rows;

  with_float(k.arrays.dtype, [&]<class T>(T) {
    for (int64_t n = 0; n < k.batch; n += images) {
      for (int64_t i = 0; i < k.y.out; i += rows) {
        run_chunk<T>(k, Chunk(k, n, smaller(images, k.batch - n), i, smaller(rows, k.y.out - i)));
      }
    }
  });
}

}  // namespace pullback::cuda
