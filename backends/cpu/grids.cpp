// Affine grids. A row of the grid is one fixed row plus a constant per coordinate.
#include "core/kernels/grids.h"
#include "backends/cpu/common/vector.h"
#include "core/kernels/reduce.h"

namespace pullback::cpu {
namespace {

/// `Rank` vectors hold a whole number of points, so lane i of vector v is always the same
/// coordinate.
template <class T, int Rank>
class Grid {
 public:
  explicit Grid(const AffineGrid& k)
      : k_(k),
        width_(k.size[0] * Rank),
        rows_(k.size[1] * k.size[2]),
        parts_(std::clamp<int64_t>(rows_ * width_ >> 14, 1, rows_)),
        xs_(round_up(width_, period)) {
    for (int64_t i = 0; i < round_up(width_, period); ++i) {
      xs_[i] = static_cast<T>(grid_coordinate(i / Rank, k.size[0], k.align_corners));
    }
  }

  void forward() const {
    each_part([&](int64_t item, Range rows, int64_t) {
      // theta[a][b] for the coordinate a of each lane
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
        Vec<T> constant[Rank];
        for (int v = 0; v < Rank; ++v) {
          constant[v] = theta[Rank][v];
          for (int b = 1; b < Rank; ++b) constant[v] += theta[b][v] * coordinate(row, b);
        }
        along_row([&](int v, int64_t i, int64_t count) {
          store(out + i, theta[0][v] * load(xs + i) + constant[v], count);
        });
      }
    });
  }

  void transposed() const {
    constexpr int entries = Rank * (Rank + 1);
    const Scratch<T> partial(k_.batch * parts_ * entries);
    each_part([&](int64_t item, Range rows, int64_t part) {
      Vec<T> sums[Rank + 1][Rank] = {};
      const T* xs = xs_;
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        const T* g = as<T>(k_.in) + (item * rows_ + row) * width_;
        Vec<T> plain[Rank] = {}, by_x[Rank] = {};
        along_row([&](int v, int64_t i, int64_t count) {
          const Vec<T> term = load(g + i, count);
          plain[v] += term;
          by_x[v] += term * load(xs + i);
        });
        for (int v = 0; v < Rank; ++v) {
          sums[0][v] += by_x[v];
          for (int b = 1; b < Rank; ++b) sums[b][v] += plain[v] * coordinate(row, b);
          sums[Rank][v] += plain[v];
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

  T coordinate(int64_t row, int axis) const {
    const int64_t index = Rank == 2 ? row : axis == 1 ? row % k_.size[1] : row / k_.size[1];
    return static_cast<T>(grid_coordinate(index, k_.size[axis], k_.align_corners));
  }

  template <class Body>
  void each_part(const Body& body) const {
    parallel_each(k_.batch * parts_, 100 + 0.2 * static_cast<double>(rows_ * width_) / parts_,
                  [&](int64_t i) { body(i / parts_, nth_part(rows_, parts_, i % parts_), i); });
  }

  template <class Body>
  PULLBACK_INLINE void along_row(const Body& body) const {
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
  int64_t width_, rows_, parts_;  // elements per row; rows and tasks per grid
  Scratch<T> xs_;                 // each element's x
};

}  // namespace

void run(const AffineGrid& k) {
  with_float(k.dtype, [&]<class T>(T) {
    const auto apply = [&](const auto& grid) { k.transposed ? grid.transposed() : grid.forward(); };
    k.rank == 2 ? apply(Grid<T, 2>(k)) : apply(Grid<T, 3>(k));
  });
}

}  // namespace pullback::cpu
