// The products between queries' vectors and the cells of their windows, on one level of one image.
//
// One query at a time, every multiplication would need a load. So the windows are sorted by where
// they lie, and up to four that nearly coincide form a tile, whose queries share each load of a
// cell. Sorting makes this work as well for random coordinates as for a smooth flow.
#pragma once

#include <numeric>
#include <vector>

#include "backends/cpu/common/vector.h"
#include "core/lookup_taps.h"

namespace pullback::cpu {

/// A register tile is this many queries by this many cells, which takes 12 of AVX2's 16 registers.
inline constexpr int tile_queries = 4, tile_cells = 3;

/// sums[q * pitch + c] is a vector whose lanes add up to the dot product of vector q and cell c.
template <int Queries, int Cells, class T>
PULLBACK_INLINE void dot_tile(const T* const* vectors, const T* cells, int64_t channels,
                              Vec<T>* sums, int64_t pitch) {
  Vec<T> tile[Queries][Cells] = {};
  each_vector<T>(channels, [&](int64_t i, auto count) {
    Vec<T> cell[Cells];
    PULLBACK_UNROLL
    for (int c = 0; c < Cells; ++c) cell[c] = pinned(load(cells + c * channels + i, count));
    PULLBACK_UNROLL
    for (int q = 0; q < Queries; ++q) {
      const Vec<T> vector = pinned(load(vectors[q] + i, count));
      PULLBACK_UNROLL
      for (int c = 0; c < Cells; ++c) tile[q][c] += vector * cell[c];
    }
  });
  PULLBACK_UNROLL
  for (int q = 0; q < Queries; ++q) {
    PULLBACK_UNROLL
    for (int c = 0; c < Cells; ++c) sums[q * pitch + c] = tile[q][c];
  }
}

/// out(o) += the sum over i of weight(o, i) * in(i), where `out` and `in` give rows of channels.
template <int Outs, int Ins, class T, class Out, class In, class Weight>
PULLBACK_INLINE void add_tile(int64_t channels, const Out& out, const In& in, const Weight& weight) {
  Vec<T> weights[Outs][Ins];
  T* outs[Outs];
  const T* ins[Ins];
  PULLBACK_UNROLL
  for (int n = 0; n < Outs * Ins; ++n) {
    weights[n / Ins][n % Ins] = broadcast(weight(n / Ins, n % Ins));
    outs[n / Ins] = out(n / Ins);
    ins[n % Ins] = in(n % Ins);
  }
  each_vector<T>(channels, [&](int64_t c, auto count) {
    Vec<T> terms[Ins];
    PULLBACK_UNROLL
    for (int i = 0; i < Ins; ++i) terms[i] = pinned(load(ins[i] + c, count));
    PULLBACK_UNROLL
    for (int o = 0; o < Outs; ++o) {
      Vec<T> sum = load(outs[o] + c, count);
      PULLBACK_UNROLL
      for (int i = 0; i < Ins; ++i) sum += weights[o][i] * terms[i];
      store(outs[o] + c, sum, count);
    }
  });
}

/// In the methods below, `image` is [height, width, channels], `vectors` is [queries, channels],
/// and `windows` is [queries, rows, columns]: a number for each cell of each query's window.
template <class T>
class WindowProducts {
 public:
  /// A query, and the first cell of its window.
  struct Window {
    int64_t query, x, y;
  };

  WindowProducts(const WindowLevel<T>& level, int64_t channels, const std::vector<Window>& windows)
      : level_(level), channels_(channels), pitch_(level.columns + max_spread() + lanes<T>) {
    sort(windows);
    form_tiles();
  }

  /// Fills `windows` with the dot products of vector and cell, and with 0 outside the image.
  void dots(const T* image, const T* vectors, T* windows) const {
    parallel_for(group_count(), ns_per_group(), [&](int64_t begin, int64_t end) {
      std::vector<Vec<T>> sums(tile_queries * pitch_);
      const int64_t size = level_.window_cells();
      for (int64_t group = begin; group < end; ++group) {
        for (const Tile& tile : tiles_of(group)) {
          for (const Window& w : tile.windows) std::fill_n(windows + w.query * size, size, T{});
        }
        for_each_row(group, 0, 1, [&](const Tile& tile, int64_t y) {
          dot_row(tile, image + row_start(tile, y), vectors, sums.data());
          for_each_run(tile, y, [&](int64_t in_tile, int64_t in_windows, int64_t length) {
            each_vector<T>(length, [&](int64_t x, auto count) {
              store(windows + in_windows + x, horizontal_sums<T>(&sums[in_tile + x]), count);
            });
          });
        });
      }
    });
  }

