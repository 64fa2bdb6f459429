// Groups the windows of one level of one image into tiles.
//
// One query at a time, every multiplication would need a load. So the windows are sorted by where
// they lie, and a few that nearly coincide form a tile, whose queries share each load of a cell.
// Sorting makes this work as well for random coordinates as for a smooth flow.
#pragma once

#include <numeric>
#include <vector>

#include "backends/cpu/common/support.h"
#include "core/lookup_taps.h"

namespace pullback::cpu {

/// With more, the cells that only some of them read would cost more than the sharing gains.
inline constexpr int tile_queries = 6;

/// A query, and the first cell of its window.
struct PlacedWindow {
  int64_t query, x, y;
};

struct WindowTile {
  std::span<const PlacedWindow> windows;
  Range xs, ys;                        // the cells inside the image that any of them reads
  std::span<const PlacedWindow> next;  // the windows that follow, whose vectors are prefetched
};

inline Range clipped(int64_t begin, int64_t end, int64_t size) {
  return {std::clamp<int64_t>(begin, 0, size), std::clamp<int64_t>(end, 0, size)};
}

template <class T>
class WindowTiles {
 public:
  WindowTiles(const WindowLevel<T>& level, const std::vector<PlacedWindow>& windows)
      : level_(level), strip_shift_(level.rows > 1 ? 1 : 0) {
    sort(windows);
    form_tiles();
  }

  const std::vector<WindowTile>& all() const { return tiles_; }
  /// The most cells that a tile can read.
  int64_t max_cells() const {
    return std::min<int64_t>(level_.rows + strip_shift_, level_.height) *
           std::min(level_.columns + max_spread(), level_.width);
  }

  /// Cuts the image's rows into bands in which the tiles read about as many cells.
  std::vector<Range> bands(int count) const {
    std::vector<int64_t> cells_above(level_.height + 1);
    for (const WindowTile& tile : tiles_) {
      for (int64_t y = tile.ys.begin; y < tile.ys.end; ++y) cells_above[y + 1] += tile.xs.size();
    }
    std::partial_sum(cells_above.begin(), cells_above.end(), cells_above.begin());
    const auto cut = [&](int part) {
      return std::ranges::lower_bound(cells_above, cells_above.back() * part / count) -
             cells_above.begin();
    };
    std::vector<Range> all(count);
    for (int part = 0; part < count; ++part) all[part] = {cut(part), cut(part + 1)};
    return all;
  }

 private:
  /// How far apart along x the windows of a tile may start. Beyond a whole window, they would share
  /// nothing.
  int64_t max_spread() const { return level_.columns; }
  int64_t strip(const PlacedWindow& w) const { return (w.y + level_.rows) >> strip_shift_; }

  /// A counting sort, by strips of rows and then by x.
  void sort(const std::vector<PlacedWindow>& windows) {
    const int64_t strip_keys = level_.columns + level_.width + 2;
    const auto key = [&](const PlacedWindow& w) {
      return strip(w) * strip_keys + w.x + level_.columns;
    };
    std::vector<int64_t> places(key({.x = level_.width + 1, .y = level_.height + 1}) + 2);
    for (const PlacedWindow& w : windows) ++places[key(w) + 1];
    std::partial_sum(places.begin(), places.end(), places.begin());
    sorted_.resize(windows.size());
    for (const PlacedWindow& w : windows) sorted_[places[key(w)]++] = w;
  }

  void form_tiles() {
    for (auto first = sorted_.begin(), last = first; first != sorted_.end(); first = last) {
      int64_t top = first->y, bottom = top;
      for (; last != sorted_.end() && last - first < tile_queries; ++last) {
        if (strip(*last) != strip(*first) || last->x - first->x > max_spread()) break;
        top = std::min(top, last->y);
        bottom = std::max(bottom, last->y);
      }
      const Range xs = clipped(first->x, last[-1].x + level_.columns, level_.width);
      const Range ys = clipped(top, bottom + level_.rows, level_.height);
      const auto next_end = last + std::min<int64_t>(tile_queries, sorted_.end() - last);
      tiles_.push_back({{first, last}, xs, xs.size() > 0 ? ys : Range{}, {last, next_end}});
    }
  }

  WindowLevel<T> level_;
  int strip_shift_;  // A strip is 2^this rows high. Two rows make the tiles squarer than one.
  std::vector<PlacedWindow> sorted_;
  std::vector<WindowTile> tiles_;
};

}  // namespace pullback::cpu
