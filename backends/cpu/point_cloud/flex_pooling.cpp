// The maximum over each point's neighbours, with vectors along the channels.
#include <atomic>
#include <vector>

#include "backends/cpu/common/vector.h"
#include "core/kernels/point_cloud.h"

namespace pullback::cpu {
namespace {

/// Without NaN, a comparison takes half the instructions.
template <class T>
bool holds_nan(const T* values, int64_t count) {
  std::atomic<bool> found = false;
  parallel_for(count, 0.1, [&](int64_t begin, int64_t end) {
    SameSizeInt<T> any = 0;
    for (int64_t i = begin; i < end; ++i) any |= std::isnan(values[i]) ? 1 : 0;
    if (any != 0) found = true;
  });
  return found;
}

// A tile's ids are copied side by side, since rows a power of two apart would evict each other.
constexpr int64_t tile = 64, pitch = tile + 16;
// Several points go at once, since each comparison waits for the one before.
constexpr int together = 4;
template <class T>
constexpr int64_t line = 64 / sizeof(T);

/// One vector of channels of `together` points. `Far` is for a cloud too large for the cache.
template <class T, bool HasNan, bool Far>
PULLBACK_INLINE void compete(const T* packed, int64_t channels, const int32_t* near, int64_t count,
                             T* best, int32_t* winners) {
  Vec<T> leader[together];
  Vec<SameSizeInt<T>> winner[together];
  const auto id = [&](int64_t slot, int j) { return near[slot * pitch + j]; };
  PULLBACK_UNROLL
  for (int j = 0; j < together; ++j) {
    leader[j] = load(packed + id(0, j) * channels);
    winner[j] = broadcast<SameSizeInt<T>>(id(0, j));
  }
  for (int64_t slot = 1; slot < count; ++slot) {
    PULLBACK_UNROLL
    for (int j = 0; j < together; ++j) {
      if constexpr (Far) __builtin_prefetch(packed + id(slot, j + 2 * together) * channels);
      const Vec<T> challenger = load_once(packed + id(slot, j) * channels);
      const auto wins = HasNan ? beats(challenger, leader[j]) : challenger > leader[j];
      winner[j] = wins ? broadcast<SameSizeInt<T>>(id(slot, j)) : winner[j];
      leader[j] = HasNan ? (wins ? challenger : leader[j]) : larger(challenger, leader[j]);
    }
  }
  PULLBACK_UNROLL
  for (int j = 0; j < together; ++j) {
    store(best + j * channels, leader[j]);
    store_ids(winners + j * channels, winner[j]);
  }
}

/// `packed` is [points, channels], for one vector of channels or, if `Far`, up to a cache line.
template <class T, bool HasNan, bool Far>
void pool(const NeighborMax& k, const T* packed, int64_t channels, const int32_t* ids, Range points,
          int64_t offset) {
  const int64_t total = k.neighbors.points, count = k.neighbors.count;
  T best[tile * line<T>];
  int32_t winners[tile * line<T>];
  std::vector<int32_t> tile_ids(count * pitch);
  int32_t* near = tile_ids.data();
  for (int64_t first = points.begin; first < points.end; first += tile) {
    const int64_t size = std::min(tile, points.end - first);
    for (int64_t slot = 0; slot < count; ++slot)
      copy_short(ids + slot * total + first, size, near + slot * pitch);
    for (int64_t i = 0; i < size; i += together) {
      // Backwards, since a point's last vector may run into the next point's first.
      for (int64_t c = Far ? (channels - 1) / lanes<T> * lanes<T> : 0; c >= 0; c -= lanes<T>) {
        compete<T, HasNan, Far>(packed + c, channels, near + i, count, best + i * channels + c,
                                winners + i * channels + c);
      }
    }
    transpose(best, channels, as<T>(k.out) + offset + first, total, size, channels);
    transpose(winners, channels, k.winner + offset + first, total, size, channels);
  }
}

}  // namespace

void run(const NeighborMax& k) {
  with_float(k.dtype, [&]<class T>(T) {
    const int64_t points = k.neighbors.points;
    // Past the last cache, each neighbour costs a trip to memory, which brings a whole line.
    const int64_t width = points > 1 << 18 ? line<T> : lanes<T>,
                  blocks = ceil_div(k.channels, width);
    const auto per_point = static_cast<double>(8 + k.neighbors.count);
    parallel_batch(
        k.neighbors.batch * blocks, per_point * static_cast<double>(points), [&](int64_t i, int) {
          const int64_t item = i / blocks, first = i % blocks * width;
          const int64_t channels = std::min(width, k.channels - first);
          const int64_t offset = (item * k.channels + first) * points;
          const Scratch<T> packed(points * channels + lanes<T>);
          parallel_transpose<T>(as<T>(k.features) + offset, points, packed, channels, channels,
                                points);
          store<T>(packed + points * channels, Vec<T>{});
          const int32_t* ids = k.neighbors.ids + item * k.neighbors.count * points;
          const bool far = points * channels * int64_t{sizeof(T)} > 1 << 20;
          const auto pool_range = holds_nan<T>(packed, points * channels) ? pool<T, true, true>
                                  : far                                   ? pool<T, false, true>
                                                                          : pool<T, false, false>;
          constexpr int64_t step = 1024;
          parallel_for(ceil_div(points, step), per_point * step, [&](int64_t begin, int64_t end) {
            pool_range(k, packed, channels, ids, {begin * step, std::min(end * step, points)},
                       offset);
          });
        });
  });
}

}  // namespace pullback::cpu
