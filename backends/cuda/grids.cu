// The affine grid, and its transpose, which gives theta's gradient.
//
// Along a row only x changes. So what the other axes contribute is worked out once for each row, in
// float64, and the work for each point is done in the grid's own type.
#include "backends/cuda/common/pack.cuh"
#include "backends/cuda/common/reduce.cuh"
#include "core/kernels/elementwise.h"
#include "core/kernels/grids.h"

namespace pullback::cuda {
namespace {

/// `grid_coordinate` along x, in the type T.
template <class T>
struct Columns {
  explicit Columns(const AffineGrid& k)
      : width(k.size[0]),
        span(static_cast<T>(std::max<int64_t>(k.align_corners ? width - 1 : width, 1))) {}
  __device__ T coordinate(int64_t x) const { return static_cast<T>(2 * x + 1 - width) / span; }

  int64_t width;
  T span;
};

/// One coordinate of a row's points is slope * x + offset.
template <class T>
struct alignas(2 * sizeof(T)) Line {
  T slope, offset;
};

template <class T>
__global__ void lines_per_row(AffineGrid k, IndexSpace<4> items, Line<T>* lines) {
  for (const int64_t item : grid_stride(items.size)) {
    const auto [n, z, y, axis] = items.unravel(item).at;
    const T* theta = as<T>(k.in) + (n * k.rank + axis) * (k.rank + 1);
    const double depth =
        k.rank == 3 ? theta[2] * grid_coordinate(z, k.size[2], k.align_corners) : 0;
    const double height = theta[1] * grid_coordinate(y, k.size[1], k.align_corners);
    lines[item] = {theta[0], static_cast<T>(theta[k.rank] + height + depth)};
  }
}

template <class T, int Rank>
__global__ void write_grid(Columns<T> columns, IndexSpace<2> packs,
                           const Line<T>* __restrict__ lines, T* __restrict__ grid) {
  const int64_t row_size = columns.width * Rank;
  for (const int64_t item : grid_stride(packs.size)) {
    const auto [row, pack] = packs.unravel(item).at;
    const int64_t first = pack * pack_size<T>, x = first / Rank;
    const int first_axis = static_cast<int>(first - x * Rank);
    // A pack holds parts of at most two points.
    const T here = columns.coordinate(x), next = columns.coordinate(x + 1);
    Pack<T> result;
#pragma unroll
    for (int i = 0; i < pack_size<T>; ++i) {
      const bool is_next = first_axis + i >= Rank;
      const Line<T> line = lines[row * Rank + first_axis + i - (is_next ? Rank : 0)];
      result.at[i] = std::fma(line.slope, is_next ? next : here, line.offset);
    }
    result.store(grid + row * row_size + first, row_size - first);
  }
}

template <class T, int Rank>
void forward(const AffineGrid& k) {
  const IndexSpace<4> items(k.batch, k.size[2], k.size[1], Rank);
  Scratch<Line<T>> lines(items.size);
  launch_kernel(lines_per_row<T>, grid_for(items.size), k, items, lines.data());
  const IndexSpace<2> packs(items.size / Rank, ceil_div(k.size[0] * Rank, pack_size<T>));
  launch_kernel(write_grid<T, Rank>, grid_for(packs.size), Columns<T>(k), packs, lines.data(),
                as<T>(k.out));
}

/// A longer row is summed in segments of this many points, so that the rounding error of T stays
/// small however wide the grid is.
constexpr int64_t segment_points = 1024;

/// The cotangent of each segment's `Line`s. A group of `lanes` lanes takes a segment, and each lane
/// the points of `Rank` packs at a time.
template <class T, int Rank>
__global__ void sum_segments(Columns<T> columns, IndexSpace<3> threads, int lanes,
                             const T* __restrict__ cotangent, Line<T>* __restrict__ sums) {
  constexpr int size = pack_size<T>;
  const int lane_bits = __popc(lanes - 1);
  for (const int64_t item : grid_stride_whole_warps(threads.size)) {
    // Spare lanes repeat the last thread's work, which keeps them in step for the shuffles.
    const auto [row, segment, lane] = threads.unravel(smaller(item, threads.size - 1)).at;
    const int64_t end = smaller((segment + 1) * segment_points, columns.width);
    Line<T> totals[Rank] = {};
#pragma unroll 1
    for (int64_t x = segment * segment_points + lane * size; x < end; x += int64_t{lanes} * size) {
      const T* first = cotangent + (row * columns.width + x) * Rank;
      Pack<T> g[Rank];
#pragma unroll
      for (int p = 0; p < Rank; ++p) {
        g[p] = Pack<T>::load(first + p * size, (end - x) * Rank - int64_t{p} * size);
      }
#pragma unroll
      for (int i = 0; i < Rank * size; ++i) {
        Line<T>& total = totals[i % Rank];
        const T term = g[i / size].at[i % size];
        total.slope = std::fma(term, columns.coordinate(x + i / Rank), total.slope);
        total.offset += term;
      }
    }
#pragma unroll
    for (int axis = 0; axis < Rank; ++axis) {
      const Line<T> total{warp_reduce(totals[axis].slope, lanes, op::add{}),
                          warp_reduce(totals[axis].offset, lanes, op::add{})};
      if (item < threads.size && lane == 0) sums[(item >> lane_bits) * Rank + axis] = total;
    }
  }
}

/// Reduces the segments' sums, [batch, segments, rank], over an image's segments. Each axis gives
/// one row of theta's gradient: the sum of the cotangent times (x, y, z, 1).
template <class T>
struct ThetaPerRow {
  struct State {
    double x, y, z, one;
  };
  AffineGrid k;
  IndexSpace<3> segments;  // [depth, height, segments in a row]
  const Line<T>* sums;

