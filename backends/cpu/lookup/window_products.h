// The products between queries' vectors and the cells of their windows, on one level of one image.
// For each tile they are three small matrix products, which link its queries, its cells and the
// channels.
//
// `image` is [height, width, channels], `vectors` is [queries, channels], and `windows` is
// [queries, rows, columns]: a number for each cell of each query's window.
#pragma once

#include "backends/cpu/common/vector.h"
#include "backends/cpu/lookup/window_tiles.h"

namespace pullback::cpu {

/// A register tile is `tile_queries` by this many vectors, which takes 3/4 of the registers.
inline constexpr int tile_vectors = vector_registers / 8;

/// One thread's matrix of numbers, as [query, cell], for one tile after another. A cell outside a
/// query's own window has the number 0. That would turn an inf into NaN, so unless the values are
/// `Finite` the products take a slower form that skips zeros.
template <class T>
class TileMatrix {
 public:
  TileMatrix(const WindowLevel<T>& level, int64_t channels, int64_t max_cells)
      : level_(level),
        channels_(channels),
        pitch_(round_up(max_cells, lanes<T>) + lanes<T>),
        numbers_(tile_queries * pitch_),
        cells_(pitch_) {}

  void select(const WindowTile& tile) {
    tile_ = tile;
    count_ = 0;
    for (int64_t y = tile.ys.begin; y < tile.ys.end; ++y) {
      const int64_t first = (y * level_.width + tile.xs.begin) * channels_, width = tile.xs.size();
      int64_t* row = cells_ + std::exchange(count_, count_ + width);
      for (int64_t x = 0, step = channels_; x < width; ++x) row[x] = first + x * step;
    }
    // To fill a register tile, spare cells and queries repeat real ones.
    std::fill_n(cells_ + count_, tile_vectors, count_ > 0 ? cells_[0] : 0);
    for (int64_t q = 0; q < tile_queries; ++q) {
      vectors_[q] = tile.windows[q < std::ssize(tile.windows) ? q : 0].query * channels_;
    }
  }

  void read(const T* windows) {
    for (int q = 0; q < tile_queries; ++q) std::fill_n(numbers_ + q * pitch_, count_, T{});
    for_each_run([&](T* numbers, int64_t in_windows, int64_t length) {
      copy_short(windows + in_windows, length, numbers);
    });
  }

  /// Cells outside the image get 0.
  void write(T* windows) const {
    const int64_t size = level_.window_cells();
    for (const PlacedWindow& w : tile_.windows) std::fill_n(windows + w.query * size, size, T{});
    for_each_run([&](const T* numbers, int64_t in_windows, int64_t length) {
      copy_short(numbers, length, windows + in_windows);
    });
  }

  /// Sets each number to the dot product of its query's vector and its cell.
  void dots(const T* image, const T* vectors) {
    constexpr int size = tile_queries * tile_vectors, padded = (size + lanes<T> - 1) & -lanes<T>;
    for (int64_t k = 0; k < count_; k += tile_vectors) {
      if (const int64_t step = k / tile_vectors; step < std::ssize(tile_.next)) {
        prefetch<l2_cache>(vectors + tile_.next[step].query * channels_, channels_);
      }
      Vec<T> sums[padded] = {};
      each_vector<T>(channels_, [&](int64_t i, auto count) {
        Vec<T> cells[tile_vectors];
        PULLBACK_UNROLL
        for (int c = 0; c < tile_vectors; ++c) {
          cells[c] = pinned(load(image + cells_[k + c] + i, count));
        }
        PULLBACK_UNROLL
        for (int q = 0; q < tile_queries; ++q) {
          const Vec<T> vector = pinned(load(vectors + vectors_[q] + i, count));
          PULLBACK_UNROLL
          for (int c = 0; c < tile_vectors; ++c) sums[q * tile_vectors + c] += vector * cells[c];
        }
      });
      T totals[padded];
      PULLBACK_UNROLL
      for (int i = 0; i < size; i += lanes<T>) store(totals + i, horizontal_sums<T>(sums + i));
      PULLBACK_UNROLL
      for (int q = 0; q < tile_queries; ++q) {
        memcpy(numbers_ + q * pitch_ + k, totals + q * tile_vectors, tile_vectors * sizeof(T));
      }
    }
  }

