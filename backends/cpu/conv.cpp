// Convolution, as products with a band of the image unfolded into one column per output pixel.
#include "core/kernels/conv.h"
#include "backends/cpu/common/gemm.h"
#include "core/kernels/reduce.h"

namespace pullback::cpu {
namespace {

/// out[i, j] += the dot product of row i of a and row j of b, over `width` elements in whole
/// vectors. Rows are `pitch` apart.
template <class T>
void add_dots(const T* a, int64_t rows_a, const T* b, int64_t rows_b, int64_t width, int64_t pitch,
              T* out) {
  constexpr int across = 4, down = std::max(lanes<T> / across, 1);
  for (int64_t j = 0; j < rows_b; j += across) {
    for (int64_t i = 0; i < rows_a; i += down) {
      const T *left[down], *right[across];
      for (int r = 0; r < down; ++r) left[r] = a + std::min(i + r, rows_a - 1) * pitch;
      for (int c = 0; c < across; ++c) right[c] = b + std::min(j + c, rows_b - 1) * pitch;
      Vec<T> sums[down * across];
      PULLBACK_UNROLL
      for (int t = 0; t < down * across; ++t)
        sums[t] = load(left[t / across]) * load(right[t % across]);
      for (int64_t x = lanes<T>; x < width; x += lanes<T>) {
        PULLBACK_UNROLL
        for (int t = 0; t < down * across; ++t)
          sums[t] += load(left[t / across] + x) * load(right[t % across] + x);
      }
      T dots[down * across];
      PULLBACK_UNROLL
      for (int t = 0; t < down * across; t += lanes<T>) store(dots + t, sums_of<T>(sums + t));
      for (int r = 0; r < down && i + r < rows_a; ++r) {
        T* sum = out + (i + r) * rows_b + j;
        if (j + across <= rows_b) {
          add_to<across>(sum, dots + r * across);
        } else {
          for (int c = 0; j + c < rows_b; ++c) sum[c] += dots[r * across + c];
        }
      }
    }
  }
}

template <class T>
class Convolution {
 public:
  explicit Convolution(const Conv& k)
      : k_(k),
        depth_(k.in_channels * k.y.taps * k.x.taps),
        band_(
            std::clamp<int64_t>(std::max<int64_t>((1 << 15) / depth_, 192) / k.x.out, 1, k.y.out)),
        bands_(ceil_div(k.y.out, band_)),
        width_(round_up(band_ * k.x.out, lanes<T>)),
        pitch_(width_ + lanes<T>),
        plane_(k.y.out * k.x.out),
        image_size_(k.in_channels * k.y.in * k.x.in),
        nanoseconds_(static_cast<double>(depth_ * pitch_) *
                     (0.2 + 0.02 * static_cast<double>(k.out_channels))) {}

  void result() const {
    parallel_for(k_.batch * bands_, nanoseconds_, [&](int64_t begin, int64_t end) {
      const Scratch<T> columns(depth_ * pitch_);
      for (int64_t i = begin; i < end; ++i) {
        const Range rows = band(i % bands_);
        unfold(i / bands_, rows, columns, i == begin);
        gemm_tile<T>({in(1), depth_}, {columns, pitch_},
                     {out() + result_offset(i / bands_, rows), plane_}, k_.out_channels, depth_,
                     rows.size() * k_.x.out);
      }
    });
  }

  /// A task owns some channels of an image, since neighbouring bands add to the same pixels.
  void image_gradient() const {
    parallel_batch(
        k_.batch, nanoseconds_ * static_cast<double>(bands_), [&](int64_t item, int ways) {
          const int64_t parts = std::min<int64_t>(ways, k_.in_channels),
                        area = k_.y.taps * k_.x.taps;
          parallel_each(parts, serial_nanoseconds, [&](int64_t part) {
            const Range channels = nth_part(k_.in_channels, parts, part);
            const int64_t pixels = k_.y.in * k_.x.in, depth = channels.size() * area;
            T* image = out() + item * image_size_ + channels.begin * pixels;
            std::fill_n(image, channels.size() * pixels, T{});
            const Scratch<T> columns(depth * pitch_), cotangent(k_.out_channels * pitch_);
            for (int64_t b = 0; b < bands_; ++b) {
              pack_result(item, band(b), cotangent);
              gemm_tile<T>({in(1) + channels.begin * area, 1, depth_}, {cotangent, pitch_},
                           {columns, pitch_}, depth, k_.out_channels, width_);
              fold(columns, band(b), channels.size(), image);
            }
          });
        });
  }

  /// The bands are summed in groups that the shape fixes, and then the groups are.
  void weight_gradient() const {
    const int64_t size = k_.out_channels * depth_;
    const int64_t groups =
        std::min(k_.batch * bands_, std::clamp<int64_t>((1 << 22) / size, 2, 16));
    const Scratch<T> partial(groups * size);
    parallel_each(groups, nanoseconds_ * static_cast<double>(k_.batch * bands_) / groups,
                  [&](int64_t group) {
                    const Scratch<T> columns(depth_ * pitch_), cotangent(k_.out_channels * pitch_);
                    std::fill_n(partial + group * size, size, T{});
                    const Range mine = nth_part(k_.batch * bands_, groups, group);
                    for (int64_t i = mine.begin; i < mine.end; ++i) {
                      unfold(i / bands_, band(i % bands_), columns, i == mine.begin);
                      pack_result(i / bands_, band(i % bands_), cotangent);
                      add_dots<T>(cotangent, k_.out_channels, columns, depth_, width_, pitch_,
                                  partial + group * size);
                    }
                  });
    launch(Device(), Sum{dtype_of<T>, {1, groups, size}, partial, out()});
  }