  __device__ State identity() const { return {}; }
  __device__ State operator()(const State& a, const State& b) const {
    return {a.x + b.x, a.y + b.y, a.z + b.z, a.one + b.one};
  }
  __device__ State load(int64_t n, int64_t segment, int64_t axis) const {
    const auto [z, y, in_row] = segments.unravel(segment).at;
    const Line<T> sum = sums[(n * segments.size + segment) * k.rank + axis];
    return {sum.slope, sum.offset * grid_coordinate(y, k.size[1], k.align_corners),
            sum.offset * grid_coordinate(z, k.size[2], k.align_corners), sum.offset};
  }
  __device__ void store(int64_t row_index, const State& total) const {
    T* row = as<T>(k.out) + row_index * (k.rank + 1);
    row[0] = static_cast<T>(total.x);
    row[1] = static_cast<T>(total.y);
    if (k.rank == 3) row[2] = static_cast<T>(total.z);
    row[k.rank] = static_cast<T>(total.one);
  }
};

template <class T, int Rank>
void transposed(const AffineGrid& k) {
  const int64_t per_row = ceil_div(k.size[0], segment_points);
  const IndexSpace<3> segments(k.size[2], k.size[1], per_row);
  const int lanes = lanes_for_dot(ceil_div(smaller(k.size[0], segment_points), pack_size<T>));
  const IndexSpace<3> threads(k.batch * k.size[2] * k.size[1], per_row, lanes);
  Scratch<Line<T>> sums(k.batch * segments.size * Rank);
  launch_kernel(sum_segments<T, Rank>, grid_for(threads.size), Columns<T>(k), threads, lanes,
                as<T>(k.in), sums.data());
  reduce(ThetaPerRow<T>{k, segments, sums.data()}, {k.batch, segments.size, Rank});
}

}  // namespace

void run(const AffineGrid& k) {
  with_float(k.dtype, [&]<class T>(T) {
    if (k.transposed) return k.rank == 2 ? transposed<T, 2>(k) : transposed<T, 3>(k);
    k.rank == 2 ? forward<T, 2>(k) : forward<T, 3>(k);
  });
}

}  // namespace pullback::cuda
