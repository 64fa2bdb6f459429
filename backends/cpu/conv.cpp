// Convolution by im2col, one band of output rows at a time so that the buffer stays in the cache.
//
// im2col copies the patch that each output pixel reads into one column of a matrix, `patches`:
//   output          = weight patches
//   image gradient  = col2im(weight^T cotangent)
//   weight gradient = cotangent patches^T
#include "core/kernels/conv.h"
#include "backends/cpu/common/gemm.h"
#include "core/kernels/reduce.h"

namespace pullback::cpu {
namespace {

/// A band's matrix aims at this size, for the cache, but is wide enough for a few register tiles.
constexpr int64_t target_band_elements = 1 << 15, min_band_pixels = 192;
constexpr double ns_per_im2col_element = 0.2, ns_per_multiply_add = 0.02;

/// out += a b^T, where `out` is dense. The rows of `a` and `b` are `pitch` apart, and hold `width`
/// elements in whole vectors. A tile that overhangs the last row repeats it, and drops those sums.
template <class T>
void add_dot_products(const T* a, int64_t rows_a, const T* b, int64_t rows_b, int64_t width,
                      int64_t pitch, T* out) {
  constexpr int tile_b = 4, tile_a = std::max(lanes<T> / tile_b, 1), tile = tile_a * tile_b;
  for (int64_t j = 0; j < rows_b; j += tile_b) {
    for (int64_t i = 0; i < rows_a; i += tile_a) {
      const T *a_row[tile_a], *b_row[tile_b];
      for (int r = 0; r < tile_a; ++r) a_row[r] = a + std::min(i + r, rows_a - 1) * pitch;
      for (int c = 0; c < tile_b; ++c) b_row[c] = b + std::min(j + c, rows_b - 1) * pitch;
      Vec<T> sums[tile];
      PULLBACK_UNROLL
      for (int t = 0; t < tile; ++t) sums[t] = load(a_row[t / tile_b]) * load(b_row[t % tile_b]);
      for (int64_t x = lanes<T>; x < width; x += lanes<T>) {
        PULLBACK_UNROLL
        for (int t = 0; t < tile; ++t)
          sums[t] += load(a_row[t / tile_b] + x) * load(b_row[t % tile_b] + x);
      }
      T dots[tile];
      PULLBACK_UNROLL
      for (int t = 0; t < tile; t += lanes<T>) store(dots + t, horizontal_sums<T>(sums + t));
      for (int r = 0; r < tile_a && i + r < rows_a; ++r) {
        T* to = out + (i + r) * rows_b + j;
        if (j + tile_b <= rows_b) {
          add_to<tile_b>(to, dots + r * tile_b);
        } else {
          for (int c = 0; j + c < rows_b; ++c) to[c] += dots[r * tile_b + c];
        }
      }
    }
  }
}

template <class T>
class Convolution {
 public:
  explicit Convolution(const Conv& k) : k_(k) {
    const int64_t band_pixels = std::max(target_band_elements / patch_size_, min_band_pixels);
    band_rows_ = std::clamp<int64_t>(band_pixels / k.x.out, 1, k.y.out);
    bands_ = ceil_div(k.y.out, band_rows_);
    width_ = round_up(band_rows_ * k.x.out, lanes<T>);
    pitch_ = width_ + lanes<T>;
    ns_per_band_ =
        static_cast<double>(patch_size_ * pitch_) *
        (ns_per_im2col_element + ns_per_multiply_add * static_cast<double>(k.out_channels));
  }

  void forward(const T* images, const T* weight, T* output) const {
    parallel_for(k_.batch * bands_, ns_per_band_, [&](int64_t begin, int64_t end) {
      const Scratch<T> patches(patch_size_ * pitch_);
      for (int64_t i = begin; i < end; ++i) {
        const int64_t item = i / bands_;
        const Range rows = band(i % bands_);
        im2col(images + item * image_size_, rows, patches, /*is_new_buffer=*/i == begin);
        gemm_tile<T>({weight, patch_size_}, {patches, pitch_},
                     {output + output_offset(item, rows), output_pixels_}, k_.out_channels,
                     patch_size_, rows.size() * k_.x.out);
      }
    });
  }