  /// Adds to each query's vector the cells, each times its number.
  template <bool Finite>
  void gather(const T* image, T* vectors) const {
    for_each_block(vectors, [&]<int Vectors>(const Block<Vectors> block) {
      Vec<T> sums[tile_queries][Vectors];
      PULLBACK_UNROLL
      for (int q = 0; q < tile_queries; ++q) block.load_from(vectors + vectors_[q], sums[q]);
      for (int64_t k = 0; k < count_; ++k) {
        Vec<T> cell[Vectors];
        block.load_from(image + cells_[k], cell);
        PULLBACK_UNROLL
        for (int q = 0; q < tile_queries; ++q) {
          add_multiple<Finite>(numbers_[q * pitch_ + k], cell, sums[q]);
        }
      }
      PULLBACK_UNROLL
      for (int q = 0; q < tile_queries; ++q) {
        if (q < std::ssize(tile_.windows)) block.store_to(vectors + vectors_[q], sums[q]);
      }
    });
  }

  /// The transpose of `gather`.
  template <bool Finite>
  void scatter(const T* vectors, T* image) const {
    for_each_block(vectors, [&]<int Vectors>(const Block<Vectors> block) {
      Vec<T> terms[tile_queries][Vectors];
      PULLBACK_UNROLL
      for (int q = 0; q < tile_queries; ++q) block.load_from(vectors + vectors_[q], terms[q]);
      // The stores could change a member, for all that the compiler knows, but not these copies.
      const T* numbers = numbers_;
      const int64_t pitch = pitch_;
      for (const int64_t cell : std::span(&cells_[0], count_)) {
        Vec<T> sum[Vectors];
        block.load_from(image + cell, sum);
        PULLBACK_UNROLL
        for (int q = 0; q < tile_queries; ++q) {
          add_multiple<Finite>(numbers[q * pitch], terms[q], sum);
        }
        block.store_to(image + cell, sum);
        ++numbers;
      }
    });
  }

 private:
  /// The channels from `first` on that fit in some vectors. The last vector holds `last_count`.
  template <int Vectors>
  struct Block {
    PULLBACK_INLINE int64_t count(int v) const { return v + 1 < Vectors ? lanes<T> : last_count; }
    PULLBACK_INLINE void load_from(const T* row, Vec<T>* values) const {
      PULLBACK_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        values[v] = pinned(load(row + first + v * lanes<T>, count(v)));
      }
    }
    PULLBACK_INLINE void store_to(T* row, const Vec<T>* values) const {
      PULLBACK_UNROLL
      for (int v = 0; v < Vectors; ++v) store(row + first + v * lanes<T>, values[v], count(v));
    }
    int64_t first, last_count;
  };

  /// Calls `body(block)` for each block of channels, and prefetches it for the next tile's vectors.
  template <class Body>
  void for_each_block(const T* vectors, const Body& body) const {
    for (int64_t first = 0; first < channels_; first += tile_vectors * lanes<T>) {
      for (const PlacedWindow& w : tile_.next) {
        prefetch<l2_cache>(vectors + w.query * channels_ + first, tile_vectors * lanes<T>);
      }
      with_count<tile_vectors>(ceil_div(channels_ - first, lanes<T>), [&]<int Count>(Int<Count>) {
        body(Block<Count>{first, channels_ - first - (Count - 1) * lanes<T>});
      });
    }
  }

  template <bool Finite, int Vectors>
  PULLBACK_INLINE static void add_multiple(T number, const Vec<T> (&terms)[Vectors], Vec<T>* sums) {
    if (!Finite && number == 0) return;
    PULLBACK_UNROLL
    for (int v = 0; v < Vectors; ++v) sums[v] += broadcast(number) * terms[v];
  }

