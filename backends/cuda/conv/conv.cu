// Convolution and its gradients, as im2col and a matrix product in cuBLAS for each image and group.
//
// im2col copies the window of each output position into a column of a matrix, which has a row for
// each input channel and tap. That matrix is large, so it is built for a chunk at a time. For a
// pointwise convolution, which has one tap, no stride and no padding, the image is that matrix.
#include "backends/cuda/conv/conv.cuh"
#include "core/environment.h"
#include "core/kernels/movement.h"
#include "core/kernels/reduce.h"

namespace pullback::cuda {
namespace {

/// With this many pairs of channels in a group or fewer, a product fills too little of cuBLAS's
/// tiles to pay for the im2col copy.
constexpr int64_t max_direct_channel_pairs = 64;

// ---- Products ----

/// Row-major matrices, one for each image and group, whose rows lie `pitch` elements apart.
struct Matrices {
  const void* data;
  int64_t pitch, image_stride, group_stride;
  bool transposed = false;
};

/// Dense matrices [images, groups, rows, columns].
Matrices per_image(const Conv& k, const void* data, int64_t rows, int64_t columns) {
  return {data, columns, k.groups * rows * columns, rows * columns};
}

/// The weights, or their gradient, which all images share.
Matrices weights(const Conv& k, const void* data) {
  const int64_t window_size = k.in_channels * k.z.taps * k.y.taps * k.x.taps;
  return {data, window_size, 0, k.out_channels * window_size};
}

Matrices transposed(Matrices matrices) {
  matrices.transposed = true;
  return matrices;
}

/// out = a b, or out += a b, for `size.batch` images and every group. cuBLAS takes one batch axis,
/// so it gets the longer of those two.
template <class T>
void multiply(const Conv& k, GemmSize size, const Matrices& a, const Matrices& b,
              const Matrices& out, bool accumulate) {
  const bool by_images = size.batch > k.groups;
  const int64_t calls = smaller(size.batch, k.groups);
  size.batch = std::max(size.batch, k.groups);
  for (int64_t call = 0; call < calls; ++call) {
    const auto batch_of = [&](const Matrices& m) {
      return GemmInput{as<T>(m.data) + call * (by_images ? m.group_stride : m.image_stride),
                       m.pitch, by_images ? m.image_stride : m.group_stride, m.transposed};
    };
    const GemmInput result = batch_of(out);
    gemm(k.arrays.dtype, size, batch_of(a), batch_of(b),
         {const_cast<void*>(result.data), result.pitch, result.batch_stride, accumulate});
  }
}

/// Sets each channel of the result, which has `plane` elements, to its bias. The products are then
/// added to it.
template <class T>
void fill_with_bias(const Conv& k, int64_t group_channels, int64_t plane) {
  const int64_t channels = k.groups * group_channels, size = k.batch * channels * plane;
  const Loop<2> loop{.rank = 3,
                     .size = size,
                     .shape = {k.batch, channels, plane},
                     .strides = {{0, 1, 0}, {channels * plane, plane, 1}}};
  launch(current_device(), Copy{sizeof(T), loop, k.bias, k.arrays.result});
}

// ---- Pointwise ----

/// Whether the products can read the image as it is. The weight's gradient is then a sum of one
/// matrix for each image, which must be no larger than the copies that it spares.
bool is_pointwise(const Conv& k, const Windows& windows) {
  const auto keeps = [](const Window& w) {
    return w.stride == 1 && w.padding == 0 && w.out == w.in;
  };
  if (windows.taps > 1 || !keeps(k.z) || !keeps(k.y) || !keeps(k.x)) return false;
  return k.arrays.missing != Missing::second || k.batch == 1 ||
         k.in_channels * k.out_channels <= (k.in_channels + k.out_channels) * windows.pixels;
}

template <class T>
void convolve_pointwise(const Conv& k, int64_t pixels) {
  const ProductArrays& arrays = k.arrays;
  const int64_t in = k.in_channels, out = k.out_channels;
  const Matrices image = per_image(k, arrays.first, in, pixels), weight = weights(k, arrays.second);
  const Matrices cotangent = per_image(k, arrays.output, out, pixels);
  const bool has_bias = k.bias != nullptr;
  if (arrays.missing == Missing::output) {
    return multiply<T>(k, {k.batch, out, pixels, in}, weight, image,
                       per_image(k, arrays.result, out, pixels), has_bias);
  }
  if (arrays.missing == Missing::first) {
    return multiply<T>(k, {k.batch, in, pixels, out}, transposed(weight), cotangent,
                       per_image(k, arrays.result, in, pixels), has_bias);
  }
  const AxisView terms{.outer = 1, .length = k.batch, .inner = k.groups * out * in};
  Scratch<T> gradients(terms.length * terms.inner);
  multiply<T>(k, {k.batch, out, in, pixels}, cotangent, transposed(image),
              per_image(k, gradients.data(), out, in), /*accumulate=*/false);
  launch(current_device(), Sum{arrays.dtype, terms, gradients.data(), arrays.result});
}

// ---- im2col ----

/// Some of the outputs of a window, as a window of their own.
Window part_of(Window w, Range outputs) {
  w.out = outputs.size();
  w.padding -= outputs.begin * w.stride;
  return w;
}

/// The inputs from the first that a window reads to the last.
Range reach(const Window& w) {
  const int64_t end = (w.out - 1) * w.stride + (w.taps - 1) * w.dilation - w.padding + 1;
  return {std::clamp<int64_t>(-w.padding, 0, w.in), std::clamp<int64_t>(end, 0, w.in)};
}

/// Several whole images, some output slices of one image or some output rows of one slice, and the
/// layout of their im2col matrix.
struct Chunk {
  Chunk(const Conv& k, Range batch, Range slices, Range rows)
      : windows(part_of(k.z, slices), part_of(k.y, rows), k.x),
        images(batch.size()),
        channels(k.groups * k.in_channels),
        window_size(k.in_channels * windows.taps),
        output_plane(k.z.out * k.y.out * k.x.out),
        image_offset(batch.begin * channels * windows.pixels),
        output_offset(batch.begin * k.groups * k.out_channels * output_plane +
                      (slices.begin * k.y.out + rows.begin) * k.x.out) {
    // The weight's gradient sums over the images too, so it needs them all in one matrix, as
    // [channels, taps, images, positions]. Otherwise it is [images, channels, taps, positions].
    const bool one_matrix = k.arrays.missing == Missing::second;
    image_stride = one_matrix ? windows.positions : channels * windows.taps * windows.positions;
    tap_stride = one_matrix ? images * windows.positions : windows.positions;
  }