  /// Adds to each vector its window's cells, each times its number in `windows`.
  void gather(const T* windows, const T* image, bool image_is_finite, T* vectors) const {
    parallel_for(group_count(), ns_per_group(), [&](int64_t begin, int64_t end) {
      add_rows<Direction::gather>({begin, end}, 0, 1, windows, image, image_is_finite, vectors);
    });
  }

  /// The transpose of `gather`. Each thread adds to every `threads`th row of the image, in the one
  /// order of the tiles, so their number changes no sum.
  void scatter(const T* windows, const T* vectors, bool vectors_are_finite, T* image,
               int threads) const {
    parallel_each(threads, ns_per_group() * static_cast<double>(group_count()) / threads,
                  [&](int64_t part) {
                    add_rows<Direction::scatter>({0, group_count()}, part, threads, windows,
                                                 vectors, vectors_are_finite, image);
                  });
  }

 private:
  enum class Direction { gather, scatter };
  /// Neighbouring tiles overlap. A group of this many takes each row in turn while it is in the L1
  /// cache, which with more would no longer hold their vectors too.
  static constexpr int64_t group_tiles = 2;

  struct Tile {
    std::span<const Window> windows;
    Range xs, ys;  // the cells inside the image that any of them reads
  };

  /// How far apart along x the windows of a tile may start. Beyond half a window, a query would
  /// cost the others more than it gains.
  int64_t max_spread() const { return level_.columns / 2; }
  int64_t strip(const Window& w) const { return (w.y + level_.rows) >> strip_shift_; }

  /// A counting sort, by strips of rows and then by x.
  void sort(const std::vector<Window>& windows) {
    // Where fewer queries than a tile's share a cell, strips of two rows make the tiles squarer.
    const bool is_sparse = std::ssize(windows) < tile_queries * level_.height * level_.width;
    strip_shift_ = is_sparse && level_.rows > 1 ? 1 : 0;
    const int64_t strip_keys = level_.columns + level_.width + 2;
    const auto key = [&](const Window& w) { return strip(w) * strip_keys + w.x + level_.columns; };
    std::vector<int64_t> places(key({.x = level_.width + 1, .y = level_.height + 1}) + 2);
    for (const Window& w : windows) ++places[key(w) + 1];
    std::partial_sum(places.begin(), places.end(), places.begin());
    sorted_.resize(windows.size());
    for (const Window& w : windows) sorted_[places[key(w)]++] = w;
  }

  void form_tiles() {
    tiles_.reserve(sorted_.size() / 2);
    for (auto first = sorted_.begin(), last = first; first != sorted_.end(); first = last) {
      int64_t top = first->y, bottom = top;
      for (; last != sorted_.end() && last - first < tile_queries; ++last) {
        if (strip(*last) != strip(*first) || last->x - first->x > max_spread()) break;
        top = std::min(top, last->y);
        bottom = std::max(bottom, last->y);
      }
      const Range xs = clipped(first->x, last[-1].x + level_.columns, level_.width);
      const Range ys = clipped(top, bottom + level_.rows, level_.height);
      tiles_.push_back({{first, last}, xs, xs.size() > 0 ? ys : Range{}});
    }
  }

  static Range clipped(int64_t begin, int64_t end, int64_t size) {
    return {std::clamp<int64_t>(begin, 0, size), std::clamp<int64_t>(end, 0, size)};
  }

  int64_t group_count() const { return ceil_div(std::ssize(tiles_), group_tiles); }
  std::span<const Tile> tiles_of(int64_t group) const {
    const int64_t first = group * group_tiles;
    return std::span(tiles_).subspan(first, std::min(group_tiles, std::ssize(tiles_) - first));
  }
  double ns_per_group() const {
    constexpr double ns_per_cell = 1, ns_per_channel = 0.02;
    return static_cast<double>(group_tiles * tile_queries * level_.window_cells()) *
           (ns_per_cell + ns_per_channel * static_cast<double>(channels_));
  }
  int64_t row_start(const Tile& tile, int64_t y) const {
    return (y * level_.width + tile.xs.begin) * channels_;
  }

  /// Calls `body(tile, y)` for those rows of a group's tiles that are `part` modulo `parts`.
  template <class Body>
  void for_each_row(int64_t group, int64_t part, int64_t parts, const Body& body) const {
    const std::span<const Tile> tiles = tiles_of(group);
    Range ys{level_.height, 0};
    for (const Tile& tile : tiles) {
      if (tile.ys.size() == 0) continue;
      ys = {std::min(ys.begin, tile.ys.begin), std::max(ys.end, tile.ys.end)};
    }
    for (int64_t y = ys.begin + (part + parts - ys.begin % parts) % parts; y < ys.end; y += parts) {
      for (const Tile& tile : tiles) {
        if (y >= tile.ys.begin && y < tile.ys.end) body(tile, y);
      }
    }
  }