  /// Calls `body(numbers, in_windows, length)` for the run of cells that each window has in each
  /// row of the tile.
  template <class Body>
  void for_each_run(const Body& body) const {
    const int64_t columns = level_.columns, width = tile_.xs.size();
    for (int64_t q = 0; q < std::ssize(tile_.windows); ++q) {
      const PlacedWindow w = tile_.windows[q];
      const Range xs = clipped(w.x, w.x + columns, level_.width);
      const Range ys{std::max(w.y, tile_.ys.begin), std::min(w.y + level_.rows, tile_.ys.end)};
      if (xs.size() == 0) continue;
      const int64_t start = w.query * level_.window_cells() + xs.begin - w.x;
      T* numbers = numbers_ + q * pitch_ + xs.begin - tile_.xs.begin;
      for (int64_t y = ys.begin, top = tile_.ys.begin; y < ys.end; ++y) {
        body(numbers + (y - top) * width, start + (y - w.y) * columns, xs.size());
      }
    }
  }

  WindowLevel<T> level_;
  int64_t channels_, pitch_;
  Scratch<T> numbers_;
  WindowTile tile_;
  int64_t count_ = 0;                   // of the tile's cells
  Scratch<int64_t> cells_;              // their offsets in the image
  int64_t vectors_[tile_queries] = {};  // the offsets of its queries' vectors
};

template <class T>
class WindowProducts {
 public:
  WindowProducts(const WindowLevel<T>& level, int64_t channels,
                 const std::vector<PlacedWindow>& windows)
      : level_(level), channels_(channels), tiles_(level, windows) {}

  /// Fills `windows` with the dot products of vector and cell, and with 0 outside the image.
  void dots(const T* image, const T* vectors, T* windows) const {
    for_each_tile([&](TileMatrix<T>& matrix) {
      matrix.dots(image, vectors);
      matrix.write(windows);
    });
  }

  /// Adds to each vector its window's cells, each times its number in `windows`.
  void gather(const T* windows, const T* image, bool image_is_finite, T* vectors) const {
    for_each_tile([&](TileMatrix<T>& matrix) {
      matrix.read(windows);
      if (image_is_finite) return matrix.template gather<true>(image, vectors);
      matrix.template gather<false>(image, vectors);
    });
  }

  /// The transpose of `gather`. Each thread adds to its own band of the image's rows, in the one
  /// order of the tiles, so their number changes no sum.
  void scatter(const T* windows, const T* vectors, bool vectors_are_finite, T* image,
               int threads) const {
    const double ns_per_part = ns_per_tile() * static_cast<double>(tiles_.all().size()) / threads;
    const std::vector<Range> bands = tiles_.bands(threads);
    parallel_each(threads, ns_per_part, [&](int64_t part) {
      TileMatrix<T> matrix(level_, channels_, tiles_.max_cells());
      for (WindowTile tile : tiles_.all()) {
        tile.ys = {std::max(tile.ys.begin, bands[part].begin),
                   std::min(tile.ys.end, bands[part].end)};
        if (tile.ys.begin >= tile.ys.end) continue;
        matrix.select(tile);
        matrix.read(windows);
        if (vectors_are_finite) {
          matrix.template scatter<true>(vectors, image);
        } else {
          matrix.template scatter<false>(vectors, image);
        }
      }
    });
  }

 private:
  double ns_per_tile() const {
    constexpr double ns_per_cell = 0.5, ns_per_channel = 0.02;
    return static_cast<double>(tile_queries * level_.window_cells()) *
           (ns_per_cell + ns_per_channel * static_cast<double>(channels_));
  }

  template <class Body>
  void for_each_tile(const Body& body) const {
    parallel_for(std::ssize(tiles_.all()), ns_per_tile(), [&](int64_t begin, int64_t end) {
      TileMatrix<T> matrix(level_, channels_, tiles_.max_cells());
      for (int64_t i = begin; i < end; ++i) {
        matrix.select(tiles_.all()[i]);
        body(matrix);
      }
    });
  }

  WindowLevel<T> level_;
  int64_t channels_;
  WindowTiles<T> tiles_;
};

}  // namespace pullback::cpu
