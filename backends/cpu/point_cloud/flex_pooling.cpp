// The maximum over each point's neighbours. A block of channels is transposed, so that one load
// gives a vector of a neighbour's channels, and the results are transposed back.
#include <atomic>
#include <vector>

#include "backends/cpu/common/vector.h"
#include "core/kernels/point_cloud.h"

namespace pullback::cpu {
namespace {

/// It pays to check, because without NaN a comparison takes half the instructions.
template <class T>
bool holds_nan(const T* values, int64_t count) {
  std::atomic<bool> found = false;
  constexpr double ns_per_element = 0.1;
  parallel_for(count, ns_per_element, [&](int64_t begin, int64_t end) {
    SameSizeInt<T> any = 0;
    for (int64_t i = begin; i < end; ++i) any |= std::isnan(values[i]) ? 1 : 0;
    if (any != 0) found = true;
  });
  return found;
}

/// The ids of a tile of points are copied into padded rows, since rows a power of two apart would
/// evict each other from the cache.
constexpr int64_t tile_points = 64, id_pitch = tile_points + cache_line_bytes / sizeof(int32_t);
/// Several points are pooled at once, since each comparison waits for the one before.
constexpr int unroll = 4;
template <class T>
constexpr int64_t line_channels = cache_line_bytes / sizeof(T);

enum class Variant {
  in_cache,     // The block is at most one vector wide, fits the cache and holds no NaN.
  prefetching,  // The block is up to a cache line wide, and holds no NaN.
  with_nan,     // It prefetches too.
};

/// The maximum and argmax of one vector of channels, for `unroll` points.
template <class T, Variant V>
PULLBACK_INLINE void pool_vector(const T* packed, int64_t channels, const int32_t* neighbors,
                                 int64_t count, T* maxima, int32_t* argmaxima) {
  Vec<T> max[unroll];
  Vec<SameSizeInt<T>> argmax[unroll];
  const auto id = [&](int64_t slot, int j) { return neighbors[slot * id_pitch + j]; };
  PULLBACK_UNROLL
  for (int j = 0; j < unroll; ++j) {
    max[j] = load(packed + id(0, j) * channels);
    argmax[j] = broadcast<SameSizeInt<T>>(id(0, j));
  }
  for (int64_t slot = 1; slot < count; ++slot) {
    PULLBACK_UNROLL
    for (int j = 0; j < unroll; ++j) {
      if constexpr (V != Variant::in_cache)  // This is for the call after next.
        __builtin_prefetch(packed + id(slot, j + 2 * unroll) * channels);
      const Vec<T> value = load_once(packed + id(slot, j) * channels);
      const auto is_larger = V == Variant::with_nan ? beats(value, max[j]) : value > max[j];
      argmax[j] = is_larger ? broadcast<SameSizeInt<T>>(id(slot, j)) : argmax[j];
      if constexpr (V == Variant::with_nan) {
        max[j] = is_larger ? value : max[j];
      } else {
        max[j] = vector_max(value, max[j]);
      }
    }
  }
  PULLBACK_UNROLL
  for (int j = 0; j < unroll; ++j) {
    store(maxima + j * channels, max[j]);
    store_as_int32(argmaxima + j * channels, argmax[j]);
  }
}

/// Pools some points of one block, `packed`, whose results start at `offset`.
template <class T, Variant V>
void pool(const NeighborMax& k, const T* packed, int64_t channels, const int32_t* ids, Range points,
          int64_t offset) {
  const int64_t all_points = k.neighbors.points, count = k.neighbors.count;
  T maxima[tile_points * line_channels<T>];
  int32_t argmaxima[tile_points * line_channels<T>];
  std::vector<int32_t> tile_ids(count * id_pitch);
  int32_t* neighbors = tile_ids.data();
  for (int64_t first = points.begin; first < points.end; first += tile_points) {
    const int64_t size = std::min(tile_points, points.end - first);
    for (int64_t slot = 0; slot < count; ++slot)
      copy_short(ids + slot * all_points + first, size, neighbors + slot * id_pitch);
    const int64_t last_vector = V == Variant::in_cache ? 0 : (channels - 1) / lanes<T> * lanes<T>;
    for (int64_t i = 0; i < size; i += unroll) {
      // This runs backwards, since a point's last vector may spill into the next point's first.
      for (int64_t c = last_vector; c >= 0; c -= lanes<T>) {
        pool_vector<T, V>(packed + c, channels, neighbors + i, count, maxima + i * channels + c,
                          argmaxima + i * channels + c);
      }
    }
    transpose(maxima, channels, as<T>(k.out) + offset + first, all_points, size, channels);
    transpose(argmaxima, channels, k.winner + offset + first, all_points, size, channels);
  }
}

template <class T>
void pool_block(const NeighborMax& k, int64_t item, Range block, double ns_per_point) {
  constexpr int64_t max_cached_bytes = 1 << 20;  // This is about the size of an L2 cache.
  constexpr int64_t task_points = 16 * tile_points;
  const int64_t points = k.neighbors.points, channels = block.size(), size = points * channels;
  const int64_t offset = (item * k.channels + block.begin) * points;
  const Scratch<T> packed(size + lanes<T>);
  parallel_transpose<T>(as<T>(k.features) + offset, points, packed, channels, channels, points);
  store<T>(packed + size, Vec<T>{});
  auto pool_points = pool<T, Variant::in_cache>;
  if (size * int64_t{sizeof(T)} > max_cached_bytes) pool_points = pool<T, Variant::prefetching>;
  if (holds_nan<T>(packed, size)) pool_points = pool<T, Variant::with_nan>;
  const int32_t* ids = k.neighbors.ids + item * k.neighbors.count * points;
  const double ns_per_task = ns_per_point * task_points;
  parallel_for(ceil_div(points, task_points), ns_per_task, [&](int64_t begin, int64_t end) {
    const Range range{begin * task_points, std::min(end * task_points, points)};
    pool_points(k, packed, channels, ids, range, offset);
  });
}

}  // namespace

void run(const NeighborMax& k) {
  // In a larger cloud, each neighbour costs a trip to memory. That brings a whole cache line, so a
  // block is then a line of channels rather than a vector.
  constexpr int64_t max_cached_points = 1 << 18;
  constexpr double ns_per_transposed_point = 8, ns_per_neighbor = 1;
  const int64_t points = k.neighbors.points;
  const double ns_per_point =
      ns_per_transposed_point + ns_per_neighbor * static_cast<double>(k.neighbors.count);
  const double ns_per_block = ns_per_point * static_cast<double>(points);
  with_float(k.dtype, [&]<class T>(T) {
    const int64_t width = points > max_cached_points ? line_channels<T> : lanes<T>;
    const int64_t blocks = ceil_div(k.channels, width);
    parallel_batch(k.neighbors.batch * blocks, ns_per_block, [&](int64_t i, int /*threads*/) {
      const int64_t first = i % blocks * width;
      pool_block<T>(k, i / blocks, {first, std::min(first + width, k.channels)}, ns_per_point);
    });
  });
}

}  // namespace pullback::cpu