  /// Threads split an image by channels, since neighbouring bands add to the same pixels.
  void image_gradient(const T* weight, const T* cotangent, T* gradient) const {
    const int64_t taps = k_.y.taps * k_.x.taps, pixels = k_.y.in * k_.x.in;
    const double ns_per_item = ns_per_band_ * static_cast<double>(bands_);
    parallel_batch(k_.batch, ns_per_item, [&](int64_t item, int threads) {
      const int64_t parts = std::min<int64_t>(threads, k_.in_channels);
      parallel_each(parts, serial_nanoseconds, [&](int64_t part) {
        const Range channels = nth_part(k_.in_channels, parts, part);
        const int64_t patch_size = channels.size() * taps;
        const MatrixView<const T> weight_transposed{weight + channels.begin * taps, 1, patch_size_};
        T* image = gradient + item * image_size_ + channels.begin * pixels;
        std::fill_n(image, channels.size() * pixels, T{});
        const Scratch<T> patches(patch_size * pitch_), packed(k_.out_channels * pitch_);
        for (int64_t b = 0; b < bands_; ++b) {
          pack_cotangent(cotangent, item, band(b), packed);
          gemm_tile<T>(weight_transposed, {packed, pitch_}, {patches, pitch_}, patch_size,
                       k_.out_channels, width_);
          col2im(patches, band(b), channels.size(), image);
        }
      });
    });
  }

  /// The bands are split into groups by the shapes alone, so that the result does not depend on the
  /// number of threads. Each group has a partial gradient of its own, and these are then added.
  void weight_gradient(const T* images, const T* cotangent, T* gradient) const {
    // More groups keep more threads busy, but take more memory.
    constexpr int64_t min_groups = 2, max_groups = 16, target_partial_elements = 1 << 22;
    const int64_t size = k_.out_channels * patch_size_, all_bands = k_.batch * bands_;
    const int64_t groups =
        std::min(all_bands, std::clamp(target_partial_elements / size, min_groups, max_groups));
    const Scratch<T> partials(groups * size);
    const double ns_per_group = ns_per_band_ * static_cast<double>(all_bands) / groups;
    parallel_each(groups, ns_per_group, [&](int64_t group) {
      const Scratch<T> patches(patch_size_ * pitch_), packed(k_.out_channels * pitch_);
      T* partial = partials + group * size;
      std::fill_n(partial, size, T{});
      const Range bands = nth_part(all_bands, groups, group);
      for (int64_t i = bands.begin; i < bands.end; ++i) {
        const int64_t item = i / bands_;
        const Range rows = band(i % bands_);
        im2col(images + item * image_size_, rows, patches, /*is_new_buffer=*/i == bands.begin);
        pack_cotangent(cotangent, item, rows, packed);
        add_dot_products<T>(packed, k_.out_channels, patches, patch_size_, width_, pitch_, partial);
      }
    });
    launch(Device(), Sum{dtype_of<T>, {1, groups, size}, partials, gradient});
  }

 private:
  Range band(int64_t b) const { return {b * band_rows_, std::min((b + 1) * band_rows_, k_.y.out)}; }
  int64_t output_offset(int64_t item, Range rows) const {
    return item * k_.out_channels * output_pixels_ + rows.begin * k_.x.out;
  }

  /// Copies a band of the cotangent into [out_channels, pitch_], padded with zeros to `width_`.
  void pack_cotangent(const T* cotangent, int64_t item, Range rows, T* packed) const {
    const int64_t width = rows.size() * k_.x.out;
    for (int64_t o = 0; o < k_.out_channels; ++o, packed += pitch_) {
      const T* row = cotangent + output_offset(item, rows) + o * output_pixels_;
      for (int64_t x = 0; x < width_; x += lanes<T>)
        store(packed + x, load(row + x, std::max<int64_t>(width - x, 0)));
    }
  }

  /// For each tap and channel, calls `body(offset in patches, offset in image, height, width)` on
  /// the rectangle of output pixels for which that tap lies inside the image.
  template <class Body>
  void each_tap(Range rows, int64_t channels, const Body& body) const {
    const Window y = k_.y, x = k_.x;
    for (int64_t ty = 0; ty < y.taps; ++ty) {
      const int64_t top = rows.begin * y.stride - y.padding + ty * y.dilation;
      const Range ys = inside(top, y.stride, rows.size(), y.in);
      for (int64_t tx = 0; tx < x.taps; ++tx) {
        const int64_t left = tx * x.dilation - x.padding;
        const Range xs = inside(left, x.stride, x.out, x.in);
        for (int64_t c = 0; c < channels && xs.size() > 0; ++c) {
          const int64_t entry = ((c * y.taps + ty) * x.taps + tx) * pitch_ + xs.begin;
          const int64_t pixel = (c * y.in + top) * x.in + left + xs.begin * x.stride;
          body(entry + ys.begin * x.out, pixel + ys.begin * y.stride * x.in, ys.size(), xs.size());
        }
      }
    }
  }

