// Maxima over sliding windows. Each lane of a vector holds a different plane, so that every size,
// stride and dilation runs at the full vector width. The planes are transposed a band at a time.
#include <span>
#include <vector>

#include "backends/cpu/common/vector.h"
#include "core/kernels/pooling.h"

namespace pullback::cpu {
namespace {

/// Where a window's first tap falls along one axis, and which of its taps are not in the padding.
struct Placed {
  Placed(const Window& w, int64_t output)
      : first(output * w.stride - w.padding), taps(inside(first, w.dilation, w.taps, w.in)) {}
  int64_t first;
  Range taps;
};

/// Pools bands of output slices, each from up to one vector of planes.
template <class T>
class BandPooler {
 public:
  BandPooler(const WindowMax& k, int64_t max_slices)
      : k_(k),
        slice_pixels_(k.y.in * k.x.in),
        slice_windows_(k.y.out * k.x.out),
        width_(std::min<int64_t>(lanes<T>, k.planes)),
        whole_(inside(-k.x.padding, k.x.stride, k.x.out, k.x.in - (k.x.taps - 1) * k.x.dilation)),
        // With fewer planes than lanes, the last vector runs past the end, hence the padding.
        packed_(std::min(span(max_slices), k.z.in) * slice_pixels_ * width_ + lanes<T>),
        maxima_(max_slices * slice_windows_ * width_ + lanes<T>),
        argmaxima_(max_slices * slice_windows_ * width_ + lanes<T>) {}

  void operator()(int64_t first_plane, Range slices) {
    const Window &z = k_.z, &y = k_.y;
    const int64_t planes = std::min(width_, k_.planes - first_plane);
    const int64_t top = slices.begin * z.stride - z.padding;
    const Range pixels{std::max<int64_t>(top, 0) * slice_pixels_,
                       std::min(top + span(slices.size()), z.in) * slice_pixels_};
    const int64_t plane_pixels = z.in * slice_pixels_, plane_windows = z.out * slice_windows_;
    transpose<T>(as<T>(k_.in) + first_plane * plane_pixels + pixels.begin, plane_pixels, packed_,
                 planes, planes, pixels.size());
    store<T>(packed_ + pixels.size() * planes, Vec<T>{});

    int64_t windows = 0;
    for (int64_t d = slices.begin; d < slices.end; ++d) {
      const Placed depth(z, d);
      for (int64_t i = 0; i < y.out; ++i, windows += k_.x.out) {
        const Placed height(y, i);
        rows_.clear();
        for (int64_t tap_z = depth.taps.begin; tap_z < depth.taps.end; ++tap_z) {
          for (int64_t tap_y = height.taps.begin; tap_y < height.taps.end; ++tap_y) {
            rows_.push_back((depth.first + tap_z * z.dilation) * slice_pixels_ +
                            (height.first + tap_y * y.dilation) * k_.x.in);
          }
        }
        pool_row(pixels.begin, planes, windows);
      }
    }

    const int64_t offset = first_plane * plane_windows + slices.begin * slice_windows_;
    transpose<T>(maxima_, planes, as<T>(k_.out) + offset, plane_windows, windows, planes);
    transpose<int32_t>(argmaxima_, planes, k_.winner + offset, plane_windows, windows, planes);
  }

 private:
  using Index = SameSizeInt<T>;
  /// A maximum waits for the comparison before it, so this many windows are taken side by side.
  static constexpr int max_windows = 4;

  /// How many input slices lie from the first that some output slices read to the last.
  int64_t span(int64_t slices) const {
    return (slices - 1) * k_.z.stride + (k_.z.taps - 1) * k_.z.dilation + 1;
  }

