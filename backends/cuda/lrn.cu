// Local response normalisation and its gradient, each in one pass over memory.
//
// The array is seen as planes of rows. If the channels are last, a window lies along a row, and
// otherwise it runs down the rows. A block copies a tile to shared memory, with a halo on both ends
// of the channels and zeros beyond the array, so that no window has bounds to test. Each window is
// summed afresh, since a running sum would carry a huge element's rounding error into later ones.
#include "backends/cuda/common/pack.cuh"
#include "core/kernels/lrn.h"

namespace pullback::cuda {
namespace {

/// A tile with a margin of some halos on both ends of its channels.
struct Region {
  IndexSpace<2> packs{1, 1};  // [rows, packs in a row]
  int64_t top = 0, left = 0;  // the margins
};

/// Where one pack of a region lies, in the array and in the block's copy.
struct Place {
  int64_t offset, slot;
  int64_t count;  // how many elements from here on are in the array; none if the pack is outside
};

template <class T>
struct LrnPlan {
  static constexpr int size = pack_size<T>;

  /// The copy has `halos` halos on each end: one to find S, and another for the gradient.
  LrnPlan(const LrnWindow& w, int halos)
      : along_rows(w.axis.inner == 1),
        height(along_rows ? w.axis.outer : w.axis.length),
        width(along_rows ? w.axis.length : w.axis.inner),
        below(w.below),
        above(w.above),
        bias(static_cast<T>(w.bias)),
        alpha(static_cast<T>(w.alpha)),
        beta(static_cast<T>(w.beta)) {
    // A tile has two packs for each thread. Its channels outnumber those of a usual halo, and its
    // rows are long enough to coalesce.
    constexpr int64_t tile_packs = int64_t{2} * block_size, min_tile_channels = 32;
    const int64_t reach = std::max(below, above), row_packs = ceil_div(width, size);
    const int64_t max_packs = along_rows ? tile_packs : tile_packs / min_tile_channels;
    columns = ceil_div(row_packs, ceil_div(row_packs, max_packs)) * size;
    const int64_t halo_y = along_rows ? 0 : reach;
    const int64_t halo_x = along_rows ? ceil_div(reach, size) * size : 0;
    pitch = columns + halo_x * 2 * halos;
    // A wide window gets a tile at least as long as its halos, which are work done twice.
    rows = std::clamp<int64_t>(std::max(tile_packs * size / pitch, 2 * halo_y), 1, height);
    tiles = IndexSpace<3>(along_rows ? 1 : w.axis.outer, ceil_div(height, rows),
                          ceil_div(width, columns));
    for (int i = 0; i <= halos; ++i) {
      const int64_t top = i * halo_y, left = i * halo_x;
      regions[i] = {IndexSpace<2>(rows + 2 * top, (columns + 2 * left) / size), top, left};
    }
    origin = regions[halos].top * pitch + regions[halos].left;
    slots = regions[halos].packs.size * size;
  }

  /// Calls `body(Place)` for this thread's packs of the region with `Halos` halos.
  template <int Halos, class Body>
  __device__ __forceinline__ void for_each_pack(int64_t tile, const Body& body) const {
    const auto [plane, tile_y, tile_x] = tiles.unravel(tile).at;
    const Region& region = regions[Halos];
#pragma unroll 1
    for (int64_t item = threadIdx.x; item < region.packs.size; item += block_size) {
      const auto [i, j] = region.packs.unravel(item).at;
      const int64_t row = i - region.top, column = j * size - region.left;
      const int64_t y = tile_y * rows + row, x = tile_x * columns + column;
      body(Place{(plane * height + y) * width + x, origin + row * pitch + column,
                 in_bounds(y, height) && x >= 0 ? width - x : 0});
    }
  }

  /// For each element of the pack at `centre`, the sum of the values, or of their squares, from
  /// `before` channels below it to `after` above it.
  template <bool Squares>
  __device__ __forceinline__ Pack<T> window_sums(const T* centre, int64_t before,
                                                 int64_t after) const {
    Pack<T> sums{};
    const auto add = [&](const Pack<T>& values) {
#pragma unroll
      for (int i = 0; i < size; ++i) {
        const T x = values.at[i];
        sums.at[i] = Squares ? std::fma(x, x, sums.at[i]) : sums.at[i] + x;
      }
    };
    if (!along_rows) {
      const T* last = centre + after * pitch;
#pragma unroll 1
      for (const T* row = centre - before * pitch; row <= last; row += pitch) {
        add(Pack<T>::load_aligned(row));
      }
      return sums;
    }
    // The pack slides along the row, and so needs one new value for each step.
    Pack<T> values;
#pragma unroll
    for (int i = 1; i < size; ++i) values.at[i] = centre[i - 1 - before];
#pragma unroll 1
    for (const T* next = centre + size - 1 - before; next < centre + size + after; ++next) {
#pragma unroll
      for (int i = 1; i < size; ++i) values.at[i - 1] = values.at[i];
      values.at[size - 1] = *next;
      add(values);
    }
    return sums;
  }

  /// S = bias + alpha * the sum of squares over the window.
  __device__ __forceinline__ Pack<T> bases(const T* x) const {
    Pack<T> result = window_sums</*Squares=*/true>(x, below, above);
#pragma unroll
    for (T& element : result.at) element = bias + alpha * element;
    return result;
  }

  /// S^-beta. The usual exponents need only square roots, which cost less than `pow`.
  __device__ __forceinline__ T factor(T base) const {
    if (beta != T(0.5) && beta != T(0.75)) return std::pow(base, -beta);
    const T inverse_root = rsqrt(base);
    return beta == T(0.5) ? inverse_root : inverse_root * std::sqrt(inverse_root);
  }