  Windows windows;
  int64_t images, channels;
  int64_t window_size;                  // the rows of one group's im2col matrix
  int64_t output_plane;                 // the positions of a whole image
  int64_t image_offset, output_offset;  // where the chunk starts in those two arrays
  int64_t image_stride, tap_stride;     // within the im2col matrix
};

template <class T>
__global__ void im2col(Chunk chunk, IndexSpace<5> items, const T* __restrict__ image,
                       T* __restrict__ columns) {
  const Windows& windows = chunk.windows;
  for (const int64_t item : grid_stride(items.size)) {
    const auto [n, c, d, i, j] = items.unravel(item).at;
    const T* plane = image + (n * chunk.channels + c) * windows.pixels;
    T* column = columns + n * chunk.image_stride + c * windows.taps * chunk.tap_stride +
                (d * windows.y.out + i) * windows.x.out + j;
    windows.for_each_tap(d, i, j, [&](int64_t tap, int64_t pixel) {
      column[tap * chunk.tap_stride] = pixel == Windows::outside ? 0 : plane[pixel];
    });
  }
}

/// Adds the transpose of `im2col` to the pixels that start at `first_slice` and `first_row`.
template <class T>
__global__ void col2im(Chunk chunk, IndexSpace<5> items, int64_t first_slice, int64_t first_row,
                       const T* __restrict__ columns, T* __restrict__ image) {
  const Windows& windows = chunk.windows;
  for (const int64_t item : grid_stride(items.size)) {
    const auto [n, c, z, y, x] = items.unravel(item).at;
    const int64_t slice = first_slice + z, row = first_row + y;
    const T* taps = columns + n * chunk.image_stride + c * windows.taps * chunk.tap_stride;
    T sum = 0;
    windows.for_each_reader(slice, row, x, [&](int64_t tap, int64_t position) {
      sum += taps[tap * chunk.tap_stride + position];
    });
    T* plane = image + (n * chunk.channels + c) * windows.pixels;
    plane[(slice * windows.y.in + row) * windows.x.in + x] += sum;
  }
}

template <class T>
void fill_columns(const Chunk& chunk, const void* image, T* columns) {
  const Windows& w = chunk.windows;
  const IndexSpace<5> items(chunk.images, chunk.channels, w.z.out, w.y.out, w.x.out);
  launch_kernel(im2col<T>, grid_for(items.size), chunk, items, as<T>(image) + chunk.image_offset,
                columns);
}

/// output = weight * im2col(image)
template <class T>
void forward(const Conv& k, const Chunk& chunk, T* columns) {
  fill_columns(chunk, k.arrays.first, columns);
  const int64_t positions = chunk.windows.positions;
  const T* output = as<T>(k.arrays.result) + chunk.output_offset;
  multiply<T>(k, {chunk.images, k.out_channels, positions, chunk.window_size},
              weights(k, k.arrays.second), per_image(k, columns, chunk.window_size, positions),
              per_image(k, output, k.out_channels, chunk.output_plane), k.bias != nullptr);
}

/// image gradient += col2im(weight' * cotangent)
template <class T>
void image_gradient(const Conv& k, const Chunk& chunk, T* columns) {
  const Range slices = reach(chunk.windows.z), rows = reach(chunk.windows.y);
  if (slices.size() == 0 || rows.size() == 0) return;  // The chunk reads only padding.
  const IndexSpace<5> items(chunk.images, chunk.channels, slices.size(), rows.size(), k.x.in);
  const int64_t positions = chunk.windows.positions;
  const T* cotangent = as<T>(k.arrays.output) + chunk.output_offset;
  multiply<T>(k, {chunk.images, chunk.window_size, positions, k.out_channels},
              transposed(weights(k, k.arrays.second)),
              per_image(k, cotangent, k.out_channels, chunk.output_plane),
              per_image(k, columns, chunk.window_size, positions), /*accumulate=*/false);
  launch_kernel(col2im<T>, grid_for(items.size), chunk, items, slices.begin, rows.begin, columns,
                as<T>(k.arrays.result) + chunk.image_offset);
}

/// weight gradient = the sum over the chunks of cotangent * im2col(image)'
template <class T>
void weight_gradient(const Conv& k, const Chunk& chunk, T* columns) {
  fill_columns(chunk, k.arrays.first, columns);

  // The cotangent is copied to [channels, images, positions], to be one matrix as well.
  const int64_t channels = k.groups * k.out_channels, positions = chunk.windows.positions;
  const int64_t width = chunk.images * positions, plane = chunk.output_plane;
  Scratch<T> cotangent(channels * width);
  const Loop<2> loop{.rank = 3,
                     .size = channels * width,
                     .shape = {channels, chunk.images, positions},
                     .strides = {{plane, channels * plane, 1}, {width, positions, 1}}};
  launch(current_device(),
         Copy{sizeof(T), loop, as<T>(k.arrays.output) + chunk.output_offset, cotangent.data()});

  const bool accumulate = chunk.output_offset > 0;  // in every chunk but the first
  multiply<T>(k, {1, k.out_channels, chunk.window_size, width},
              per_image(k, cotangent.data(), k.out_channels, width),
              transposed(per_image(k, columns, chunk.window_size, width)),
              weights(k, k.arrays.result), accumulate);
}

template <class T>
void run_chunk(const Conv& k, const Chunk& chunk) {
  Scratch<T> columns(chunk.images * k.groups * chunk.window_size * chunk.windows.positions);
  switch (k.arrays.missing) {
    case Missing::output: return forward(k, chunk, columns.data());
    case Missing::first: return image_gradient(k, chunk, columns.data());
    case Missing::second: return weight_gradient(k, chunk, columns.data());
  }
}

/// A chunk's scratch arrays take about 1/256 of the GPU's memory. A larger chunk would make fewer
/// and larger products, but leave less room for the user's tensors.
int64_t scratch_bytes() {
  constexpr int64_t memory_divisor = 256;
  static const auto megabytes = environment_number("PULLBACK_CONV_SCRATCH_MB", 1, 1 << 20);
  return megabytes ? int64_t{*megabytes} << 20 : current_gpu().bytes / memory_divisor;
}

template <class T>
void convolve_in_chunks(const Conv& k, const Windows& windows) {
  if (k.arrays.missing == Missing::first && k.bias == nullptr) {
    fill_with_zeros(k.arrays.result,
                    k.batch * k.groups * k.in_channels * windows.pixels * sizeof(T));
  }
  const int64_t budget = scratch_bytes() / item_size(k.arrays.dtype);
  const int64_t per_position = k.groups * (k.in_channels * windows.taps + k.out_channels);
  const int64_t rows = std::max<int64_t>(budget / per_position / k.x.out, 1);
  const int64_t slices = std::max<int64_t>(rows / k.y.out, 1);
  const int64_t images = std::max<int64_t>(slices / k.z.out, 1);
  for (int64_t n = 0; n < k.batch; n += images) {
    for (int64_t d = 0; d < k.z.out; d += slices) {
      for (int64_t i = 0; i < k.y.out; i += rows) {
        run_chunk<T>(k, Chunk(k, {n, smaller(n + images, k.batch)},
                              {d, smaller(d + slices, k.z.out)}, {i, smaller(i + rows, k.y.out)}));
      }
    }
  }
}

}  // namespace

void run(const Conv& k) {
  if (k.groups > 1 && k.in_channels * k.out_channels <= max_direct_channel_pairs) {
    return convolve_directly(k);
  }
  const Windows windows(k.z, k.y, k.x);
  with_float(k.arrays.dtype, [&]<class T>(T) {
    if (k.bias != nullptr) {
      k.arrays.missing == Missing::output ? fill_with_bias<T>(k, k.out_channels, windows.positions)
                                          : fill_with_bias<T>(k, k.in_channels, windows.pixels);
    }
    is_pointwise(k, windows) ? convolve_pointwise<T>(k, windows.pixels)
                             : convolve_in_chunks<T>(k, windows);
  });
}

}  // namespace pullback::cuda