  /// Pools one row of windows over `rows_`, into the results from `first_window` on.
  void pool_row(int64_t first_pixel, int64_t planes, int64_t first_window) const {
    const Window x = k_.x;
    const std::span<const int64_t> rows = rows_;
    const T* packed = packed_;
    T* maxima = maxima_ + first_window * planes;
    int32_t* argmaxima = argmaxima_ + first_window * planes;
    for (int64_t j = 0; j < x.out;) {
      const Placed width(x, j);
      const int64_t left = width.first + width.taps.begin * x.dilation, taps = width.taps.size();
      const bool is_whole = j >= whole_.begin && j < whole_.end;
      with_count<max_windows>(is_whole ? whole_.end - j : 1, [&]<int Count>(Int<Count>) {
        Vec<T> max[Count];
        Vec<Index> argmax[Count];  // as if the window were the first of these
        PULLBACK_UNROLL
        for (int w = 0; w < Count; ++w) {
          max[w] = broadcast<T>(-INFINITY);
          argmax[w] = broadcast(static_cast<Index>(rows[0] + left));
        }
        for (const int64_t row : rows) {
          for (int64_t tap = 0, pixel = row + left; tap < taps; ++tap, pixel += x.dilation) {
            const T* values = packed + (pixel - first_pixel) * planes;
            const auto index = broadcast(static_cast<Index>(pixel));
            PULLBACK_UNROLL
            for (int w = 0; w < Count; ++w) {
              const Vec<T> value = load_once(values + w * x.stride * planes);
              const auto is_larger = beats(value, max[w]);
              argmax[w] = is_larger ? index : argmax[w];
              max[w] = is_larger ? value : max[w];
            }
          }
        }
        PULLBACK_UNROLL
        for (int w = 0; w < Count; ++w, ++j) {
          store(maxima + j * planes, max[w]);
          store_as_int32(argmaxima + j * planes, argmax[w] + static_cast<Index>(w * x.stride));
        }
      });
    }
  }

  const WindowMax& k_;
  int64_t slice_pixels_, slice_windows_;
  int64_t width_;              // the most planes in a vector
  Range whole_;                // the windows of a row that have no tap in the padding
  std::vector<int64_t> rows_;  // the first pixel of each row that a row of windows reads
  Scratch<T> packed_;          // [pixels, planes]
  Scratch<T> maxima_;          // [windows, planes], as is the next
  Scratch<int32_t> argmaxima_;
};

/// How many output slices a band has.
int64_t band_slices(const WindowMax& k) {
  // A vector for each of this many pixels stays in the L2 cache. Two bands both transpose the
  // slices that they share, so a band is also several times as deep as those.
  constexpr int64_t band_pixels = 4096, min_overlaps = 4;
  const int64_t overlap = (k.z.taps - 1) * k.z.dilation + 1 - k.z.stride;
  const int64_t depth =
      std::max(band_pixels / (k.y.in * k.x.in), min_overlaps * std::min(overlap, k.z.in));
  return ceil_div(k.z.out, ceil_div(k.z.out, std::max<int64_t>(depth / k.z.stride, 1)));
}

}  // namespace

void run(const WindowMax& given) {
  // Bands are cut along z, so the rows of an image are taken as the slices of a volume.
  WindowMax k = given;
  if (k.z.in == 1 && k.z.out == 1) std::swap(k.z, k.y);
  const int64_t slices = band_slices(k), bands = ceil_div(k.z.out, slices);

  constexpr double ns_per_pixel = 3;  // This is for one vector of planes, in or out.
  const int64_t pixels = k.z.in * k.y.in * k.x.in + k.z.out * k.y.out * k.x.out;
  const double ns_per_band =
      ns_per_pixel * static_cast<double>(pixels) / static_cast<double>(bands);
  with_float(k.dtype, [&]<class T>(T) {
    parallel_for(ceil_div(k.planes, lanes<T>) * bands, ns_per_band,
                 [&](int64_t begin, int64_t end) {
                   BandPooler<T> pool(k, slices);
                   for (int64_t i = begin; i < end; ++i) {
                     const int64_t first = i % bands * slices;
                     pool(i / bands * lanes<T>, {first, std::min(first + slices, k.z.out)});
                   }
                 });
  });
}

}  // namespace pullback::cpu