  bool along_rows;
  int64_t height, width, below, above;
  T bias, alpha, beta;
  int64_t rows, columns;  // of a tile
  IndexSpace<3> tiles{1, 1, 1};
  Region regions[3];             // by the number of halos
  int64_t pitch, origin, slots;  // the copy's row length, the tile's place in it, and its size
  T* overflow = nullptr;         // holds the blocks' copies if they are too large for shared memory
};

/// The gradient keeps three arrays for a tile: x, the ratios g y / S, and the direct term g
/// S^-beta.
constexpr int gradient_arrays = 3;

template <class T, bool Fits>
__device__ T* block_arrays(const LrnPlan<T>& plan, int count) {
  return Fits ? shared_memory<T>() : plan.overflow + plan.slots * count * blockIdx.x;
}

template <int Halos, class T>
__device__ __forceinline__ void copy_tile(const LrnPlan<T>& plan, int64_t tile, const T* x,
                                          T* copy) {
  plan.template for_each_pack<Halos>(tile, [&](const Place& at) {
    Pack<T>::load(x + at.offset, at.count).store_aligned(copy + at.slot);
  });
}

template <class T, bool Fits>
__global__ void normalise(const __grid_constant__ LrnPlan<T> plan, const T* __restrict__ x,
                          T* __restrict__ out) {
  T* copy = block_arrays<T, Fits>(plan, 1);
  for (const int64_t tile : tiles_of_block(plan.tiles.size)) {
    copy_tile<1>(plan, tile, x, copy);
    __syncthreads();
    plan.template for_each_pack<0>(tile, [&](const Place& at) {
      const Pack<T> bases = plan.bases(copy + at.slot);
      Pack<T> result = Pack<T>::load_aligned(copy + at.slot);
#pragma unroll
      for (int i = 0; i < plan.size; ++i) result.at[i] *= plan.factor(bases.at[i]);
      result.store(out + at.offset, at.count);
    });
    __syncthreads();
  }
}

template <class T, bool Fits>
__global__ void differentiate(const __grid_constant__ LrnPlan<T> plan, LrnGrad k) {
  T* copy = block_arrays<T, Fits>(plan, gradient_arrays);
  T *ratios = copy + plan.slots, *direct_terms = ratios + plan.slots;
  for (const int64_t tile : tiles_of_block(plan.tiles.size)) {
    copy_tile<2>(plan, tile, as<T>(k.x), copy);
    __syncthreads();
    plan.template for_each_pack<1>(tile, [&](const Place& at) {
      const Pack<T> g = Pack<T>::load(as<T>(k.g) + at.offset, at.count);
      const Pack<T> x_or_y = k.y != nullptr ? Pack<T>::load(as<T>(k.y) + at.offset, at.count)
                                            : Pack<T>::load_aligned(copy + at.slot);
      const Pack<T> bases = plan.bases(copy + at.slot);
      Pack<T> ratio, direct;
#pragma unroll
      for (int i = 0; i < plan.size; ++i) {
        const T factor = plan.factor(bases.at[i]);
        const T y = k.y != nullptr ? x_or_y.at[i] : x_or_y.at[i] * factor;
        ratio.at[i] = i < at.count ? g.at[i] * y / bases.at[i] : 0;
        direct.at[i] = g.at[i] * factor;
      }
      ratio.store_aligned(ratios + at.slot);
      direct.store_aligned(direct_terms + at.slot);
    });
    __syncthreads();
    plan.template for_each_pack<0>(tile, [&](const Place& at) {
      // The windows that hold an element form the mirror image of its own window.
      const Pack<T> sums =
          plan.template window_sums</*Squares=*/false>(ratios + at.slot, plan.above, plan.below);
      const Pack<T> x = Pack<T>::load_aligned(copy + at.slot);
      Pack<T> result = Pack<T>::load_aligned(direct_terms + at.slot);
#pragma unroll
      for (int i = 0; i < plan.size; ++i) {
        result.at[i] -= 2 * plan.alpha * plan.beta * x.at[i] * sums.at[i];
      }
      result.store(as<T>(k.out) + at.offset, at.count);
    });
    __syncthreads();
  }
}

/// Launches `in_shared` if a block's arrays fit in shared memory, and otherwise `in_scratch`.
template <class T, class Kernel, class... Arguments>
void launch_tiles(Kernel in_shared, Kernel in_scratch, LrnPlan<T> plan, int arrays,
                  const Arguments&... arguments) {
  const size_t bytes = sizeof(T) * plan.slots * arrays;
  if (bytes <= max_shared_bytes) {
    return launch_kernel(in_shared, {plan.tiles.size, block_size, bytes}, plan, arguments...);
  }
  const int64_t blocks = smaller(plan.tiles.size, current_gpu().multiprocessors);
  Scratch<Pack<T>> copies(blocks * arrays * plan.slots / plan.size);
  plan.overflow = copies.data()->at;
  launch_kernel(in_scratch, {blocks}, plan, arguments...);
}

}  // namespace

void run(const Lrn& k) {
  with_float(k.dtype, [&]<class T>(T) {
    launch_tiles(normalise<T, true>, normalise<T, false>, LrnPlan<T>(k.window, /*halos=*/1),
                 /*arrays=*/1, as<T>(k.x), as<T>(k.out));
  });
}

void run(const LrnGrad& k) {
  with_float(k.dtype, [&]<class T>(T) {
    launch_tiles(differentiate<T, true>, differentiate<T, false>, LrnPlan<T>(k.window, /*halos=*/2),
                 gradient_arrays, k);
  });
}

}  // namespace pullback::cuda
