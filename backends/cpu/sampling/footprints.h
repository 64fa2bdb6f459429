// Which layers of the image each chunk of points touches. This tells whether a ring buffer can
// follow the warp, and which chunks a thread that owns some layers may skip.
#pragma once

#include <vector>

#include "backends/cpu/sampling/chunk_taps.h"

namespace pullback::cpu {

/// Splits the chunks of one batch item into `tasks` ranges, and calls `body(range)` in parallel.
template <class Body>
void parallel_chunks(const Sampling& s, int64_t tasks, const Body& body) {
  const int64_t chunks = chunk_count(s);
  tasks = std::min(tasks, chunks);
  parallel_each(tasks, serial_nanoseconds,
                [&](int64_t task) { body(nth_part(chunks, tasks, task)); });
}

struct Footprint {
  Range layers;         // all that the chunk's taps may fall on
  int64_t first_layer;  // that of its first point's first tap
};

/// The footprints of one batch item's chunks. They cost a pass over the warp, so they are found
/// only when first asked for, which must be outside any parallel loop over the chunks.
template <class T>
class Footprints {
 public:
  Footprints(const Sampling& s, const T* warp, int threads)
      : s_(s), warp_(warp), threads_(threads) {}

  const std::vector<Footprint>& all() {
    if (!footprints_.empty()) return footprints_;
    footprints_.resize(chunk_count(s_));
    parallel_chunks(s_, threads_, [&](Range chunks) {
      ChunkTaps<T> taps(s_, /*with_slopes=*/false);
      for (int64_t chunk = chunks.begin; chunk < chunks.end; ++chunk) {
        const int64_t first = chunk * chunk_points;
        taps.compute_layers(warp_ + first * s_.rank, std::min(chunk_points, s_.points - first));
        // One layer is added on each side, in case the compiler rounds a position differently here.
        footprints_[chunk] = {{taps.layers.begin - 1, taps.layers.end + 1}, taps.layer[0]};
      }
    });
    return footprints_;
  }

  /// How many layers must be kept, counting back from the furthest that any chunk has touched so
  /// far, for every chunk to find its own.
  int64_t live_layers() {
    int64_t furthest = 0, live = 0;
    for (const Footprint& footprint : all()) {
      furthest = std::max(furthest, footprint.layers.end);
      live = std::max(live, furthest - footprint.layers.begin);
    }
    return live;
  }

 private:
  const Sampling& s_;
  const T* warp_;
  int threads_;
  std::vector<Footprint> footprints_;
};

}  // namespace pullback::cpu
