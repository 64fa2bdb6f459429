// A bounding box that is turned to its points' principal axes, in up to three dimensions.
//
// Seen from far away, a slanted patch of a surface is much thinner than its axis-aligned box, whose
// corners stick out towards the viewer. A search from there would open most such boxes in vain.
#pragma once

#include <array>
#include <cfloat>
#include <cmath>
#include <tuple>

#include "backends/cpu/common/support.h"

namespace pullback::cpu {

class OrientedBox {
 public:
  static constexpr int max_dims = 3;

  /// Bounds `count` adjacent points of `coordinates`, whose `dims` rows lie `stride` apart.
  OrientedBox(const double* coordinates, int64_t stride, int64_t dims, int64_t count)
      : origin_(point_at(coordinates, stride, dims)) {
    const auto point = [&](int64_t i) { return local(point_at(coordinates + i, stride, dims)); };
    // Any axes give a true bound, so a few points are enough to choose them.
    constexpr int64_t max_samples = 32;
    const int64_t samples = std::min(count, max_samples);
    Point sum{};
    Matrix scatter{};
    for (int64_t i = 0; i < samples; ++i) {
      const Point at = point(i * (count / samples));
      for (int p = 0; p < max_dims; ++p) {
        sum[p] += at[p];
        for (int q = 0; q < max_dims; ++q) scatter[p][q] += at[p] * at[q];
      }
    }
    for (int p = 0; p < max_dims; ++p) {
      for (int q = 0; q < max_dims; ++q) scatter[p][q] -= sum[p] * sum[q] / samples;
    }
    turn_to_eigenvectors(scatter);
    for (int64_t i = 0; i < count; ++i) {
      const Point at = point(i);
      for (int d = 0; d < max_dims; ++d) {
        low_[d] = std::min(low_[d], at[d]);
        high_[d] = std::max(high_[d], at[d]);
      }
    }
  }

  double squared_diagonal() const { return squared_side(0) + squared_side(1) + squared_side(2); }
  /// Whether a side is under a fifth of the diagonal, as in few nodes of a cloud that fills space.
  bool is_thin(int64_t dims) const {
    constexpr double max_ratio = 0.2;
    for (int d = 0; d < dims; ++d) {
      if (squared_side(d) < max_ratio * max_ratio * squared_diagonal()) return true;
    }
    return false;
  }

  /// A lower bound on the squared distance to each point, however that is rounded, provided that
  /// `query` is farther from the points than they are from each other.
  double lower_bound(const double* query, int64_t dims) const {
    constexpr double margin = 1e-12;  // This is far above the rounding errors of the axes and sums.
    const Point at = local(point_at(query, 1, dims));
    double distance = 0;
    for (int d = 0; d < max_dims; ++d) {
      const double gap = at[d] - std::min(std::max(at[d], low_[d]), high_[d]);
      distance += gap * gap;
    }
    return distance * (1 - margin) - DBL_MIN;  // The last term covers squares that underflow.
  }

 private:
  using Point = std::array<double, max_dims>;
  using Matrix = std::array<Point, max_dims>;

  static Point point_at(const double* first, int64_t stride, int64_t dims) {
    return {first[0], dims > 1 ? first[stride] : 0, dims > 2 ? first[2 * stride] : 0};
  }
  double squared_side(int d) const { return (high_[d] - low_[d]) * (high_[d] - low_[d]); }

  Point local(const Point& point) const {
    Point at{};
    for (int d = 0; d < max_dims; ++d) {
      for (int i = 0; i < max_dims; ++i) at[d] += axes_[d][i] * (point[i] - origin_[i]);
    }
    return at;
  }

  /// Jacobi's method. It only rotates the axes, so they stay orthonormal for any matrix.
  void turn_to_eigenvectors(Matrix m) {
    constexpr int sweeps = 3;  // Each one squares the error.
    for (int step = 0; step < sweeps * max_dims; ++step) {
      const int p = step % max_dims, q = (p + 1) % max_dims;
      if (m[p][q] == 0) continue;
      const double cotangent = (m[p][p] - m[q][q]) / (2 * m[p][q]);  // of twice the angle
      const double tangent = std::copysign(1, cotangent) /
                             (std::abs(cotangent) + std::sqrt(cotangent * cotangent + 1));
      const double cosine = 1 / std::sqrt(tangent * tangent + 1), sine = tangent * cosine;
      const auto rotate = [&](double& a, double& b) {
        std::tie(a, b) = std::pair(cosine * a + sine * b, cosine * b - sine * a);
      };
      for (int i = 0; i < max_dims; ++i) rotate(axes_[p][i], axes_[q][i]);
      for (int i = 0; i < max_dims; ++i) rotate(m[p][i], m[q][i]);
      for (int i = 0; i < max_dims; ++i) rotate(m[i][p], m[i][q]);
    }
  }

  Point origin_;  // one of the points
  Matrix axes_{Point{1, 0, 0}, Point{0, 1, 0}, Point{0, 0, 1}};
  Point low_{}, high_{};  // along those axes, from the origin
};

}  // namespace pullback::cpu