  /// Stores whole vectors, from right to left. The zeros that spill past the end of a row either
  /// stand for padding, or are overwritten later.
  void im2col(const T* image, Range rows, T* patches, bool is_new_buffer) const {
    const int64_t stride = k_.x.stride, from_row = k_.y.stride * k_.x.in, to_row = k_.x.out;
    // With one band per image, the padding is in the same places each time, and so is still 0.
    if (is_new_buffer || bands_ > 1) std::fill_n(patches, patch_size_ * pitch_, T{});
    const auto copy = [=](int64_t entry, int64_t pixel, int64_t height, int64_t width) {
      const int64_t last_vector = (width - 1) & -lanes<T>;
      for (int64_t j = last_vector; j >= 0; j -= lanes<T>) {
        const int64_t readable = (width - j - 1) * stride + 1;
        const auto copy_strip = [&](const auto& read_vector) {
          const T* from = image + pixel + j * stride;
          T* to = patches + entry + j;
          for (int64_t i = 0; i < height; ++i, from += from_row, to += to_row)
            store(to, read_vector(from));
        };
        if (stride == 1) {
          copy_strip([=](const T* from) { return load(from, readable); });
        } else if (stride == 2) {
          copy_strip([=, rest = std::max<int64_t>(readable - lanes<T>, 0)](const T* from) {
            return even_lanes(load(from, readable), load(from + lanes<T>, rest));
          });
        } else {
          copy_strip([=](const T* from) {
            Vec<T> v{};
            for (int i = 0; i < lanes<T> && i * stride < readable; ++i) v[i] = from[i * stride];
            return v;
          });
        }
      }
    };
    each_tap(rows, k_.in_channels, copy);
  }

  /// Adds each entry of `patches` to the pixel that im2col would take it from. It uses vectors of
  /// 8, 4 and 1 elements rather than masked stores, since a load that overlaps one of those stalls.
  void col2im(const T* patches, Range rows, int64_t channels, T* image) const {
    const int64_t stride = k_.x.stride, to_row = k_.y.stride * k_.x.in, from_row = k_.x.out;
    each_tap(rows, channels, [=](int64_t entry, int64_t pixel, int64_t height, int64_t width) {
      const auto add_strip = [&]<int Width>(int64_t j, Int<Width>) {
        const T* from = patches + entry + j;
        T* to = image + pixel + j * stride;
        for (int64_t i = 0; i < height; ++i, from += from_row, to += to_row)
          add_to<Width>(to, from);
      };
      int64_t j = 0;
      for (; stride == 1 && j + 8 <= width; j += 8) add_strip(j, Int<8>{});
      for (; stride == 1 && j + 4 <= width; j += 4) add_strip(j, Int<4>{});
      for (; j < width; ++j) add_strip(j, Int<1>{});
    });
  }

  const Conv& k_;
  int64_t patch_size_ = k_.in_channels * k_.y.taps * k_.x.taps;  // the rows of `patches`
  int64_t image_size_ = k_.in_channels * k_.y.in * k_.x.in, output_pixels_ = k_.y.out * k_.x.out;
  int64_t band_rows_, bands_;  // output rows per band, and bands per image
  int64_t width_, pitch_;      // the columns of `patches`, and its row stride with a spare vector
  double ns_per_band_;
};

}  // namespace

void run(const Conv& k) {
  with_float(k.arrays.dtype, [&]<class T>(T) {
    const Convolution<T> convolution(k);
    const T *images = as<T>(k.arrays.first), *weight = as<T>(k.arrays.second);
    const T* cotangent = as<T>(k.arrays.output);
    T* result = as<T>(k.arrays.result);
    switch (k.arrays.missing) {
      case Missing::first: return convolution.image_gradient(weight, cotangent, result);
      case Missing::second: return convolution.weight_gradient(images, cotangent, result);
      case Missing::output: return convolution.forward(images, weight, result);
    }
  });
}

}  // namespace pullback::cpu