 private:
  const T* in(int array) const { return as<T>(k_.arrays.in[array]); }
  T* out() const { return as<T>(k_.arrays.out); }
  Range band(int64_t b) const { return {b * band_, std::min((b + 1) * band_, k_.y.out)}; }
  int64_t result_offset(int64_t item, Range rows) const {
    return item * k_.out_channels * plane_ + rows.begin * k_.x.out;
  }

  void pack_result(int64_t item, Range rows, T* packed) const {
    const int64_t width = rows.size() * k_.x.out;
    for (int64_t o = 0; o < k_.out_channels; ++o, packed += pitch_) {
      const T* row = in(2) + result_offset(item, rows) + o * plane_;
      for (int64_t x = 0; x < width_; x += lanes<T>)
        store(packed + x, load(row + x, std::max<int64_t>(width - x, 0)));
    }
  }

  /// Calls `body(offset in the columns, offset in the image, rows, count)` for the rectangle of the
  /// image that each tap reads.
  template <class Body>
  void each_tap(Range rows, int64_t channels, const Body& body) const {
    const Window y = k_.y, x = k_.x;
    for (int64_t ty = 0; ty < y.taps; ++ty) {
      const int64_t top = rows.begin * y.stride - y.padding + ty * y.dilation;
      const Range down = inside(top, y.stride, rows.size(), y.in);
      for (int64_t tx = 0; tx < x.taps; ++tx) {
        const int64_t left = tx * x.dilation - x.padding;
        const Range along = inside(left, x.stride, x.out, x.in);
        for (int64_t c = 0; c < channels && along.size() > 0; ++c) {
          const int64_t column = ((c * y.taps + ty) * x.taps + tx) * pitch_ + along.begin;
          const int64_t pixel = (c * y.in + top) * x.in + left + along.begin * x.stride;
          body(column + down.begin * x.out, pixel + down.begin * y.stride * x.in, down.size(),
               along.size());
        }
      }
    }
  }

  /// Stores are whole vectors, from the right: the zeros past a row's end are either right, or
  /// written over later.
  void unfold(int64_t item, Range rows, T* columns, bool fresh) const {
    const T* image = in(0) + item * image_size_;
    const int64_t stride = k_.x.stride, from_row = k_.y.stride * k_.x.in, to_row = k_.x.out;
    if (fresh || bands_ > 1) std::fill_n(columns, depth_ * pitch_, T{});
    each_tap(rows, k_.in_channels,
             [=](int64_t column, int64_t pixel, int64_t height, int64_t count) {
               for (int64_t j = (count - 1) & -lanes<T>; j >= 0; j -= lanes<T>) {
                 const int64_t reach = (count - j - 1) * stride + 1;
                 const auto down = [&](const auto& read) {
                   const T* from = image + pixel + j * stride;
                   T* to = columns + column + j;
                   for (int64_t i = 0; i < height; ++i, from += from_row, to += to_row)
                     store(to, read(from));
                 };
                 if (stride == 1) {
                   down([=](const T* from) { return load(from, reach); });
                 } else if (stride == 2) {
                   down([=, rest = std::max<int64_t>(reach - lanes<T>, 0)](const T* from) {
                     return every_other(load(from, reach), load(from + lanes<T>, rest));
                   });
                 } else {
                   down([=](const T* from) {
                     Vec<T> v{};
                     for (int i = 0; i < lanes<T> && i * stride < reach; ++i)
                       v[i] = from[i * stride];
                     return v;
                   });
                 }
               }
             });
  }

  /// Without masked stores, since a load that overlaps one waits for it.
  void fold(const T* columns, Range rows, int64_t channels, T* image) const {
    const int64_t stride = k_.x.stride, to_row = k_.y.stride * k_.x.in, from_row = k_.x.out;
    each_tap(rows, channels, [=](int64_t column, int64_t pixel, int64_t height, int64_t count) {
      const auto down = [&]<int Width>(int64_t j, std::integral_constant<int, Width>) {
        const T* from = columns + column + j;
        T* to = image + pixel + j * stride;
        for (int64_t i = 0; i < height; ++i, from += from_row, to += to_row)
          add_to<Width>(to, from);
        return Width;
      };
      for (int64_t j = 0; j < count;) {
        const int64_t run = stride == 1 ? count - j : 1;
        j += run >= 8   ? down(j, std::integral_constant<int, 8>{})
             : run >= 4 ? down(j, std::integral_constant<int, 4>{})
                        : down(j, std::integral_constant<int, 1>{});
      }
    });
  }

  const Conv& k_;
  int64_t depth_;          // rows of the unfolded band
  int64_t band_, bands_;   // output rows per band, and bands per image
  int64_t width_, pitch_;  // of an unfolded row, and with a spare vector
  int64_t plane_, image_size_;
  double nanoseconds_;  // per band
};

}  // namespace

void run(const Conv& k) {
  with_float(k.arrays.dtype, [&]<class T>(T) {
    const Convolution<T> convolution(k);
    if (k.arrays.missing == 0) return convolution.image_gradient();
    k.arrays.missing == 1 ? convolution.weight_gradient() : convolution.result();
  });
}

}  // namespace pullback::cpu