  /// Calls `body(in_tile, in_windows, length)` for the run of cells that each window has in row y.
  /// `in_tile` is its place in an array [query of the tile, `pitch_`] that starts at `xs.begin`.
  template <class Body>
  void for_each_run(const Tile& tile, int64_t y, const Body& body) const {
    for (int64_t q = 0; q < std::ssize(tile.windows); ++q) {
      const Window& w = tile.windows[q];
      const Range xs = clipped(w.x, w.x + level_.columns, level_.width);
      if (y < w.y || y >= w.y + level_.rows || xs.size() == 0) continue;
      body(q * pitch_ + xs.begin - tile.xs.begin,
           w.query * level_.window_cells() + (y - w.y) * level_.columns + xs.begin - w.x, xs.size());
    }
  }

  /// Calls `body(Int<queries>, Int<cells>, x)` for the register tiles of one row of a tile.
  template <class Body>
  static void for_each_register_tile(const Tile& tile, const Body& body) {
    with_count<tile_queries>(std::ssize(tile.windows), [&](auto queries) {
      for (int64_t x = 0, cells = 0; x < tile.xs.size(); x += cells) {
        // Four cells go as two and two, since a single one does little arithmetic for its loads.
        const int64_t remaining = tile.xs.size() - x;
        cells = remaining == 4 ? 2 : std::min<int64_t>(remaining, tile_cells);
        with_count<tile_cells>(cells, [&](auto count) { body(queries, count, x); });
      }
    });
  }

  void dot_row(const Tile& tile, const T* row, const T* vectors, Vec<T>* sums) const {
    const T* starts[tile_queries] = {};
    for (size_t q = 0; q < tile.windows.size(); ++q) {
      starts[q] = vectors + tile.windows[q].query * channels_;
    }
    for_each_register_tile(tile, [&]<int Queries, int Cells>(Int<Queries>, Int<Cells>, int64_t x) {
      dot_tile<Queries, Cells>(starts, row + x * channels_, channels_, sums + x, pitch_);
    });
  }

  template <Direction Way>
  void add_rows(Range groups, int64_t part, int64_t parts, const T* windows, const T* from,
                bool is_finite, T* to) const {
    std::vector<T> weights(tile_queries * pitch_);
    const auto add_row = [&](const Tile& tile, int64_t y) {
      std::ranges::fill(weights, T{});
      for_each_run(tile, y, [&](int64_t in_tile, int64_t in_windows, int64_t length) {
        copy_short(windows + in_windows, length, &weights[in_tile]);
      });
      const auto add = [&]<int Queries, int Cells>(Int<Queries>, Int<Cells>, int64_t x,
                                                   int64_t first = 0) {
        const auto vector = [&](int q) { return tile.windows[first + q].query * channels_; };
        const auto cell = [&](int c) { return row_start(tile, y) + (x + c) * channels_; };
        const auto weight = [&](int q, int c) { return weights[(first + q) * pitch_ + x + c]; };
        if constexpr (Way == Direction::gather) {
          add_tile<Queries, Cells, T>(
              channels_, [&](int q) { return to + vector(q); },
              [&](int c) { return from + cell(c); }, weight);
        } else {
          add_tile<Cells, Queries, T>(
              channels_, [&](int c) { return to + cell(c); },
              [&](int q) { return from + vector(q); }, [&](int c, int q) { return weight(q, c); });
        }
      };
      if (is_finite) return for_each_register_tile(tile, add);
      // A register tile multiplies by the zeros around each window, which would turn inf into NaN.
      for (int64_t q = 0; q < std::ssize(tile.windows); ++q) {
        for (int64_t x = 0; x < tile.xs.size(); ++x) {
          if (weights[q * pitch_ + x] != 0) add(Int<1>{}, Int<1>{}, x, q);
        }
      }
    };
    for (int64_t group = groups.begin; group < groups.end; ++group) {
      for_each_row(group, part, parts, add_row);
    }
  }

  WindowLevel<T> level_;
  int64_t channels_, pitch_;
  int strip_shift_ = 0;  // A strip is 2^this rows high.
  std::vector<Window> sorted_;
  std::vector<Tile> tiles_;
};

}  // namespace pullback::cpu
