// Affine grids. Along a row only x changes, so the row is theta's first column times a table of x,
// plus a constant per row. The transpose sums each row twice: as it is, and weighted by x.
#include "core/kernels/grids.h"
#include "backends/cpu/common/vector.h"
#include "core/kernels/reduce.h"

namespace pullback::cpu {
namespace {

/// A row holds its points' coordinates interleaved. `Rank` vectors, a period, hold a whole number
/// of points, so a given lane of a given vector of each period is always the same coordinate.
template <class T, int Rank>
class Grid {
 public:
  explicit Grid(const AffineGrid& k)
      : k_(k),
        width_(k.size[0] * Rank),
        rows_(k.size[1] * k.size[2]),
        parts_(std::clamp<int64_t>(rows_ * width_ / part_elements, 1, rows_)),
        xs_(round_up(width_, period)) {
    for (int64_t i = 0; i < round_up(width_, period); ++i) {
      xs_[i] = static_cast<T>(grid_coordinate(i / Rank, k.size[0], k.align_corners));
    }
  }

  void forward() const {
    each_part([&](int64_t item, Range rows, int64_t /*part*/) {
      // Each lane of `theta[b]` holds the entry in column b for that lane's coordinate.
      T lane_theta[Rank + 1][period];
      for (int i = 0; i < period; ++i) {
        const T* row = as<T>(k_.in) + (item * Rank + i % Rank) * (Rank + 1);
        for (int b = 0; b <= Rank; ++b) lane_theta[b][i] = row[b];
      }
      Vec<T> theta[Rank + 1][Rank];
      memcpy(theta, lane_theta, sizeof theta);
      const T* xs = xs_;
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        T* out = as<T>(k_.out) + (item * rows_ + row) * width_;
        Vec<T> row_offset[Rank];
        for (int v = 0; v < Rank; ++v) {
          row_offset[v] = theta[Rank][v];
          for (int b = 1; b < Rank; ++b) row_offset[v] += theta[b][v] * coordinate(row, b);
        }
        each_vector_of_row([&](int v, int64_t i, int64_t count) {
          store(out + i, theta[0][v] * load(xs + i) + row_offset[v], count);
        });
      }
    });
  }

  /// Each part of a grid gives a partial gradient of theta, and these are added in order.
  void transposed() const {
    constexpr int entries = Rank * (Rank + 1);
    const Scratch<T> partial(k_.batch * parts_ * entries);
    each_part([&](int64_t item, Range rows, int64_t part) {
      Vec<T> sums[Rank + 1][Rank] = {};
      const T* xs = xs_;
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        const T* cotangent = as<T>(k_.in) + (item * rows_ + row) * width_;
        Vec<T> row_sum[Rank] = {}, weighted_by_x[Rank] = {};
        each_vector_of_row([&](int v, int64_t i, int64_t count) {
          const Vec<T> term = load(cotangent + i, count);
          row_sum[v] += term;
          weighted_by_x[v] += term * load(xs + i);
        });
        for (int v = 0; v < Rank; ++v) {
          sums[0][v] += weighted_by_x[v];
          for (int b = 1; b < Rank; ++b) sums[b][v] += row_sum[v] * coordinate(row, b);
          sums[Rank][v] += row_sum[v];
        }
      }
      double totals[entries] = {};
      for (int i = 0; i < period; ++i) {
        for (int b = 0; b <= Rank; ++b)
          totals[i % Rank * (Rank + 1) + b] += sums[b][i / lanes<T>][i % lanes<T>];
      }
      std::copy_n(totals, entries, partial + part * entries);
    });
    launch(Device(), Sum{dtype_of<T>, {k_.batch, parts_, entries}, partial, k_.out});
  }

 private:
  static constexpr int period = Rank * lanes<T>;
  /// Smaller parts keep more threads busy, but each has a fixed cost.
  static constexpr int64_t part_elements = 1 << 14;

  /// A row's y (axis 1) or z (axis 2).
  T coordinate(int64_t row, int axis) const {
    int64_t index = row;
    if constexpr (Rank == 3) index = axis == 1 ? row % k_.size[1] : row / k_.size[1];
    return static_cast<T>(grid_coordinate(index, k_.size[axis], k_.align_corners));
  }

  template <class Body>
  void each_part(const Body& body) const {
    constexpr double ns_per_call = 100, ns_per_element = 0.2;
    const double ns_per_part =
        ns_per_call + ns_per_element * static_cast<double>(rows_ * width_) / parts_;
    parallel_each(k_.batch * parts_, ns_per_part,
                  [&](int64_t i) { body(i / parts_, nth_part(rows_, parts_, i % parts_), i); });
  }

  /// Calls `body(vector within the period, offset, count)` for each vector of a row.
  template <class Body>
  PULLBACK_INLINE void each_vector_of_row(const Body& body) const {
    const int64_t width = width_;
    int64_t i = 0;
    for (; i + period <= width; i += period) {
      PULLBACK_UNROLL
      for (int v = 0; v < Rank; ++v) body(v, i + v * lanes<T>, lanes<T>);
    }
    PULLBACK_UNROLL
    for (int v = 0; v < Rank; ++v, i += lanes<T>) {
      if (i < width) body(v, i, width - i);
    }
  }

  const AffineGrid& k_;
  int64_t width_, rows_, parts_;  // elements per row, rows per grid and parts per grid
  Scratch<T> xs_;                 // the x of each element of a row
};

}  // namespace

void run(const AffineGrid& k) {
  with_float(k.dtype, [&]<class T>(T) {
    const auto apply = [&](const auto& grid) { k.transposed ? grid.transposed() : grid.forward(); };
    k.rank == 2 ? apply(Grid<T, 2>(k)) : apply(Grid<T, 3>(k));
  });
}

}  // namespace pullback::cpu
